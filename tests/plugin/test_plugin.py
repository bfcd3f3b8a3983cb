"""Outcomes, the record of verdicts, and the options."""

import inspect
import json
import subprocess
import sys

import pytest

import circuitcheck

THREE = {
    "up": "assert evidence.above(UP)",
    "down": "assert evidence.above(DOWN)",
    "flat": "assert evidence.above(FLAT)",
}
VERDICTS = {"up": "pass", "down": "refuted", "flat": "inconclusive"}
ON_MODEL = """
    @pytest.mark.claim("ablated", "Ablation does little")
    @mixed
    @pytest.mark.parametrize("head", ["L0H0", "L1H1"])
    def test_ablated(model, prompts, evidence, head):
        assert evidence.above(ablation_effect(model, prompts, head), 50)
"""


def test_a_failure_is_a_sentence_and_the_table_ends_the_output(project):
    project.claims(**THREE)
    result = project.run()
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        [
            "value: −1.500 [[]−1.6*, −1.3*] (95% interval, n = 20); the claim needs all of it above 0.",
            "*About 1,* prompts would settle it*",
            "down *FAIL, refuted",
            "1 of 3 claims holds; 1 is refuted and 1 is inconclusive.",
            "Report: *replication.html",
        ]
    )
    result.stdout.no_fnmatch_line("*evidence.py*")
    report = project.report()
    assert (report["schema"], report["run"]["partial"], project.verdicts()) == (1, None, VERDICTS)
    assert {"claim", "question", "prompts", "verdict", "estimate", "low", "high", "n"} <= report["results"][0].keys()


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("pass", "error"),
        ("evidence.show(UP)", "error"),
        ("evidence.above(FLAT)", "inconclusive"),
        ("assert not evidence.above(FLAT)", "inconclusive"),
        ("assert not evidence.above(DOWN)", "refuted"),
        ("assert not evidence.above(UP)", "error"),
        ("assert evidence.above(FLAT) or evidence.above(UP)", "inconclusive"),
        ("assert evidence.above(FLAT) & evidence.above(DOWN)", "refuted"),
        ("assert evidence.not_above(FLAT)", "error"),
        ("evidence.above(DOWN); assert 1 == 2", "error"),
        ("evidence.above(UP); 1 / 0", "error"),
        ("assert evidence.above(UP * np.nan)", "error"),
    ],
)
def test_misuse_never_passes(project, body, verdict):
    project.claims(it=body)
    project.run().assert_outcomes(failed=1)
    assert project.verdicts() == {"it": verdict}


def test_evidence_needs_the_claim_marker(project):
    project.write("def test_it(evidence):\n    evidence.above(DOWN)")
    project.run("-m", "").assert_outcomes(errors=1)


def test_recorded_failures_are_strict_xfails(project):
    project.claims(**THREE)
    assert project.run("--record-verdicts").ret == 0
    project.run().assert_outcomes(passed=1, xfailed=2)
    assert project.verdicts() == VERDICTS
    project.run("--runxfail").assert_outcomes(passed=1, failed=2)

    project.claims(up=THREE["flat"], down=THREE["up"], flat=THREE["down"], new=THREE["down"])
    result = project.run()
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(["The verdict changed from refuted, as in verdicts.json, to pass*"])
    project.claims(down="1 / 0")
    project.run().assert_outcomes(failed=1)


def test_recording_part_of_a_suite_keeps_the_rest(project):
    project.claims(**THREE)
    project.run("--record-verdicts")
    project.run("--record-verdicts", "-k", "up")
    project.run().assert_outcomes(passed=1, xfailed=2)


def test_the_record_binds_only_its_own_model(project, tiny_folder):
    project.write(ON_MODEL)
    project.run("--record-verdicts")
    before = (project.path / "verdicts.json").read_text()
    project.run().assert_outcomes(xfailed=2)
    project.run("--model", tiny_folder("llama")).assert_outcomes(failed=2)
    assert project.report()["run"]["model"] == str(tiny_folder("llama"))
    result = project.run("--precision", "bfloat16", "--record-verdicts")
    result.stdout.fnmatch_lines(["This run used bfloat16*", "*is left as it is*"])
    assert result.ret != 0
    assert (project.path / "verdicts.json").read_text() == before


def test_a_record_in_the_first_format_opens(project):
    project.claims(down=THREE["down"])
    stored = {
        "schema": 1,
        "settings": {"seed": 0, "resamples": 10000},
        "verdicts": {"claims": {"down supported test_down": "refuted"}},
    }
    (project.path / "verdicts.json").write_text(json.dumps(stored))
    project.run().assert_outcomes(xfailed=1)
    (project.path / "verdicts.json").write_text(json.dumps(stored | {"schema": 2}))
    project.run().stderr.fnmatch_lines(["*verdicts.json: not a verdict record*schema is 2*"])


def test_reuse_is_reported_and_cache_clear_empties_it(project):
    project.write(ON_MODEL)
    counts = []
    for options in ([], [], ["--cache-clear"]):
        project.run(*options)
        counts.append([project.report()["run"][key] for key in ("reused", "computed")])
    assert counts == [[0, 3], [3, 0], [0, 3]]


def test_a_model_that_cannot_load_is_one_error(project):
    project.write(ON_MODEL)
    (project.path / "empty").mkdir()
    result = project.run("--model=empty")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["cannot load the model 'empty'*"])


def test_partial_runs_say_so(project):
    project.claims(**THREE)
    project.run("-k", "up")
    assert project.report()["run"]["partial"] == "2 of 3 cases did not run"
    project.run("test_claims.py::test_up").stdout.fnmatch_lines(["This run is partial*"])
    project.claims(up=THREE["up"], stop="raise KeyboardInterrupt")
    project.run(no_reraise_ctrlc=True)
    assert project.report()["run"]["partial"].startswith("it was interrupted")


def test_a_failed_control_is_said_first(project):
    project.claims(up=THREE["up"], control_none="assert evidence.not_above(FLAT)")
    project.run().stdout.no_fnmatch_line("*not to be trusted*")
    project.claims(up=THREE["up"], control_none="assert evidence.not_above(UP)")
    project.run().stdout.fnmatch_lines(["A control failed (control-none)*not to be trusted."])


def test_holm_changes_with_the_run_but_verdicts_do_not(project):
    project.claims(**{f"weak{i}": "assert evidence.above(FLAT + 0.28)" for i in range(4)})
    project.run()
    together = project.report()["results"][0]
    project.run("-k", "weak0")
    (alone,) = project.report("replication-partial")["results"]
    assert together["verdict"] == alone["verdict"] == "pass"
    assert together["p_holm"] == pytest.approx(4 * alone["p_holm"])
    assert together["p_holm"] > 0.025


def test_the_headline_and_what_a_cell_hides(project):
    project.write(
        """
        @pytest.mark.claim("main", "It rises", headline=True)
        @pytest.mark.parametrize(
            "values", [UP, FLAT + 0.23, pytest.param(DOWN, marks=pytest.mark.question("generalises"))]
        )
        def test_main(evidence, values):
            assert evidence.above(values)
        """
    )
    result = project.run("--html=theirs.html")
    result.stdout.fnmatch_lines(
        ["*close call*", "*“It rises”, is inconclusive on the original prompts and is refuted on fresh*"]
    )
    for page in ("reports/replication.html", "theirs.html"):
        assert (project.path / page).read_text().count("1 of 2 cases pass") == 1


def test_followups_have_their_own_report(project):
    project.claims(up=THREE["up"])
    project.write(
        "@pytest.mark.followups\n@pytest.mark.claim('f', 'F')\ndef test_f(evidence): assert evidence.above(UP)",
        "test_more",
    )
    project.run().assert_outcomes(passed=1, deselected=1)
    project.run("-m", "followups").assert_outcomes(passed=1, deselected=1)
    assert (project.verdicts(), project.report("followups")["results"][0]["claim"]) == ({"up": "pass"}, "f")
    assert project.report()["run"]["partial"] is None


def test_a_run_ends_with_everything_finalised_and_no_report_of_leaks(project, pytester):
    """Neither holds for objects that are still frozen when Python exits. It is Triton that reports leaks."""
    pytester.makeconftest("""
        import os
        class Log:
            def __del__(self, write=os.write): write(1, b"the log was closed")
        LOG = Log()
        LOG.itself = LOG
    """)
    project.write("@pytest.mark.claim('up', 'Up')\ndef test_up(model, evidence): assert evidence.above(UP)")
    result = project.run(separately=True)
    result.assert_outcomes(passed=1)
    assert "leaked" not in result.stderr.str()
    assert "the log was closed" in result.stdout.str()


def test_workers_give_one_report_equal_to_a_serial_runs(project):
    project.write(ON_MODEL + "\n    @pytest.mark.claim('dies', 'It dies')\n    def test_dies(evidence): os._exit(1)\n")
    project.run("-k", "not dies")
    serial = project.report()["results"]
    assert project.run("-n", "2", "--cache-clear", separately=True).ret == 1
    *parallel, died = project.report()["results"]
    for ours, theirs in zip(parallel, serial, strict=True):
        assert (ours["case"], ours["verdict"]) == (theirs["case"], theirs["verdict"])
        assert ours["low"] == pytest.approx(theirs["low"], abs=1e-5)
    assert (died["verdict"], "crashed" in died["message"]) == ("error", True)
    assert "1 Errors" in (project.path / "reports/replication.html").read_text()


def test_unrelated_runs_are_left_alone(pytester):
    pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--device', default='theirs')")
    pytester.makepyfile(
        """
        import sys
        def test_it(request):
            assert request.config.getoption("device") == "tpu"
            assert not {"torch", "pandas", "scipy", "circuitcheck.api", "pydantic"} & sys.modules.keys()
        """
    )
    result = pytester.runpytest_subprocess("-q", "--device", "tpu")
    result.assert_outcomes(passed=1)
    assert len([line for line in result.outlines if line]) == 2
    assert not (pytester.path / "reports").exists()


def test_every_public_signature_can_be_inspected():
    """Editors and notebooks do so, which evaluates annotations."""
    public = [getattr(circuitcheck, name) for name in circuitcheck.__all__]
    methods = [getattr(each, name) for each in public if inspect.isclass(each) for name in dir(each)]
    signatures = [inspect.signature(each) for each in public + methods if inspect.isfunction(each)]
    assert len(signatures) > 200


def test_the_library_imports_torch_only_with_a_model():
    code = "import sys, circuitcheck.api, circuitcheck.cli; print({'torch', 'pandas', 'scipy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
