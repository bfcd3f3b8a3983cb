"""What heads read and write in an unedited run."""

from collections.abc import Sequence

import numpy as np

from circuitcheck.core.circuit import Roles, role_names
from circuitcheck.core.errors import CircuitcheckError, PromptError
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.origins import Origin
from circuitcheck.core.parts import Names, Part
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.measures.arguments import takes_model_and_prompts
from circuitcheck.measures.queries import checked_heads, plain_cases
lazy from circuitcheck.engine.model import Model

_LONGEST_MAP = 128


@takes_model_and_prompts
def head_attribution(model: Model, prompts: PromptSet, *, scaled: bool = True) -> Measurement:
    """[prompt, layer, head]: direct logit attribution (DLA), what each head adds to the logit difference itself.

    It is z · W_O, passed through the final norm at the run's own scale, · (W_U[correct] − W_U[incorrect]).
    `scaled=False` leaves out the division by that scale, as some papers do; the result is then not in logits.
    A norm that follows attention is held at its own scale too. On a model that caps its logits, this is before the cap.
    """
    heads = model.layout.parts("z", "DLA")
    _require_direct(model, heads, "DLA")
    _require_single_answers(model, prompts)
    executor = model.executor(plain_cases(model, prompts))
    values, names = _of_heads(executor.attribution(scaled), heads)
    label, unit = ("DLA", "logits") if scaled else ("unscaled DLA", "")
    return Measurement(values, prompts, label + _before_cap(model), unit, names, model.rounding, executor.origin)


@takes_model_and_prompts
def attention(model: Model, prompts: PromptSet, heads: Names | None = None, *, to: Roles) -> Measurement:
    """Attention from the last token, summed over the tokens of the roles.

    The shape is [prompt] for one head, [prompt, head] for several, and [prompt, layer, head] if none is named.
    """
    named = () if heads is None else checked_heads(model, heads)
    every = model.layout.parts("pattern", "attention")
    roles = role_names(to)
    executor = model.executor(plain_cases(model, prompts, roles))
    values, names = _of_heads(executor.attention(), every)
    label, rounding = f"attention to {' and '.join(roles)}", model.rounding * values
    found = Measurement(values, prompts, label, "attention", names, rounding, executor.origin)
    return found.named(named) if named else found


@takes_model_and_prompts
def attention_map(model: Model, prompts: PromptSet, head: str, index: int = 0) -> tuple[list[str], np.ndarray]:
    """One prompt's tokens, and the head's [from, to] attention among them."""
    (part,), (case,) = checked_heads(model, head), plain_cases(model, prompts.take([index]))
    model.layout.require(("pattern", part.layer), "attention")
    if (length := len(case.tokens)) > _LONGEST_MAP:
        raise PromptError(f"{prompts[index].place}: {length} tokens; an attention map holds up to {_LONGEST_MAP}")
    rows, columns = np.tril_indices(length)
    asked = [
        case._replace(tokens=case.tokens[: q + 1], read_at=(k,)) for q, k in zip(rows, columns.tolist(), strict=True)
    ]
    pattern = np.zeros((length, length))
    pattern[rows, columns] = model.executor(asked).attention()[:, part.layer, part.unit]
    return [model.tokeniser.decode(token) for token in case.tokens], pattern


@takes_model_and_prompts
def source_attribution(
    model: Model, prompts: PromptSet, head: str, source: Roles, *, toward: str = "answer"
) -> Measurement:
    """[prompt]: the share of a head's DLA that it fetched from the `source` tokens. All sources add up to its DLA.

    With `toward="source"`, it is what the head adds to those tokens' own logits: positive copies, negative suppresses.
    """
    return _written(model, prompts, head, source, toward, attended=True)


@takes_model_and_prompts
def ov_effect(model: Model, prompts: PromptSet, head: str, source: Roles, *, toward: str = "answer") -> Measurement:
    """[prompt]: the head's OV circuit alone: `source_attribution` as if it gave the source all its attention."""
    return _written(model, prompts, head, source, toward, attended=False)


def _written(model: Model, prompts: PromptSet, head: str, source: Roles, toward: str, attended: bool) -> Measurement:
    parts = checked_heads(model, head)
    if toward not in ("answer", "source") or len(parts) > 1:
        raise CircuitcheckError(f"expected one head and toward='answer' or 'source', found {head!r} and {toward!r}")
    what = "DLA" if attended else "OV effect"
    _require_direct(model, parts, f"{what} by source")
    model.layout.require_values(parts[0], f"{what} by source")
    if toward == "answer":
        _require_single_answers(model, prompts)
    executor = model.executor(plain_cases(model, prompts, source))
    values = executor.written_from(parts[0], toward == "source", attended).astype(float)
    label = f"{parts[0]} {what} from {source} toward the {toward}{_before_cap(model)}"
    return Measurement(values, prompts, label, "logits", (), model.rounding, executor.origin | Origin.of_names(*parts))


def _require_direct(model: Model, heads: Sequence[Part], what: str) -> None:
    model.layout.require_zero_point(what)
    for head in heads:
        model.layout.require_path(head, what)


def _before_cap(model: Model) -> str:
    return ", before the soft cap" if model.layout.is_capped else ""


def _of_heads(values: np.ndarray, heads: Sequence[Part]) -> tuple[np.ndarray, tuple[str, ...]]:
    """[prompt, layer, head] for the layers that have heads, and their names."""
    layers = sorted({head.layer for head in heads})
    return values.take(layers, 1).astype(float), tuple(str(head._replace(kind="z")) for head in heads)


def _require_single_answers(model: Model, prompts: PromptSet) -> None:
    for answers, row in zip(model.tokeniser.answers(prompts, "DLA"), prompts, strict=True):
        if max(map(len, answers)) > 1:
            raise PromptError(f"{row.place}: DLA needs single answers, since a set's summed probability is not linear")
