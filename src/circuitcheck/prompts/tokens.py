"""Prompts and answers to token ids, for one model's tokenizer."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import Answer, Prompt
from circuitcheck.core.prompt_set import Bos, PromptSet
from circuitcheck.core.same_rows import SameRows
from circuitcheck.prompts.chat import ChatTemplate, Span

Tokens = tuple[int, ...]
MAX_ANSWER = 100
_TOKENISE_AT_ONCE = 1024
_ANCHORS = ("\n", "=")
# Their tokenizers add nothing, but their training texts began with the end-of-text token, and so do published prompts.
_GIVEN_BOS = ("gpt2", "gpt_neox")


class Answers(NamedTuple):
    """Sets of next tokens."""

    correct: Tokens
    incorrect: Tokens


class Continuations(NamedTuple):
    """Sets of answers, each of one token or several. There may be no incorrect ones."""

    correct: tuple[Tokens, ...]
    incorrect: tuple[Tokens, ...]

    @property
    def longest(self) -> int:
        return max(map(len, self.correct + self.incorrect))

    @property
    def first_tokens(self) -> Answers:
        return Answers(*(tuple(answer[0] for answer in side) for side in self))

    def single(self, row: Prompt, what: str) -> Answers:
        if self.longest > 1:
            raise PromptError(f"{row.place}: an answer is {self.longest} tokens, and {what} needs answers of one")
        return self.first_tokens


class Tokeniser:
    def __init__(self, tokenizer: Any, vocabulary: int, context: int, family: str) -> None:
        self._tokenizer, self._vocabulary, self._context = tokenizer, vocabulary, context
        self._chat = ChatTemplate(tokenizer)
        self._ids: dict[str, Tokens] = {}
        self._spans: dict[str, list[Span]] = {}
        self.known = SameRows()
        self._bos: Tokens = () if tokenizer.bos_token_id is None else (tokenizer.bos_token_id,)
        whole, (first, *_) = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False) or [None]
        own = tuple(takewhile(lambda token: token != first, whole))
        is_given_bos = family in _GIVEN_BOS and tokenizer.bos_token_id == tokenizer.eos_token_id
        self.start: Tokens = own or (self._bos if is_given_bos else ())
        """What goes before a prompt by default: whatever the model's own tokenizer puts there."""

    def decode(self, token: int) -> str:
        return self._tokenizer.decode([token])

    def prompts(self, prompts: PromptSet) -> list[Tokens]:
        self._learn(self._written(row, row.text) for row in prompts)
        return [self._sequence(row, row.text, prompts.bos) for row in prompts]

    def corrupted(self, prompts: PromptSet) -> list[Tokens | None]:
        """The corrupted prompts, of whatever length, where there are any."""
        self._learn(self._written(row, row.corrupted) for row in prompts if row.corrupted)
        return [self._sequence(row, row.corrupted, prompts.bos) if row.corrupted else None for row in prompts]

    def answers(self, prompts: PromptSet, what: str = "this") -> list[Answers]:
        """For the measurement `what`, which needs one token for each answer, and both sides."""
        found = [each.single(row, what) for row, each in zip(prompts, self.continuations(prompts), strict=True)]
        if lacking := [row for row, each in zip(prompts, found, strict=True) if not each.incorrect]:
            raise PromptError(f"{lacking[0].place}: no 'incorrect' answer, which {what} needs")
        return found

    def continuations(self, prompts: PromptSet) -> list[Continuations]:
        return list(self.known.once(prompts.rows, "continuations", lambda: self._continuations(prompts)))

    def _continuations(self, prompts: PromptSet) -> list[Continuations]:
        # Tokenizers split an answer by what comes before it, and the last word is all that they look at.
        keys = [
            (
                self._written(row, row.text).rsplit(" ", 1)[-1],
                self._as_they_follow(row, row.correct),
                self._as_they_follow(row, row.incorrect),
            )
            for row in prompts
        ]
        self._learn(
            text
            for ending, correct, incorrect in set(keys)
            for answer in correct + incorrect
            if isinstance(answer, str)
            for text in (ending, ending + answer, answer)
        )
        known: dict[object, Continuations] = {}
        for row, key in zip(prompts, keys, strict=True):
            for token, text in row.spelled_ids:
                if not 0 <= token < self._vocabulary or self.decode(token).strip() != text.strip():
                    raise PromptError(
                        f"{row.place}: token id {token} is not {text!r} for this model, so the file's ids are "
                        "another tokenizer's; give both answers as text"
                    )
            if key not in known:
                correct, incorrect = ({self._answer(row, key[0], answer) for answer in side} for side in key[1:])
                known[key] = self._checked(row, Continuations(_distinct(correct), _distinct(incorrect)))
        return [known[key] for key in keys]

    def check_length(self, row: Prompt, tokens: Tokens) -> None:
        if len(tokens) > self._context:
            raise PromptError(f"{row.place}: the prompt has {len(tokens)} tokens; the model reads {self._context}")

    def spans(self, row: Prompt, text: str) -> list[Span]:
        """The characters of each token of the row's prompt or twin, not counting a BOS that is added."""
        self._learn([written := self._written(row, text)])
        return self._chat.spans(row, text, self._spans[written]) if row.speakers else self._spans[written]

    def _written(self, row: Prompt, text: str) -> str:
        return self._chat.text(row, text) if row.speakers else text

    def _as_they_follow(self, row: Prompt, answers: tuple[Answer, ...]) -> tuple[Answer, ...]:
        if row.speakers[-1:] != ("user",) or not (space := self._chat.before_reply):
            return answers
        return tuple(space + each.lstrip(" ") if isinstance(each, str) else each for each in answers)

    def _learn(self, texts: Iterable[str]) -> None:
        new = [text for text in dict.fromkeys(texts) if text not in self._ids]
        for start in range(0, len(new), _TOKENISE_AT_ONCE):
            some = new[start : start + _TOKENISE_AT_ONCE]
            encoded = self._tokenizer(some, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            self._ids.update(zip(some, map(tuple, encoded["input_ids"]), strict=True))
            self._spans.update(zip(some, encoded["offset_mapping"], strict=True))

    def _sequence(self, row: Prompt, text: str, bos: Bos) -> Tokens:
        tokens, start = self._ids[self._written(row, text)], self.start
        if bos == "auto":
            bos = not row.speakers or tokens[: len(start)] == start  # A chat template writes its own start.
        elif bos and not (start := start or self._bos):
            raise PromptError(f"{row.place}: BOS was asked for, but this model has no such token")
        if tokens[: len(start)] != start:
            tokens = (*start, *tokens) if bos else tokens
        elif row.speakers and not bos:
            tokens = tokens[len(start) :]
        self.check_length(row, tokens)
        return tokens

    def _answer(self, row: Prompt, ending: str, answer: Answer) -> Tokens:
        if isinstance(answer, int):
            if not 0 <= answer < self._vocabulary:
                raise PromptError(f"{row.place}: token id {answer} is outside the vocabulary of {self._vocabulary}")
            return (answer,)
        # An answer can merge with the prompt's last word. Alone, some tokenizers would put a space before it.
        found = []
        for anchor in (ending, *_ANCHORS):
            self._learn([anchor, anchor + answer])
            before, joined = self._ids[anchor], self._ids[anchor + answer]
            if joined[: len(before)] == before and len(joined) > len(before):
                found.append(joined[len(before) :])
                if len(found[-1]) == 1:
                    return found[-1]
        alone = self._ids[answer]
        if self._tokenizer.decode(self._ids[ending] + alone).endswith(ending[-1:] + answer):
            found.insert(0 if len(alone) == 1 else len(found), alone)
        if not found:
            raise PromptError(f"{row.place}: the answer {answer!r} has no tokens without a leading space")
        if len(found[0]) > MAX_ANSWER:
            raise PromptError(f"{row.place}: an answer is {len(found[0])} tokens; the limit is {MAX_ANSWER}")
        return found[0]

    def _checked(self, row: Prompt, answers: Continuations) -> Continuations:
        if both := set(answers.correct) & set(answers.incorrect):
            raise PromptError(f"{row.place}: {self._tokenizer.decode(min(both))!r} is both correct and incorrect")
        return answers


def _distinct(answers: set[Tokens]) -> tuple[Tokens, ...]:
    """The probability of " New" includes that of " New York", so in one set only the first counts."""
    return tuple(sorted(each for each in answers if not any(each[:size] in answers for size in range(1, len(each)))))
