"""What heads read and write in an unedited run."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from circuitcheck.core.circuit import Roles, role_names
from circuitcheck.core.errors import CircuitcheckError, PromptError
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.origins import Origin
from circuitcheck.core.parts import Names, all_heads
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.engine.jobs import Case, Item
from circuitcheck.measures.queries import checked_heads, plain_items

if TYPE_CHECKING:
    from circuitcheck.engine.model import Model

_LONGEST_MAP = 128


def head_attribution(model: Model, prompts: PromptSet, *, scaled: bool = True) -> Measurement:
    """[prompt, layer, head]: direct logit attribution (DLA), what each head adds to the logit difference itself.

    It is z · W_O, passed through the final norm at the run's own scale, · (W_U[correct] − W_U[incorrect]).
    `scaled=False` leaves out the division by that scale, as some papers do; the result is then not in logits.
    """
    values = model.executor.attribution(_single_answers(plain_items(model, prompts), prompts), scaled)
    label, unit = ("DLA", "logits") if scaled else ("unscaled DLA", "")
    return Measurement(values.astype(float), prompts, label, unit, _head_names(model), model.rounding, model.origin)


def attention(model: Model, prompts: PromptSet, heads: Names | None = None, *, to: Roles) -> Measurement:
    """Attention from the last token, summed over the tokens of the roles.

    The shape is [prompt] for one head, [prompt, head] for several, and [prompt, layer, head] if none is named.
    """
    named = () if heads is None else checked_heads(model, heads)
    roles = role_names(to)
    values = model.executor.attention(plain_items(model, prompts, roles)).astype(float)
    label, rounding = f"attention to {' and '.join(roles)}", model.rounding * values
    found = Measurement(values, prompts, label, "attention", _head_names(model), rounding, model.origin)
    return found.named(named) if named else found


def attention_map(model: Model, prompts: PromptSet, head: str, index: int = 0) -> tuple[list[str], np.ndarray]:
    """One prompt's tokens, and the head's [from, to] attention among them."""
    (part,), ((case, answers, _),) = checked_heads(model, head), plain_items(model, prompts.take([index]))
    if (length := len(case.tokens)) > _LONGEST_MAP:
        raise PromptError(f"{prompts[index].place}: {length} tokens; an attention map holds up to {_LONGEST_MAP}")
    rows, columns = np.tril_indices(length)
    asked = [Item(Case(case.tokens[: q + 1]), answers, (k,)) for q, k in zip(rows, columns.tolist(), strict=True)]
    pattern = np.zeros((length, length))
    pattern[rows, columns] = model.executor.attention(asked)[:, part.layer, part.unit]
    return [model.tokeniser.decode(token) for token in case.tokens], pattern


def source_attribution(
    model: Model, prompts: PromptSet, head: str, source: Roles, *, toward: str = "answer"
) -> Measurement:
    """[prompt]: the share of a head's DLA that it fetched from the `source` tokens. All sources add up to its DLA.

    With `toward="source"`, it is what the head adds to those tokens' own logits: positive copies, negative suppresses.
    """
    return _written(model, prompts, head, source, toward, attended=True)


def ov_effect(model: Model, prompts: PromptSet, head: str, source: Roles, *, toward: str = "answer") -> Measurement:
    """[prompt]: the head's OV circuit alone: `source_attribution` as if it gave the source all its attention."""
    return _written(model, prompts, head, source, toward, attended=False)


def _written(model: Model, prompts: PromptSet, head: str, source: Roles, toward: str, attended: bool) -> Measurement:
    parts = checked_heads(model, head)
    if toward not in ("answer", "source") or len(parts) > 1:
        raise CircuitcheckError(f"expected one head and toward='answer' or 'source', found {head!r} and {toward!r}")
    asked = plain_items(model, prompts, source)
    asked = _single_answers(asked, prompts) if toward == "answer" else asked
    values = model.executor.written_from(asked, parts[0], toward == "source", attended).astype(float)
    label = f"{parts[0]} {'DLA' if attended else 'OV effect'} from {source} toward the {toward}"
    return Measurement(values, prompts, label, "logits", (), model.rounding, model.origin | Origin.of_names(*parts))


def _head_names(model: Model) -> tuple[str, ...]:
    return tuple(map(str, all_heads(model.n_layers, model.n_heads)))


def _single_answers(items: list[Item], prompts: PromptSet) -> list[Item]:
    for item, row in zip(items, prompts, strict=True):
        if max(map(len, item.answers)) > 1:
            raise PromptError(f"{row.place}: DLA needs single answers, since a set's summed probability is not linear")
    return items
