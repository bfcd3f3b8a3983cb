"""Translating prompts and interventions into the engine's terms."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, repeat
from typing import NamedTuple

import numpy as np
import xxhash

from circuitcheck.core.circuit import Circuit, Roles, Where
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.interventions import DIRECTIONS, Edit, Hook, Intervention
from circuitcheck.core.origins import Origin
from circuitcheck.core.parts import HEAD_INPUTS, Names, Part, parse_heads
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.engine.jobs import Case, Change, Job, Pool, UserHook, Variant, Wiring
from circuitcheck.measures.hooks import bound
from circuitcheck.measures.references import References
from circuitcheck.measures.sources import Placed, Source
from circuitcheck.prompts.roles import positions
from circuitcheck.prompts.tokens import Tokeniser, Tokens
from circuitcheck.prompts.twins import matches, required_twins
lazy from circuitcheck.engine.layout import Layout
lazy from circuitcheck.engine.model import Model


class _Slot(NamedTuple):
    """One set of positions that one step of the interventions edits."""

    step: int
    roles: Where
    outside: bool = False
    """Whether it is every position but the roles'."""


@dataclass(frozen=True)
class Query:
    cases: list[Case]
    job: Job | None = None
    origin: Origin = field(default_factory=Origin)
    slots: Sequence[Placed] = ()
    drawn: Mapping[int, References] = field(default_factory=dict)
    """By step, the references that were drawn with the prompts."""

    def continued(self, row: int, prefix: Tokens) -> Case:
        """That prompt's case, followed by the start of an answer."""
        case = self.cases[row]
        placements = tuple(slot.continued(row, len(case.tokens), prefix) for slot in self.slots)
        return case._replace(tokens=case.tokens + prefix, placements=placements)


def checked_heads(model: Model, heads: Names) -> tuple[Part, ...]:
    parts = parse_heads(heads)
    for part in parts:
        model.layout.check(part)
    return parts


def plain_cases(model: Model, prompts: PromptSet, roles: Roles | None = None, on_twins: bool = False) -> list[Case]:
    """Their answers are the first tokens only; `Scorer` follows the longer ones."""
    tokeniser = model.tokeniser
    tokens = required_twins(tokeniser, prompts) if on_twins else tokeniser.prompts(prompts)
    read_at = [()] * len(prompts) if roles is None else _located(tokeniser, prompts, on_twins, roles)
    answers = [each.first_tokens for each in tokeniser.continuations(prompts)]
    return list(map(Case, tokens, repeat(()), answers, read_at, count()))


def query(model: Model, prompts: PromptSet, interventions: Sequence[Intervention], corrupted: bool = False) -> Query:
    """The interventions differ only in their parts, directions and receivers, so they make one job."""
    layout, first = model.layout, interventions[0]
    on_twins = corrupted or any(edit.method == "restore" for edit in first.edits)
    plain = plain_cases(model, prompts, on_twins=on_twins)
    if not first.steps:
        return Query(plain)
    if any(edit.is_of_edges for each in interventions for edit in each.edits):
        return _of_edges(model, prompts, plain, [each.edits[0] for each in interventions], on_twins)

    vectors: dict[str, np.ndarray] = {}
    edited = [list(_edited(model, intervention, vectors)) for intervention in interventions]
    # A row of a pattern depends on every earlier token, so its values come by way of a slot that covers them all.
    of_patterns = {slot: _Slot(slot.step, None) for some in edited for part, slot, _ in some if part.kind == "pattern"}
    acting = dict.fromkeys(slot for some in edited for _, slot, _ in some)
    slots = sorted(dict.fromkeys([*acting, *of_patterns.values()]), key=lambda slot: slot.step)
    number = {slot: index for index, slot in enumerate(slots)}
    variants = tuple(
        Variant(tuple(sorted(Change(part, number[slot], key) for part, slot, key in some)), _receivers(layout, each))
        for some, each in zip(edited, interventions, strict=True)
    )

    placed: list[Placed] = []
    pools: dict[str, Pool] = {}
    fills, methods, drawn = [], [], {}
    steps: list[int | UserHook] = []
    for step, edit in enumerate(first.steps):
        if isinstance(edit, Hook):
            steps.append(bound(edit, prompts, partial(_located, model.tokeniser, prompts, on_twins)))
            continue
        source = Source(model.tokeniser, prompts, edit, on_twins)
        methods.append(source.in_words)
        if source.drawn:
            drawn[step] = source.drawn
        for slot in (slot for slot in slots if slot.step == step):
            if slot in of_patterns:
                source.require_same_positions(slot.roles, "its attention pattern cannot be patched")
            steps.append(number[slot])
            found = source.placed(slot.roles, slot.outside, pools)
            placed.append(found if slot in acting else found.idle())
            fills.append(_fill(edit))

    covering = {number[slot]: number[whole] for slot, whole in of_patterns.items()}
    job = Job(variants, tuple(fills), pools, tuple(steps), vectors, covering)
    if any(kind in ("z", "v") for kind, _ in job.sites("zero")):
        layout.require_zero_point("zero ablation")
    cases = [case._replace(placements=tuple(slot.placements[case.number] for slot in placed)) for case in plain]
    edits = [edit for each in interventions for edit in each.edits]
    named = [name for edit in edits for name in (*edit.circuit.parts, *edit.to, edit.circuit.along)]
    return Query(cases, job, Origin(methods=tuple(methods)) | Origin.of_names(*named), placed, drawn)


def edge_numbers(model: Model, circuit: Circuit) -> np.ndarray:
    if circuit.members:
        raise CircuitcheckError(f"expected edges, such as 'L5H5->L8H6.v', found {circuit}")
    if circuit.graph not in (None, model.graph):
        raise CircuitcheckError(f"the circuit is for a model with {circuit.graph}, but {model.name} has {model.graph}")
    return model.graph.numbers(circuit.edges)


def _of_edges(model: Model, prompts: PromptSet, plain: list[Case], edits: Sequence[Edit], on_twins: bool) -> Query:
    if edits[0].method == "zero":
        model.layout.require_zero_point("zero ablation")
    pools: dict[str, Pool] = {}
    source = Source(model.tokeniser, prompts, edits[0], on_twins)
    placed = source.placed(None, False, pools)
    writers = (("input", 0), *((kind, layer) for layer in range(model.n_layers) for kind in ("z", "mlp")))
    job = Job(
        tuple(Variant((), wiring=_wiring(model, edit)) for edit in edits),
        (_fill(edits[0]),),
        pools,
        (0,),
        {},
        {},
        writers,
    )
    cases = [case._replace(placements=(own,)) for case, own in zip(plain, placed.placements, strict=True)]
    origin = Origin(methods=(source.in_words,)) | Origin.of_names(*(edit.circuit for edit in edits))
    return Query(cases, job, origin, [placed], {0: source.drawn} if source.drawn else {})


def _wiring(model: Model, edit: Edit) -> Wiring:
    numbers, spares = np.sort(edge_numbers(model, edit.circuit)), bool(edit.all_other)
    if edit.method == "zero" and len(numbers) and not spares:
        # Taking every writer out of a stream would leave its rounding, which a norm magnifies. So the rest are added.
        numbers, spares = np.delete(np.arange(len(model.graph)), numbers), True
    return Wiring(tuple(numbers.tolist()), spares)


def _fill(edit: Edit) -> str:
    return edit.method if edit.method in ("zero", "mean", "steer") else "donor"


def _located(tokeniser: Tokeniser, prompts: PromptSet, on_twins: bool, roles: Roles) -> list[Tokens]:
    if on_twins:
        return [theirs for _, theirs in matches(tokeniser, prompts, roles)]
    return positions(tokeniser, prompts, roles)


def _edited(
    model: Model, intervention: Intervention, vectors: dict[str, np.ndarray]
) -> Iterator[tuple[Part, _Slot, str]]:
    """Each part that is changed, where, and along which of `vectors`, to which any direction is added."""
    for step, edit in enumerate(intervention.steps):
        if isinstance(edit, Hook):
            continue
        key = _along(model, edit, vectors)
        for named, roles in edit.circuit.members:
            if named.kind == "pattern" and edit.method not in DIRECTIONS:
                raise CircuitcheckError(f"{named} can be patched from the twin, but has no {edit.method} ablation")
            for part in model.layout.expanded(named):
                if roles or not edit.all_other:
                    yield part, _Slot(step, roles, bool(edit.all_other)), key
        spared = set(edit.circuit.parts)
        for kind in edit.all_other:
            every = model.layout.parts(kind, "running a circuit alone")
            yield from ((part, _Slot(step, None), "") for part in every if part not in spared)


def _along(model: Model, edit: Edit, vectors: dict[str, np.ndarray]) -> str:
    if (direction := edit.circuit.along) is None:
        return ""
    for part in direction.sites:
        model.layout.check(part)
        if (size := direction.vectors.shape[1]) != (width := model.layout.widths[part.kind, part.layer]):
            raise CircuitcheckError(f"{direction.name} has {size} numbers, but {part} has {width}")
    found = direction.vectors * edit.amount if edit.method == "steer" else direction.basis
    # Rounded as the engine would, so that one direction at two lengths is ablated once.
    found = found.astype(np.float64 if model.precision == "float64" else np.float32)
    vectors[key := xxhash.xxh3_128_hexdigest(found.tobytes())] = found
    return key


def _receivers(layout: Layout, intervention: Intervention) -> tuple[Part, ...]:
    if not (edit := next((edit for edit in intervention.edits if edit.to), None)):
        return ()
    inputs = () if isinstance(edit.to, str) else tuple(sorted(Part(*part) for part in edit.to))
    for receiver in inputs:
        layout.check(receiver)
        if receiver.kind not in HEAD_INPUTS:
            raise CircuitcheckError(f"a path ends at 'logits' or at a head's input, like L9H9.q; not at {receiver}")
    senders = [part for named in edit.circuit.parts for part in layout.expanded(named)]
    for sender in senders:
        if sender.kind not in ("z", "mlp", "neuron") or edit.circuit.along:
            raise CircuitcheckError(
                f"a path starts at a head, an MLP or a neuron; not at {edit.circuit.along or sender}"
            )
        if inputs and sender.layer >= inputs[0].layer:
            raise CircuitcheckError(f"no path leads from {sender} to {inputs[0]}, which is not in a later layer")
        if sender.kind == "neuron" and (whole := Part(sender.layer, "mlp")) in senders:
            raise CircuitcheckError(f"{sender} is part of {whole}, so a path from both would count it twice")
    for part in (*senders, *inputs):
        layout.require_path(part, "path patching")
    return inputs or (Part(layout.n_layers, "resid"),)
