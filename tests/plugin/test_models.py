"""The model's settings through pytest, and what the report says of them."""

import os
import pty
import subprocess
import sys

CLAIMS = """
    @pytest.mark.claim("edit", "An edit")
    @mixed
    def test_edit(model, prompts, evidence):
        evidence.within(ablation_effect(model, prompts, "L1H1"), 99)

    @pytest.mark.claim("own", "A hook")
    @mixed
    def test_own(model, prompts, evidence):
        halve = hook("blocks.0.hook_mlp_out", lambda x, hook: x / 2)
        evidence.within(logit_diff(model, prompts, halve) - logit_diff(model, prompts), 99)
"""


def page(project):
    return (project.path / "reports/replication.html").read_text()


def test_the_report_says_which_run_served_and_how_biases_were_counted(project):
    project.write(CLAIMS)
    project.run().assert_outcomes(passed=2)
    folded = project.report()
    assert [result["runs"] for result in folded["results"]] == [["packed"], ["hooked", "packed"]]
    for words in ("the packed run, except", "hooked and packed run", "folded into", "&lt;|endoftext|&gt;</code>, prep"):
        assert words in page(project)

    project.run("-o", "circuitcheck_value_biases=raw", "-o", "circuitcheck_run=hooked").assert_outcomes(passed=2)
    raw = project.report()
    assert raw["run"]["models"][0]["value_biases"] == "raw"
    assert abs(raw["results"][0]["estimate"] - folded["results"][0]["estimate"]) > 1e-3
    assert "the hooked run, since that was asked for" in page(project)
    assert "raw, as plain hooks" in page(project)


def test_another_family_says_why_it_is_hooked(project, tiny_folder):
    project.write(CLAIMS)
    project.run(f"--model={tiny_folder('bloom')}").assert_outcomes(passed=2)
    assert "the hooked run, since the packed run does not cover bloom" in page(project)


def test_a_model_in_memory_is_loaded_anew_each_time_it_is_asked_for(project, tiny_folder):
    project.write(
        f"""
        import transformers

        @pytest.mark.claim("tuned", "Doubling the unembedding doubles the logits")
        @mixed
        def test_tuned(models, prompts, evidence):
            own = transformers.AutoModelForCausalLM.from_pretrained({str(tiny_folder("llama"))!r})
            before = logit_diff(models(own), prompts)
            own.lm_head.weight.data *= 2
            assert np.allclose(logit_diff(models(own), prompts), 2 * before, atol=1e-5)
            evidence.within(before, 99)
        """
    )
    project.run().assert_outcomes(passed=1)
    assert [model["model"].endswith("(in memory)") for model in project.report()["run"]["models"]] == [True, True]


def test_the_cache_keeps_to_its_size(project):
    project.write(CLAIMS)
    project.run("-o", "circuitcheck_cache_mb=0.0006").assert_outcomes(passed=2)
    assert len(list(project.path.glob(".pytest_cache/d/circuitcheck/*"))) == 1
    project.run("-o", "circuitcheck_cache_mb=lots").stdout.fnmatch_lines(["*circuitcheck_cache_mb is not a number*"])


def test_the_page_is_written_whatever_the_environment_and_the_folders_name(project, monkeypatch):
    project.claims(up="assert evidence.above(UP)")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--record-verdicts")
    project.run("-o", "circuitcheck_reports=$HOME").assert_outcomes(passed=1)
    assert "pytest-html" in (project.path / "$HOME/replication.html").read_text()
    assert os.environ["PYTEST_ADDOPTS"] == "--record-verdicts"


def test_progress_reaches_a_terminal_past_pytests_capture(project):
    project.write(
        """
        @pytest.mark.claim("bar", "A bar")
        def test_bar(model, evidence):
            print("on the terminal", file=model.progress_stream, flush=True)
            evidence.above(UP)
        """
    )
    ours, theirs = pty.openpty()
    run = subprocess.run([sys.executable, "-m", "pytest"], cwd=project.path, stdout=subprocess.PIPE, stderr=theirs)
    os.close(theirs)
    assert run.returncode == 0
    assert b"on the terminal" in os.read(ours, 10_000)
    os.close(ours)


def test_labels_and_names_need_not_be_text(project):
    project.write(
        """
        @pytest.mark.claim("numbered", "Numbered")
        @mixed
        def test_numbered(model, prompts, evidence):
            evidence.within(score_grid(model, prompts.named(7)), {"logits": 99, "probability": 9}, label=1)
            evidence.within(logit_diff(model, prompts.named(7)), 99, label=np.int64(2))
            evidence.reproduces(0.5, "0.5", label=3)
        """
    )
    project.run().assert_outcomes(passed=1)
    assert [check["label"] for check in project.report()["results"][0]["checks"]] == ["1", "2", "3"]
