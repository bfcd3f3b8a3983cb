"""Translating prompts and interventions into the engine's terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, repeat
from typing import TYPE_CHECKING, NamedTuple

from circuitcheck.core.circuit import Roles, Where
from circuitcheck.core.errors import CircuitcheckError, PromptError
from circuitcheck.core.interventions import DIRECTIONS, Edit, Hook, Intervention
from circuitcheck.core.origins import Origin
from circuitcheck.core.parts import HEAD_INPUTS, Names, Part, parse_heads
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.engine.jobs import Case, Job, Placement, Pool, UserHook, Variant
from circuitcheck.measures.hooks import bound
from circuitcheck.measures.references import References, drawn
from circuitcheck.prompts.roles import positions, twin_problems
from circuitcheck.prompts.tokens import Tokeniser, Tokens

if TYPE_CHECKING:
    from circuitcheck.engine.anatomy import Anatomy
    from circuitcheck.engine.executor import Executor
    from circuitcheck.engine.model import Model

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


def checked_heads(model: Model, heads: Names) -> tuple[Part, ...]:
    parts = parse_heads(heads)
    for part in parts:
        model.anatomy.check(part)
    return parts


def plain_cases(model: Model, prompts: PromptSet, roles: Roles | None = None, corrupted: bool = False) -> list[Case]:
    tokeniser = model.tokeniser
    tokens = tokeniser.corrupted(prompts) if corrupted else tokeniser.prompts(prompts)
    read_at = [()] * len(prompts) if roles is None else positions(tokeniser, prompts, roles)
    return list(map(Case, tokens, repeat(()), tokeniser.answers(prompts), read_at, count()))


def query(model: Model, prompts: PromptSet, interventions: Sequence[Intervention], corrupted: bool = False) -> Executor:
    """The interventions differ only in their parts and receivers, so they make one job."""
    anatomy, first = model.anatomy, interventions[0]
    edited = [list(_edited(anatomy, intervention)) for intervention in interventions]
    slots = sorted({slot: None for some in edited for _, slot in some}, key=lambda slot: slot.step)
    number = {slot: index for index, slot in enumerate(slots)}
    variants = tuple(
        Variant(tuple(sorted((part, number[slot]) for part, slot in some)), _receivers(anatomy, intervention))
        for some, intervention in zip(edited, interventions, strict=True)
    )

    restoring = any(edit.method == "restore" for edit in first.edits)
    plain = plain_cases(model, prompts, corrupted=corrupted or restoring)
    tokens = [case.tokens for case in plain]
    placements: list[list[Placement]] = []
    pools: dict[str, Pool] = {}
    fills, methods = [], []
    steps: list[int | UserHook] = []
    for step, edit in enumerate(first.steps):
        if isinstance(edit, Hook):
            steps.append(bound(edit, prompts, partial(_located, model.tokeniser, prompts, corrupted or restoring)))
            continue
        source = _Source(model, prompts, edit, tokens, restoring)
        methods.append(source.in_words)
        for slot in (slot for slot in slots if slot.step == step):
            steps.append(number[slot])
            placements.append(source.placements(slot, pools))
            fills.append(edit.method if edit.method in ("zero", "mean") else "donor")

    cases = [case._replace(placements=tuple(some[case.number] for some in placements)) for case in plain]
    job = Job(variants, tuple(fills), pools, tuple(steps))
    if any(kind in ("z", "v") for kind, _ in job.sites("zero")):
        anatomy.require_zero_point("zero ablation")
    executor = model.executor(cases, job if first.steps else None)
    named = [part for each in interventions for edit in each.edits for part in (*edit.circuit.parts, *edit.to)]
    return replace(executor, origin=executor.origin | Origin(methods=tuple(methods)) | Origin.of_names(*named))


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
        inside = _located(self._tokeniser, self._prompts, self._on_pairs, slot.roles)
        if not slot.outside:
            return inside
        return [tuple(sorted(set(range(len(t))) - set(some))) for t, some in zip(self._tokens, inside, strict=True)]


def _located(tokeniser: Tokeniser, prompts: PromptSet, on_pairs: bool, roles: tuple[str, ...]) -> list[Tokens]:
    """The roles' positions. `on_pairs` if they must hold for the twins too."""
    for row, problem in zip(prompts, twin_problems(tokeniser, prompts, roles) if on_pairs else [], strict=False):
        if problem:
            raise PromptError(
                f"{row.place}: {problem}, so it cannot be patched there; fix the pair, or leave such pairs out "
                f"with drop_unpatchable(model, prompts, at={' '.join(roles)!r})"
            )
    return positions(tokeniser, prompts, roles)


def _edited(anatomy: Anatomy, intervention: Intervention) -> Iterator[tuple[Part, _Slot]]:
    """Each part that is replaced, and where."""
    for step, edit in enumerate(intervention.steps):
        if isinstance(edit, Hook):
            continue
        for part, roles in edit.circuit.members:
            anatomy.check(part)
            if roles or not edit.all_other:
                yield Part(*part), _Slot(step, roles, bool(edit.all_other))
        spared = set(edit.circuit.parts)
        for kind in edit.all_other:
            every = anatomy.parts(kind, "running a circuit alone")
            yield from ((part, _Slot(step, None, False)) for part in every if part not in spared)


def _receivers(anatomy: Anatomy, intervention: Intervention) -> tuple[Part, ...]:
    if not (edit := next((edit for edit in intervention.edits if edit.to), None)):
        return ()
    inputs = () if isinstance(edit.to, str) else tuple(sorted(Part(*part) for part in edit.to))
    for receiver in inputs:
        anatomy.check(receiver)
        if receiver.kind not in HEAD_INPUTS:
            raise CircuitcheckError(f"a path ends at 'logits' or at a head's input, like L9H9.q; not at {receiver}")
    for sender in edit.circuit.parts:
        if sender.kind in HEAD_INPUTS:
            raise CircuitcheckError(f"a path starts at a head, an MLP or a neuron; not at {sender}")
        if inputs and sender.layer >= inputs[0].layer:
            raise CircuitcheckError(f"no path leads from {sender} to {inputs[0]}, which is not in a later layer")
        if sender.kind == "neuron" and (whole := Part(sender.layer, "mlp")) in edit.circuit.parts:
            raise CircuitcheckError(f"{sender} is part of {whole}, so a path from both would count it twice")
    for part in (*edit.circuit.parts, *inputs):
        anatomy.require_path(part, "path patching")
    return inputs or (Part(anatomy.n_layers, "resid"),)
