"""A model from the hub is loaded again only if something must be computed. The hub is a mock."""

import gc
import hashlib
import weakref
from types import SimpleNamespace

import httpx2
import numpy as np
import pytest
import torch
from helpers import assert_close, save_tiny_model, tiny_tokenizer
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory

import circuitcheck as cc
from circuitcheck.engine.loading import steps

NAME, FIRST, SECOND = "someone/tiny", "a" * 40, "b" * 40
EDIT = cc.ablate("L1H1", "mean")


@pytest.fixture
def hub(tmp_path, monkeypatch, request):
    kind = getattr(request, "param", "gpt2")
    commits = {name: save_tiny_model(tmp_path / name, kind, seed) for seed, name in enumerate([FIRST, SECOND])}
    hub = SimpleNamespace(main=FIRST, commits=commits, loads=0)

    def answer(request):
        path = request.url.path
        commit = next((each for each in commits if each in path), hub.main)
        files = {file.name: file.read_bytes() for file in commits[commit].iterdir()}
        if "/tree/" not in path and path.startswith("/api/"):
            return httpx2.Response(200, json={"id": NAME, "sha": commit})
        if path.endswith(f"/tree/{commit}"):
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
            return httpx2.Response(200, json=listing)
        if (content := files.get(path.rpartition("/")[2])) is None:
            return httpx2.Response(404, headers={"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        return httpx2.Response(200, headers=headers, content=content)

    def counted(request, real=steps._load):
        hub.loads += 1
        return real(request)

    hub.load = lambda **options: cc.load_model(NAME, device="cpu", cache=tmp_path / "cache", **options)
    hub.weights = tmp_path / f"hub/models--someone--tiny/snapshots/{FIRST}/model.safetensors"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(steps, "_load", counted)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(answer)))
    yield hub
    set_client_factory(default_client_factory)


def measured(model, prompts):
    found = [cc.logit_diff(model, prompts, EDIT), cc.log_prob(model, prompts), cc.patch_heads(model, prompts)]
    return [(each.values.tolist(), each.rounding.tolist(), each.origin.models) for each in found]


@pytest.mark.parametrize("hub", ["gpt2", "gemma2", "bloom"], indirect=True)
def test_stored_measurements_need_no_weights_and_are_the_same_in_every_respect(hub, mixed):
    first = hub.load()
    expected = measured(first, mixed)
    again = hub.load()
    assert (repr(again), again.stamp, again.layout) == (repr(first), first.stamp, first.layout)
    assert measured(again, mixed) == expected
    assert hub.loads == 1


@pytest.mark.usefixtures("model_downloads")
def test_a_second_pytest_run_gives_the_same_report_and_never_imports_transformerlens(project, pytester, pytestconfig):
    pytester.makeini(f"[pytest]\ncircuitcheck_revision = {pytestconfig.getini('circuitcheck_revision')}\n")
    project.write("""
        @pytest.mark.claim("some", "It does something")
        def test_some(model, evidence):
            rows = [{"prompt": f"{n}, {n + 1},", "correct": f" {n + 2}", "incorrect": f" {n}"} for n in range(8)]
            found = logit_diff(model, load_prompts(rows, name="counting"))
            print("imported:", "transformer_lens" in __import__("sys").modules)
            assert evidence.above(found, -100)
    """)
    reports = []
    for is_imported in (True, False):
        project.run("-s", separately=True).stdout.fnmatch_lines([f"*imported: {is_imported}*", "*1 passed*"])
        reports.append(project.report())
    assert reports[0]["results"] == reports[1]["results"]
    assert reports[0]["run"]["models"] == reports[1]["run"]["models"]


def test_a_new_measurement_loads_them_once_and_agrees_with_the_folder(hub, mixed):
    hub.load()
    again, edits = hub.load(), [EDIT, cc.ablate("L0H1", "zero")]
    ours = [cc.logit_diff(again, mixed, edit).values for edit in edits]
    assert hub.loads == 2
    folder = cc.load_model(hub.commits[FIRST], device="cpu")
    assert_close(ours, [cc.logit_diff(folder, mixed, edit).values for edit in edits], 1e-5)


def test_bad_questions_are_refused_without_them(hub, mixed):
    graph = hub.load().graph
    again = hub.load()
    with pytest.raises(cc.CircuitcheckError, match="L9H0 does not exist"):
        cc.logit_diff(again, mixed, cc.ablate("L9H0", "zero"))
    assert (again.graph, again.graph.d_model, hub.loads) == (graph, graph.d_model, 1)


def test_a_branch_that_has_moved_is_followed_and_a_commit_is_kept(hub, mixed):
    before = cc.logit_diff(hub.load(), mixed)
    waiting, hub.main = hub.load(), SECOND
    moved = hub.load()
    assert moved.revision == SECOND
    assert not np.allclose(cc.logit_diff(moved, mixed), before, atol=0.01)
    for model in (waiting, hub.load(revision=FIRST)):
        assert_close(cc.logit_diff(model, mixed.take([0, 3])), before.values[[0, 3]], 1e-5)


@pytest.mark.parametrize("options", [{"precision": "float64"}, {"value_biases": "raw"}, {"run": "hooked"}], ids=str)
def test_other_options_are_loaded(hub, options):
    hub.load()
    hub.load(**options)
    assert hub.loads == 2


def test_a_tokenizer_of_your_own_is_always_the_one_used(hub):
    own = tiny_tokenizer()
    assert all(hub.load(tokenizer=own).tokeniser._tokenizer is own for _ in range(2))


def test_other_libraries_are_loaded(hub, monkeypatch):
    hub.load()
    monkeypatch.setattr("circuitcheck.core.versions.version", lambda library: "99")
    hub.load()
    assert hub.loads == 2


def test_a_folder_is_loaded_every_time_even_under_a_name_on_the_hub(hub, tmp_path, monkeypatch):
    on_the_hub = hub.load().weights
    save_tiny_model(tmp_path / NAME, "gpt2", seed=5)
    monkeypatch.chdir(tmp_path)
    assert hub.load().weights == hub.load().weights != on_the_hub
    assert hub.loads == 3


def test_a_download_that_was_overwritten_is_noticed(hub, mixed):
    original = hub.load().weights
    waiting = hub.load()
    hub.weights.unlink()
    hub.weights.write_bytes((hub.commits[SECOND] / "model.safetensors").read_bytes())
    assert hub.load().weights != original
    with pytest.raises(cc.ModelError, match="is not as it was when its measurements were stored"):
        cc.logit_diff(waiting, mixed)


def test_edits_in_memory_are_seen_and_do_not_reach_the_next_load(hub, mixed):
    before = cc.logit_diff(hub.load(), mixed)
    edited = hub.load()
    edited.bridge.blocks[1].attn.o.original_component.weight.data.zero_()
    assert not np.allclose(cc.logit_diff(edited, mixed), before, atol=0.01)
    assert np.array_equal(cc.logit_diff(hub.load(), mixed), before)


def test_the_users_random_numbers_do_not_depend_on_when_it_is_loaded(hub, mixed):
    torch.manual_seed(0)
    expected = torch.rand(3)
    for _ in range(2):
        torch.manual_seed(0)
        assert hub.load().bridge
        assert torch.equal(torch.rand(3), expected)


@pytest.mark.parametrize("hub", ["gemma2"], indirect=True)  # Its norms' gains are computed at load.
def test_weights_first_needed_in_inference_mode_still_give_gradients(hub, mixed):
    hub.load()
    again = hub.load()
    with torch.inference_mode():
        assert again.bridge
    assert_close(cc.screen(again, mixed), cc.screen(cc.load_model(hub.commits[FIRST], device="cpu"), mixed), 1e-5)


def test_a_model_that_is_dropped_frees_its_weights(hub, mixed):
    hub.load()
    again = hub.load()
    cc.logit_diff(again, mixed)
    resident = weakref.ref(again._resident())
    del again
    gc.collect()
    assert resident() is None
