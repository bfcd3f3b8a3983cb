"""Prompts and answers to token ids, for one model's tokenizer."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import Answer, Prompt
from circuitcheck.core.prompt_set import Bos, PromptSet
from circuitcheck.prompts.chat import ChatTemplate, Span

Tokens = tuple[int, ...]
_TOKENISE_AT_ONCE = 1024
_ANCHORS = ("\n", "=")
# Their tokenizers add nothing, but their training texts began with the end-of-text token, and so do published prompts.
_GIVEN_BOS = ("gpt2", "gpt_neox")


class Answers(NamedTuple):
    correct: Tokens
    incorrect: Tokens


class Tokeniser:
    def __init__(self, tokenizer: Any, vocabulary: int, context: int, family: str) -> None:
        self._tokenizer, self._vocabulary, self._context = tokenizer, vocabulary, context
        self._chat = ChatTemplate(tokenizer)
        self._ids: dict[str, Tokens] = {}
        self._spans: dict[str, list[Span]] = {}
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

    def twins(self, prompts: PromptSet) -> list[Tokens | None]:
        """The corrupted prompts, of whatever length, where there are any."""
        self._learn(self._written(row, row.corrupted) for row in prompts if row.corrupted)
        return [self._sequence(row, row.corrupted, prompts.bos) if row.corrupted else None for row in prompts]

    def corrupted(self, prompts: PromptSet) -> list[Tokens]:
        """The corrupted prompts, refusing any that does not line up with its clean one."""
        for row, problem in zip(prompts, self.pair_problems(prompts), strict=True):
            if problem:
                raise PromptError(
                    f"{row.place}: {problem}, so it cannot be patched; fix the pair, or leave such pairs out with "
                    "drop_unpatchable(model, prompts)"
                )
        return [self._sequence(row, row.corrupted or "", prompts.bos) for row in prompts]

    def pair_problems(self, prompts: PromptSet) -> list[str | None]:
        self._learn(self._written(row, text) for row in prompts for text in (row.text, row.corrupted) if text)

        def problem(row: Prompt) -> str | None:
            if not row.corrupted:
                raise PromptError(f"{row.place}: no corrupted prompt; patching needs a 'corrupted' column")
            clean, corrupted = (self._ids[self._written(row, text)] for text in (row.text, row.corrupted))
            if len(clean) != len(corrupted):
                return f"the prompt has {len(clean)} tokens and its corrupted form {len(corrupted)}"
            return "the prompt and its corrupted form are identical" if clean == corrupted else None

        return [problem(row) for row in prompts]

    def answers(self, prompts: PromptSet) -> list[Answers]:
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
        known: dict[object, Answers] = {}
        for row, key in zip(prompts, keys, strict=True):
            for token, text in row.spelled_ids:
                if not 0 <= token < self._vocabulary or self.decode(token).strip() != text.strip():
                    raise PromptError(
                        f"{row.place}: token id {token} is not {text!r} for this model, so the file's ids are "
                        "another tokenizer's; give both answers as text"
                    )
            if key not in known:
                correct, incorrect = ({self._answer(row, key[0], answer) for answer in side} for side in key[1:])
                if both := correct & incorrect:
                    raise PromptError(f"{row.place}: {self.decode(min(both))!r} is both correct and incorrect")
                known[key] = Answers(tuple(sorted(correct)), tuple(sorted(incorrect)))
        return [known[key] for key in keys]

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
        if len(tokens) > self._context:
            raise PromptError(f"{row.place}: the prompt has {len(tokens)} tokens; the model reads {self._context}")
        return tokens

    def _answer(self, row: Prompt, ending: str, answer: Answer) -> int:
        if isinstance(answer, int):
            if not 0 <= answer < self._vocabulary:
                raise PromptError(f"{row.place}: token id {answer} is outside the vocabulary of {self._vocabulary}")
            return answer
        # An answer can merge with the prompt's last word. Alone, some tokenizers would put a space before it.
        for anchor in (ending, *_ANCHORS):
            self._learn([anchor, anchor + answer])
            before, joined = self._ids[anchor], self._ids[anchor + answer]
            if joined[:-1] == before:
                return joined[-1]
        tokens = self._ids[answer]
        if len(tokens) == 1 and self._tokenizer.decode(self._ids[ending] + tokens).endswith(ending[-1:] + answer):
            return tokens[0]
        pieces = [self.decode(token) for token in tokens]
        problem = f"is {len(tokens)} tokens, {pieces}" if len(tokens) != 1 else "has no token without a leading space"
        raise PromptError(f"{row.place}: the answer {answer!r} {problem}; it must be one")
