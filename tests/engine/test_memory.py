"""Unedited passes are not repeated, and what is recalled is what the model would give."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st

import circuitcheck as cc
from circuitcheck.engine import devices, means, schedule
from circuitcheck.engine.hooked.run import HookedRun
from circuitcheck.engine.packed import memory, unedited
from circuitcheck.engine.packed.attention import Attention
from circuitcheck.engine.packed.network import Layer
from circuitcheck.engine.packed.run import PackedRun
from fixtures.prompt_sets import prompt_set

SEQUENCES = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=7).map(tuple), min_size=1, max_size=5)
KINDS = st.sampled_from(["resid", "resid", "z", "z", "z", "v", "mlp"])
SITES = st.sets(st.tuples(KINDS, st.integers(0, 2)) | st.just(("state", 3)), min_size=1, max_size=3)
LAST = {("state", 3), ("resid", 1), ("z", 2), ("pattern", 0), ("pattern", 2)}


def with_room_for(model, rows):
    """Its memory starts full of NaN, so that reading a place that was never written shows."""
    anatomy = model.anatomy
    floats = rows * (anatomy.widths["resid", 0] * 4 + anatomy.widths["z", 0] * 12)
    run = model._runs.packed.remembering(floats * 4)
    run.memory._room = torch.full((floats,), torch.nan)
    return run


def per_token(recording, site):
    return recording.values[site][0, np.concatenate(recording.paths)]


@pytest.fixture
def layers_run(monkeypatch):
    """Rows × layers, for each unedited pass."""
    counts, forward = [], unedited.forward

    def counted(network, rows, x, tap, start, stop):
        counts.append(x.shape[1] * (stop - start))
        return forward(network, rows, x, tap, start, stop)

    monkeypatch.setattr(unedited, "forward", counted)
    return counts


@given(requests=st.lists(st.tuples(SEQUENCES, SITES | st.none()), min_size=2, max_size=8), rows=st.integers(8, 60))
@torch.no_grad()
def test_after_any_history_a_recording_is_the_hooked_runs(pair, requests, rows):
    model, _ = pair
    run, hooked = with_room_for(model, rows), model._runs.hooked
    for sequences, sites in requests:
        if sites:
            ours, theirs = (each.record(sequences, sites) for each in (run, hooked))
            pairs = [(per_token(ours, site), per_token(theirs, site)) for site in sites]
        else:
            ours, theirs = run.record_last(sequences, LAST), [hooked.record_last([each], LAST) for each in sequences]
            pairs = [(ours[site], torch.cat([each[site] for each in theirs])) for site in LAST]
        for found, expected in pairs:
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_only_new_rows_and_further_layers_are_run(tiny, layers_run):
    run = with_room_for(tiny, 100)
    for sequence, site in [
        ((1, 2, 3), ("resid", 1)),
        ((1, 2, 3), ("z", 2)),
        ((1, 2, 4, 5), ("z", 0)),
        ((1,), ("v", 2)),
    ]:
        run.record([sequence], {site})
    assert layers_run == [3 * 1, 3 * 2, 2 * 1]


def test_the_rows_used_longest_ago_make_room(tiny, layers_run):
    run, (first, second, third) = with_room_for(tiny, 6), [(1, 2, 3), (4, 5, 6), (7, 8, 9)]
    for sequence in (first, second, first, third, first, second):
        run.record([sequence], {("z", 0)})
    assert layers_run == [3] * 4


def test_a_grid_runs_each_prompt_unedited_once(tiny_folder, mixed, layers_run):
    model = cc.load_model(tiny_folder("gpt2"), device="cpu")
    layers_run.clear()
    cc.ablation_grid(model, mixed, "L1H1")
    sequences = [tokens for bos in (True, False) for tokens in model.tokeniser.prompts(mixed.with_bos(bos))]
    sequences += [tokens for bos in (True, False) for tokens in model.tokeniser.corrupted(mixed.with_bos(bos))]
    prefixes = {tokens[:end] for tokens in sequences for end in range(1, len(tokens) + 1)}
    assert 0 < sum(layers_run) <= len(prefixes) * model.n_layers


@pytest.mark.parametrize("run", ["packed", "hooked"])
def test_a_pool_is_averaged_once_however_it_is_asked_for(tiny_folder, tiny, run, monkeypatch):
    rows = [
        {"prompt": f"{name} {rest}", "corrupted": f"Tom {rest}", "correct": "she", "incorrect": "he"}
        for name in ("Ann", "Mary")
        for rest in ("saw", "saw Tom", "saw the dog", "saw the dog so")
    ]
    prompts, edits = cc.load_prompts(rows), [cc.ablate(heads, "mean") for heads in ("L1H1", "L0H2 L1H0", "L0H3")]
    expected = [cc.logit_diff(tiny, prompts, edit) for edit in edits]

    model = cc.load_model(tiny_folder("gpt2"), device="cpu", run=run)
    monkeypatch.setitem(schedule._PIECE, "cpu", 50)  # So that pools straddle pieces.
    with mock.patch.object(means, "_averaged", wraps=means._averaged) as averaged:
        for edit, values in zip(edits, expected, strict=True):
            assert_close(cc.logit_diff(model, prompts, edit), values, 1e-5)
    done = [(pool, site) for (_, pools, sites), _ in averaged.call_args_list for pool in pools for site in sites]
    assert averaged.call_count > len(edits)
    assert len(done) == len(set(done))


@pytest.mark.parametrize("during", ["the pass", "making room"])
def test_an_interruption_leaves_nothing_half_known(tiny, during):
    run, sequences, site = with_room_for(tiny, 8), [(1, 2, 3, 4)], ("z", 2)
    for filling in [(5, 6, 7, 8), (6, 7, 8, 9)]:
        run.record([filling], {site})
    interrupt = mock.MagicMock(side_effect=KeyboardInterrupt, **{"__next__.side_effect": KeyboardInterrupt})
    target = (Layer, "neurons") if during == "the pass" else (run.memory, "_serials")
    with mock.patch.object(*target, interrupt), pytest.raises(KeyboardInterrupt):
        run.record(sequences, {site})
    for some in (sequences, [(6, 7, 8, 9)]):
        torch.testing.assert_close(*(each.record(some, {site}).values[site] for each in (run, tiny._runs.packed)))


def test_threads_do_not_take_each_others_places(tiny):
    run, site = with_room_for(tiny, 8), ("z", 2)
    sequences = [(first, 2, 3, 4) for first in range(1, 41)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda tokens: run.record([tokens], {site}).values[site], sequences))
    torch.testing.assert_close(torch.cat(found, 1), tiny._runs.packed.record(sequences, {site}).values[site])


def test_the_hooked_run_does_not_repeat_the_very_same_pass(tiny_folder, mixed, monkeypatch):
    def effects(model, direction):
        return cc.patch_effect(model, mixed, cc.patch("L1H1", direction)).values.tolist()

    alone, model = (cc.load_model(tiny_folder("gpt2"), device="cpu", run="hooked") for _ in range(2))
    expected = effects(alone, "corrupt")
    effects(model, "restore")
    monkeypatch.setattr(HookedRun, "_record", None)
    assert effects(model, "corrupt") == expected


def test_memory_first_used_in_inference_mode_serves_outside_it(tiny_folder, tiny, mixed):
    model = cc.load_model(tiny_folder("gpt2"), device="cpu")
    with torch.inference_mode():
        cc.logit_diff(model, mixed.take([0]))
    assert_close(cc.logit_diff(model, mixed), cc.logit_diff(tiny, mixed), 1e-5)


def test_what_was_measured_before_moves_an_estimate_by_less_than_the_rounding_allowance(gpt2):
    prompts, edit = prompt_set("ioi").sample(12, seed=5), cc.ablate("L5H5 L9H9", "mean")
    found = []
    for before in (None, prompts.take([0, 7]), prompt_set("ioi").sample(40, seed=6)):
        gpt2._schedulers.clear()
        gpt2.store._memory.clear()
        if before:
            cc.ablation_effect(gpt2, before, "L2H2", "corrupt")
        found.append(cc.logit_diff(gpt2, prompts, edit).mean())
    assert np.ptp(found) < gpt2.rounding


def test_a_set_that_is_too_large_to_keep_pushes_nothing_out(tiny_folder, mixed, layers_run, monkeypatch):
    model = cc.load_model(tiny_folder("gpt2"), device="cpu")
    monkeypatch.setattr(memory, "_MOST_ROWS", 2 * max(map(len, model.tokeniser.prompts(mixed))))
    monkeypatch.setattr(devices, "_CPU_ROWS", 1)  # So that each batch alone would fit.
    cc.activations(model, mixed.take([0]), "L2RESID", at="last")
    cc.logit_diff(model, mixed)
    layers_run.clear()
    cc.activations(model, mixed.take([0]), "L1RESID", at="last")
    assert not layers_run


@pytest.mark.parametrize(
    ("edit", "own", "donors"),
    [
        (cc.only("L1H1", "corrupt"), 1, 3),
        (cc.ablate("L0H1", "corrupt"), 1, 1),
        (cc.ablate("L1RESID", "corrupt"), 1, 1),
        (cc.only("L0H1->L2H0.v L2H0->logits", "corrupt"), 0, 3),
    ],
    ids=str,
)
def test_a_row_that_is_not_kept_stops_once_all_is_read(tiny_folder, layers_run, monkeypatch, edit, own, donors):
    """Prompt and twin share two rows, whose keys every layer reads, and each has three more."""
    monkeypatch.setattr(memory, "_MOST_ROWS", 0)
    model = cc.load_model(tiny_folder("gpt2"), device="cpu")
    row = {"prompt": "Ann saw the dog", "corrupted": "Ann Tom the dog", "correct": "she", "incorrect": "he"}
    layers_run.clear()
    cc.logit_diff(model, cc.load_prompts([row]), edit)
    assert sum(layers_run) == 2 * 3 + 3 * own + 3 * donors


FROM_DONORS = [
    cc.only("L1H1", "resample"),
    cc.ablate("L0H1 L2MLP", "corrupt"),
    cc.ablate("L1H0", "mean", at="last"),
    cc.ablate("L0RESID", "corrupt", at="object"),
    cc.ablate(cc.Direction("L0MLP L2RESID", np.arange(32.0)), "corrupt", at="last"),
    cc.patch("L0H0.pattern L2H1.pattern", at="last"),
    cc.patch("L0H2", to="L2H1.k"),
    cc.patch("L1H3.v"),
]


@pytest.fixture(scope="module")
def on_both_runs(tiny_folder):
    return [cc.load_model(tiny_folder("gpt2"), device="cpu", run=run) for run in ("packed", "hooked")]


@given(
    history=st.lists(
        st.tuples(st.sampled_from(FROM_DONORS), st.sets(st.integers(0, 9), min_size=4)), min_size=1, max_size=4
    ),
    rows=st.sampled_from([0, 1000]),
    bos=st.booleans(),
    is_sparse=st.booleans(),
)
def test_what_a_row_was_not_run_for_is_never_read(on_both_runs, mixed, history, rows, bos, is_sparse):
    model, hooked = on_both_runs
    model._schedulers.clear()
    model.store._memory.clear()
    with (
        mock.patch.object(PackedRun, "remembering", return_value=with_room_for(model, rows)),
        mock.patch.object(Attention, "_is_sparse", is_sparse),
    ):
        for edit, chosen in history:
            prompts = cc.drop_unpatchable(model, mixed.with_bos(bos)).take(sorted(chosen))
            assert_close(cc.logit_diff(model, prompts, edit), cc.logit_diff(hooked, prompts, edit))
