"""Rows to prompts: which column is which, and how an answer joins its prompt."""

import ast
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import BETWEEN_MESSAGES, Answer, Level, Prompt, as_it_looks, column_key
from circuitcheck.core.prompt_set import Bos, PromptSet
from circuitcheck.prompts.columns import MEANING, NAMES, is_header
from circuitcheck.prompts.layouts import Verbatim, arranged, how_to_map
from circuitcheck.prompts.messages import CHAT_COLUMNS, Message, is_listed, listed_messages, take_messages
from circuitcheck.prompts.tables import Converted, Row, check_count, read_rows
from circuitcheck.prompts.templates import expand

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH")
_TABLES = (".csv", ".tsv", ".txt", ".xlsx")
_SPACES = " \t"
_HEADER = "the columns prompt and correct, or others named as in load_prompts(..., columns={'prompt': 'text'})"
_LONE_ID = (
    "a correct_idx with no incorrect answer may not be a token id (in greater-than files it is a year); compute the "
    "answers with load_prompts(..., answers=), or if it is one, say so with columns={'correct_idx': 'correct_idx'}"
)
_ALTERNATIVE = re.compile(r"\|(?<!<\|)(?!>)")  # Not the bars of a special token, such as <|endoftext|>.
_ITEM = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|\d++"""
_SAVED_LIST = re.compile(rf"\[(?:\s*+(?:{_ITEM}),?)++\s*\]")
_SURROGATE = re.compile("[\ud800-\udfff]")

AnswerRule = Callable[[Mapping[str, str]], tuple[str | Iterable[str], str | Iterable[str]]]


def load_prompts(
    source: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    *,
    answers: AnswerRule | None = None,
    columns: Mapping[str, str] | None = None,
    per_token: bool = False,
    bos: Bos = "auto",
    chat: bool = False,
    breakdown: str | None = None,
    name: str | None = None,
) -> PromptSet:
    """Read a prompt file, or a list of dicts with the same columns.

    `columns` says where a row of another layout keeps each of ours, as in {"correct": "target.str"}.
    `answers` computes (correct, incorrect) from a row, for files that hold none.
    `per_token` divides each answer's log-probability by its number of tokens.
    `bos` overrides whether the model's prompts usually start with its BOS token.
    `chat` makes each prompt a user's message in the model's chat template.
    `breakdown` names a column whose groups the report also shows one by one.
    """
    rows: Iterable[Row] = ()
    expanded: Iterable[tuple[Row, tuple[Level, ...]]] = ()
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        file, name = str(path), name or path.stem
        if path.suffix.lower() == ".toml":
            expanded = expand(path)
        else:
            rows = read_rows(path, partial(is_header, prompt=(columns or {}).get("prompt")), _HEADER)
    else:
        file = name = name or "prompts"
        rows = (
            (f"{name}, item {number}", {column_key(column): cell for column, cell in row.items()})
            for number, row in enumerate(source, 1)
        )

    prompts = []
    for (place, cells), levels in expanded or ((row, ()) for row in rows):
        cells = cells if answers and not columns else arranged(place, cells, columns)
        prompts.append(_prompt(place, cells, answers, levels, chat))
        if not prompts[-1].incorrect and isinstance(prompts[-1].correct[0], int) and not columns:
            raise PromptError(f"{place}: {_LONE_ID}")
        check_count(file, len(prompts))
    if not prompts:
        raise PromptError(f"{file}: the file holds no prompts")
    if any(row.cluster for row in prompts):
        for row in prompts:
            if not row.cluster:
                raise PromptError(f"{row.place}: the cluster is empty, but other rows have one")
    if file.lower().endswith(_TABLES):
        _check_leading_spaces(prompts)
    prompt_set = PromptSet(tuple(prompts), name, bos, breakdown, per_token=per_token)
    _ = prompt_set.clusters, breakdown and prompt_set.column(breakdown)  # Refuse now, not after a long run.
    return prompt_set


def _check_leading_spaces(prompts: list[Prompt]) -> None:
    """A leading space changes the first token. On every prompt it is a choice; on some, in a table, likely a slip."""
    texts = [(row, text) for row in prompts for text in (row.text, row.corrupted) if text]
    if 0 < len(spaced := [row for row, text in texts if text[0] == " "]) < len(texts):
        raise PromptError(
            f"{spaced[0].place}: a prompt starts with a space and others do not; remove it, or use JSON if it is meant"
        )


def _prompt(
    place: str, cells: dict[str, Any], rule: AnswerRule | None, levels: tuple[Level, ...], chat: bool
) -> Prompt:
    known: dict[str, Any] = {}
    columns: dict[str, str] = {}
    rest, speakers = _with_messages_joined(place, cells, chat)
    for column, cell in rest.items():
        if (meaning := MEANING.get(column)) is None:
            columns[column] = "" if cell is None else as_it_looks(str(cell))
        elif meaning in known:
            raise PromptError(f"{place}: two columns give the {meaning} ({', '.join(NAMES[meaning])}); keep one")
        else:
            known[meaning] = cell
    typed = _text(place, "prompt", known.get("prompt"))
    text = typed.rstrip(_SPACES)
    if not text.strip():
        raise PromptError(
            f"{place}: the prompt is empty"
            if "prompt" in known
            else f"{place}: no 'prompt' column {how_to_map(cells, 'prompt')}"
        )
    if rule:
        correct, incorrect = rule({column: str(cell) for column, cell in cells.items()})
        known["correct"], known["incorrect"] = (a if isinstance(a, str) else list(a) for a in (correct, incorrect))
    if "incorrect_idx" in known and cells.get("corrupted_answer"):  # EAP-IG's name for the text of that id.
        known.setdefault("incorrect", cells["corrupted_answer"])

    before_answer = "\n" if speakers[-1:] == ("user",) else typed  # The answer opens the reply.

    def ids(side: str) -> tuple[int, ...]:
        return tuple(_integer(place, "token id", cell) for cell in _listed(place, side, known[f"{side}_idx"]))

    def answers(side: str) -> tuple[Answer, ...]:
        if isinstance(known.get(side), Verbatim):
            return (str(known[side]),)
        if side in known:
            return tuple(_join(place, before_answer, answer) for answer in _listed(place, side, known[side]))
        if f"{side}_idx" in known:
            return ids(side)
        if side == "incorrect":
            return ()
        raise PromptError(f"{place}: no {side!r} column {how_to_map(cells, side)}, or compute it with answers=")

    spelled = [side for side in ("correct", "incorrect") if side in known]
    twice = [side for side in spelled if f"{side}_idx" in known] if len(spelled) == 1 else []
    indices = _mapping(place, "word_idxs", known.get("word_idxs"))
    row = Prompt(
        text=text,
        correct=answers("correct"),
        incorrect=answers("incorrect"),
        place=place,
        corrupted=_text(place, "corrupted prompt", known.get("corrupted")).rstrip(_SPACES) or None,
        cluster=" ".join(str("" if known.get("cluster") is None else known["cluster"]).casefold().split()) or None,
        columns=columns | _mapping(place, "roles", known.get("roles")),
        token_roles={role: _integer(place, "token index", index) for role, index in indices.items()},
        levels=levels,
        spelled_ids=tuple(
            (id, str(text)) for side in twice for id, text in zip(ids(side), answers(side), strict=False)
        ),
        speakers=speakers,
    )
    return replace(row, corrupted=row.twin_from(row.corrupted)) if speakers and row.corrupted else row


def _with_messages_joined(place: str, cells: dict[str, Any], chat: bool) -> tuple[dict[str, Any], tuple[str, ...]]:
    """If the row is a chat, its cells with the messages as one prompt, and who says each."""
    prompt = next((name for name in NAMES["prompt"] if name in cells), None)
    if not (chat if prompt else cells.keys() & CHAT_COLUMNS):
        return cells, ()
    cells = dict(cells)
    if prompt:
        if both := [name for name in CHAT_COLUMNS if name in cells]:
            raise PromptError(f"{place}: both {prompt!r} and {both[0]!r} give the user's message; keep one")
        cells["user"] = cells.pop(prompt)
    messages = take_messages(place, cells)
    speakers, cells["prompt"] = tuple(speaker for speaker, _ in messages), _joined(place, messages)
    for name in (name for name in NAMES["corrupted"] if is_listed(cells.get(name))):
        twin = listed_messages(place, cells[name])
        if tuple(speaker for speaker, _ in twin) != speakers:
            raise PromptError(f"{place}: the corrupted messages must have the same speakers, {', '.join(speakers)}")
        cells[name] = _joined(place, twin)
    return cells, speakers


def _joined(place: str, messages: list[Message]) -> str:
    contents = [_text(place, f"{speaker}'s message", cell) for speaker, cell in messages]
    for (speaker, _), content in zip(messages, contents, strict=True):
        if not content.strip() or BETWEEN_MESSAGES.strip() in content:
            problem = f"holds {BETWEEN_MESSAGES.strip()}, which separates messages" if content.strip() else "is empty"
            raise PromptError(f"{place}: the {speaker}'s message {problem}")
    return BETWEEN_MESSAGES.join(contents)


def _join(place: str, typed: str, answer: str) -> str:
    """The answer as it follows the prompt: a word gets its leading space; digits, punctuation and CJK run on."""
    prompt, word = typed.rstrip(_SPACES), answer.strip(_SPACES)
    last, first = prompt[-1], word[0]
    if answer[0] in _SPACES:
        return " " + word
    opening_quote = last in "\"'" and (len(prompt) == 1 or prompt[-2].isspace())
    runs_on = (
        (last.isdigit() and first.isdigit())
        or (not first.isalnum() and first not in "([$£€")
        or last in "\n([{“‘$£€"
        or (last in "-/" and prompt[-2:-1].isalnum())
        or opening_quote
        or unicodedata.name(last, "").startswith(_UNSPACED_SCRIPTS)
    )
    if runs_on and typed != prompt:
        raise PromptError(
            f"{place}: the prompt ends in a space, so {word!r} could be a new word or run on from {prompt[-12:]!r}; "
            "remove the space, and put it before the answer if it is meant"
        )
    return word if runs_on else " " + word


def _text(place: str, what: str, cell: Any) -> str:
    if isinstance(cell, Converted):
        raise PromptError(f"{place}: the spreadsheet turned the {what} into {cell}; format it as text and retype it")
    if isinstance(cell, list | dict):
        raise PromptError(f"{place}: the {what} must be text, found {cell!r:.60}")
    if isinstance(cell, bool):
        return json.dumps(cell)
    text = "" if cell is None else str(cell)
    if "\0" in text:
        raise PromptError(f"{place}: the {what} holds a NUL character; remove it")
    if _SURROGATE.search(text):
        raise PromptError(f"{place}: the {what} holds half of a character, as when an emoji is cut in two; remove it")
    return as_it_looks(text)


def _listed(place: str, side: str, cell: Any) -> list[str]:
    what = f"{side} answer"
    if not isinstance(cell, list | tuple):
        cell = _text(place, what, cell)
        if _SAVED_LIST.fullmatch(cell.strip()):  # As pandas, NumPy or JSON write a list into a cell.
            cell = [_unquoted(place, item) for item in re.findall(_ITEM, cell)]
        else:
            cell = _ALTERNATIVE.split(cell) if cell.strip(" |") else [cell]
    answers = [_text(place, what, answer) for answer in cell]
    if not answers or not all(answer.strip(_SPACES) for answer in answers):
        raise PromptError(f"{place}: the {what} is empty")
    return answers


def _unquoted(place: str, item: str) -> str:
    try:
        return item if item.isdigit() else ast.literal_eval(item)
    except SyntaxError:
        raise PromptError(f"{place}: cannot read the answer {item}") from None


def _integer(place: str, what: str, cell: str) -> int:
    try:
        return int(cell.strip().removesuffix(".0"))
    except ValueError:
        raise PromptError(f"{place}: the {what} {cell!r} is not a whole number") from None


def _mapping(place: str, column: str, cell: Any) -> dict[str, str]:
    if not isinstance(cell, Mapping):
        pairs = [pair.split("=") for pair in str(cell or "").split(";") if pair.strip()]
        if any(len(pair) != 2 for pair in pairs):
            raise PromptError(f"{place}: cannot read {column} {cell!r}; expected 'subject=Ann; object=Tom'")
        cell = dict(pairs)
    return {column_key(role): as_it_looks(str(value)).strip() for role, value in cell.items()}
