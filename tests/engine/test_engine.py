"""The engine against plain hooks, on tiny random models of each architecture."""

from unittest import mock

import numpy as np
import pytest
import torch
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from oracle import name, setting

import circuitcheck as cc
from circuitcheck.measures.predictions import measure_each

PARTS = ["L0H1", "L1H0 L1H3 L2H2", "L2H1", "L0MLP", "L2MLP", "L0H2 L1MLP L1N7 L1N9 L2N3", "L1H1.q L2H0.q"]


@pytest.mark.parametrize("bos", [True, False])
def test_predictions(pair, mixed, bos):
    model, oracle = pair
    prompts, logits = mixed.with_bos(bos), [oracle.logits(row.text, bos=bos) for row in mixed]
    right, wrong = np.array([oracle.answers(row) for row in mixed]).T
    probabilities = torch.stack(logits).softmax(-1)
    assert_close(cc.logit_diff(model, prompts), [oracle.logit_diff(row, bos=bos) for row in mixed])
    assert_close(cc.prob_diff(model, prompts), probabilities[range(10), right] - probabilities[range(10), wrong], 1e-6)
    assert list(cc.top_token(model, prompts)) == [oracle.bridge.tokenizer.decode(each.argmax()) for each in logits]


def test_accuracy_asks_for_the_top_token_of_the_whole_vocabulary(pair, mixed):
    model, oracle = pair
    ranked = [oracle.logits(row.text).argsort(descending=True).tolist() for row in mixed]
    rows = [
        {"prompt": row.text, "correct_idx": order[index % 2], "incorrect_idx": order[-1]}
        for index, (row, order) in enumerate(zip(mixed, ranked, strict=True))
    ]
    assert list(cc.accuracy(model, cc.load_prompts(rows))) == [True, False] * 5


@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.parametrize("at", [None, "object"])
def test_zero_ablation(pair, mixed, parts, at):
    model, oracle = pair
    expected = [
        oracle.logit_diff(
            row, setting(cc.parse_parts(parts), lambda _: 0, oracle.position(row, at) if at else slice(None))
        )
        for row in mixed
    ]
    assert_close(cc.logit_diff(model, mixed, cc.ablate(parts, at=at)), expected)


def test_head_sweep(pair, mixed):
    model, oracle = pair
    some, expected = mixed.take([0, 2, 5, 8]), np.zeros((4, 3, 4))
    for index, row in enumerate(some):
        clean, base = oracle.cache(row.text), oracle.logit_diff(row, corrupted=True)
        for layer, head in np.ndindex(3, 4):
            hooks = setting([(layer, "z", head)], lambda hook, clean=clean: clean[hook][0])
            expected[index, layer, head] = oracle.logit_diff(row, hooks, corrupted=True) - base
    assert_close(cc.patch_heads(model, some), expected)


@pytest.mark.parametrize("at", ["subject", "last"])
def test_corrupting_patches_of_mlps_at_a_role(pair, mixed, at):
    model, oracle = pair

    def effect(row, layer):
        donor, position = oracle.cache(row.corrupted), -1 if at == "last" else oracle.position(row, at)
        hooks = setting([(layer, "mlp", 0)], lambda hook: donor[hook][0], position)
        return oracle.logit_diff(row) - oracle.logit_diff(row, hooks)

    expected = [[effect(row, layer) for layer in range(3)] for row in mixed]
    assert_close(cc.patch_mlps(model, mixed, direction="corrupt", at=at), expected)


def test_a_head_input_can_be_patched(tiny, tiny_oracle, mixed):
    def patched(row):
        clean = tiny_oracle.cache(row.text)
        hooks = setting([(1, "v", 2), (2, "k", 0)], lambda hook: clean[hook][0], tiny_oracle.position(row, "subject"))
        return tiny_oracle.logit_diff(row, hooks, corrupted=True)

    assert_close(cc.logit_diff(tiny, mixed, cc.patch("L1H2.v L2H0.k", at="subject")), list(map(patched, mixed)))


def test_attribution_and_attention(pair, mixed):
    model, oracle = pair
    assert_close(cc.head_attribution(model, mixed), [oracle.attribution(row) for row in mixed])
    patterns = [
        torch.stack([oracle.cache(row.text)[f"blocks.{i}.attn.hook_pattern"][0] for i in range(3)]) for row in mixed
    ]
    to_subject = np.array(
        [p[:, :, -1, oracle.position(row, "subject")] for p, row in zip(patterns, mixed, strict=True)]
    )
    assert_close(cc.attention(model, mixed, to="subject"), to_subject, 1e-5)
    assert_close(cc.attention(model, mixed, "L2H1 L0H3", to="subject"), to_subject[:, [2, 0], [1, 3]], 1e-5)
    assert_close(
        cc.attention(model, mixed, "L1H2", to="first last-1"), [p[1, 2, -1, [0, -2]].sum() for p in patterns], 1e-5
    )
    assert_close(cc.attention_map(model, mixed, "L1H2", 6)[1], patterns[6][1, 2], 1e-5)


def test_a_word_of_several_tokens_gets_their_summed_attention(tiny, tiny_oracle):
    prompts = cc.load_prompts([{"prompt": "Ann saw Zqx so", "correct": "he", "incorrect": "she", "who": "Zqx"}])
    pattern = tiny_oracle.cache(prompts[0].text)["blocks.1.attn.hook_pattern"][0, 0, -1]
    assert len(pattern) > 6
    assert_close(cc.attention(tiny, prompts, "L1H0", to="who"), [pattern[4:-1].sum()], 1e-5)


def test_answer_sets_sum_their_probability(tiny, tiny_oracle):
    prompts = cc.load_prompts(
        [
            {"prompt": "Ann saw", "correct": "he|Tom|dog", "incorrect": "she"},
            {"prompt": "Tom", "correct": "he", "incorrect": "she|so"},
        ]
    )
    sums = np.array(
        [
            [
                sum(tiny_oracle.logits(r.text).softmax(-1)[tiny_oracle.ids(a)[0]] for a in side)
                for side in (r.correct, r.incorrect)
            ]
            for r in prompts
        ]
    )
    assert_close(cc.prob_diff(tiny, prompts), sums[:, 0] - sums[:, 1], 1e-6)
    assert_close(cc.logit_diff(tiny, prompts), np.log(sums[:, 0] / sums[:, 1]))
    with pytest.raises(cc.PromptError, match="item 1: DLA needs single answers"):
        cc.head_attribution(tiny, prompts)


def test_own_hook_and_own_metric(pair, mixed):
    model, oracle = pair

    def silence(z, hook):
        return z * (torch.arange(4) != 2)[:, None]

    def entropy_less_correct(logits, prompt):
        return torch.special.entr(logits.softmax(-1)).sum() - logits.log_softmax(-1)[prompt.correct[0]]

    own = cc.hook(name("z", 1), silence)
    assert_close(cc.logit_diff(model, mixed, own), cc.logit_diff(model, mixed, cc.ablate("L1H2")))
    scores = [oracle.logits(row.text, [(name("z", 1), silence)]).log_softmax(-1) for row in mixed]
    expected = [-(s.exp() * s).sum() - s[oracle.answers(row)[0]] for s, row in zip(scores, mixed, strict=True)]
    for intervention in (own, cc.ablate("L1H2")):
        assert_close(cc.measure(model, mixed, entropy_less_correct, intervention), expected)


HEAD_SETS = st.lists(
    st.sampled_from([f"L{i}H{j}" for i in range(3) for j in range(2)] + ["L1MLP"]), min_size=1, max_size=4
)


@given(
    sets=st.lists(HEAD_SETS, min_size=1, max_size=7),
    rows=st.lists(st.integers(0, 9), min_size=1, max_size=12),
    budget=st.sampled_from([3, 40, 300, 1536]),
    build=st.sampled_from([cc.ablate, cc.patch, lambda parts: cc.patch(parts, "corrupt", at="object")]),
)
def test_order_length_mix_and_batch_size_change_nothing(tiny, mixed, sets, rows, budget, build):
    edits = [build(parts) for parts in sets]
    alone = [[cc.logit_diff(tiny, mixed.take([row]), edit)[0] for edit in edits] for row in rows]
    with mock.patch.object(tiny._schedulers["packed"], "rows", budget):
        together = measure_each(tiny, mixed.take(rows), "logit", edits)
    np.testing.assert_allclose(together, alone, atol=2e-5)


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_means_and_donors_ignore_the_order_of_prompts(tiny, mixed, method):
    edit = cc.ablate("L1H1 L0MLP", method)
    assert_close(cc.logit_diff(tiny, mixed.take(range(9, -1, -1)), edit)[::-1], cc.logit_diff(tiny, mixed, edit), 1e-6)


def test_many_pieces_and_long_prompts(tiny, tiny_oracle, monkeypatch):
    monkeypatch.setitem(cc.engine.schedule._PIECE, "cpu", 900)
    words = np.random.default_rng(0).choice(["Ann", "Tom", "saw", "dog"], (30, 90))
    prompts = cc.load_prompts(
        {"prompt": " ".join(w[: 3 * i + 2]), "correct": "he", "incorrect": "she"} for i, w in enumerate(words)
    )
    expected = [tiny_oracle.logit_diff(row, setting([(1, "z", 1)], lambda _: 0, -1)) for row in prompts]
    assert_close(cc.logit_diff(tiny, prompts, cc.ablate("L1H1", at="last")), expected)
    lengths = cc.measure(tiny, prompts, lambda logits, prompt: len(prompt.tokens))
    assert list(lengths) == [1 + len(tiny_oracle.ids(text)) for text in prompts.texts]


@pytest.mark.parametrize(
    ("parts", "message"),
    [("L3H0", "L3H0 does not exist.*layers 0 to 2"), ("L0H4", "heads 0 to 3"), ("L0N128", "neurons 0 to 127")],
)
def test_parts_beyond_the_model_are_refused(tiny, mixed, parts, message):
    with pytest.raises(cc.CircuitcheckError, match=message):
        cc.logit_diff(tiny, mixed, cc.ablate(parts))
