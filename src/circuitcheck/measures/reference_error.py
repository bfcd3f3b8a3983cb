"""The error that an ablation owes to its reference, where that was drawn with the prompts, as their twins are.

A mean goes into every prompt alike, so its error is not in their spread. What one member adds to it shows when that
member's values go into its own prompt. The other prompts move the same way as far as they have the same answers.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from circuitcheck.core.interventions import Intervention
from circuitcheck.core.measurement import Measurement
from circuitcheck.measures.references import AS_FIXED, References
from circuitcheck.prompts.tokens import Continuations, Tokens

_AS_DRAWN = "As the answers are lopsided, intervals allow for the draw of that reference, except on rates and ranks."
_LOPSIDED = 0.15
"""Two answers at about 60 to 40. Nearer to even, the error cancels between them, and is not worth another run."""


def with_reference_error(
    found: Measurement,
    interventions: Sequence[Intervention],
    drawn: Mapping[int, References],
    measure: Callable[[Sequence[Intervention]], Measurement],
) -> Measurement:
    """`found` is what `measure` gave for the interventions. `drawn` has the steps whose reference was drawn."""
    references = next(iter(drawn.values()))
    answers = references.tokeniser.continuations(references.source)
    leverage, leans = np.zeros((2, len(found)))
    for rows, shares in references.pooled_rows():
        agreeing = _agreeing([answers[row] for row in rows])
        leverage[rows] = agreeing * shares
        # That a prompt agrees with itself does not make a small pool lopsided.
        leans[rows] = np.minimum(abs(agreeing), abs(agreeing - 1)) / len(rows)
    if found.values.dtype == bool or np.sqrt(np.mean(leans**2)) < _LOPSIDED:
        return found

    own, centre = (measure([_by(method, each, drawn) for each in interventions]).values for method in ("own", "mean"))
    gaps = own - centre
    for rows in references.rows_of_fixed_weight():
        gaps[rows] -= gaps[rows].mean(0)
    methods = tuple(
        each.replace(AS_FIXED, _AS_DRAWN) if references.name in each else each for each in found.origin.methods
    )
    return replace(found, influence=leverage[:, None] * gaps, origin=replace(found.origin, methods=methods))


def _agreeing(answers: Sequence[Continuations]) -> np.ndarray:
    """For each prompt, how many have its answers, itself included, less how many have them the other way round."""
    signs = [
        {answer: sign / len(side) for side, sign in zip(own, (1, -1), strict=True) for answer in side}
        for own in answers
    ]
    totals: Counter[Tokens] = Counter()
    for own in signs:
        totals.update(own)
    return np.array(
        [
            sum(sign * totals[answer] for answer, sign in own.items()) / sum(sign**2 for sign in own.values())
            for own in signs
        ]
    )


def _by(method: str, intervention: Intervention, steps: Mapping[int, References]) -> Intervention:
    return Intervention(
        tuple(replace(edit, method=method) if step in steps else edit for step, edit in enumerate(intervention.edits))
    )
