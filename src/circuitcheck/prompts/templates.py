"""Expanding templates and word lists into rows. docs/prompt-files.md describes the format."""

import math
import random
import re
import tomllib
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import Level, column_key, gist
from circuitcheck.prompts.tables import MAX_BYTES, MAX_CELL, Row, check_count, read_rows, read_text

_SECTIONS: dict[str, type] = dict(templates=list, columns=dict, cross=dict, draw=dict, draw_per=list, seed=int)  # noqa: C408
_SLOT = re.compile(r"\{\{|\}\}|\{((?:[\w.]|\{[\w.]+\})+)\}")

Entry = dict[str, str]
"""One entry of a word list. A plain word has the single field ""."""


def expand(path: Path) -> Iterator[tuple[Row, tuple[Level, ...]]]:
    """Each row, and the entries of the lists that made it."""
    spec = _read_spec(path)
    cross = {name: _word_list(path, name, words) for name, words in spec.get("cross", {}).items()}
    draw = {name: _word_list(path, name, words) for name, words in spec.get("draw", {}).items()}
    draw_per = spec.get("draw_per", list(cross))
    if unknown := [name for name in draw_per if str(name) not in cross]:
        raise PromptError(f"{path}: draw_per names {unknown[0]!r}, which is not under [cross]")
    total = len(spec["templates"]) * math.prod(map(len, cross.values()))
    check_count(path, total)

    level_of = _levels(spec, cross, draw)
    dealer = _Dealer(path, draw, spec.get("seed", 0))
    count = size = 0
    for number, template in enumerate(spec["templates"], 1):
        place = f"{path}, template {number}"
        cells = _text_fields(place, spec.get("columns", {}) | {k: v for k, v in template.items() if k != "only"})
        only = _text_fields(place, template.get("only", {}))
        frame = (Level("templates", f"{cells}: {number}"),) if len(spec["templates"]) > 1 else ()
        hands: dict[tuple[int, ...], dict[str, Entry]] = {}
        before = count
        for picks in product(*(range(len(words)) for words in cross.values())):
            chosen = dict(zip(cross, picks, strict=True))
            entries = {name: cross[name][pick] for name, pick in chosen.items()}
            slots = _slots(entries)
            if any(_look_up(place, slot, slots) != value for slot, value in only.items()):
                continue
            turn = tuple(chosen[name] for name in draw_per)
            if turn not in hands:
                hands[turn] = dealer.deal()
            slots |= _slots(hands[turn])
            for column, text in cells.items():
                slots[column] = fill(place, text, slots)
                size += len(slots[column])
            count += 1
            # Projected early, so that a runaway file is refused before it is expanded.
            if size > MAX_BYTES or (count == 100 and size * total / count > 2 * MAX_BYTES):
                raise PromptError(f"{path}: expands to more than {MAX_BYTES / 1e6:.0f} MB of text, the limit")
            levels = frame + tuple(level_of[id(entry)] for entry in (entries | hands[turn]).values())
            yield (f"{place}, prompt {count}", {column_key(column): slots[column] for column in cells}), levels
        if count == before:
            raise PromptError(f"{place}: no combination of words matches only = {only}")


def _levels(spec: dict[str, Any], cross: dict[str, list[Entry]], draw: dict[str, list[Entry]]) -> dict[int, Level]:
    """By the entry's id. Lists with the same entries are one factor, such as the names for two slots."""
    lists, found, templates = cross | draw, {}, str([spec["templates"], spec.get("columns")])
    files = {name: Path(words).stem for name, words in spec.get("draw", {}).items() if isinstance(words, str)}
    selectors = {name for slot in _SLOT.findall(templates) for name in re.findall(r"\{(\w+)", slot)}
    for name, entries in [*cross.items(), *draw.items()]:
        factor = files.get(name) or "/".join(other for other in lists if lists[other] == entries) or name
        always = name in cross or name in selectors
        for entry in entries:
            words = tuple(entry.values())
            found[id(entry)] = Level(factor, gist(" ".join(words)), () if always else words)
    return found


def fill(place: str, text: str, slots: Mapping[str, str]) -> str:
    """Put words in their slots. A word is never read as a template itself."""

    def word(match: re.Match[str]) -> str:
        return _look_up(place, fill(place, match[1], slots), slots) if match[1] else match[0][0]

    filled = _SLOT.sub(word, text) if "{" in text or "}" in text else text
    if len(filled) > MAX_CELL:
        raise PromptError(f"{place}: a cell grows past {MAX_CELL:,} characters, the limit")
    return filled


class _Dealer:
    """Deals each list like a shuffled deck, so words are used evenly and none comes twice in one prompt."""

    def __init__(self, path: Path, lists: dict[str, list[Entry]], seed: int) -> None:
        self._path, self._lists, self._random = path, lists, random.Random(seed)
        self._decks: dict[str, list[Entry]] = {name: [] for name in lists}

    def deal(self) -> dict[str, Entry]:
        hand: dict[str, Entry] = {}
        for name, words in self._lists.items():
            deck, taken = self._decks[name], list(hand.values())
            if all(entry in taken for entry in deck):
                deck[:0] = self._random.sample(words, len(words))
            free = next((index for index in reversed(range(len(deck))) if deck[index] not in taken), None)
            if free is None:
                raise PromptError(f"{self._path}: the list {name!r} has too few words to draw a different one")
            hand[name] = deck.pop(free)
        return hand


def _read_spec(path: Path) -> dict[str, Any]:
    try:
        spec = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise PromptError(f"{path}: not valid TOML ({error})") from None
    for name, value in spec.items():
        if name not in _SECTIONS:
            raise PromptError(f"{path}: unknown section {name!r}; expected {', '.join(_SECTIONS)}")
        if not isinstance(value, _SECTIONS[name]):
            raise PromptError(f"{path}: {name} must be a {_SECTIONS[name].__name__}")
    if not spec.get("templates") or not all(isinstance(template, dict) for template in spec["templates"]):
        raise PromptError(f"{path}: expected at least one [[templates]] table")
    return spec


def _word_list(path: Path, name: str, words: Any) -> list[Entry]:
    place = f"{path}, list {name!r}"
    if isinstance(words, str):
        file = (path.parent / words).resolve()
        # A template from someone else must not be able to copy private files into a report.
        if not file.is_relative_to(path.parent.resolve()):
            raise PromptError(f"{place}: {words} is outside the template's folder")
        if file.suffix.lower() == ".txt":
            words = [line.strip() for line in read_text(file).splitlines() if line.strip()]
        else:
            rows = read_rows(file, lambda cells: sum(bool(cell.strip()) for cell in cells) > 1, "two or more columns")
            words = [{column: str(cell).strip() for column, cell in cells.items()} for _, cells in rows]
    if not isinstance(words, list) or not words:
        raise PromptError(f"{place}: expected a list of words or a file name, and at least one word")
    return [_text_fields(place, word if isinstance(word, dict) else {"": word}) for word in words]


def _text_fields(place: str, fields: Any) -> dict[str, str]:
    if not isinstance(fields, dict) or not all(type(value) in (str, int) for value in fields.values()):
        raise PromptError(f"{place}: expected text in quotes, found {fields!r:.80}")
    return {name: str(value) for name, value in fields.items()}


def _slots(entries: Mapping[str, Entry]) -> dict[str, str]:
    return {f"{name}.{key}" if key else name: word for name, entry in entries.items() for key, word in entry.items()}


def _look_up(place: str, slot: str, slots: Mapping[str, str]) -> str:
    if slot not in slots:
        raise PromptError(f"{place}: nothing fills {{{slot}}}; known slots: {', '.join(slots) or 'none'}")
    return slots[slot]
