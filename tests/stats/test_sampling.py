"""Intervals on prompts that share words: what is taken as sampled, and how often the truth is covered."""

from itertools import permutations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import circuitcheck as cc
from circuitcheck.core.design import Design, Factor
from circuitcheck.stats.sweeps import standing_out
from circuitcheck.stats.units import units_of

ANSWERS = {"correct": "a", "incorrect": "b"}
TRIALS = 3000


def crossed(rows, columns, declared):
    return cc.load_prompts(
        {"prompt": f"The noun{i} near the place{j}", **ANSWERS}
        | ({"cluster_noun": i, "place_cluster": j} if declared else {})
        for i, j in product(range(rows), range(columns))
    )


def noise(rng, shape, effects, *more):
    """Each axis has its own effects."""
    values = rng.normal(size=(*shape, *more))
    for axis, size in enumerate(effects):
        values += size * rng.normal(size=(*(n if at == axis else 1 for at, n in enumerate(shape)), *more))
    return values.reshape(-1, *more)


def coverage(draw, truth=0, trials=TRIALS):
    rng = np.random.default_rng(0)
    found = [cc.interval(draw(rng)) for _ in range(trials)]
    above, below = np.mean([each.low > truth for each in found]), np.mean([each.high < truth for each in found])
    print(f"covers {1 - above - below:.1%}, above {above:.1%}, below {below:.1%}")
    return 1 - above - below


@pytest.mark.parametrize("declared", [True, False], ids=["declared", "words"])
@pytest.mark.parametrize(
    ("shape", "effects"), [((6, 20), (1, 1)), ((10, 10), (0.3, 0.3)), ((10, 20), (1, 0)), ((10, 10), (0, 0))], ids=str
)
def test_coverage_on_crossed_factors(shape, effects, declared):
    prompts = crossed(*shape, declared)
    covered = coverage(lambda rng: cc.Measurement(noise(rng, shape, effects), prompts))
    # Shared words never narrow an interval, so where they have no effect it errs on the wide side.
    assert (0.93 if declared else 0.9) <= covered <= (0.97 if any(effects) else 0.98)


def test_coverage_on_three_lists_and_on_two_slots_from_one_list(tmp_path):
    def template(lists, prompt):
        (tmp_path / "t.toml").write_text(f'{lists}\n[[templates]]\nprompt = "{prompt}"\ncorrect = "a"\nincorrect = "b"')
        return cc.load_prompts(tmp_path / "t.toml")

    def words(start, count):
        return [f"{start}{index}" for index in range(count)]

    three = template(f"[cross]\nx = {words('x', 6)}\ny = {words('y', 6)}\nz = {words('z', 6)}", "{x} {y} {z}")
    assert 0.93 <= coverage(lambda rng: cc.Measurement(noise(rng, (6, 6, 6), (1, 1, 1)), three), trials=500) <= 0.97

    slots = template(
        f"[cross]\ni = {words('v', 120)}\n[draw]\na = {words('n', 20)}\nb = {words('n', 20)}", "{a} {i} {b}"
    )
    names = np.array([[int(word[1:]) for word in text.split()[::2]] for text in slots.texts])

    def draw(rng):
        return cc.Measurement(rng.normal(size=20)[names].sum(1) + rng.normal(size=120), slots)

    assert 0.93 <= coverage(draw) <= 0.97


@pytest.mark.parametrize("nested", [False, True], ids=["crossed with the nouns", "a property of the noun"])
def test_coverage_with_a_strong_fixed_condition(nested):
    """The model favours one answer, and each prompt draws its own place."""
    nouns, places = np.arange(120) // 6, np.random.default_rng(6).permutation(120) % 12
    plural = (nouns if nested else np.arange(120)) % 2
    prompts = cc.load_prompts(
        {"prompt": f"p{i}", "correct": "ab"[plural[i]], "incorrect": "c", "cluster": nouns[i], "cluster2": places[i]}
        for i in range(120)
    )

    def draw(rng):
        values = 20 * (plural - 0.5) + rng.normal(size=20)[nouns] + rng.normal(size=12)[places] + rng.normal(size=120)
        return cc.Measurement(values, prompts)

    assert 0.93 <= coverage(draw) <= 0.97
    assert "Fixed: the mix of 2 answers, whatever else" in str(prompts.design)
    assert cc.interval(values := draw(np.random.default_rng(7))).estimate == pytest.approx(values.mean())


def test_coverage_of_rates_ratios_and_differences_on_crossed_factors():
    prompts = crossed(10, 10, True)
    others = prompts.map(lambda row: cc.Prompt("So " + row.text, row.correct, row.incorrect, "", columns=row.columns))

    def measured(rng, on=prompts):
        return cc.Measurement(noise(rng, (10, 10), (1, 1)), on)

    def ratio(rng):
        below = 8 + measured(rng)
        return cc.ratio(below / 2 + measured(rng), below)

    assert coverage(lambda rng: measured(rng) > stats.norm.ppf(0.7) * 3**0.5, 0.3, 500) >= 0.93
    assert coverage(lambda rng: (measured(rng) > 0) - (measured(rng) > 0), 0, 500) >= 0.93
    assert 0.93 <= coverage(ratio, 0.5, 500) <= 0.97
    assert 0.93 <= coverage(lambda rng: cc.difference(measured(rng), measured(rng, others)), 0, 500) <= 0.97


def test_the_variance_is_that_of_a_two_way_analysis_of_variance():
    table = noise(np.random.default_rng(1), (7, 12), (1, 2)).reshape(7, 12)
    rows, columns = table.mean(1, keepdims=True), table.mean(0)
    residual = ((table - rows - columns + table.mean()) ** 2).sum() / (6 * 11)
    expected = np.sqrt((12 * rows.var(ddof=1) + 7 * columns.var(ddof=1) - residual) / 84)
    i, j = np.indices(table.shape).reshape(2, -1)
    found = [cc.interval(cc.Measurement(table.ravel(), crossed(7, 12, declared))) for declared in (True, False)]
    for each in [*found, cc.interval(table.ravel(), {"noun": i, "place": j})]:
        assert each.error == pytest.approx(expected)


@given(st.lists(st.frozensets(st.sampled_from("abcdefgh"), max_size=3), min_size=8, max_size=25), st.integers(0, 99))
def test_each_linked_pair_counts_once(levels, seed):
    units = units_of((Design(len(levels), None, (Factor("x", list(map(tuple, levels))),)),))
    values = np.random.default_rng(seed).normal(size=len(levels))
    linked = np.array([[bool(a & b) for a in levels] for b in levels]) | np.eye(len(levels), dtype=bool)
    sums = np.bincount(units.of_values[0], values)[:, None]
    found = units.links.variance(sums)[0] * max(1 - units.links.share, 0.1) if units.links else (sums**2).sum()
    assert found == pytest.approx(values @ linked @ values)


@pytest.mark.parametrize("size", [12, 60])
def test_prompts_that_share_no_varying_word_pay_nothing(size):
    prompts = cc.load_prompts({"prompt": f"The noun{i} near the place{i}", **ANSWERS} for i in range(size))
    values = np.random.default_rng(2).normal(size=size)
    assert cc.interval(cc.Measurement(values, prompts)) == cc.interval(values)


def test_a_few_names_in_two_slots_are_not_taken_as_fixed():
    prompts = cc.load_prompts({"prompt": f"name{a} saw name{b}", **ANSWERS} for a, b in permutations(range(6), 2))
    values = np.repeat(np.arange(6.0), 5)
    assert cc.interval(cc.Measurement(values, prompts)).error > 2 * cc.interval(values).error


@pytest.mark.parametrize("column", ["cluster", "Clusters", "cluster_id", "Cluster ID", "verb-cluster", "cluster2"])
def test_a_cluster_column_by_any_usual_name(column):
    prompts = cc.load_prompts({"prompt": f"p{i}", column: i // 4, **ANSWERS} for i in range(24))
    assert cc.interval(cc.Measurement(np.arange(24.0), prompts)).units == 6


@pytest.mark.parametrize("declared", [{}, {"cluster": True}])
def test_prompts_that_only_look_different_are_one(declared):
    forms = ["the word{}", "The WORD{}", "the  word{}", "the wo\u200brd{}"]
    rows = [{"prompt": form.format(i), **ANSWERS} for i in range(6) for form in forms]
    prompts = cc.load_prompts(row | dict.fromkeys(declared, number) for number, row in enumerate(rows))
    for some in (prompts, prompts.sampling("prompt")):
        assert (cc.interval(cc.Measurement(np.arange(24.0), some)).units, some.repeats) == (6, 18)


def test_a_template_says_what_it_samples(tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(f"Name{letter}" for letter in "ABCDEF"))
    (tmp_path / "t.toml").write_text(
        '[cross]\nverb = ["a", "b", "c", "d", "e"]\ntense = ["will", "did"]\n'
        '[draw]\nwho = "names.txt"\nspare = ["Uu", "Vv", "Ww", "Xx", "Yy"]\n'
        '[[templates]]\nprompt = "{who} {tense} {verb}"\nother = "{spare} {tense} {verb}"\n'
        'correct = "a"\nincorrect = "b"'
    )
    prompts = cc.load_prompts(tmp_path / "t.toml")
    assert str(prompts.design) == "Sampled: verb (5, such as “a”), names (6, such as “namea”). Fixed: tense (2)."
    assert [factor.name for factor in prompts.corrupted_by("other").design.sampled] == ["verb", "names", "spare"]
    assert str(prompts.sampling("verb").design).startswith(
        "Sampled: verb (5, such as “a”). Fixed: tense (2), names (6)"
    )
    with pytest.raises(cc.PromptError, match="no list or column 'noun' to sample; there are prompt, verb"):
        _ = prompts.sampling("noun").design


@pytest.mark.parametrize("declared", [True, False])
def test_halves_share_no_sampled_level(declared):
    first, second = crossed(10, 20, declared).halves()
    assert (len(first), len(second)) == (50, 50)
    assert set(" ".join(first.texts).split()) & set(" ".join(second.texts).split()) == {"The", "near", "the"}


def sweep_of(values, prompts):
    return cc.Measurement(values, prompts, names=tuple(f"L{i // 12}H{i % 12}" for i in range(values[0].size)))


@pytest.mark.parametrize("declared", [True, False])
def test_discovery_on_noise_passes_as_rarely_as_it_should(declared):
    prompts, rng, passes = crossed(10, 20, declared), np.random.default_rng(3), 0
    for _ in range(300):
        sweep = sweep_of(noise(rng, (10, 20), (1, 1), 36), prompts)
        found = cc.discover(sweep, 1)
        passes += bool(cc.Evidence().above(sweep[found.parts[0]].on(found.held_out)))
    assert passes / 300 <= 0.05


@pytest.mark.parametrize("effects", [(0, 0), (1, 1)])
def test_a_head_map_marks_a_real_head_and_rarely_any_other(effects):
    prompts, rng = crossed(10, 10, True), np.random.default_rng(4)
    signal = np.eye(24)[5] * (1 + 4 * effects[0])
    marks = np.array([standing_out(sweep_of(noise(rng, (10, 10), effects, 24) + signal, prompts)) for _ in range(150)])
    assert marks[:, 5].mean() > 0.9
    assert np.delete(marks, 5, 1).any(1).mean() <= 0.08


def test_ranks_allow_for_shared_words():
    prompts, rng = crossed(10, 10, True), np.random.default_rng(5)
    sweeps = [sweep_of(noise(rng, (10, 10), (1, 1), 2), prompts) for _ in range(300)]
    assert np.mean([bool(cc.Evidence().in_top(sweep, "L0H0", 1)) for sweep in sweeps]) <= 0.05
    assert cc.Evidence().in_top(sweeps[0] + np.array([4, 0]), "L0H0", 1)
