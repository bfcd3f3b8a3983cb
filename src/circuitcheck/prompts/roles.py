"""Roles to token positions."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from circuitcheck.core.circuit import Roles, role_names
from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import Prompt, column_key
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.prompts.chat import Span
from circuitcheck.prompts.tokens import Tokeniser, Tokens

_ROLE = re.compile(r"(.+?)(?:\[(-?\d+)\])?([+-]\d+)?", re.DOTALL)
_NUMBERED = re.compile(r"(.+)#(\d+)")


@dataclass(frozen=True)
class Role:
    """ "subject" is all of that word's tokens, "subject[-1]" the last of them, and "subject+1" the token after."""

    name: str
    column: str
    index: int | None
    shift: int

    @classmethod
    def of(cls, name: str) -> Role:
        if not (match := _ROLE.fullmatch(name)):
            raise PromptError("a role's name is empty")
        return cls(name, match[1], None if match[2] is None else int(match[2]), int(match[3] or 0))

    @property
    def key(self) -> str:
        return column_key(self.column)

    def is_word(self, row: Prompt) -> bool:
        return self.key in row.columns and self.key not in row.token_roles

    def locate(
        self, tokeniser: Tokeniser, row: Prompt, length: int, text: str | None = None, span: Span | None = None
    ) -> list[int]:
        """In the row's prompt; or in its twin, given as `text` with the `span` that the role's word has there."""
        spans = tokeniser.spans(row, text or row.text)
        bos = length - len(spans)
        if self.key in row.token_roles:
            _check_indices(row, spans)
            found = [bos + row.token_roles[self.key] % len(spans)]
        elif self.key in ("first", "last") and self.key not in row.columns:
            found = [0 if self.key == "first" else length - 1]
        else:
            found = [bos + index for index in _covering(spans, span or word_span(row, self.column))]
        if self.index is not None:
            if not -len(found) <= self.index < len(found):
                raise PromptError(f"{row.place}: {self.name!r} falls outside the role's {len(found)} tokens")
            found = [found[self.index]]
        if self.shift:
            found = [found[-1 if self.shift > 0 else 0] + self.shift]
        if not found or not 0 <= found[0] < length:
            raise PromptError(f"{row.place}: {self.name!r} falls outside the prompt's {length} tokens")
        return found


def positions(tokeniser: Tokeniser, prompts: PromptSet, roles: Roles) -> list[Tokens]:
    """Where the roles are in each prompt. "first" and "last" are built in."""
    parsed = list(map(Role.of, role_names(roles)))
    return [
        tuple(sorted({position for role in parsed for position in role.locate(tokeniser, row, len(tokens))}))
        for row, tokens in zip(prompts, tokeniser.prompts(prompts), strict=True)
    ]


def role_columns(tokeniser: Tokeniser, prompts: PromptSet) -> dict[str, list[Tokens]]:
    """The positions of each column that is a role in every prompt."""

    def locate() -> dict[str, list[Tokens]]:
        found = {}
        for name in [*prompts[0].columns, *prompts[0].token_roles]:
            with suppress(PromptError):
                found[name] = positions(tokeniser, prompts, [name])
        return found

    return tokeniser.known.once(prompts.rows, ("roles", prompts.bos), locate)


def _check_indices(row: Prompt, spans: Sequence[tuple[int, int]]) -> None:
    """Indices that count BOS, or another tokenizer's tokens, are all wrong if any one can be shown to be."""
    # Files of indirect objects name both people by the answers.
    answers = {"io": row.correct, "s": row.incorrect, "s1": row.incorrect, "s2": row.incorrect}
    for role, index in row.token_roles.items():
        word = row.columns.get(role, "").partition("#")[0].strip()
        if not word and "io" in row.token_roles and len(answer := answers.get(role, ())) == 1:
            word = str(answer[0]).strip()
        allowed = {at for span in _occurrences(word, row.text) for at in _covering(spans, span)}
        if not -len(spans) <= index < len(spans):
            problem = f"the prompt has {len(spans)} tokens"
        elif role in ("end", "last") and index % len(spans) != len(spans) - 1:
            problem = f"the last token is {len(spans) - 1}"
        elif allowed and index % len(spans) not in allowed:
            problem = f"{word!r} is token {min(allowed)}"
        else:
            continue
        raise PromptError(
            f"{row.place}: word_idxs puts {role!r} at token {index}, but {problem}; "
            "the indices must be this model's, from 0 and without BOS, or give the roles as words"
        )


def _covering(spans: Sequence[tuple[int, int]], word: tuple[int, int]) -> list[int]:
    return [index for index, (start, end) in enumerate(spans) if start < word[1] and end > word[0]]


def _occurrences(word: str, text: str) -> list[tuple[int, int]]:
    if not word or word not in text:
        return []
    return [match.span() for match in re.finditer(rf"(?<!\w){re.escape(word)}(?!\w)", text)]


def word_span(row: Prompt, role: str) -> tuple[int, int]:
    cell = row[role].strip()
    word, number = (match[1], int(match[2])) if (match := _NUMBERED.fullmatch(cell)) else (cell, None)
    spans = _occurrences(word, row.text)
    if not spans or (number is not None and not 1 <= number <= len(spans)):
        raise PromptError(f"{row.place}: the {role} {cell!r} is not in the prompt {row.text!r}")
    if len(spans) > 1 and number is None:
        raise PromptError(
            f"{row.place}: the {role} {word!r} occurs {len(spans)} times in the prompt; write '{word}#2' for the second"
        )
    return spans[(number or 1) - 1]
