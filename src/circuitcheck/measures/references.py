"""What a mean or a resampled value is taken from. It must line up with the prompt, and lack what is being tested."""

import hashlib
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count
from typing import NamedTuple

from circuitcheck.core.errors import PromptError
from circuitcheck.core.interventions import Reference
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.engine.jobs import Member, Placement, Pool
from circuitcheck.engine.store import digest
from circuitcheck.prompts.roles import positions, role_columns
from circuitcheck.prompts.tokens import Tokeniser, Tokens
from circuitcheck.prompts.twins import twins as twins_of

AS_FIXED = "Intervals take that reference as fixed."
_MANY_ANSWERS = 5

Frame = tuple[int, frozenset[Tokens]]
"""A prompt's length, and where its roles lie. Prompts line up if both agree, whichever role is where."""


class _Candidate(NamedTuple):
    tokens: Tokens
    frame: Frame | None
    row: int
    """Its place among the prompts whose roles it has."""
    answer: tuple[Tokens, ...] | None = None
    """Set if it is one of the measured prompts, which carry their answer."""


@dataclass(frozen=True)
class References:
    tokeniser: Tokeniser
    source: PromptSet
    """The prompts whose roles the candidates have."""
    candidates: list[_Candidate]
    frames: list[Frame | None]
    """For each measured prompt. None if no fit reference lines up with it."""
    name: str

    @classmethod
    def of(cls, tokeniser: Tokeniser, prompts: PromptSet, reference: Reference) -> References:
        source = prompts.corrupted_by(reference) if isinstance(reference, str) else reference or prompts
        source, tokens = replace(source, bos=prompts.bos), tokeniser.prompts(prompts)
        ours = role_columns(tokeniser, prompts)
        theirs = role_columns(tokeniser, source) if isinstance(reference, PromptSet) else ours
        shared = ours.keys() & theirs
        their_frames = _frames(tokeniser.prompts(source), [theirs[role] for role in shared])
        name, candidates = _candidates(tokeniser, source, their_frames, reference, set(tokens))

        everyone = _Fitness.of(candidates)
        lined_up = {frame: _Fitness.of(some) for frame, some in _by_frame(candidates).items()}
        frames: list[Frame | None] = list(_frames(tokens, [ours[role] for role in shared]))
        for index, (_, foil) in enumerate(tokeniser.continuations(prompts)):
            if not everyone.suits(tokens[index], foil):
                raise PromptError(
                    f"{prompts[index].place}: {everyone.flaw}, so a mean or a resampled value would still carry this "
                    "prompt's answer. Add a 'corrupted' column or prompts with the opposite answer, or pass reference= "
                    "with prompts that lack what is being tested"
                )
            if frames[index] not in lined_up or not lined_up[frames[index]].suits(tokens[index], foil):
                frames[index] = None
        return cls(tokeniser, source, candidates, frames, name)

    def in_words(self, method: str) -> str:
        taken = "the mean over those" if method == "mean" else "the value on a random one of those"
        words = (
            f"{method.capitalize()} ablation from {self.name}: each position gets {taken} that line up with the prompt."
        )
        if apart := self.frames.count(None):
            words += f" For {apart} of {len(self.frames)} prompts none does, so all are used, lined up from the end."
        return f"{words} {AS_FIXED}"

    def placements(
        self, edited: Sequence[Tokens], roles: Sequence[str] | None
    ) -> tuple[list[Placement], dict[str, Pool]]:
        """Where in which pool each edited position finds its value. `roles` are those edited, if not all tokens."""
        pools, key_of = {}, {}
        by_frame = _by_frame(self.candidates)
        for frame in dict.fromkeys(self.frames):
            if frame is None:
                longest = max(len(some) for some, own in zip(edited, self.frames, strict=True) if own is None)
                pool = self._from_the_end(roles, max(longest, 1))
            else:
                pool = _weighted([(each, tuple(range(frame[0]))) for each in by_frame[frame]])
            key_of[frame] = digest(pool)
            pools[key_of[frame]] = pool
        return [
            Placement(some, some if frame else _slots_from_the_end(some), pool=key_of[frame])
            for some, frame in zip(edited, self.frames, strict=True)
        ], pools

    def last_means(self) -> list[int]:
        """For each prompt, which of its pool's means is that of the last token."""
        return [frame[0] - 1 if frame else 1 for frame in self.frames]

    def pooled_rows(self) -> Iterator[tuple[list[int], list[float]]]:
        """For each pool, the prompts that use it, and the share that each one's own member has of it, if any."""
        users, by_frame = _groups(enumerate(self.frames)), _by_frame(self.candidates)
        for frame, rows in users.items():
            members = by_frame[frame] if frame else self.candidates
            shares = _shares(members)
            own = {each.row: shares[each.answer] for each in members}
            yield rows, [own.get(row, 0) for row in rows]

    def rows_of_fixed_weight(self) -> Iterable[list[int]]:
        """Where answers are weighted equally, the members of one pool that have one answer."""
        return _groups(
            (each.row, (self.frames[each.row], each.answer)) for each in self.candidates if each.answer
        ).values()

    def own(self, placements: Sequence[Placement], pools: dict[str, Pool]) -> list[Placement]:
        """For each prompt, the member that it gave to its pool. One that gave none gets any."""
        given = {each.row: each.tokens for each in self.candidates}
        members = {key: {member.tokens: member for member in pool} for key, pool in pools.items()}
        return [
            _taken_from(members[each.pool].get(given.get(row, ()), pools[each.pool][0]), each)
            for row, each in enumerate(placements)
        ]

    def _from_the_end(self, roles: Sequence[str] | None, slots: int) -> Pool:
        """First tokens go with each other, as their activations are like no others. The rest count back."""
        located = positions(self.tokeniser, self.source, roles) if roles else None
        members = []
        for each in self.candidates:
            if located is None or each.frame:
                own = range(len(each.tokens)) if located is None else located[each.row]
                rest = [at for at in own if at] or [min(1, len(each.tokens) - 1)]
                members.append((each, (0, *(rest[max(len(rest) - slot, 0)] for slot in range(1, slots + 1)))))
        if not members:
            raise PromptError(f"{self.source.name}: no twin has its prompt's length, so its roles cannot be found")
        return _weighted(members)


def drawn(
    tokens: Sequence[Tokens], placements: Sequence[Placement], pools: dict[str, Pool], seed: int
) -> list[Placement]:
    """One member of its pool for each prompt: seeded, never the prompt itself, and whatever order they come in."""
    totals = {key: list(accumulate(member.weight for member in pool)) for key, pool in pools.items()}

    def draw(own: Tokens, placement: Placement) -> Placement:
        pool, total = pools[placement.pool], totals[placement.pool]
        if all(member.tokens == own for member in pool):
            raise PromptError("at these roles a prompt's only reference is itself; add twins of their prompts' length")
        shares = (int.from_bytes(hashlib.sha256(repr((seed, own, n)).encode()).digest()[:6]) / 2**48 for n in count())
        members = (pool[bisect(total, share * total[-1])] for share in shares)
        return _taken_from(next(member for member in members if member.tokens != own), placement)

    return list(map(draw, tokens, placements, strict=True))


def _taken_from(donor: Member, placement: Placement) -> Placement:
    return Placement(placement.positions, tuple(donor.positions[slot] for slot in placement.sources), donor.tokens)


class _Fitness(NamedTuple):
    kinds: int
    """How many different answers the candidates carry: none, unless they are the measured prompts."""
    answers: set[Tokens]
    sequences: set[Tokens]

    @classmethod
    def of(cls, candidates: Sequence[_Candidate]) -> _Fitness:
        answers = {each.answer for each in candidates if each.answer}
        return cls(len(answers), set().union(*answers), {each.tokens for each in candidates})

    @property
    def flaw(self) -> str:
        if self.kinds == 0 or len(self.sequences) == 1 < self.kinds:
            return "the only reference is the prompt itself"
        answer = "the same answer" if self.kinds == 1 else "one of a few answers, none of them its foil,"
        return f"every prompt has {answer} and none has a twin"

    def suits(self, tokens: Tokens, foil: tuple[Tokens, ...]) -> bool:
        """A prompt's own answer must be offset by its foil, or be one of many."""
        is_neutral = not 0 < self.kinds < _MANY_ANSWERS or (self.kinds > 1 and not self.answers.isdisjoint(foil))
        return is_neutral and self.sequences != {tokens}


def _candidates(
    tokeniser: Tokeniser, source: PromptSet, frames: Sequence[Frame], reference: Reference, measured: set[Tokens]
) -> tuple[str, list[_Candidate]]:
    """What they are in words, and the prompts that values may be taken from."""
    own = tokeniser.prompts(source)
    twins = [
        _Candidate(twin, frames[row] if len(twin) == len(own[row]) else None, row)
        for row, twin in enumerate([] if isinstance(reference, PromptSet) else twins_of(tokeniser, source))
        if twin and twin != own[row]
    ]
    if twins:
        return f"the prompts in the column {reference!r}" if reference else "the corrupted twins", twins
    if isinstance(reference, str):
        raise PromptError(f"{source.name}: the column {reference!r} holds no prompt that differs from its row's")
    if set(own) != measured:
        return f"the prompts of {source.name}", list(map(_Candidate, own, frames, count()))
    answers = [answers.correct for answers in tokeniser.continuations(source)]
    name = "the measured prompts themselves, each answer weighted equally"
    return name, list(map(_Candidate, own, frames, count(), answers))


def _frames(tokens: Sequence[Tokens], roles: Sequence[list[Tokens]]) -> list[Frame]:
    return [(len(sequence), frozenset(role[row] for role in roles)) for row, sequence in enumerate(tokens)]


def _by_frame(candidates: Sequence[_Candidate]) -> dict[Frame | None, list[_Candidate]]:
    return _groups((each, each.frame) for each in candidates)


def _groups[T, Key](keyed: Iterable[tuple[T, Key]]) -> dict[Key, list[T]]:
    groups = defaultdict(list)
    for each, key in keyed:
        groups[key].append(each)
    return groups


def _shares(members: Iterable[_Candidate]) -> dict[tuple[Tokens, ...] | None, float]:
    """One member's, by its answer. Each answer has the same weight, or a commoner one would stay in the mean."""
    per_answer = Counter(each.answer for each in members)
    return {answer: 1 / size / len(per_answer) for answer, size in per_answer.items()}


def _weighted(members: Sequence[tuple[_Candidate, Tokens]]) -> Pool:
    shares = _shares(each for each, _ in members)
    repeats = Counter((each.tokens, slots, each.answer) for each, slots in members)
    return tuple(
        sorted(Member(tokens, slots, times * shares[answer]) for (tokens, slots, answer), times in repeats.items())
    )


def _slots_from_the_end(edited: Tokens) -> Tokens:
    return tuple(len(edited) - index if at else 0 for index, at in enumerate(edited))
