"""Answers of several tokens, log-probability and KL divergence, against plain hooks."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_close

import circuitcheck as cc
from circuitcheck.engine.packed import unedited

ROWS = [
    {
        "prompt": "Then Ann saw Tom",
        "corrupted": "Then Tom saw Ann",
        "correct": "at home",
        "incorrect": "at the old dog",
    },
    {
        "prompt": "Then Tom met Ann",
        "corrupted": "Then Ann met Tom",
        "correct": "so he left|so|and Ann",
        "incorrect": "because",
    },
]
PROMPTS = cc.load_prompts(row | {"who": "Ann"} for row in ROWS)
HEAD = (1, "z", 2)


def log_probability(plain, text, answer, hooks=lambda answer: ()):
    """One pass over the prompt and its whole answer."""
    tokens = plain.ids(answer)
    logs = plain.run(text + answer, hooks(answer)).logits[0, -len(tokens) - 1 : -1].log_softmax(-1)
    return float(logs[range(len(tokens)), tokens].sum())


def sides(plain, row, text=None, hooks=lambda answer: (), per_token=False):
    # " so" covers " so he left".
    sets = [[answer for answer in side if answer != " so he left"] for side in (row.correct, row.incorrect)]
    return [
        np.logaddexp.reduce(
            [
                log_probability(plain, text or row.text, each, hooks) / (len(plain.ids(each)) if per_token else 1)
                for each in side
            ]
        )
        for side in sets
    ]


def test_each_metric_sums_log_probabilities(both):
    model, plain = both
    right, wrong = np.array([sides(plain, row) for row in PROMPTS]).T
    assert_close(cc.log_prob(model, PROMPTS), right)
    assert_close(cc.logit_diff(model, PROMPTS), right - wrong)
    np.testing.assert_allclose(cc.prob_diff(model, PROMPTS), np.exp(right) - np.exp(wrong), rtol=5e-4)
    normalised = cc.logit_diff(model, cc.load_prompts(ROWS, per_token=True))
    assert_close(normalised, [np.subtract(*sides(plain, row, per_token=True)) for row in PROMPTS])
    assert normalised.label == "logit difference per token"


def zero_everywhere(plain, row, answer):
    return [plain.setting(HEAD, plain.constant(1))]


def zero_at_last(plain, row, answer):
    return [plain.setting(HEAD, plain.constant(1), len(plain.ids(row.text)))]


def from_the_twin(plain, row, answer):
    return [plain.setting(HEAD, plain.read(row.corrupted + answer, "z", 1))]


def mean_everywhere(plain, row, answer):
    """These two twins line up with both prompts. The answer's tokens get the last token's mean."""
    mean = sum(plain.read(each.corrupted, "z", 1) for each in PROMPTS) / 2
    return [plain.setting(HEAD, torch.cat([mean, mean[-1].expand(len(plain.ids(answer)), -1)]))]


def halve_at_last(z, hook, batch):
    z[batch.at("last")] *= 0.5


def halved_at_last(plain, row, answer):
    return [plain.setting((1, "mlp", 0), plain.read(row.text + answer, "mlp", 1) / 2, len(plain.ids(row.text)))]


@pytest.mark.parametrize(
    ("edit", "hooks"),
    [
        (cc.ablate("L1H2"), zero_everywhere),
        (cc.ablate("L1H2", at="last"), zero_at_last),
        (cc.ablate("L1H2", "corrupt"), from_the_twin),
        (cc.ablate("L1H2", "mean"), mean_everywhere),
        (cc.hook("blocks.1.hook_mlp_out", halve_at_last), halved_at_last),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_an_edit_goes_on_over_the_answer_unless_it_has_roles(both, edit, hooks):
    model, plain = both
    prompts = cc.load_prompts(ROWS)  # With no role, both twins line up with both prompts.
    expected = [np.subtract(*sides(plain, row, hooks=partial(hooks, plain, row))) for row in prompts]
    assert_close(cc.logit_diff(model, prompts, edit), expected)


def test_patching_everything_gives_the_other_runs_score(both):
    model, plain = both
    clean, corrupted = (
        [np.subtract(*sides(plain, row, getattr(row, text))) for row in PROMPTS] for text in ("text", "corrupted")
    )
    assert_close(cc.logit_diff(model, PROMPTS, cc.patch("L1RESID")), clean)
    assert_close(cc.logit_diff(model, PROMPTS, cc.patch("L1RESID", "corrupt")), corrupted)
    one_twin = PROMPTS.take([0])
    assert_close(cc.logit_diff(model, one_twin, cc.ablate("L1RESID", "resample")), corrupted[:1])
    last = model.n_layers - 1
    assert_close(
        cc.patch_effect(model, PROMPTS, cc.patch(f"L{last}MLP", to="logits")),
        cc.patch_effect(model, PROMPTS, cc.patch(f"L{last}MLP")),
    )


def test_outside_its_roles_a_lone_circuit_is_ablated_on_the_answer_too(both):
    model, plain = both
    others = [f"L{layer}H{head}" for layer in range(model.n_layers) for head in range(model.n_heads)]
    alone = cc.only({None: [head for head in others if head != "L1H2"], "last": "L1H2"}, "zero")

    def hooks(row, answer):
        last = len(plain.ids(row.text))
        return [plain.setting(HEAD, plain.constant(1), at) for at in (slice(last), slice(last + 1, None))]

    expected = [np.subtract(*sides(plain, row, hooks=partial(hooks, row))) for row in PROMPTS]
    assert_close(cc.logit_diff(model, PROMPTS, alone), expected)


def test_a_prompt_and_its_answers_share_their_rows(tiny_folder, monkeypatch):
    model, rows, real = cc.load_model(tiny_folder("gpt2"), device="cpu"), [], unedited.forward
    monkeypatch.setattr(
        unedited,
        "forward",
        lambda network, at, x, *args, **options: rows.append(x.shape[1]) or real(network, at, x, *args, **options),
    )
    cc.logit_diff(model, PROMPTS.take([0]))
    assert rows == [len(["BOS", "Then", "Ann", "saw", "Tom", "at", "the", "old"])]


def test_one_token_answers_score_the_same_beside_longer_ones(tiny, mixed):
    together = cc.PromptSet(mixed.rows + PROMPTS.rows, "together")
    for metric in ("logit", "probability"):
        assert_close(
            cc.measure(tiny, together, metric, cc.ablate("L1H1"))[:10],
            cc.measure(tiny, mixed, metric, cc.ablate("L1H1")),
            3e-6,
        )


def test_accuracy_is_greedy_decoding(gpt2):
    answers = ["States of America", "States of Europe", "Kingdom|States of", "States"]
    prompts = cc.load_prompts(
        {"prompt": "I pledge allegiance to the flag of the United", "correct": each} for each in answers
    )
    assert list(cc.accuracy(gpt2, prompts)) == [True, False, True, True]


def test_kl_is_from_the_clean_unedited_run(both, mixed):
    (model, plain), some = both, mixed.take([2, 5, 8])

    def divergence(row, text, hooks=()):
        intact, other = (
            output.logits[0, -1].double().log_softmax(-1) for output in (plain.run(row.text), plain.run(text, hooks))
        )
        return float(torch.nn.functional.kl_div(other, intact, reduction="sum", log_target=True))

    ablated = [divergence(row, row.text, [plain.setting((1, "mlp", 0), 0)]) for row in some]
    apart = np.array([divergence(row, row.corrupted) for row in some])
    assert_close(cc.measure(model, some, "kl", cc.ablate("L1MLP")), ablated, 2e-5)
    assert_close(cc.measure(model, some, "kl", corrupted=True), apart, 2e-5)
    for direction in ("restore", "corrupt"):  # Either way, an effect is positive toward the other run.
        assert_close(cc.patch_effect(model, some, cc.patch("L0RESID", direction), "kl"), apart, 2e-5)


def test_rounding_never_makes_a_divergence(gpt2, mixed):
    unchanged = cc.measure(gpt2, mixed.sampling("prompt"), "kl", cc.hook("blocks.0.hook_in", lambda x, hook: x))
    assert not cc.Evidence().above(unchanged, 0)


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (cc.head_attribution, "item 1: an answer is 4 tokens, and DLA needs answers of one"),
        (cc.screen, "a screen needs answers of one"),
        (
            lambda m, p: cc.measure(m, p, lambda logits, prompt: logits[prompt.correct[0]]),
            "your own metric needs answers of one",
        ),
        (
            lambda m, p: cc.logit_diff(m, cc.load_prompts([{"prompt": "Ann", "correct": "saw"}])),
            "item 1: no 'incorrect'.*log_prob",
        ),
        (
            lambda m, p: cc.head_attribution(m, cc.load_prompts([{"prompt": "Ann", "correct": "saw"}])),
            "which DLA needs",
        ),
        (
            lambda m, p: cc.log_prob(m, cc.load_prompts([{"prompt": "Ann" + " saw" * 93, "correct": "the old dog"}])),
            "97 tokens",
        ),
    ],
)
def test_what_needs_one_token_or_a_foil_says_so(tiny, measure, message):
    with pytest.raises(cc.PromptError, match=message):
        measure(tiny, PROMPTS)
