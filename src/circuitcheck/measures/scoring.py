"""From a query to scores. An answer of several tokens is scored by teacher forcing, with one case for each prefix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from circuitcheck.core.errors import CircuitcheckError, PromptError
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.origins import Origin
from circuitcheck.core.prompt import Prompt
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.engine.jobs import Case
from circuitcheck.measures.queries import Query
from circuitcheck.prompts.noise import plain
from circuitcheck.prompts.tokens import Answers, Continuations, Tokens

if TYPE_CHECKING:  # A dataclass would resolve a lazy import, and so load torch.
    from circuitcheck.engine.model import Model


class _Metric(NamedTuple):
    label: str
    unit: str
    better: int = 1
    """−1 if a run that is nearer the intact one has less of it."""


METRICS = {
    "logit": _Metric("logit difference", "logits"),
    "probability": _Metric("probability difference", "probability"),
    "log_probability": _Metric("log-probability", "nats"),
    "kl": _Metric("KL divergence from the intact run", "nats", better=-1),
}


@dataclass(frozen=True)
class Scored:
    """What a user's metric is told about the prompt that it scores."""

    row: Prompt
    tokens: list[int]
    _answers: Continuations

    @property
    def correct(self) -> list[int]:
        return list(self._answers.single(self.row, "your own metric").correct)

    @property
    def incorrect(self) -> list[int]:
        return list(self._answers.single(self.row, "your own metric").incorrect)


Metric = str | Callable[[Any, Scored], Any]
"""One of METRICS, or a function of the last token's logits and the prompt."""


def better(metric: Metric) -> int:
    return METRICS[metric].better if isinstance(metric, str) and metric in METRICS else 1


@dataclass(frozen=True)
class Scorer:
    model: Model
    prompts: PromptSet
    query: Query
    untrained: int | None = None
    """A seed for random weights, in place of the model's."""
    lens: bool = False
    """Score the residual stream at each layer, in place of each variant's final one."""

    def measure(self, metric: Metric) -> Measurement:
        """[prompt, variant]"""
        if callable(metric):
            label, unit = getattr(metric, "__name__", "metric").strip("<>").replace("_", " "), ""
            values, is_yes_or_no, origin = self._own(metric)
            # Nothing says which answers rounding could have flipped, so where it is coarse they stay numbers.
            if is_yes_or_no and self.model.precision in ("float32", "float64"):
                return Measurement(values.astype(bool), self.prompts, label, "rate", origin=origin)
            # Of your own metric only the size is known: about 1 is taken as logits, and less as a probability.
            scale = np.maximum(abs(values).clip(0.01, 1), abs(values) / 10)
        elif metric not in METRICS:
            raise CircuitcheckError(f"unknown metric {metric!r}; expected {', '.join(METRICS)} or a function")
        elif metric == "kl":
            label, unit, _ = METRICS[metric]
            intact = self.model.tokeniser.prompts(self.prompts)
            cases = [case._replace(baseline=intact[case.number]) for case in self.query.cases]
            values, origin = self._scores(cases, metric)
            scale = np.sqrt(2 * values).clip(0.1)  # Near zero, KL is of the second order in the logits.
        else:
            label, unit = METRICS[metric].label + " per token" * self.prompts.per_token, METRICS[metric].unit
            values, scale, origin = self._of_answers(metric)
        return Measurement(values, self.prompts, label, unit, rounding=self.model.rounding * scale, origin=origin)

    def top_tokens(self) -> Measurement:
        tokens, is_close, origin = self._top(self.query.cases)
        return Measurement(tokens, self.prompts, rounding=is_close, origin=origin)

    def is_correct(self) -> Measurement:
        """Whether taking the likeliest token each time spells a correct answer."""
        answers = [each.correct for each in self._answers]
        cases, place = self._forced(answers)
        tokens, is_close, origin = self._top(cases)
        found, unsure = np.zeros(len(answers), bool), np.zeros(len(answers), bool)
        for row, own in enumerate(answers):
            said: Tokens = ()
            while (row, said) in place:
                unsure[row] |= is_close[place[row, said]]
                said = (*said, int(tokens[place[row, said]]))
            found[row] = said in own
        return Measurement(found, self.prompts, unit="rate", rounding=unsure, origin=origin)

    @property
    def _answers(self) -> list[Continuations]:
        return self.model.tokeniser.continuations(self.prompts)

    def _of_answers(self, metric: str) -> tuple[np.ndarray, Any, Origin]:
        """The values, how many times the rounding of one logit each could be off, and their origin."""
        answers = self._answers
        if metric == "log_probability":
            answers = [each._replace(incorrect=()) for each in answers]
        elif lacking := [row for row, each in zip(self.prompts, answers, strict=True) if not each.incorrect]:
            raise PromptError(
                f"{lacking[0].place}: no 'incorrect' answer, which a {METRICS[metric].label} needs; "
                "add one, or use log_prob or metric='log_probability'"
            )
        lengths = np.array([[each.longest] for each in answers])
        if metric == "log_probability" or lengths.max() > 1:
            sides, origin = self._log_probabilities(answers)
            if metric != "probability":
                return sides[..., 0] - (sides[..., 1] if metric == "logit" else 0), lengths, origin
            sides = np.exp(sides)
        else:
            sides, origin = self._scores(self.query.cases, metric)
            if metric == "logit":
                return sides, 1, origin
        # An error in a logit moves a probability in proportion to its size.
        return sides[..., 0] - sides[..., 1], sides.sum(-1) * lengths, origin

    def _log_probabilities(self, answers: Sequence[Continuations]) -> tuple[np.ndarray, Origin]:
        """[prompt, variant, 2]: of the correct answers together, and of the incorrect ones."""
        both = [each.correct + each.incorrect for each in answers]
        cases, place = self._forced(both)
        columns: list[dict[int, int]] = [{} for _ in cases]  # For each case, the tokens that may follow it.
        for row, answer in ((row, answer) for row, own in enumerate(both) for answer in own):
            for size, token in enumerate(answer):
                following = columns[place[row, answer[:size]]]
                following.setdefault(token, len(following))
        width = max(map(len, columns))
        wanted = [Answers((*tokens, *[0] * (width - len(tokens))), ()) for tokens in columns]
        asked = [case._replace(answers=each) for case, each in zip(cases, wanted, strict=True)]
        steps, origin = self._scores(asked, "log_probabilities")

        def whole(row: int, answer: Tokens) -> np.ndarray:
            at = [place[row, answer[:size]] for size in range(len(answer))]
            total = steps[at, :, [columns[case][token] for case, token in zip(at, answer, strict=True)]].sum(0)
            return total / len(answer) if self.prompts.per_token else total

        found = np.full((len(answers), steps.shape[1], 2), -np.inf)
        for row, sides in enumerate(answers):
            for side, answer in ((side, answer) for side, some in enumerate(sides) for answer in some):
                found[row, :, side] = np.logaddexp(found[row, :, side], whole(row, answer))
        return found, origin

    def _forced(self, answers: Sequence[Sequence[Tokens]]) -> tuple[list[Case], dict[tuple[int, Tokens], int]]:
        """A case for each prompt and each start of its answers, and the place of each among those."""
        starts = dict.fromkeys(
            (row, each[:size]) for row, own in enumerate(answers) for each in own for size in range(len(each))
        )
        cases = [self.query.continued(row, prefix) for row, prefix in starts]
        for case in cases:
            self.model.tokeniser.check_length(self.prompts[case.number], case.tokens)
        return cases, {start: index for index, start in enumerate(starts)}

    def _top(self, cases: Sequence[Case]) -> tuple[np.ndarray, np.ndarray, Origin]:
        """Each case's likeliest token, and whether rounding could have made it another."""
        values, origin = self._scores(cases, "top")
        tokens, leads = values[:, 0].T
        if np.isnan(leads).any():
            raise PromptError(
                f"{self.prompts[cases[np.isnan(leads).argmax()].number].place}: the model's logits are NaN"
            )
        return tokens.astype(int), leads <= self.model.rounding, origin

    def _own(self, metric: Callable[[Any, Scored], Any]) -> tuple[np.ndarray, bool, Origin]:
        """The values, whether the metric gave only booleans, and their origin."""
        answers, kinds = self._answers, set[str]()

        def score(logits: Any, case: Case) -> float:
            row = self.prompts[case.number]
            value = metric(logits, Scored(row, list(map(plain, case.tokens)), answers[case.number]))
            kinds.add(str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch."))
            try:
                return float(value)
            except TypeError, ValueError, RuntimeError:
                raise CircuitcheckError(f"{row.place}: the metric gave {value!r:.60}, not one number") from None

        values, origin = self._scores(self.query.cases, score)
        return values, kinds == {"bool"}, origin

    def _scores(self, cases: Sequence[Case], score: Any) -> tuple[np.ndarray, Origin]:
        executor = self.model.executor(cases, self.query.job, self.untrained)
        return executor.scores(score, self.lens).astype(float), executor.origin | self.query.origin
