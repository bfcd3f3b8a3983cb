"""A stored value is reused only when nothing that determines it has changed."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_close
from safetensors.torch import load_file, save_file

import circuitcheck as cc
from circuitcheck.engine import edited, schedule
from circuitcheck.engine import resident as resident_module
from circuitcheck.engine.devices import matmul_precision
from circuitcheck.engine.store import Store, digest

EDIT = cc.ablate("L1H1")


@pytest.fixture
def load(tiny_folder, tmp_path, mixed):
    """Loads a private copy of the model, whose cache already holds one measurement."""
    shutil.copytree(tiny_folder("gpt2"), tmp_path / "model")

    def load(**options):
        return cc.load_model(tmp_path / "model", **{"device": "cpu", "cache": tmp_path / "cache", **options})

    load.first = cc.logit_diff(load(), mixed, EDIT).values
    return load


def test_an_unchanged_request_is_read_from_disk(load, mixed, monkeypatch):
    model = load()
    monkeypatch.delattr(edited, "edited_states")
    assert np.array_equal(cc.logit_diff(model, mixed, EDIT), load.first)
    assert model.store.counts == {"reused": 1}


@pytest.mark.parametrize(
    "changed",
    [
        lambda m, p: cc.logit_diff(m, p.map(lambda row: replace(row, text=row.text + " so")), EDIT),
        lambda m, p: cc.logit_diff(m, p.map(lambda row: replace(row, correct=(" dog",))), EDIT),
        lambda m, p: cc.logit_diff(m, p.with_bos(False), EDIT),
        lambda m, p: cc.logit_diff(m, p, cc.ablate("L1H2")),
        lambda m, p: cc.logit_diff(m, p, cc.ablate("L1H1", "mean")),
        lambda m, p: cc.logit_diff(m, p, cc.ablate("L1H1", at="subject")),
        lambda m, p: cc.logit_diff(m, p, cc.patch("L1H1")),
        lambda m, p: cc.prob_diff(m, p, EDIT),
    ],
    ids=["tokens", "answers", "bos", "head", "method", "position", "patch", "metric"],
)
def test_another_request_is_computed(load, mixed, changed):
    model = load()
    assert not np.allclose(changed(model, mixed), load.first)
    assert model.store.counts == {"computed": 1}


def test_the_reference_and_the_seed_are_part_of_the_key(tiny, mixed):
    mixed = mixed.map(lambda row: replace(row, text=row.text + " so", corrupted=row.corrupted + " left"))
    edits = [
        cc.ablate("L1H1", method, **options)
        for method in ("mean", "resample")
        for options in ({}, {"reference": mixed.take([0, 9])})
    ]
    values = [tuple(cc.logit_diff(tiny, mixed, edit)) for edit in [*edits, cc.ablate("L1H1", "resample", seed=1)]]
    assert len(set(values)) == 5


@pytest.mark.parametrize("change", ["dtype", "library", "engine", "config", "weights"])
def test_another_setting_is_computed(load, mixed, tmp_path, monkeypatch, change):
    if change == "library":
        monkeypatch.setattr("circuitcheck.core.versions.version", lambda library: "99")
    elif change == "engine":
        copy = shutil.copytree(cc.engine.__path__[0], tmp_path / "engine")
        (copy / "packed/forward.py").write_text((copy / "packed/forward.py").read_text() + "# edited\n")
        monkeypatch.setattr(resident_module, "__file__", str(copy / "resident.py"))
        monkeypatch.setattr(resident_module, "_engine_code", resident_module._engine_code.__wrapped__)
    elif change == "config":
        config = tmp_path / "model/config.json"
        config.write_text(config.read_text().replace("gelu_new", "relu"))
    elif change == "weights":
        weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model/model.safetensors").items()}
        weights["transformer.h.2.mlp.c_proj.weight"][3, 3] += 1
        save_file(weights, tmp_path / "model/model.safetensors", {"format": "pt"})
    model = load(precision="float64" if change == "dtype" else "float32")
    values = cc.logit_diff(model, mixed, EDIT)
    assert model.store.counts == {"computed": 1}
    assert np.allclose(values, load.first, atol=1e-4) == (change not in ("config", "weights"))


def test_the_device_type_is_part_of_the_key(load, monkeypatch):
    model = load()
    resident = model._resident()
    on_cpu = resident.profile.identity
    monkeypatch.setattr(resident_module, "Runs", lambda *args: resident.runs)
    monkeypatch.setattr(type(model.anatomy), "device", torch.device("cuda"))
    resident.examine()
    assert resident.profile.identity != on_cpu


@pytest.mark.parametrize("options", [{"run": "hooked"}, {"value_biases": "raw"}], ids=str)
def test_the_run_and_the_convention_are_part_of_the_key(load, mixed, options):
    model = load(**options)
    cc.logit_diff(model, mixed, EDIT)
    assert model.store.counts == {"computed": 1}


def test_weights_edited_in_memory_give_fresh_values(load, mixed):
    model = load()
    cc.logit_diff(model, mixed)
    output = model.bridge.blocks[1].attn.o.original_component.weight
    cc.logit_diff(model, mixed)
    output.data[8:16] = 0
    assert_close(cc.logit_diff(model, mixed), load.first, 1e-5)


@pytest.mark.parametrize("run", ["packed", "hooked"])
def test_an_edit_to_weights_that_transformerlens_split_is_seen_too(load, mixed, run):
    model = load(run=run, value_biases="raw")
    values, ablated = model.bridge.blocks[1].attn.v.original_component, cc.logit_diff(model, mixed, EDIT)
    cc.logit_diff(model, mixed)
    values.weight.data[8:16], values.bias.data[8:16] = 0, 0
    assert_close(cc.logit_diff(model, mixed), ablated, 1e-5)


def test_a_hook_left_on_the_bridge_is_refused(load, mixed):
    model = load()
    model.bridge.add_hook("blocks.0.attn.hook_z", lambda z, hook: z * 0)
    with pytest.raises(cc.ModelError, match="would be ignored"):
        cc.logit_diff(model, mixed)


def test_users_functions_are_never_stored(load, mixed):
    model, scale = load(), [1]
    own = cc.hook("blocks.0.hook_mlp_out", lambda out, hook: out * scale[0])

    def both():
        return [
            cc.logit_diff(model, mixed, own).mean(),
            cc.measure(model, mixed, lambda logits, _: logits[scale[0]]).mean(),
        ]

    before, scale[0] = both(), 2
    assert not np.isclose(before, both()).any()


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "pickle", "misplaced"])
def test_a_damaged_entry_is_recomputed(load, mixed, tmp_path, damage):
    (entry,) = (tmp_path / "cache").iterdir()
    content = bytearray(entry.read_bytes())
    content[content.index(b"\x93NUMPY") + 140] ^= 0x40
    if damage in ("pickle", "misplaced"):
        np.savez(
            entry, **({entry.stem: np.array([print], object)} if damage == "pickle" else {"other": np.zeros((10, 1))})
        )
    else:
        entry.write_bytes({"empty": b"", "cut": content[:100], "flipped": content}[damage])
    for expected in ("computed", "reused"):
        model = load()
        assert np.array_equal(cc.logit_diff(model, mixed, EDIT), load.first)
        assert model.store.counts == {expected: 1}


def test_an_interrupted_sweep_resumes(load, mixed, monkeypatch):
    monkeypatch.setitem(schedule._PIECE, "cpu", 300)
    real, calls = edited.edited_states, []

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(edited, "edited_states", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cc.patch_heads(load(), mixed)
    model = load()
    assert_close(cc.patch_heads(model, mixed), cc.patch_heads(load(cache=None), mixed), 1e-6)
    assert model.store.counts["reused"] == 2


def test_a_hook_that_edits_in_place_leaves_the_shared_pass_alone(load, mixed):
    model, edit = load(cache=None), cc.patch("L1RESID") + cc.hook("blocks.1.hook_resid_pre", lambda x, hook: x.mul_(2))
    assert cc.logit_diff(model, mixed, edit).values.tolist() == cc.logit_diff(model, mixed, edit).values.tolist()


def test_one_run_serves_every_metric(load, mixed, monkeypatch):
    model = load(cache=None)
    cc.logit_diff(model, mixed), cc.logit_diff(model, mixed, EDIT)
    monkeypatch.delattr(cc.engine.packed.run, "forward")
    others = [
        cc.head_attribution(model, mixed),
        cc.attention(model, mixed, to="object"),
        cc.prob_diff(model, mixed, EDIT),
    ]
    assert [len(each) for each in others] == [10] * 3


def test_writers_that_race_leave_one_whole_entry(tmp_path):
    values = np.arange(200_000.0)
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda _: Store(tmp_path, 100).get("key", values.copy), range(24)))
    assert all(np.array_equal(each, values) for each in found)
    assert [path.name for path in tmp_path.iterdir()] == ["key.npz"]


def test_the_entries_used_longest_ago_are_evicted_and_nothing_else(tmp_path):
    keys, values = [digest(number) for number in range(30)], np.zeros(1100)  # Under 10 kB each.
    np.savez(tmp_path / "mine.npz", np.zeros(50_000))
    for age, key in enumerate(keys):
        store = Store(tmp_path, 0.1)
        store.get(key, values.copy)
        os.utime(tmp_path / f"{key}.npz", (age, age))
        Store(tmp_path, 0.1).get(keys[0], pytest.fail)
        assert sum(path.stat().st_size for path in tmp_path.iterdir() if path.stem != "mine") <= 100_000
    left = {path.stem for path in tmp_path.iterdir()}
    assert left >= {"mine", keys[0], *keys[-8:]}
    assert left.isdisjoint(keys[1:20])


def test_one_long_run_stays_under_the_limit_too(tmp_path):
    store = Store(tmp_path, 0.1)
    for number in range(200):
        store.get(digest(number), np.zeros(number * 7 % 900).copy)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 100_000
    assert len(store.get(digest("too large"), np.zeros(20_000).copy)) == 20_000
    assert len(list(tmp_path.iterdir())) > 10


@pytest.fixture
def set_precision(request):
    def set_precision(backend, precision):
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = precision

    return set_precision


def test_a_lower_precision_set_by_other_code_does_not_leak_in(load, mixed, set_precision):
    model, backend = load(cache=None), torch.backends.mkldnn.matmul
    set_precision(backend, "bf16")
    with torch.autocast("cpu", torch.bfloat16):
        assert np.array_equal(cc.logit_diff(model, mixed, EDIT), load.first)
        assert all(cc.measure(model, mixed, lambda logits, _: backend.fp32_precision == "ieee"))
    assert backend.fp32_precision == "bf16"


@pytest.mark.parametrize(("outside", "asked", "inside"), [("tf32", "float32", "ieee"), ("ieee", "tf32", "tf32")])
def test_tf32_is_on_only_when_it_is_asked_for(set_precision, outside, asked, inside):
    set_precision(torch.backends.cuda.matmul, outside)
    with matmul_precision(torch.device("cuda"), asked):
        assert torch.backends.cuda.matmul.fp32_precision == inside
    assert torch.backends.cuda.matmul.fp32_precision == outside
