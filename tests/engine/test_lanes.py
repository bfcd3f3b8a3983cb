"""Passes that run side by side give the same values, and leave torch as they found it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_close
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import circuitcheck as cc
from circuitcheck.engine import devices, lanes
from circuitcheck.engine.edits import Editor
from circuitcheck.engine.lanes import Lanes, Pass
from circuitcheck.engine.packed import edges
from circuitcheck.measures.predictions import measure_each

MEASURES = [
    cc.patch_heads,
    lambda model, prompts: cc.patch_heads(model, prompts, site="pattern", at="last"),
    lambda model, prompts: cc.patch_receivers(model, prompts, "L0H0", "v"),
    lambda model, prompts: cc.trace(model, prompts, "subject last"),
    lambda model, prompts: cc.logit_diff(model, prompts, cc.only("L1H0 L2H2", "mean")),
]


@pytest.fixture(autouse=True)
def lanes_for_tiny_models(monkeypatch):
    monkeypatch.setattr(lanes, "_NARROWEST", 0)
    monkeypatch.setattr(devices, "_CPU_ROWS", 24)
    monkeypatch.setattr(lanes.os, "process_cpu_count", lambda: 4)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def threads_at_edits(monkeypatch):
    seen, begin = set(), Editor.__init__
    monkeypatch.setattr(Editor, "__init__", lambda *args: seen.add(torch.get_num_threads()) or begin(*args))
    return seen


def run_all(model, passes):
    both = Lanes(model._runs.packed)
    both.add(passes, 0)
    both.finish()


@pytest.mark.parametrize("kind", ["gpt2", "neox", "gemma3"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_values_match_the_hooked_run_and_repeat_exactly(tiny_folder, mixed, threads_at_edits, kind, mode):
    hooked, first, second = (cc.load_model(tiny_folder(kind), device="cpu", run=run) for run in ["hooked", None, None])
    expected = [measure(hooked, mixed) for measure in MEASURES]
    assert threads_at_edits == {2}
    for measure, truth in zip(MEASURES, expected, strict=True):
        with mode():
            found, again = measure(first, mixed), measure(second, mixed)
        assert_close(found, truth)
        np.testing.assert_array_equal(found, again)
    assert 1 in threads_at_edits


@pytest.mark.parametrize(("threads", "cores"), [(3, 4), (2, 1)], ids=["odd", "bound to a core"])
def test_threads_that_cannot_be_halved(tiny_folder, mixed, threads_at_edits, monkeypatch, threads, cores):
    monkeypatch.setattr(lanes.os, "process_cpu_count", lambda: cores)
    torch.set_num_threads(threads)
    cc.patch_heads(cc.load_model(tiny_folder("gpt2"), device="cpu"), mixed)
    assert threads_at_edits == {threads}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(costs=st.lists(st.integers(1, 20), max_size=15))
def test_each_pass_runs_once_and_one_that_outweighs_the_rest_has_all_the_threads(tiny, costs):
    runs = []

    def note(index):
        runs.append((index, torch.get_num_threads()))

    run_all(tiny, [Pass(partial(note, index), cost) for index, cost in enumerate(costs)])
    assert sorted(index for index, _ in runs) == list(range(len(costs)))
    assert all(threads == 2 for index, threads in runs if costs[index] > 0.6 * sum(costs))


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_in_either_lane_is_raised_and_the_threads_are_given_back(tiny, in_caller):
    caller, both_began = threading.current_thread(), threading.Barrier(2, timeout=30)

    def fails_in_one_lane():
        both_began.wait()
        if (threading.current_thread() is caller) == in_caller:
            raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        run_all(tiny, [Pass(fails_in_one_lane, 1)] * 2)
    with ThreadPoolExecutor() as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2


def test_passes_wait_only_while_they_hold_little_memory(tiny):
    both, runs = Lanes(tiny._runs.packed), []
    for done in (0, 2, 2, 4):
        both.add([Pass(partial(runs.append, None), 1)], 40_000_000)
        assert len(runs) == done


def test_circuits_of_edges_do_not_write_in_each_others_room(tiny_folder, mixed, monkeypatch):
    def measured():
        model = cc.load_model(tiny_folder("gpt2"), device="cpu")
        circuits = [model.graph.edges(range(first, len(model.graph), 2)) for first in range(12)]
        edits = [way(circuit, "corrupt") for circuit in circuits for way in (cc.only, cc.ablate)]
        return measure_each(model, mixed, "logit", edits)

    seen, final_state = set(), edges._Rewired.final_state
    monkeypatch.setattr(
        edges._Rewired, "final_state", lambda self: seen.add(torch.get_num_threads()) or final_state(self)
    )
    in_lanes = measured()
    assert 1 in seen
    torch.set_num_threads(1)
    assert_close(in_lanes, measured(), 1e-5)
