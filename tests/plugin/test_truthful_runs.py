"""A run says what happened, and loses and leaks nothing."""

import errno
import json
import re
import shutil
from pathlib import Path

import pytest

UP, DOWN = "assert evidence.above(UP)", "assert evidence.above(DOWN)"


def record_of(project):
    return json.loads((project.path / "verdicts.json").read_text())


def shared_text(project):
    return "".join(path.read_text() for path in [*project.path.glob("reports/*"), *project.path.glob("verdicts.json")])


def test_each_result_carries_its_own_model(project, tiny_folder):
    usual, llama, neox = (str(tiny_folder(kind)) for kind in ("gpt2", "llama", "neox"))
    project.write(
        f"""
        @pytest.mark.claim("each", "Each")
        @mixed
        @pytest.mark.parametrize("model", ["no-such-folder", {llama!r}], indirect=True, ids=["absent", "llama"])
        def test_each(model, prompts, evidence):
            assert evidence.above(logit_diff(model, prompts), 99)

        @pytest.mark.claim("both", "Both")
        @mixed
        def test_both(model, models, prompts, evidence):
            assert evidence.above(logit_diff(model, prompts) - logit_diff(models({neox!r}), prompts), -99)

        @pytest.mark.claim("inside", "Inside")
        @mixed
        def test_inside(model, prompts, evidence):
            assert evidence.above(logit_diff(load_model({neox!r}, precision="bfloat16"), prompts).values, -99)
        """
    )
    (project.path / "no-such-folder").mkdir()
    project.run("--record-verdicts").stdout.fnmatch_lines(["This run used bfloat16*"])
    report = project.report()
    found = [(r["verdict"], [(m["model"], m["precision"]) for m in r["models"]]) for r in report["results"]]
    assert found == [
        ("error", []),
        ("refuted", [(llama, "float32")]),
        ("pass", [(usual, "float32"), (neox, "float32")]),
        ("pass", [(neox, "bfloat16")]),
    ]
    assert (report["run"]["model"], len(report["run"]["models"])) == (None, 4)
    assert f"on {llama} (float32)" in (project.path / "reports/replication.html").read_text()

    project.run("-k", "llama").assert_outcomes(xfailed=1)
    claims = project.path / "test_claims.py"
    claims.write_text(claims.read_text().replace(llama, neox))
    result = project.run("-k", "llama")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["The record is set aside, as this run has other models or precision: each."])


@pytest.mark.parametrize(
    ("inside", "verdict"), [("1 / 0", "error"), ("assert 1 == 2", "error"), (DOWN, "refuted"), ("pass", "pass")]
)
def test_subtests(project, inside, verdict):
    project.write(
        f"""
        @pytest.mark.claim("it", "It")
        def test_it(evidence, subtests):
            with subtests.test("first"):
                {inside}
            with subtests.test("second"):
                {UP}
        """
    )
    assert (project.run().ret, project.verdicts()) == (verdict != "pass", {"it": verdict})
    assert project.run("--record-verdicts").ret == (verdict == "error")


@pytest.mark.parametrize("how", ["deleted", "skips at import"])
@pytest.mark.parametrize("alone", [False, True])
def test_a_recorded_claim_that_has_gone_is_named(project, how, alone):
    project.claims(gone=UP)
    gone = (project.path / "test_claims.py").rename(project.path / "test_gone.py")
    project.claims(**({} if alone else {"stays": UP}))
    project.run("--record-verdicts")
    gone.write_text("" if how == "deleted" else "import pytest\npytest.importorskip('no_such_module')")
    result = project.run()
    assert result.ret == 1
    result.stdout.fnmatch_lines(["The record has 1 case that this run did not find: gone supported test_gone.*"])
    if not alone:
        assert project.run("test_claims.py").ret == 0
        assert project.run("--record-verdicts").ret == (how != "deleted")
        assert len(record_of(project)["verdicts"]["claims"]) == (1 if how == "deleted" else 2)


def test_a_run_that_skips_everything_is_red(project):
    project.claims(it="pytest.skip('no data')")
    result = project.run()
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*every case was skipped*", "1 case skipped: no data"])


def test_a_changed_bar_prompts_or_precision_is_said(project):
    claim = """
        @pytest.mark.claim("it", "It")
        @mixed
        def test_it(model, prompts, evidence):
            assert evidence.above(logit_diff(model, {}), {})
    """
    project.write(claim.format("prompts", -99))
    project.run("--record-verdicts")
    project.run().stdout.no_fnmatch_line("*changed since*")
    for edit, options, said in [
        (("prompts", -98), [], "The bars changed since the verdict was recorded"),
        (("prompts.take(range(9))", -99), [], "The prompts changed since the verdict was recorded"),
        (
            ("prompts", -99),
            ["--precision", "float64"],
            "The record is set aside, as this run has other weights and precision",
        ),
    ]:
        project.write(claim.format(*edit))
        project.run(*options).stdout.fnmatch_lines([f"{said}: it."])
        assert said in (project.path / "reports/replication.html").read_text()


def test_claims_that_cannot_be_told_apart_are_refused_by_name(project):
    project.claims(it=UP)
    shutil.copy(project.path / "test_claims.py", project.path / "test_copy.py")
    result = project.run()
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(["test_claims.py::test_it and test_copy.py::test_it have one name and the claim id*"])
    project.write(f"@pytest.mark.claim('it', 'Another')\ndef test_other(evidence): {UP}", "test_copy")
    result = project.run()
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(["*'it' has several statements, 'It is it' in * and 'Another' in test_copy.py*"])


@pytest.mark.parametrize("marker", ["claim(42)", "claim()", "claim('it', 'It', question='true')"])
def test_a_mistyped_marker_fails_its_own_test_only(project, marker):
    project.claims(good=UP)
    project.write(f"@pytest.mark.{marker}\ndef test_it(evidence): {UP}", "test_bad")
    project.run().assert_outcomes(passed=1, errors=1)


@pytest.mark.parametrize("options", [["-k", "up"], ["-x"], ["--lf"], ["test_claims.py::test_up"], []])
def test_a_complete_report_survives_a_partial_run(project, monkeypatch, options):
    project.claims(down=DOWN, up="os.environ.get('STOP') and signal_stop(); " + UP)
    with (project.path / "test_claims.py").open("a") as file:
        file.write("def signal_stop(): raise KeyboardInterrupt")
    project.run()
    before = {path: path.read_bytes() for path in project.path.glob("reports/*")}
    monkeypatch.setenv("STOP", "" if options else "1")
    project.run(*options, no_reraise_ctrlc=True).stdout.fnmatch_lines(["Report: *replication-partial.html*is kept*"])
    assert {path: path.read_bytes() for path in before} == before
    assert project.report("replication-partial")["run"]["partial"]
    monkeypatch.setenv("STOP", "")
    project.run()
    assert set(project.path.glob("reports/*")) == set(before)


@pytest.mark.parametrize("failing", ["json", "html"])
def test_a_full_disk_keeps_the_old_report_and_prints_the_verdicts(project, monkeypatch, failing):
    project.claims(it=UP)
    project.run()
    before, real = {path: path.read_bytes() for path in project.path.glob("reports/*")}, Path.open

    def filling(path, mode="r", *args, **options):
        if "w" in mode and f"replication.{failing}" in path.name:
            real(path, "w").close()
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", filling)
    project.claims(it=UP, more=UP)
    result = project.run()
    result.stdout.fnmatch_lines(
        ["2 of 2 claims hold.", "The report could not be written to *: No space left on device"]
    )
    assert (result.ret, {path: path.read_bytes() for path in project.path.glob("reports/*")}) == (1, before)


def test_a_project_that_cannot_be_written_to(project):
    """Files stand where folders should, which stops the superuser too."""
    project.write(f"@pytest.mark.claim('it', 'It')\ndef test_it(model, evidence): {UP}")
    for name in ("reports", ".pytest_cache", "kept"):
        (project.path / name).write_text("")
    result = project.run("--record-verdicts", "-o", "circuitcheck_record=kept/verdicts.json")
    result.stdout.fnmatch_lines(["1 of 1 claim holds.", "The report could not be*", "The verdicts could not be*"])
    assert "Traceback" not in result.stdout.str() + result.stderr.str()


def test_a_record_in_a_new_folder_and_no_pytest_html(project):
    project.claims(it="evidence.note('half \\ud83d'); " + UP)
    assert project.run("-p", "no:html", "--record-verdicts", "-o", "circuitcheck_record=new/record.json").ret == 0
    assert "It is it" in (project.path / "reports/replication.html").read_text()
    assert (project.report()["results"][0]["notes"][0], (project.path / "new/record.json").exists()) == ("half ?", True)


def test_two_runs_that_record_at_once_both_count(project):
    """The first claim starts the other run, so that it begins and ends while this one is under way."""
    other = (
        "import subprocess, sys; subprocess.run([sys.executable, '-m', 'pytest', '-k', 'second', '--record-verdicts'])"
    )
    project.claims(first=f"{other}; {DOWN}", second=DOWN)
    project.run("-k", "first", "--record-verdicts")
    assert list(record_of(project)["verdicts"]["claims"]) == [
        "first supported test_first",
        "second supported test_second",
    ]


def test_claims_that_a_dead_worker_left_make_the_run_partial(project):
    project.claims(dies="os._exit(1)", later=UP, last=UP)
    assert project.run("-n", "1", "--max-worker-restart=0", separately=True).ret == 1
    assert (project.verdicts(), project.report()["run"]["partial"]) == ({"dies": "error"}, "2 of 3 cases did not run")


@pytest.mark.parametrize(
    "option", [["--hf-token=hunter2hunter2"], ["--hf-token", "hunter2hunter2"], ["-Thunter2hunter2"]]
)
def test_nothing_private_is_in_the_files_to_be_shared(project, tiny_folder, tmp_path, monkeypatch, option):
    home = tmp_path / "someone"
    model = shutil.copytree(tiny_folder("gpt2"), home / "secret plans" / "tuned")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("MY_API_KEY", "swordfish99")
    (project.path / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('-T', '--hf-token')")
    project.write(
        f"""
        @pytest.mark.claim("prints", "Prints")
        @mixed
        @pytest.mark.parametrize("path", [{str(model)!r}])
        def test_prints(model, prompts, evidence, path):
            print("printed " + "output")
            assert evidence.above(logit_diff(model, prompts), 99)

        @pytest.mark.claim("errs", "Errs")
        def test_errs(evidence, pytestconfig):
            raise OSError(pytestconfig.getoption("hf_token"), os.environ["MY_API_KEY"] + " in {model}/absent.txt")

        @pytest.mark.claim("file", "File")
        @pytest.mark.parametrize("prompts", ["absent.csv"], indirect=True)
        def test_file(prompts, evidence):
            pass

        @pytest.mark.claim("skips", "Skips")
        def test_skips(evidence):
            pytest.skip("later")
        """
    )
    project.write(f"open({str(home / 'absent')!r})", "test_broken")
    project.run(*option, f"--model={model}", "--record-verdicts", "--continue-on-collection-errors")
    text = shared_text(project)
    for private in ("hunter2", "swordfish", "printed output", "someone", "secret plans", str(project.path)):
        assert private not in text
    assert re.fullmatch(r"…\w{4}/tuned", record_of(project)["settings"]["model"])
    assert "prompts/absent.csv: no such file" in text
    assert "-m claims" in project.report()["run"]["command"]
    project.run(f"--model={model}", "-k", "prints", "--ignore=test_broken.py").assert_outcomes(xfailed=1)


def test_another_projects_claim_marker_and_evidence_are_left_alone(pytester):
    pytester.makeini("[pytest]\nmarkers = claim")
    (pytester.path / "verdicts.json").write_text("[1, 2]")
    pytester.makepyfile(
        """
        import pytest
        @pytest.mark.claim(42)
        def test_number(): assert 1 + 1 == 2
        @pytest.mark.claim("INS-7", "water damage")
        def test_text(): assert 1 + 1 == 2
        class TestOwn:
            @pytest.fixture
            def evidence(self): return ["photo"]
            @pytest.mark.claim(43)
            def test_it(self, evidence): assert evidence
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=3)
    assert (result.ret, (pytester.path / "reports").exists()) == (0, False)


def test_an_aside_is_shown_but_not_counted(project):
    project.write(
        """
        aside = pytest.mark.question("robust", aside="the few")

        @pytest.mark.claim("it", "It", question="robust")
        @pytest.mark.parametrize("values", [pytest.param(DOWN, marks=aside), UP])
        def test_it(evidence, values):
            assert evidence.above(values)
        """
    )
    project.run().stdout.fnmatch_lines(["it *PASS", "1 of 1 claim holds."])
    assert "the few: refuted" in (project.path / "reports/replication.html").read_text()
