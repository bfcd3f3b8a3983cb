"""For one edit: the positions that it changes in each prompt, and where their new values come from."""

from dataclasses import dataclass, replace

from circuitcheck.core.circuit import Where
from circuitcheck.core.errors import PromptError
from circuitcheck.core.interventions import DIRECTIONS, Edit
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.engine.jobs import Placement, Pool
from circuitcheck.measures.references import References, drawn
from circuitcheck.prompts.roles import positions
from circuitcheck.prompts.tokens import Tokeniser, Tokens
from circuitcheck.prompts.twins import matches, required_twins

_IN_WORDS = {
    "zero": "Zero ablation: the output is set to zero, with no reference.",
    "steer": "Steering: a multiple of the direction's vector is added.",
    "restore": "Patching: the clean prompt's values are put into the run of {}.",
    "corrupt": "Corruption: the values of {} are put into the clean run.",
}


@dataclass(frozen=True)
class Placed:
    """One slot of a job."""

    placements: list[Placement]
    """One for each prompt."""
    covers_answers: bool
    """A slot that is not held to some roles goes on over an answer's tokens."""
    last_means: list[int] | None = None
    """For each prompt, the mean that those tokens get: that of its last token."""

    def idle(self) -> Placed:
        return replace(self, placements=[placement._replace(acts=False) for placement in self.placements])

    def continued(self, row: int, length: int, prefix: Tokens) -> Placement:
        """For a prompt of that length, followed by the start of an answer. A donor is followed by it too."""
        own, added = self.placements[row], tuple(range(length, length + len(prefix)))
        if not self.covers_answers:
            return own
        if own.donor:
            sources = range(len(own.donor), len(own.donor) + len(prefix))
            return Placement(own.positions + added, (*own.sources, *sources), own.donor + prefix, acts=own.acts)
        means = (self.last_means[row],) * len(prefix) if self.last_means else ()
        return own._replace(positions=own.positions + added, sources=own.sources + means)


class Source:
    def __init__(self, tokeniser: Tokeniser, prompts: PromptSet, edit: Edit, on_twins: bool) -> None:
        """`on_twins` if the run that is edited is the twins'."""
        self._tokeniser, self._edit, self._on_twins = tokeniser, edit, on_twins
        by_column = edit.method == "corrupt" and isinstance(edit.reference, str)
        self._prompts = prompts.corrupted_by(str(edit.reference)) if by_column else prompts
        self.drawn: References | None = None
        """Its reference, if other prompts would have brought another."""
        if edit.method in ("mean", "resample", "own"):
            self._references = References.of(tokeniser, prompts, edit.reference)
            self.in_words = self._references.in_words(edit.method)
            if not isinstance(edit.reference, PromptSet) or edit.reference.rows == prompts.rows:
                self.drawn = self._references
        else:
            twin = f"its twin in the column {edit.reference!r}" if by_column else "its corrupted twin"
            self.in_words = _IN_WORDS[edit.method].format(self._prompts.noise or twin)
        if edit.circuit.along and edit.method != "steer":
            self.in_words += " Only the component along the direction is changed."

    def placed(self, roles: Where, outside: bool, pools: dict[str, Pool]) -> Placed:
        """At the roles, or `outside` them. The pools that means are taken over are added to `pools`."""
        tokeniser, prompts, method = self._tokeniser, self._prompts, self._edit.method
        covers_answers = roles is None or outside
        ours, theirs = self._positions(roles, outside)
        if method == "restore":
            return Placed(list(map(Placement, theirs, ours, tokeniser.prompts(prompts), strict=True)), covers_answers)
        if method == "corrupt":
            twins = required_twins(tokeniser, prompts)
            return Placed(list(map(Placement, ours, theirs, twins, strict=True)), covers_answers)
        if method in ("zero", "steer"):
            return Placed(list(map(Placement, theirs)), covers_answers)
        found, own = self._references.placements(ours, None if outside else roles)
        if method == "resample":
            run = required_twins(tokeniser, prompts) if self._on_twins else tokeniser.prompts(prompts)
            found = drawn(run, found, own, self._edit.seed)
        elif method == "own":
            found = self._references.own(found, own)
        else:
            pools |= own
        found = [placement._replace(positions=some) for placement, some in zip(found, theirs, strict=True)]
        return Placed(found, covers_answers, self._references.last_means())

    def require_same_positions(self, roles: Where, what: str) -> None:
        """For what depends on every token, even if it is changed at only some."""
        matches(self._tokeniser, self._prompts)
        for row, (ours, theirs) in zip(self._prompts, matches(self._tokeniser, self._prompts, roles), strict=True):
            if ours != theirs:
                raise PromptError(f"{row.place}: the roles are at other tokens in the corrupted form, so {what}")

    def _positions(self, roles: Where, outside: bool) -> tuple[list[Tokens], list[Tokens]]:
        """In each prompt, and in its twin if that takes part."""
        tokeniser, prompts = self._tokeniser, self._prompts
        has_twins = self._on_twins or self._edit.method in DIRECTIONS
        if has_twins and not outside:
            ours, theirs = zip(*matches(tokeniser, prompts, roles), strict=True)
            return list(ours), list(theirs)
        if has_twins:
            self.require_same_positions(roles, "what lies outside them cannot be patched")
        every = [tuple(range(len(tokens))) for tokens in tokeniser.prompts(prompts)]
        inside = every if roles is None else positions(tokeniser, prompts, roles)
        found = [tuple(sorted(set(a) - set(b))) for a, b in zip(every, inside, strict=True)] if outside else inside
        return found, found
