"""Prompts to token ids, and roles to token positions, for one model's tokenizer."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from circuitcheck.errors import PromptError
from circuitcheck.prompts.sets import Answer, Prompt, PromptSet, column_key

Tokens = tuple[int, ...]
_SHIFTED = re.compile(r"(.+?)([+-]\d+)")
_NUMBERED = re.compile(r"(.+)#(\d+)")
_TOKENISE_AT_ONCE = 1024


class Answers(NamedTuple):
    correct: Tokens
    incorrect: Tokens


class Tokeniser:
    def __init__(self, tokenizer: Any, vocabulary: int, context: int) -> None:
        self._tokenizer, self._vocabulary, self._context = tokenizer, vocabulary, context
        self._bos: int | None = tokenizer.bos_token_id
        self._ids: dict[str, Tokens] = {}
        self._spans: dict[str, list[tuple[int, int]]] = {}

    def decode(self, token: int) -> str:
        return self._tokenizer.decode([token])

    def prompts(self, prompts: PromptSet) -> list[Tokens]:
        self._learn(prompts.texts)
        return [self._sequence(row, row.text, prompts.bos) for row in prompts]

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
        self._learn([*prompts.texts, *(row.corrupted or "" for row in prompts)])

        def problem(row: Prompt) -> str | None:
            if not row.corrupted:
                raise PromptError(f"{row.place}: no corrupted prompt; patching needs a 'corrupted' column")
            clean, corrupted = self._ids[row.text], self._ids[row.corrupted]
            if len(clean) != len(corrupted):
                return f"the prompt has {len(clean)} tokens and its corrupted form {len(corrupted)}"
            return "the prompt and its corrupted form are identical" if clean == corrupted else None

        return [problem(row) for row in prompts]

    def answers(self, prompts: PromptSet) -> list[Answers]:
        # Tokenizers split an answer by what comes before it, and the last word is all that they look at.
        keys = [(row.text.rsplit(" ", 1)[-1], row.correct, row.incorrect) for row in prompts]
        self._learn(
            text
            for ending, correct, incorrect in set(keys)
            for answer in correct + incorrect
            if isinstance(answer, str)
            for text in (ending, ending + answer, answer)
        )
        known: dict[object, Answers] = {}
        for row, key in zip(prompts, keys, strict=True):
            if key not in known:
                correct, incorrect = ({self._answer(row, key[0], answer) for answer in side} for side in key[1:])
                if both := correct & incorrect:
                    raise PromptError(f"{row.place}: {self.decode(min(both))!r} is both correct and incorrect")
                known[key] = Answers(tuple(sorted(correct)), tuple(sorted(incorrect)))
        return [known[key] for key in keys]

    def positions(self, prompts: PromptSet, roles: str | Iterable[str]) -> list[Tokens]:
        """Where the roles are in each prompt. "first" and "last" are built in; "verb+1" is the token after it."""
        names = roles.split() if isinstance(roles, str) else list(roles)
        if not names:
            raise PromptError(f"{prompts.name}: no role was named")
        return [
            tuple(sorted({position for name in names for position in self._locate(row, name, len(tokens))}))
            for row, tokens in zip(prompts, self.prompts(prompts), strict=True)
        ]

    def _learn(self, texts: Iterable[str]) -> None:
        new = [text for text in dict.fromkeys(texts) if text not in self._ids]
        for start in range(0, len(new), _TOKENISE_AT_ONCE):
            some = new[start : start + _TOKENISE_AT_ONCE]
            encoded = self._tokenizer(some, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            self._ids.update(zip(some, map(tuple, encoded["input_ids"]), strict=True))
            self._spans.update(zip(some, encoded["offset_mapping"], strict=True))

    def _sequence(self, row: Prompt, text: str, bos: bool) -> Tokens:
        tokens = self._ids[text]
        if bos:
            if self._bos is None:
                raise PromptError(f"{row.place}: this model has no BOS token; use load_prompts(..., bos=False)")
            if tokens[:1] != (self._bos,):
                tokens = (self._bos, *tokens)
        if len(tokens) > self._context:
            raise PromptError(f"{row.place}: the prompt has {len(tokens)} tokens; the model reads {self._context}")
        return tokens

    def _answer(self, row: Prompt, ending: str, answer: Answer) -> int:
        if isinstance(answer, int):
            if not 0 <= answer < self._vocabulary:
                raise PromptError(f"{row.place}: token id {answer} is outside the vocabulary of {self._vocabulary}")
            return answer
        before, joined = self._ids[ending], self._ids[ending + answer]
        tokens = joined[-1:] if joined[:-1] == before else self._ids[answer]
        if len(tokens) != 1:
            pieces = [self.decode(token) for token in tokens]
            raise PromptError(f"{row.place}: the answer {answer!r} is {len(tokens)} tokens, {pieces}; it must be one")
        return tokens[0]

    def _locate(self, row: Prompt, name: str, length: int) -> list[int]:
        role, shift = (match[1], int(match[2])) if (match := _SHIFTED.fullmatch(name)) else (name, 0)
        key, bos = column_key(role), length - len(self._ids[row.text])
        if key in row.token_roles:
            index = row.token_roles[key]
            found = [index + (bos if index >= 0 else length)]
        elif key in ("first", "last") and key not in row.columns:
            found = [0 if key == "first" else length - 1]
        else:
            start, end = _word_span(row, role)
            found = [bos + index for index, (a, b) in enumerate(self._spans[row.text]) if a < end and b > start]
        if shift:
            found = [found[-1 if shift > 0 else 0] + shift]
        if not 0 <= found[0] < length:
            raise PromptError(f"{row.place}: {name!r} falls outside the prompt's {length} tokens")
        return found


def _word_span(row: Prompt, role: str) -> tuple[int, int]:
    cell = row[role].strip()
    word, number = (match[1], int(match[2])) if (match := _NUMBERED.fullmatch(cell)) else (cell, None)
    spans = [match.span() for match in re.finditer(rf"(?<!\w){re.escape(word)}(?!\w)", row.text)] if word else []
    if not spans or (number is not None and not 1 <= number <= len(spans)):
        raise PromptError(f"{row.place}: the {role} {cell!r} is not in the prompt {row.text!r}")
    if len(spans) > 1 and number is None:
        raise PromptError(
            f"{row.place}: the {role} {word!r} occurs {len(spans)} times in the prompt; write '{word}#2' for the second"
        )
    return spans[(number or 1) - 1]
