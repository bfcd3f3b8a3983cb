"""A prompt's corrupted twin: its tokens, and which of them answer to which of the prompt's."""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, groupby, pairwise

from circuitcheck.core.circuit import Roles, role_names
from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import Prompt
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.core.sequences import common_start
from circuitcheck.prompts.chat import Span
from circuitcheck.prompts.noise import noised
from circuitcheck.prompts.roles import Role, positions, word_span
from circuitcheck.prompts.tokens import Tokeniser, Tokens

Match = tuple[Tokens, Tokens]
"""Positions in the prompt, and for each the position in the twin."""

_WORD = re.compile(r"\w+")
_MOST_VARYING, _MOST_ROLES, _LONGEST_PHRASE = 3, 8, 200


class _Unmatched(Exception):
    """Why a pair cannot be patched."""


def twins(tokeniser: Tokeniser, prompts: PromptSet) -> list[Tokens | None]:
    """Of whatever length, where there are any."""
    if (noise := prompts.noise) is None:
        return tokeniser.corrupted(prompts)
    found: list[Tokens | None] = []
    for row, own, chosen in zip(
        prompts, tokeniser.prompts(prompts), positions(tokeniser, prompts, noise.at), strict=True
    ):
        # Counted from the end, so that the draw is the same with and without BOS.
        changed = {at: noised(own[at], noise.scale, (noise.seed, row.text, len(own) - at)) for at in chosen}
        found.append(tuple(changed.get(at, token) for at, token in enumerate(own)))
    return found


def required_twins(tokeniser: Tokeniser, prompts: PromptSet) -> list[Tokens]:
    found = twins(tokeniser, prompts)
    if None in found:
        raise PromptError(
            f"{prompts[found.index(None)].place}: no corrupted prompt; patching needs a 'corrupted' column, "
            "or noise in its place, as in prompts.noised('subject')"
        )
    return [twin for twin in found if twin]


def pair_problems(tokeniser: Tokeniser, prompts: PromptSet, roles: Roles | None = None) -> list[str | None]:
    """For each pair, why it cannot be patched at those roles, or at every token."""
    return [found if isinstance(found, str) else None for found in _matches(tokeniser, prompts, roles)]


def matches(tokeniser: Tokeniser, prompts: PromptSet, roles: Roles | None = None) -> list[Match]:
    """At those roles, or at every token. A pair that does not match is refused, never dropped."""
    found = []
    for row, match in zip(prompts, _matches(tokeniser, prompts, roles), strict=True):
        if isinstance(match, str):
            where = "" if roles is None else f", at={' '.join(role_names(roles))!r}"
            raise PromptError(
                f"{row.place}: {match}, so it cannot be patched{' there' * bool(where)}; fix the pair, "
                f"or leave such pairs out with drop_unpatchable(model, prompts{where})"
            )
        found.append(match)
    return found


def _matches(tokeniser: Tokeniser, prompts: PromptSet, roles: Roles | None) -> Iterator[Match | str]:
    parsed = None if roles is None else list(map(Role.of, role_names(roles)))
    for row, own, twin in zip(prompts, tokeniser.prompts(prompts), required_twins(tokeniser, prompts), strict=True):
        try:
            if own == twin:
                raise _Unmatched("the prompt and its corrupted form are identical")
            if parsed is None and len(own) != len(twin):
                raise _Unmatched(f"the prompt has {len(own)} tokens and its corrupted form {len(twin)}")
            if parsed is None:
                yield (every := tuple(range(len(own)))), every
            else:
                yield _match(tokeniser, row, own, own if prompts.noise else twin, parsed)
        except _Unmatched as problem:
            yield str(problem)


def _match(tokeniser: Tokeniser, row: Prompt, own: Tokens, twin: Tokens, roles: Sequence[Role]) -> Match:
    moved = _moved(tokeniser, row, own, twin) if len(own) == len(twin) else None
    pairs: set[tuple[int, int]] = set()
    for role in roles:
        ours = theirs = role.locate(tokeniser, row, len(own))
        if moved is None or (role.is_word(row) and not moved.isdisjoint(ours)):
            theirs = _in_twin(tokeniser, row, role, len(twin))
        if len(ours) != len(theirs):
            raise _Unmatched(
                f"{role.name!r} has {len(ours)} tokens in the prompt and {len(theirs)} in its corrupted form "
                f"('{role.column}[-1]' is its last token in each)"
            )
        pairs.update(zip(ours, theirs, strict=True))
    in_prompt, in_twin = zip(*sorted(pairs), strict=True)
    if min(len(set(in_prompt)), len(set(in_twin))) < len(pairs):
        raise _Unmatched("two of the roles fall on one token in the prompt or its corrupted form, but not in both")
    return in_prompt, in_twin


def _in_twin(tokeniser: Tokeniser, row: Prompt, role: Role, length: int) -> list[int]:
    span = _twin_span(row, word_span(row, role.column)) if role.is_word(row) else None
    if role.key in row.token_roles or (role.is_word(row) and span is None):
        raise _Unmatched(f"the words around {role.name!r} cannot be found in the corrupted form, {row.corrupted!r}")
    try:
        return role.locate(tokeniser, row, length, row.corrupted, span)
    except PromptError:
        raise _Unmatched(f"{role.name!r} falls outside the corrupted form") from None


def _twin_span(row: Prompt, wanted: Span) -> Span | None:
    """The twin is taken to be the prompt with other words in as few of its roles as will do, if only one way does."""
    text, twin, spans = row.text, row.corrupted or "", {wanted}
    for column in row.columns:
        with suppress(PromptError):
            spans |= {word_span(row, column)} if len(spans) < _MOST_ROLES else set()
    for count in range(1, _MOST_VARYING + 1):
        found = {place for some in combinations(sorted(spans), count) for place in _refilled(text, twin, some, wanted)}
        if found:
            return found.pop() if len(found) == 1 else None
    # The twin differs elsewhere too, but a role in their common start or end is still sure.
    shift, start = len(twin) - len(text), common_start(text, twin)
    end = len(text) - common_start(text[::-1], twin[::-1])
    return wanted if wanted[1] < start else (wanted[0] + shift, wanted[1] + shift) if wanted[0] > end else None


def _refilled(text: str, twin: str, varying: Sequence[Span], wanted: Span) -> Iterator[Span | None]:
    """Where `wanted` lies in the twin, if that is the text with those spans refilled, briefly or at length."""
    edges = [0, *(edge for span in varying for edge in span), len(text)]
    if any(a > b for a, b in pairwise(edges)):
        return
    between = [re.escape(text[start:stop]) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    for manner in ("?", ""):
        if match := re.fullmatch(rf"([^\n]{{1,{_LONGEST_PHRASE}}}{manner})".join(between), twin):
            theirs = [0, *(edge for group in range(len(varying)) for edge in match.span(group + 1)), len(twin)]
            start, stop = (_carried(edge, edges, theirs) for edge in wanted)
            yield None if start is None or stop is None else (start, stop)


def _carried(character: int, ours: Sequence[int], theirs: Sequence[int]) -> int | None:
    """The edges pair up around the text that is shared. A character inside a refilled span has no place."""
    shared = zip(ours[::2], ours[1::2], theirs[::2], strict=True)
    return next((there + character - start for start, stop, there in shared if start <= character <= stop), None)


def _moved(tokeniser: Tokeniser, row: Prompt, own: Tokens, twin: Tokens) -> set[int]:
    """In a pair of one length, the differing tokens in which a word has shifted, not been replaced or exchanged."""

    def words(text: str, run: Sequence[int]) -> dict[int, str]:
        """By their first token."""
        spans = tokeniser.spans(row, text)
        bos = len(own) - len(spans)
        found = _WORD.finditer(text, spans[run[0] - bos][0], spans[run[-1] - bos][1])
        return {bisect(spans, word.start(), key=lambda span: span[1]): word[0].casefold() for word in found}

    moved: set[int] = set()
    for differs, same in groupby(range(len(own)), key=lambda at: own[at] != twin[at]):
        if differs and len(run := list(same)) > 1:
            ours, theirs = words(row.text, run), words(row.corrupted or "", run)
            pairs = {(word, theirs.get(at)) for at, word in ours.items()}
            if any((other, word) not in pairs for word, other in pairs if word in theirs.values()):
                moved.update(run)
    return moved
