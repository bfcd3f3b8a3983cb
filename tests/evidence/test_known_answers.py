"""Verdicts on GPT-2 Small whose answers are known, on prompts unlike the bundled ones."""

import numpy as np
import pytest

import circuitcheck as cc

WOMEN = """Alice Sarah Emma Laura Anna Mary Susan Linda Karen Nancy Lisa Betty Helen Sandra Donna Carol Ruth Sharon
Michelle Kim Jessica Amy Angela Rachel Julia Grace Diana Jane Kate Rose Lucy Claire Emily Hannah Megan Nicole Olivia
Sophie Victoria Wendy""".split()  # noqa: SIM905
MEN = """Bob John James Paul David Tom Mark Peter Steve Kevin Brian George Edward Ronald Tim Jason Jeff Ryan Gary Eric
Larry Scott Frank Ben Greg Patrick Jack Dennis Jerry Henry Adam Doug Nathan Carl Arthur Roger Joe Albert Bruce
Ralph""".split()  # noqa: SIM905
VERBS = """thanked blamed called followed warned visited hired paid pushed watched helped trusted feared envied praised
scolded hugged chased stopped questioned bored scared charmed annoyed amazed upset cheated surprised phoned greeted
invited ignored""".split()  # noqa: SIM905
GENDER_HEADS = "L4H3 L6H0 L9H7 L10H9"
ANSWERS = {"correct": "she", "incorrect": "he"}
TAG = "So {} is a really great friend, isn't"


@pytest.fixture(scope="module")
def women():
    """Every answer is "she", so only the twins lack it."""
    pairs = list(zip(WOMEN, MEN, strict=True))[:16]
    return cc.load_prompts({"prompt": TAG.format(a), "corrupted": TAG.format(b), **ANSWERS} for a, b in pairs)


@pytest.mark.parametrize("method", ["mean", "resample", "corrupt"])
def test_ablation_removes_an_answer_that_every_prompt_shares(gpt2, women, method):
    evidence = cc.Evidence()
    assert evidence.below(cc.ablation_effect(gpt2, women, GENDER_HEADS, method), -5)
    assert evidence.above(cc.necessity(gpt2, women, GENDER_HEADS, method), 0.5)
    assert evidence.above(cc.sufficiency(gpt2, women, GENDER_HEADS, method), 0.5)
    for question in (cc.sufficiency, cc.necessity):
        assert evidence.within(question(gpt2, women, "L0H0", method), 0.05)


def test_a_mean_that_leaves_the_prompts_almost_alike_gets_a_verdict(gpt2):
    """Nearly all of the error is then the reference's."""
    nouns = "lawyer pilot farmer doctor dancer singer driver worker player nurse writer baker judge actor guard priest"
    rows = [
        {"prompt": f"Many say that the {noun}s", "corrupted": f"Many say that the {noun}"} for noun in nouns.split()
    ]
    plurals = cc.load_prompts(row | {"correct": "are", "incorrect": "is"} for row in rows)
    as_singulars = cc.logit_diff(gpt2, plurals, cc.ablate("L11RESID", "mean"))
    assert cc.Evidence().below(as_singulars, 0).verdict == "pass"
    assert cc.Evidence().above(as_singulars, 0).verdict == "refuted"


def test_what_restores_all_of_a_run_gets_a_verdict(gpt2, women):
    every_head = [(layer, head) for layer in range(12) for head in range(12)]
    for share in cc.restored_share(gpt2, women, "L0RESID"), cc.sufficiency(gpt2, women, every_head):
        assert cc.Evidence().within(share, 0.001, of=1).verdict == "pass"
        assert cc.Evidence().below(share, 0.5).verdict == "refuted"


def test_no_effect_at_all_can_be_claimed_as_a_rate(gpt2, women):
    """The hooked run rounds otherwise than the packed, so one effect is noise and the other exactly zero."""
    intact, nothing = cc.logit_diff(gpt2, women), cc.hook("blocks.3.hook_mlp_out", lambda output, hook: output)
    idle = [nothing, cc.steer(cc.Direction("L3RESID", np.ones(768)), 0)]
    effects = [cc.logit_diff(gpt2, women, each) - intact for each in [*idle, cc.ablate(GENDER_HEADS)]]
    assert [cc.Evidence().above(abs(each) < 0.01, 0.5).verdict for each in effects] == ["pass", "pass", "refuted"]


def test_a_metric_that_says_yes_or_no_is_a_rate(gpt2, women):
    def prefers_she(logits, prompt):
        return logits[prompt.correct[0]] > logits[prompt.incorrect[0]]

    clean, swapped = (cc.measure(gpt2, women, prefers_she, corrupted=each) for each in (False, True))
    assert cc.interval(clean).low == pytest.approx(0.025 ** (1 / 16))
    assert [cc.Evidence().above(each, 0.5).verdict for each in (clean, swapped)] == ["pass", "refuted"]
    assert cc.Evidence().below(cc.ablation_effect(gpt2, women, GENDER_HEADS, "corrupt", metric=prefers_she), -0.3)


def test_minimality_finds_the_head_that_was_added_for_nothing(gpt2, women):
    losses, evidence = cc.minimality(gpt2, women, GENDER_HEADS + " L2H7"), cc.Evidence()
    assert {head: evidence.above(loss, 0.1).verdict for head, loss in losses.items()} == {
        **dict.fromkeys(GENDER_HEADS.split(), "pass"),
        "L2H7": "refuted",
    }


def test_a_head_map_marks_the_heads_that_write_gender(gpt2, women):
    dla = cc.head_attribution(gpt2, women)
    signs = cc.Measurement(np.random.default_rng(0).permutation([1, -1] * 8), women)
    real, scrambled = (cc.head_map("", each).standing_out for each in (dla, dla * signs))
    assert {9 * 12 + 7, 10 * 12 + 9} <= set(real)
    assert scrambled == ()


@pytest.fixture(scope="module")
def effects(gpt2):
    """[name pair, verb]: a real ablation effect, less its mean."""
    texts = (f"{a} {verb} {b} because" for a, b in zip(WOMEN, MEN, strict=True) for verb in VERBS)
    found = cc.ablation_effect(gpt2, cc.load_prompts({"prompt": t, **ANSWERS} for t in texts), "L7H1 L7H3 L8H3 L9H5")
    return (found - found.mean()).values.reshape(len(WOMEN), len(VERBS))


@pytest.mark.parametrize("declared", [True, False], ids=["declared", "words"])
@pytest.mark.parametrize(("pairs", "verbs"), [(6, 20), (10, 10)])
def test_coverage_on_a_real_grid_of_names_and_verbs(effects, pairs, verbs, declared):
    """Each trial draws its names and verbs from the whole grid, whose mean is the truth."""
    prompts = cc.load_prompts(
        {"prompt": f"{WOMEN[i]} {VERBS[j]} {MEN[i]} because", **ANSWERS}
        | ({"cluster_names": i, "cluster_verb": j} if declared else {})
        for i, j in np.ndindex(pairs, verbs)
    )
    rng, found = np.random.default_rng(0), []
    for _ in range(1500):
        values = effects[rng.integers(len(WOMEN), size=(pairs, 1)), rng.integers(len(VERBS), size=verbs)].ravel()
        found.append([cc.interval(each) for each in (cc.Measurement(values, prompts), values)])
    covered, by_prompt = np.mean([[each.low < 0 < each.high for each in both] for both in found], 0)
    print(f"covers {covered:.1%}; taking the prompts as independent, {by_prompt:.1%}")
    assert 0.93 <= covered <= 0.97 if declared else covered >= 0.9
    assert by_prompt < 0.8


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", pytest.param("EleutherAI/pythia-70m", marks=pytest.mark.other_models)]
)
def test_the_allowance_for_rounding_covers_what_precision_changes(name, women, pytestconfig):
    revision = pytestconfig.getini("circuitcheck_revision") if name.endswith("gpt2") else None
    texts = [f"{a} {verb} {b} because" for a, verb, b in zip(WOMEN, VERBS, MEN, strict=False)]
    prompts = cc.load_prompts({"prompt": text, **ANSWERS} for text in texts + women.texts)
    exact, *others = (
        cc.load_model(name, revision=revision, device="cpu", precision=precision)
        for precision in ("float64", "float32", "bfloat16")
    )
    for measure in (cc.logit_diff, cc.prob_diff):
        for model in others:
            gap = measure(model, prompts) - measure(exact, prompts)
            print(model.precision, measure.__name__, abs(gap.values).max(), gap.mean(), gap.rounding.mean())
            assert abs(gap.values).mean() < gap.rounding.mean()
            assert np.count_nonzero(measure(model, prompts).values) == len(prompts)


@pytest.fixture(scope="module")
def edges(gpt2, women):
    """Chosen on other names."""
    pairs = list(zip(WOMEN, MEN, strict=True))[16:32]
    return cc.score_edges(
        gpt2, cc.load_prompts({"prompt": TAG.format(a), "corrupted": TAG.format(b), **ANSWERS} for a, b in pairs)
    )


def test_verdicts_on_the_best_edges_and_on_random_ones(gpt2, women, edges):
    def verdicts(scores):
        evidence, circuit, curve = cc.Evidence(), scores.top(200), cc.faithfulness_curve(gpt2, women, scores)
        evidence.above(cc.sufficiency(gpt2, women, circuit), 0.5)
        evidence.above(cc.necessity(gpt2, women, circuit), 0.5)
        evidence.above(curve.cpr, 0.75)
        evidence.below(curve.cmd, 0.25)
        evidence.beats_chance(cc.overlap(circuit, cc.score_edges(gpt2, women).top(200)))
        evidence.beats_chance(cc.chance(gpt2, women.take(range(5)), circuit))
        return [check.verdict == "pass" for check in evidence.checks]

    assert verdicts(edges) == [True] * 6
    assert verdicts(edges.shuffled()) == [False] * 6


def test_heads_alone_against_chance(gpt2, women):
    real, idle = (cc.chance(gpt2, women.take(range(5)), cc.only(each)) for each in (GENDER_HEADS, "4.0 6.1 9.0 10.0"))
    assert [cc.Evidence().beats_chance(each).verdict for each in (real, idle)] == ["pass", "refuted"]


def tagged(names, others, **columns):
    return [
        {"prompt": TAG.format(a), "corrupted": TAG.format(b), "subject": a, **columns}
        for a, b in zip(names[:16], others, strict=False)
    ]


@pytest.mark.parametrize(
    ("site", "real", "idle"), [("mlp", "L0MLP@subject", "L0MLP@last"), ("attention", "L9ATTN@last", "L1ATTN@last")]
)
def test_traces_find_where_the_gender_is_written(gpt2, site, real, idle):
    """The first MLP extends a name's embedding, and L9H7 writes its gender at the last token."""
    traced = cc.trace(gpt2, cc.load_prompts(tagged(WOMEN, MEN, **ANSWERS)), "subject last", site)
    assert [cc.Evidence().above(traced[cell], 0.5).verdict for cell in (real, idle)] == ["pass", "refuted"]


def test_a_direction_against_chance_with_the_defaults(gpt2):
    prompts = cc.load_prompts(tagged(WOMEN, MEN, **ANSWERS) + tagged(MEN, WOMEN, correct="he", incorrect="she"))

    def verdict(label):
        fit = cc.fit_direction(gpt2, prompts, "L8RESID", label, at="subject")
        return cc.Evidence().beats_chance(cc.chance(gpt2, fit.held_out, fit.direction)).verdict

    assert verdict(lambda row: row["subject"] in WOMEN) == "pass"
    assert verdict(lambda row: row["subject"] < "K") != "pass"


def test_per_token_scores_see_what_was_shown_and_not_an_answers_length(gpt2):
    def verdict(shown, per_token, bar):
        rows = []
        for seed in range(20):
            names = np.random.default_rng(seed).choice(WOMEN + MEN, 14, replace=False)
            listed, other, short = map(" ".join, np.split(names, [6, 12]))
            rows.append(
                {"prompt": f"Guests: {listed if shown else other}. Guests:", "correct": listed, "incorrect": short}
            )
        prompts = cc.load_prompts(rows, per_token=per_token).sampling("prompt")
        return cc.Evidence().above(cc.logit_diff(gpt2, prompts), bar).verdict

    assert [verdict(shown, True, 3) for shown in (True, False)] == ["pass", "refuted"]
    assert [verdict(False, per_token, -10) for per_token in (True, False)] == ["pass", "refuted"]
