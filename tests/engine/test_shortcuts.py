"""What the packed run leaves out changes no value, and is really left out."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import circuitcheck as cc
from circuitcheck.engine import edited, onednn, readings
from circuitcheck.engine.packed import forward
from circuitcheck.engine.packed.pairs import Pairs
from circuitcheck.engine.packed.tiles import Tiles
from circuitcheck.engine.packed.tree import Tree, elsewhere
from circuitcheck.measures.predictions import measure_each

HEADS = [f"L{layer}H{head}" for layer in range(3) for head in range(4)]
SOME_HEADS = st.lists(st.sampled_from(HEADS), min_size=1, max_size=5, unique=True)
OTHER_EDITS = [
    cc.ablate("L1H1.k L2H0.q"),
    cc.ablate("L0H2.v", "corrupt"),
    cc.ablate("L1RESID", "corrupt", at="object"),
    cc.ablate("L2MLP L1N3"),
    cc.patch("L1H0.pattern L2H3.pattern", "corrupt"),
    cc.patch("L0H1 L1H2", "corrupt", at="last"),
]


@pytest.fixture(scope="module", params=["gpt2", "neox", "qwen2", "gemma2", "gemma3"])
def both_runs(request, tiny_folder):
    return [cc.load_model(tiny_folder(request.param), device="cpu", run=run) for run in ("packed", "hooked")]


@pytest.fixture
def fresh(tiny_folder):
    return cc.load_model(tiny_folder("gpt2"), device="cpu")


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


@settings(max_examples=40)
@given(
    circuits=st.lists(SOME_HEADS, min_size=1, max_size=3),
    role=st.sampled_from([None, None, "object", "last"]),
    method=st.sampled_from(["zero", "mean", "corrupt"]),
    build=st.sampled_from([cc.only, cc.only, cc.ablate]),
    other=st.none() | st.sampled_from(OTHER_EDITS),
    other_first=st.booleans(),
)
def test_heads_that_are_not_run_had_no_say(both_runs, mixed, circuits, role, method, build, other, other_first):
    edits = [build(cc.Circuit(heads, role), method) for heads in circuits]
    if other:
        edits = [other + edit if other_first else edit + other for edit in edits]
    assert_close(*(measure_each(model, mixed, "logit", edits) for model in both_runs))


@pytest.mark.parametrize(
    ("edit", "heads"),
    [
        (cc.only("L1H2", "zero"), [[], [2], []]),
        (cc.only("L0H0 L0H1 L0H3 L2H1", "zero"), [[0, 1, 2, 3], [], [1]]),
        (cc.ablate("L1H2", "corrupt"), [[], [0, 1, 2, 3]]),
        (cc.ablate("L1H2 L1H0.q", "corrupt"), [[0, 1, 2, 3], [0, 1, 2, 3]]),
    ],
)
def test_only_heads_with_a_say_are_run(fresh, mixed, monkeypatch, edit, heads):
    calls = calls_of(monkeypatch, forward, "_heads")
    cc.logit_diff(fresh, mixed, edit)
    assert [list(call[3]) for call in calls[-len(heads) :]] == heads


def test_after_the_last_head_with_a_say_only_last_tokens_go_on(fresh, mixed, monkeypatch):
    calls = calls_of(monkeypatch, forward, "_heads")
    cc.logit_diff(fresh, mixed, cc.only("L0H1", "zero"))
    first, *later = (call[4].shape[1] for call in calls)
    assert first > len(mixed)
    assert later == [len(mixed)] * 2


def test_other_answers_need_no_other_pass_but_get_their_own_attribution(fresh, tiny, mixed, monkeypatch):
    shuffled = mixed.shuffled_labels()
    expected = [cc.logit_diff(tiny, shuffled), cc.head_attribution(tiny, shuffled)]
    own = cc.head_attribution(fresh, mixed)
    calls = calls_of(monkeypatch, readings, "survey")
    assert_close(cc.logit_diff(fresh, shuffled), expected[0])
    assert not calls
    assert_close(cc.head_attribution(fresh, shuffled), expected[1])
    assert abs(own.values - expected[1].values).max() > 0.01


def test_directions_at_one_site_share_their_rivals(fresh, mixed, monkeypatch):
    first, second = (cc.Direction("L1RESID", torch.arange(32.0) ** power) for power in (1, 2))
    null = cc.chance(fresh, mixed, first, sets=20).null
    calls = calls_of(monkeypatch, edited, "edited_states")
    assert_close(cc.chance(fresh, mixed, second, sets=20).null, null)
    assert [len(job.variants) for _, _, job, _ in calls] == [1]


@given(
    prompts=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=24), min_size=1, max_size=5),
    skipped=st.integers(0, 30),
    window=st.sampled_from([None, 1, 3]),
    variants=st.tuples(*[st.sampled_from([1, 3])] * 3),
    scale=st.sampled_from([0.5, 300]),
)
def test_pairs_and_tiles_attend_as_the_definition_does(tiny, prompts, skipped, window, variants, scale):
    """The larger scale overflows a softmax that does not subtract the maximum."""
    tree, before = Tree(), [elsewhere(row) for row in range(skipped)]
    paths = [tree.add(tokens, after=before) for tokens in prompts]
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(count, len(tree), 8, generator=generator, dtype=torch.float64) for count in variants)
    earlier = tuple(torch.randn(2, 1, skipped, 8, generator=generator, dtype=torch.float64))

    expected = q.new_zeros(max(variants), len(tree), 2, 4)
    for path in paths:
        for at in range(skipped, len(path)):
            keys, values = (
                torch.cat([old.expand(len(new), -1, -1), new[:, path[skipped : at + 1]]], 1).unflatten(-1, (2, 4))
                for old, new in zip(earlier, (k, v), strict=True)
            )
            seen = slice(-window if window else None, None)
            pattern = (scale * (q[:, path[at], None].unflatten(-1, (2, 4)) * keys[:, seen]).sum(-1)).softmax(1)
            expected[:, path[at]] = (pattern[..., None] * values[:, seen]).sum(1)

    layer, visible = (
        SimpleNamespace(d_head=4, score_scale=scale, score_cap=None),
        tree.visible(range(len(tree)), window),
    )
    for way in (Pairs(visible), Tiles.of(tiny.anatomy, visible, max(tree.positions))):
        torch.testing.assert_close(way.attend(layer, q, k, v, earlier if skipped else None), expected.flatten(2))


def test_torchs_notice_about_sparse_tensors_does_not_reach_the_user():
    """It is given once in a process."""
    code = (
        "import torch, warnings; from circuitcheck.engine.packed import pairs, tree; warnings.simplefilter('error'); "
        "rows = tree.Tree(); rows.add([1]); pairs.Pairs(rows.visible([0], None))._layout(1, 1, 1, 0, torch.ones(1))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""


@pytest.mark.skipif(sys.platform != "linux" or not onednn.leads(), reason="oneDNN does not serve here")
def test_memory_does_not_grow_with_the_number_of_batch_sizes():
    code = """
import psutil, torch
from circuitcheck.engine.onednn import lay_out
from circuitcheck.engine.products import product
x, weight = torch.ones(900, 768), torch.ones(256, 768)
laid_out, sizes = lay_out(weight), []
for rows in range(900, 0, -1):
    product(x[:rows], weight, None, laid_out)
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[-1] - sizes[200])
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 50e6
