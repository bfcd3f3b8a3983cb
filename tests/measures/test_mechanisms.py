"""Paths, the linear screen, and attribution by source, against plain hooks."""

import numpy as np
import pytest
import torch
from helpers import assert_close
from oracle import Oracle, name, setting

import circuitcheck as cc


def sent(oracle, row, layer, head):
    """How the head's output differs between the clean and the corrupted prompt."""
    clean, corrupted = (oracle.cache(text)[name("z", layer)][0, :, head] for text in (row.text, row.corrupted))
    return (clean - corrupted) @ oracle.bridge.W_O[layer, head].detach()


def test_path_to_the_logits(pair, mixed):
    model, oracle = pair
    some = mixed.take([1, 4, 9])

    def effect(row, layer, head):
        change = sent(oracle, row, layer, head)
        hooks = [("blocks.2.hook_resid_post", lambda resid, hook: resid + change)]
        return oracle.logit_diff(row, hooks, corrupted=True) - oracle.logit_diff(row, corrupted=True)

    expected = [[[effect(row, layer, head) for head in range(4)] for layer in range(3)] for row in some]
    assert_close(cc.patch_heads(model, some, to="logits"), expected)


@pytest.mark.parametrize("kind", ["gpt2", "neox"])
def test_paths_into_queries_keys_and_values(tiny_folder, mixed, kind):
    model, oracle, some = cc.load_model(tiny_folder(kind)), Oracle(tiny_folder(kind)), mixed.take([2, 7])
    oracle.bridge.set_use_split_qkv_input(True)

    def effect(row, sender, receivers):
        change = sent(oracle, row, 0, sender)
        hooks = [
            (
                f"blocks.{layer}.hook_{into}_input",
                lambda x, hook, head=head: x + change[:, None] * (torch.arange(4) == head)[:, None],
            )
            for layer, into, head in receivers
        ]
        return oracle.logit_diff(row, hooks, corrupted=True) - oracle.logit_diff(row, corrupted=True)

    for into in "qkv":
        expected = [[[effect(row, 1, [(layer, into, head)]) for head in range(4)] for layer in (1, 2)] for row in some]
        assert_close(cc.patch_receivers(model, some, "L0H1", into), expected)
    several = "L1H0.q L1H2.v L2H3.k L2H1.q"
    expected = [[[effect(row, head, cc.parse_parts(several)) for head in range(4)]] for row in some]
    assert_close(cc.patch_heads(model, some, to=several), expected)


def test_a_path_needs_a_later_receiver(tiny, mixed):
    with pytest.raises(cc.CircuitcheckError, match="no path leads from L1H0 to L1H2"):
        cc.patch_effect(tiny, mixed, cc.patch("L1H0", to="L1H2.q"))


@pytest.mark.parametrize(("units", "part"), [("heads", "L1H2"), ("neurons", "L0N5"), ("neurons", "L2N11")])
def test_screen_is_the_derivative_of_the_exact_patch(pair, mixed, units, part):
    model, oracle = pair

    def slope(row, step=0.02):
        clean, corrupted = oracle.cache(row.text), oracle.cache(row.corrupted)
        ends = [
            setting(cc.parse_parts(part), lambda hook, t=t: torch.lerp(corrupted[hook][0], clean[hook][0], t))
            for t in (step, -step)
        ]
        up, down = (oracle.logit_diff(row, hooks, corrupted=True) for hooks in ends)
        return (up - down) / (2 * step)

    assert_close(cc.screen(model, mixed, units)[part], list(map(slope, mixed)), 5e-4)


def test_attribution_by_source(tiny, tiny_oracle, mixed):
    bridge, expected = tiny_oracle.bridge, []
    for row in mixed:
        cache, at, (right, wrong) = (
            tiny_oracle.cache(row.text),
            tiny_oracle.position(row, "subject"),
            tiny_oracle.answers(row),
        )
        logits = (
            cache[name("v", 1)][0, at, 3] @ bridge.W_O[1, 3] @ bridge.W_U / cache["ln_final.hook_scale"][0, -1]
        ).detach()
        weight, own = cache["blocks.1.attn.hook_pattern"][0, 3, -1, at], tiny_oracle.tokens(row.text)[0, at]
        expected.append([[float(x * w) for x in (logits[right] - logits[wrong], logits[own])] for w in (weight, 1)])
    ways = (cc.source_attribution, cc.ov_effect)
    ours = [[way(tiny, mixed, "L1H3", "subject", toward=toward) for toward in ("answer", "source")] for way in ways]
    assert_close(np.moveaxis(np.array(ours), -1, 0), expected)


def test_sources_add_up_to_the_heads_attribution(pair, mixed):
    model, short = pair[0], mixed.take([0, 1])
    total = cc.source_attribution(model, short, "L2H1", "first subject subject+1 object")
    assert_close(total, cc.head_attribution(model, short)["L2H1"], 1e-5)
