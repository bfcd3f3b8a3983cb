"""The bundled suite: its prompts, its download, and some of its claims end to end on GPT-2."""

import hashlib
import json
import re
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from helpers import ROOT

import circuitcheck as cc
from circuitcheck.cli import main
from fixtures.author import annotated
from fixtures.notebook import Source, fetch
from fixtures.prompt_sets import prompt_set

WOMEN = (ROOT / "prompts/words/women.txt").read_text().split()


@pytest.mark.parametrize("kind", ["implicit", "woman", "female"])
@pytest.mark.parametrize(("suffix", "size"), [("", 512), ("-96", 96), ("-64", 64)])
def test_fresh_sets_are_balanced_and_line_up(gpt2, kind, suffix, size):
    prompts = prompt_set(f"fresh-{kind}{suffix}")
    cells = Counter((row.correct, row["referent"], row["voice"], row["setting"]) for row in prompts)
    assert list(cells.values()) == [size // 16] * 16
    assert len(set(prompts.texts)) == size
    assert prompts.clusters == prompts.column("verb")
    for pairs in (prompts, prompts.corrupted_by("other_names")):
        assert cc.drop_unpatchable(gpt2, pairs).dropped == 0


def test_fresh_labels_follow_the_referent():
    for row in prompt_set("fresh-implicit").rows + prompt_set("fresh-cleft").rows:
        assert row.correct == ((" she",) if row[row["referent"]] in WOMEN else (" he",))
    for row in prompt_set("fresh-female"):
        assert f"{row[row['referent']]}, who is {'female' if row.correct == (' she',) else 'male'}," in row.text
    implicit = prompt_set("fresh-implicit")
    assert (len(set(implicit.column("subject"))), len(set(implicit.clusters))) == (40, 64)


def test_roles_and_corruption_are_worked_out_from_the_text():
    texts = ["Once Emma saw James at noon, James waved to Emma because", "Riley, who is male, paid Alex because"]
    first, second = cc.load_prompts({"prompt": text, "correct": "she", "incorrect": "he"} for text in texts).map(
        annotated
    )
    assert [first[role] for role in ("subject", "verb", "object", "referent")] == [
        "James#2",
        "waved",
        "Emma#2",
        "object",
    ]
    assert first.corrupted == "Once James saw Emma at noon, Emma waved to James because"
    assert second.corrupted == "Riley, who is female, paid Alex because"


@pytest.fixture
def served(tmp_path):
    cells = [
        "if True:\n    !pip install things\ndataset = [{'prompt': 'old', 'correct': ' a', 'incorrect': ' b'}]",
        f"dataset = [{{'prompt': 'Now, \"new\"', 'correct': ' she', 'incorrect': ' he'}}]\n"
        f"open({str(tmp_path / 'ran')!r}, 'w')",
        "%time x = 1\nneutral_prompts = [('Two', ' he', ' she')]\ntest_cases = [('Three', ' he', ' she')]\n"
        "def f():\n    dataset = []",
    ]
    content = json.dumps({"cells": [{"cell_type": "code", "source": code.splitlines(True)} for code in cells]}).encode()
    (tmp_path / "notebook").write_bytes(content)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Source(
            f"http://127.0.0.1:{server.server_port}/notebook", len(content), hashlib.sha256(content).hexdigest()
        )
        server.shutdown()


def test_the_download_reads_literals_runs_nothing_and_keeps_existing_files(served, tmp_path):
    folder = tmp_path / "published"
    folder.mkdir()
    (folder / "attribution.csv").write_text("prompt,correct,incorrect\nMine,a,b\n")
    assert fetch(folder, served) is None
    assert [cc.load_prompts(path).texts for path in sorted(folder.iterdir())] == [["Mine"], ["Two"], ['Now, "new"']]
    assert not (tmp_path / "ran").exists()
    assert fetch(folder, served._replace(url=served.url + "-gone")) is None


def test_a_wrong_or_missing_download_writes_nothing(served, tmp_path):
    assert "not the expected notebook" in fetch(tmp_path / "published", served._replace(sha256="0"))
    assert "404" in fetch(tmp_path / "published", served._replace(url=served.url + "-gone"))
    assert not (tmp_path / "published").exists()


@pytest.fixture
def suite(pytester, served, model_downloads):
    """A fresh copy of the suite, in which the author's notebook cannot be had."""
    assert main(["init", str(pytester.path)]) == 0
    notebook = pytester.path / "fixtures/notebook.py"
    notebook.write_text(notebook.read_text().replace("https://raw.githubusercontent.com", served.url))

    def run(*args):
        result = pytester.runpytest_subprocess("-m", "claims", *args)
        return result, json.loads((pytester.path / "reports/replication.json").read_text())["results"]

    return run


def test_some_claims_end_to_end_without_the_authors_prompts(suite):
    result, results = suite("-k", "test_ablation_reduces[ or test_l7h3_attends_verb[ or test_name_movers")
    assert result.ret == 0  # So each verdict is the recorded one.
    measured = {(each["claim"], each["n"]) for each in results if each["verdict"] != "skipped"}
    assert measured == {("ablation-reduces", 512), ("l7h3-attends-verb", 512), ("control-ioi-name-movers", 192)}
    (line,) = [line for line in result.outlines if "could not be downloaded" in line]
    assert re.match(r"2 cases skipped: .*put implicit.csv.* in prompts/published/", line)


def test_another_model_skips_the_claims_that_name_heads(suite, tiny_folder):
    result, results = suite(
        "--model", tiny_folder("llama"), "-k", "test_l7h3_attends_verb[fresh or test_implicit_preference[fresh"
    )
    assert {each["claim"]: each["n"] for each in results} == {"implicit-preference": 512, "l7h3-attends-verb": None}
    result.stdout.fnmatch_lines(["1 case skipped: *name GPT-2 Small's heads*"])


def test_claims_run_set_by_set_and_are_reported_as_written(suite, pytester, tiny_folder):
    (pytester.path / "claims/test_mine.py").write_text(
        "import pytest\nfrom fixtures.study import on\n"
        + "".join(
            f"@pytest.mark.claim('{name}', 'Mine')\n@on('ioi-96', 'fresh-cleft')\n"
            f"def test_{name}(prompts, evidence):\n    assert evidence.above(list(range(1, 9)), 0)\n"
            for name in ("one", "two")
        )
    )
    result, results = suite("--model", tiny_folder("gpt2"), "-v", "claims/test_mine.py")
    ran = re.findall(r"::test_(\w+)\[(.+)\] PASSED", result.stdout.str())
    assert ran == [(name, prompts) for prompts in ("fresh-cleft", "ioi-96") for name in ("one", "two")]
    assert [(each["claim"], each["prompts"]) for each in results] == [
        (name, prompts) for name in ("one", "two") for prompts in ("ioi-96", "fresh-cleft")
    ]
