"""Roles to token positions, and whether prompts line up there."""

import re
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from circuitcheck.core.circuit import Roles, role_names
from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import Prompt, column_key
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.prompts.tokens import Tokeniser, Tokens

_SHIFTED = re.compile(r"(.+?)([+-]\d+)")
_NUMBERED = re.compile(r"(.+)#(\d+)")
_WORD = re.compile(r"\w+")


def positions(tokeniser: Tokeniser, prompts: PromptSet, roles: Roles) -> list[Tokens]:
    """Where the roles are in each prompt. "first" and "last" are built in; "verb+1" is the token after it."""
    names = role_names(roles)
    return [
        tuple(sorted({position for name in names for position in _locate(tokeniser, row, name, len(tokens))}))
        for row, tokens in zip(prompts, tokeniser.prompts(prompts), strict=True)
    ]


def role_columns(tokeniser: Tokeniser, prompts: PromptSet) -> dict[str, list[Tokens]]:
    """The positions of each column that is a role in every prompt."""
    found = {}
    for name in [*prompts[0].columns, *prompts[0].token_roles]:
        with suppress(PromptError):
            found[name] = positions(tokeniser, prompts, [name])
    return found


def twin_problems(tokeniser: Tokeniser, prompts: PromptSet, roles: Roles) -> list[str | None]:
    """For pairs of one length: whether a role's tokens in the prompt are some other words' in the twin."""

    def problem(row: Prompt, clean: Tokens, twin: Tokens) -> str | None:
        moved = _moved(tokeniser, row, clean, twin)
        for name in role_names(roles) if moved else ():
            is_word = column_key(_split(name)[0]) in row.columns
            if is_word and not moved.isdisjoint(_locate(tokeniser, row, name, len(clean))):
                return f"the words around {name!r} are at other tokens in the corrupted form, {row.corrupted!r}"
        return None

    return list(map(problem, prompts, tokeniser.prompts(prompts), tokeniser.corrupted(prompts)))


def _moved(tokeniser: Tokeniser, row: Prompt, clean: Tokens, twin: Tokens) -> set[int]:
    """Positions in runs of differing tokens in which a word has shifted, not been replaced or exchanged."""

    def words(text: str, run: Sequence[int]) -> dict[int, str]:
        """By their first token."""
        spans = tokeniser.spans(row, text)
        bos = len(clean) - len(spans)
        found = _WORD.finditer(text, spans[run[0] - bos][0], spans[run[-1] - bos][1])
        return {bisect(spans, word.start(), key=lambda span: span[1]): word[0].casefold() for word in found}

    moved: set[int] = set()
    for differs, same in groupby(range(len(clean)), key=lambda at: clean[at] != twin[at]):
        if differs and len(run := list(same)) > 1:
            ours, theirs = words(row.text, run), words(row.corrupted or "", run)
            pairs = {(word, theirs.get(at)) for at, word in ours.items()}
            if any((other, word) not in pairs for word, other in pairs if word in theirs.values()):
                moved.update(run)
    return moved


def _split(name: str) -> tuple[str, int]:
    return (match[1], int(match[2])) if (match := _SHIFTED.fullmatch(name)) else (name, 0)


def _locate(tokeniser: Tokeniser, row: Prompt, name: str, length: int) -> list[int]:
    role, shift = _split(name)
    key, spans = column_key(role), tokeniser.spans(row, row.text)
    bos = length - len(spans)
    if key in row.token_roles:
        _check_indices(row, spans)
        found = [bos + row.token_roles[key] % len(spans)]
    elif key in ("first", "last") and key not in row.columns:
        found = [0 if key == "first" else length - 1]
    else:
        found = [bos + index for index in _covering(spans, _word_span(row, role))]
    if shift:
        found = [found[-1 if shift > 0 else 0] + shift]
    if not 0 <= found[0] < length:
        raise PromptError(f"{row.place}: {name!r} falls outside the prompt's {length} tokens")
    return found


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


def _word_span(row: Prompt, role: str) -> tuple[int, int]:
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
