"""What a set of prompts samples: the lists and clusters that it declares, or else the words that it shares."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from circuitcheck.core.design import ALL_ELSE, FEWEST_UNITS, Design, Factor
from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import Prompt, column_key, gist, show_answers

WORDS = "shared words"
_CLUSTER_COLUMN = re.compile(r"clusters?(_.+|\d+)?|.+_cluster(_id)?")
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")  # Chinese and Japanese: no spaces.
# Long texts all share some word. Past this share of linked pairs, too few are left to show the variance.
_MOST_LINKED = 0.6


def design_of(rows: Sequence[Prompt], sampled: Sequence[str] | None) -> Design:
    design, answers = _stated(rows, sampled), len({row.correct for row in rows})
    if not 1 < answers < FEWEST_UNITS:
        return design
    # A model often favours one of a few answers, which a balanced set cancels however the rest was drawn.
    conditions = zip(design.conditions or [()] * len(rows), (row.correct for row in rows), strict=True)
    fixed = (f"the mix of {answers} answers", *(design.fixed or [ALL_ELSE])) if design.sampled else design.fixed
    return replace(design, conditions=list(conditions), fixed=fixed)


def _stated(rows: Sequence[Prompt], sampled: Sequence[str] | None) -> Design:
    size, identities = len(rows), [gist(row.text) for row in rows]
    lists, clusters = _lists(rows), _cluster_columns(rows)
    if sampled is not None:
        known = {column_key(name): factor for factor in clusters + lists for name in factor.name.split("/")}
        names = [key for name in sampled if (key := column_key(name)) != "prompt"]
        chosen = [known.get(name) or _column(rows, name, known) for name in names]
        design = Design.of_clusters(size, identities, chosen)
        others = [factor.counted for factor in clusters + lists if factor not in chosen]
        return replace(design, fixed=(*design.fixed, *others, "all else that the prompts share, as declared"))
    if not lists and not clusters:
        return _by_words(rows, identities)
    # A template's cluster usually repeats one of its lists.
    lists = [factor for factor in lists if not any(_same_groups(factor, other) for other in clusters)]
    return (Design.of_clusters if clusters else Design.declared)(size, identities, clusters + lists)


def _cluster_columns(rows: Sequence[Prompt]) -> list[Factor]:
    names = dict.fromkeys(name for row in rows for name in row.columns)
    found = [
        Factor(name, [(f"{name}: {gist(row.columns.get(name, ''))}",) for row in rows])
        for name in names
        if _CLUSTER_COLUMN.fullmatch(name)
    ]
    if any(row.cluster for row in rows):
        found.insert(0, Factor("cluster", [(f"cluster: {row.cluster}",) if row.cluster else () for row in rows]))
    return found


def _column(rows: Sequence[Prompt], name: str, known: Iterable[str]) -> Factor:
    if not any(name in row.columns for row in rows):
        found = ", ".join(dict.fromkeys(["prompt", *known, *rows[0].columns]))
        raise PromptError(f"{rows[0].place}: there is no list or column {name!r} to sample; there are {found}")
    return Factor(name, [(gist(row[name]),) for row in rows])


def _lists(rows: Sequence[Prompt]) -> list[Factor]:
    levels: dict[str, list[tuple[str, ...]]] = defaultdict(lambda: [()] * len(rows))
    for index, row in enumerate(rows):
        used = " ".join([row.text, row.corrupted or "", *map(str, row.correct + row.incorrect)]) if row.levels else ""
        for level in row.levels:
            if not level.only_with or any(word in used for word in level.only_with):
                levels[level.list][index] += (level.key,)
    return [Factor(name, each) for name, each in levels.items()]


def _same_groups(first: Factor, second: Factor) -> bool:
    return (
        len(set(zip(first.levels, second.levels, strict=True))) == first.size == second.size == len(set(first.levels))
    )


def _by_words(rows: Sequence[Prompt], identities: Sequence[str]) -> Design:
    """A word in a quarter of the prompts or more is a fixed condition, like a level of a factor that has only four."""
    size, texts = len(rows), [_WORD.findall(text) for text in identities]
    counts = Counter(word for words in texts for word in set(words))

    def is_common(count: int) -> bool:
        return count * (FEWEST_UNITS - 1) >= size

    holders: dict[str, list[int]] = defaultdict(list)
    for index, (row, words) in enumerate(zip(rows, texts, strict=True)):
        # Six names in two slots are each common, but not in any one slot.
        keys = [f"{word} at {at}" if is_common(counts[word]) else word for at, word in enumerate(words)]
        answers = [
            f"{show_answers(row.correct).strip()} as the answer",
            f"{show_answers(row.incorrect).strip()} as the foil",
        ]
        added = set(_WORD.findall(gist(row.corrupted or ""))).difference(words)
        for key in {*keys, *answers, *(f"{word} in the twin" for word in added)}:
            holders[key].append(index)

    phrases: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for key, members in holders.items():
        if not is_common(len(members)) and any(identities[index] != identities[members[0]] for index in members):
            phrases[tuple(members)].append(key)

    levels: list[tuple[str, ...]] = [()] * size
    linked, fixed = 0.0, ["words in a quarter of the prompts or more"]
    # Words that always come together are likely one entry of a list, so they go first; then the rarest.
    for group, keys in sorted(phrases.items(), key=lambda item: (-len(item[1]), len(item[0]), min(item[1]))):
        linked += len(group) * (len(group) - 1) / size**2
        if linked > _MOST_LINKED:
            fixed = ["the commonest words, which link too many prompts to allow for"]
            break
        for index in group:
            levels[index] += (min(keys),)
    return Design(size, identities, (Factor(WORDS, levels),) if any(levels) else (), tuple(fixed))
