"""Translating prompts and interventions into the engine's terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from circuitcheck.core.circuit import Roles, Where
from circuitcheck.core.errors import CircuitcheckError, PromptError
from circuitcheck.core.interventions import DIRECTIONS, Edit, Hook, Intervention
from circuitcheck.core.origins import Origin
from circuitcheck.core.parts import HEAD_INPUTS, Names, Part, parse_heads
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.engine.jobs import Case, Item, Job, Placement, Pool, Variant
from circuitcheck.measures.references import References, drawn
from circuitcheck.prompts.roles import positions, twin_problems
from circuitcheck.prompts.tokens import Tokens

if TYPE_CHECKING:
    from circuitcheck.engine.model import Model
    from circuitcheck.engine.network import Network

_IN_WORDS = {
    "zero": "Zero ablation: the output is set to zero, with no reference.",
    "restore": "Patching: the clean prompt's values are put into the run of {}.",
    "corrupt": "Corruption: the values of {} are put into the clean run.",
}


class _Slot(NamedTuple):
    """One set of positions that one step of the interventions edits."""

    step: int
    roles: Where
    outside: bool
    """Whether it is every position but the roles'."""


@dataclass(frozen=True)
class Query:
    items: list[Item]
    job: Job
    steps: list[int | Hook]
    """The job's slots and the user's hooks, in the order that they act."""
    origin: Origin


def checked_heads(model: Model, heads: Names) -> tuple[Part, ...]:
    parts, network = parse_heads(heads), model.executor.network
    for part in parts:
        network.check(part)
    return parts


def plain_items(model: Model, prompts: PromptSet, roles: Roles | None = None, corrupted: bool = False) -> list[Item]:
    tokeniser = model.tokeniser
    tokens = tokeniser.corrupted(prompts) if corrupted else tokeniser.prompts(prompts)
    read = [()] * len(prompts) if roles is None else positions(tokeniser, prompts, roles)
    return list(map(Item, map(Case, tokens), tokeniser.answers(prompts), read))


def query(model: Model, prompts: PromptSet, interventions: Sequence[Intervention], corrupted: bool = False) -> Query:
    """The interventions differ only in their parts and receivers, so they run in the same batches."""
    network, first = model.executor.network, interventions[0]
    edited = [list(_edited(network, intervention)) for intervention in interventions]
    slots = sorted({slot: None for some in edited for _, slot in some}, key=lambda slot: slot.step)
    number = {slot: index for index, slot in enumerate(slots)}
    variants = tuple(
        Variant(tuple(sorted((part, number[slot]) for part, slot in some)), _receivers(network, intervention))
        for some, intervention in zip(edited, interventions, strict=True)
    )

    restoring = any(edit.method == "restore" for edit in first.edits)
    plain = plain_items(model, prompts, corrupted=corrupted or restoring)
    tokens = [item.case.tokens for item in plain]
    placements: list[list[Placement]] = []
    pools: dict[str, Pool] = {}
    fills, methods = [], []
    steps: list[int | Hook] = []
    for step, edit in enumerate(first.steps):
        if isinstance(edit, Hook):
            steps.append(edit)
            continue
        source = _Source(model, prompts, edit, tokens, restoring)
        methods.append(source.in_words)
        for slot in (slot for slot in slots if slot.step == step):
            steps.append(number[slot])
            placements.append(source.placements(slot, pools))
            fills.append(edit.method if edit.method in ("zero", "mean") else "donor")

    items = [
        item._replace(case=Case(item.case.tokens, tuple(some[row] for some in placements)))
        for row, item in enumerate(plain)
    ]
    named = [part for each in interventions for edit in each.edits for part in (*edit.circuit.parts, *edit.to)]
    origin = model.origin | Origin(methods=tuple(methods)) | Origin.of_names(*named)
    return Query(items, Job(variants, tuple(fills), pools), steps, origin)


class _Source:
    """Where one edit's values come from."""

    def __init__(self, model: Model, prompts: PromptSet, edit: Edit, tokens: list[Tokens], restoring: bool) -> None:
        self._tokeniser, self._edit, self._tokens = model.tokeniser, edit, tokens
        by_column = edit.method == "corrupt" and isinstance(edit.reference, str)
        self._prompts = prompts.corrupted_by(str(edit.reference)) if by_column else prompts
        self._on_pairs = restoring or edit.method in DIRECTIONS
        if edit.method in ("mean", "resample"):
            self._references = References.of(model.tokeniser, prompts, edit.reference)
            self.in_words = self._references.in_words(edit.method)
        else:
            twin = f"its twin in the column {edit.reference!r}" if by_column else "its corrupted twin"
            self.in_words = _IN_WORDS[edit.method].format(twin)

    def placements(self, slot: _Slot, pools: dict[str, Pool]) -> list[Placement]:
        """One for each prompt. The pools that they take means over are added to `pools`."""
        tokeniser, method, edited = self._tokeniser, self._edit.method, self._positions(slot)
        if method == "zero":
            return [Placement(some) for some in edited]
        if method in DIRECTIONS:
            donors = (tokeniser.prompts if method == "restore" else tokeniser.corrupted)(self._prompts)
            return list(map(Placement, edited, edited, donors))
        found, own = self._references.placements(edited, None if slot.outside else slot.roles)
        if method == "resample":
            return drawn(self._tokens, found, own, self._edit.seed)
        pools |= own
        return found

    def _positions(self, slot: _Slot) -> list[Tokens]:
        if slot.roles is None:
            return [tuple(range(len(sequence))) for sequence in self._tokens]
        problems = twin_problems(self._tokeniser, self._prompts, slot.roles) if self._on_pairs else []
        for row, problem in zip(self._prompts, problems, strict=False):
            if problem:
                raise PromptError(
                    f"{row.place}: {problem}, so it cannot be patched there; fix the pair, or leave such pairs out "
                    f"with drop_unpatchable(model, prompts, at={' '.join(slot.roles)!r})"
                )
        inside = positions(self._tokeniser, self._prompts, slot.roles)
        if not slot.outside:
            return inside
        return [tuple(sorted(set(range(len(t))) - set(some))) for t, some in zip(self._tokens, inside, strict=True)]


def _edited(network: Network, intervention: Intervention) -> Iterator[tuple[Part, _Slot]]:
    """Each part that is replaced, and where."""
    for step, edit in enumerate(intervention.steps):
        if isinstance(edit, Hook):
            continue
        for part, roles in edit.circuit.members:
            network.check(part)
            if roles or not edit.all_other:
                yield Part(*part), _Slot(step, roles, bool(edit.all_other))
        spared = set(edit.circuit.parts)
        for kind in edit.all_other:
            every = (
                Part(layer, kind, unit) for layer in range(network.n_layers) for unit in range(network.units(kind))
            )
            yield from ((part, _Slot(step, None, False)) for part in every if part not in spared)


def _receivers(network: Network, intervention: Intervention) -> tuple[Part, ...]:
    if not (edit := next((edit for edit in intervention.edits if edit.to), None)):
        return ()
    inputs = () if isinstance(edit.to, str) else tuple(sorted(Part(*part) for part in edit.to))
    for receiver in inputs:
        network.check(receiver)
        if receiver.kind not in HEAD_INPUTS:
            raise CircuitcheckError(f"a path ends at 'logits' or at a head's input, like L9H9.q; not at {receiver}")
    for sender in edit.circuit.parts:
        if sender.kind in HEAD_INPUTS:
            raise CircuitcheckError(f"a path starts at a head, an MLP or a neuron; not at {sender}")
        if inputs and sender.layer >= inputs[0].layer:
            raise CircuitcheckError(f"no path leads from {sender} to {inputs[0]}, which is not in a later layer")
    return inputs or (Part(network.n_layers, "resid"),)
