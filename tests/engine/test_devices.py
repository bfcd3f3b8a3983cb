"""Devices and memory. The tests marked `gpu` need CUDA and no download: `make test-gpu`."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ARCHITECTURES, assert_close

import circuitcheck as cc
from circuitcheck.engine import devices, edited, readings
from circuitcheck.engine.fills import Means
from circuitcheck.engine.means import pool_means
from circuitcheck.engine.packed.edge_gradients import edge_effects
from circuitcheck.engine.packed.edges import rewired_states
from circuitcheck.engine.run import Workspace
from circuitcheck.engine.scores import SCORES, objective
from circuitcheck.engine.store import Kept
from circuitcheck.engine.tensors import map_tensors, tensors_in
from circuitcheck.measures.queries import query

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    return pretend


def test_cuda_when_present_and_never_mps(gpus, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    gpus(0)
    assert devices.choose_device(None) == "cpu"
    with pytest.raises(cc.ModelError, match="sees 0 CUDA GPUs"):
        cc.load_model(device="cuda")
    gpus(1)
    assert devices.choose_device(None) == "cuda"


def test_workers_get_their_own_gpu_and_a_share_of_the_cores(gpus, monkeypatch):
    threads = []
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(devices.os, "process_cpu_count", lambda: 12)
    gpus(2)
    assert [devices.worker_device(None, worker, 3) for worker in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert threads == [4, 4, 4]


def test_batches_halve_until_they_fit(tiny_folder, tiny, mixed, monkeypatch):
    model, real, tried = cc.load_model(tiny_folder("gpt2"), device="cpu"), edited.edited_states, []
    expected = cc.patch_heads(tiny, mixed)

    def limited(space, cases, *args):
        tried.append((space.rows, len(cases)))
        if space.rows > limit:
            raise torch.OutOfMemoryError
        return real(space, cases, *args)

    monkeypatch.setattr(edited, "edited_states", limited)
    limit = tried_first = devices.batch_rows(model.anatomy) // 4
    assert_close(cc.patch_heads(model, mixed), expected, 1e-5)
    assert tried == [(tried_first * 4, 10), (tried_first * 2, 5), *[(tried_first, 2), (tried_first, 3)] * 2]
    model._schedulers["packed"].rows = None

    def runs_out_once(logits, prompt):
        if prompt.row is mixed[3] and tried:
            tried.clear()
            raise torch.OutOfMemoryError
        return mixed.rows.index(prompt.row)

    assert list(cc.measure(model, mixed, runs_out_once)) == list(range(10))
    limit = 0
    with pytest.raises(cc.ModelError, match="too little free memory"):
        cc.logit_diff(model, mixed, cc.ablate("L0H0"))


@pytest.mark.parametrize(
    "edit", [cc.patch("L0H1 L1MLP"), cc.ablate("L1H1", "mean"), cc.only({"last": "L2H0"}, "resample")], ids=str
)
def test_the_engine_never_reads_from_the_device(tiny, mixed, edit):
    """The meta device holds no data, so waiting for a value, or mixing in a host tensor, raises."""
    space = Workspace(map_tensors(tiny._runs.packed, lambda tensor: tensor.to("meta")), 64)
    asked = query(tiny, mixed, [edit] * 2)
    cases, job = asked.cases, asked.job
    means = pool_means(space, job.pools, job.sites("mean"), Kept(0))
    states = edited.edited_states(space, cases, job, means)
    assert {score(space.run.anatomy, states, cases).shape[:2] for score in SCORES.values()} == {(10, 2), (10, 1)}
    assert readings.survey(space, cases).written.shape == (10, 3, 4)


@pytest.mark.parametrize("way", [cc.only, cc.ablate])
def test_nor_do_its_passes_on_edges(tiny, mixed, way):
    space = Workspace(map_tensors(tiny._runs.packed, lambda tensor: tensor.to("meta")), 64)
    asked = query(tiny, mixed, [way(tiny.graph.edges(range(0, len(tiny.graph), step)), "corrupt") for step in (2, 9)])
    assert rewired_states(space, asked.cases, asked.job, Means()).shape == (10, 2, 32)
    metric = partial(objective, space.run.anatomy, "logit")
    assert edge_effects(space, asked.cases, asked.job, metric, [0, 0.5]).shape == (10, len(tiny.graph))


def test_half_precision_is_used_only_when_asked(tiny_folder, tiny, mixed):
    half = cc.load_model(tiny_folder("gpt2"), device="cpu", precision="bfloat16")
    edit = cc.ablate("L1H0", "mean")
    assert 1e-4 < abs(np.asarray(cc.logit_diff(half, mixed, edit) - cc.logit_diff(tiny, mixed, edit))).max() < 0.3
    assert cc.measure(half, mixed, lambda logits, prompt: logits[0] > 0).rounding.all()


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("kind", [*ARCHITECTURES, "qwen2", "gemma2", "gemma3", "bloom", "mixtral", "granite"])
def test_cuda_agrees_with_the_cpu(tiny_folder, mixed, kind):
    on_cpu, on_gpu = (cc.load_model(tiny_folder(kind), device=device) for device in ("cpu", "cuda"))
    assert all(tensor.is_cuda for tensor in tensors_in(on_gpu.anatomy))
    halve = cc.hook("blocks.0.hook_mlp_out", lambda x, hook: x / 2)
    for measure in [
        cc.logit_diff,
        cc.head_attribution,
        cc.patch_heads,
        cc.screen,
        cc.untrained_logit_diff,
        cc.logit_lens,
        lambda model, prompts: cc.trace(model, prompts.noised("subject"), "subject last", metric="kl"),
        lambda model, prompts: cc.patch_heads(model, prompts, site="pattern", at="last"),
        lambda model, prompts: cc.chance(model, prompts, cc.Direction("L1RESID", np.arange(32.0)), sets=9).null,
        lambda model, prompts: cc.log_prob(model, prompts.map(lambda row: replace(row, correct=(" at home",)))),
        lambda model, prompts: cc.attention(model, prompts, to="subject"),
        lambda model, prompts: cc.patch_receivers(model, prompts, "L0H0", "v"),
        lambda model, prompts: cc.source_attribution(model, prompts, "L1H0", "subject"),
        lambda model, prompts: cc.logit_diff(model, prompts, cc.ablate("L0H1 L1MLP", "mean")),
        lambda model, prompts: cc.logit_diff(model, prompts, cc.ablate("L0H1 L2H2", "resample", at="last")),
        lambda model, prompts: cc.logit_diff(model, prompts, cc.only({"last": "L2H2 m1", "subject": "L0H1"})),
        lambda model, prompts: cc.logit_diff(model, prompts, halve),
        lambda model, prompts: cc.logit_diff(model, prompts, cc.ablate("L1H1", "mean") + halve),
        lambda model, prompts: 100 * cc.prob_diff(model, prompts, cc.patch("L0H1", "corrupt") + cc.ablate("L1MLP")),
    ]:
        assert_close(measure(on_gpu, mixed), measure(on_cpu, mixed))
    if on_cpu.run == "packed":
        ours, theirs = (cc.score_edges(model, mixed) for model in (on_gpu, on_cpu))
        assert_close(ours.values, theirs.values)
        for way in (cc.only, cc.ablate):
            assert_close(*(cc.logit_diff(model, mixed, way(theirs.top(90), "mean")) for model in (on_gpu, on_cpu)))


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "tf32", "float64"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom"])
def test_on_cuda_each_precision_stays_within_its_allowance(tiny_folder, mixed, kind, precision):
    exact = cc.load_model(tiny_folder(kind), device="cpu", precision="float64")
    model = cc.load_model(tiny_folder(kind), device="cuda", precision=precision)
    for edit in (None, cc.ablate("L1H0", "mean"), cc.patch("L0H1 L1MLP")):
        found, expected = cc.logit_diff(model, mixed, edit), cc.logit_diff(exact, mixed, edit)
        assert (abs(found.values - expected.values) <= found.rounding + expected.rounding).all()
    assert np.isfinite(np.asarray(cc.screen(model, mixed))).all()


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_device_map_on_cuda_agrees_with_the_cpu(tiny_folder, mixed, kind):
    on_cpu, mapped = cc.load_model(tiny_folder(kind), device="cpu"), cc.load_model(tiny_folder(kind), device_map="auto")
    assert mapped.anatomy.device.type == "cuda"
    for measure in (cc.patch_heads, cc.head_attribution, cc.screen):
        assert_close(measure(mapped, mixed), measure(on_cpu, mixed))
