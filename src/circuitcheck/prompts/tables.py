"""Files to rows: CSV, TSV, xlsx, JSON and JSON Lines, with every cell kept as text."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

lazy import openpyxl

from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import column_key
from circuitcheck.prompts.columns import cut_prompt

MAX_BYTES = 200_000_000
MAX_PROMPTS = 1_000_000
MAX_CELL = 100_000
_TOO_LONG = f"a cell holds more than {MAX_CELL:,} characters, the limit"
_HEADER_WITHIN = 50
_JSON_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")

Row = tuple[str, dict[str, Any]]
"""A place ("mine.csv, row 3") and the cells there by column."""
HeaderTest = Callable[[Sequence[str]], bool]


class _Unreadable(Exception):
    """Why the next row cannot be read."""


@dataclass(frozen=True)
class Converted:
    """A spreadsheet cell that is no longer the text that was typed, such as a date or TRUE."""

    shown: str

    def __str__(self) -> str:
        return self.shown


def read_text(path: Path) -> str:
    _check_size(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PromptError(f"{path}, row {line}: not UTF-8 text; save the file as UTF-8 (Excel: 'CSV UTF-8')") from None


def read_rows(path: Path, is_header: HeaderTest, expected: str) -> Iterator[Row]:
    """`is_header` finds a table's header among title rows; `expected` describes it in the error."""
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_rows(path)
    if suffix == ".xlsx":
        rows = _sheet_rows(path, is_header)
    elif suffix in (".csv", ".tsv", ".txt"):
        rows = _delimited_rows(path, is_header)
    else:
        raise PromptError(f"{path}: unknown file type; expected .csv, .tsv, .xlsx, .json, .jsonl or .toml")
    if rows is None:
        raise PromptError(f"{path}: no header in the first {_HEADER_WITHIN} rows; expected {expected}")
    return rows


def check_count(place: object, count: int) -> None:
    if count > MAX_PROMPTS:
        raise PromptError(f"{place}: {count:,} rows; the limit is {MAX_PROMPTS:,}")


def _check_size(path: Path, size: int | None = None) -> None:
    if not path.is_file():
        raise PromptError(f"{path}: no such file")
    size = path.stat().st_size if size is None else size
    if size > MAX_BYTES:
        raise PromptError(f"{path}: holds {size / 1e6:.0f} MB; the limit is {MAX_BYTES / 1e6:.0f} MB")
    if size == 0:
        raise PromptError(f"{path}: the file is empty")


def _delimited_rows(path: Path, is_header: HeaderTest) -> Iterator[Row] | None:
    lines = io.StringIO(read_text(path)).readlines()
    for start, line in enumerate(lines[:_HEADER_WITHIN]):
        splits = {separator: next(csv.reader([line[:MAX_CELL]], delimiter=separator), []) for separator in ",;\t|"}
        separator = max(splits, key=lambda separator: (is_header(splits[separator]), len(splits[separator])))
        if is_header(header := splits[separator]):
            check_count(path, len(lines) - start - 1)
            # A file typed as "a, b, c" shows it in the header; elsewhere a leading space is data.
            spaced = all(cell.startswith(" ") for cell in header[1:])
            return _table_rows(str(path), _records(lines[start:], separator, spaced), start + 1)
    return None


def _records(lines: list[str], separator: str, spaced: bool) -> Iterator[list[str]]:
    """The cells of each row. A separator or a quote that may not mean what it was read as is refused."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    done = 0
    try:
        for cells in reader:
            typed, done = lines[done : reader.line_num], reader.line_num
            if not header:
                header = [column_key(cell) for cell in cells]
            elif _swallows_rows(typed, separator, len(header)):
                raise _Unreadable(
                    f"a quote opens here and closes {len(typed) - 1} lines later, though each line looks like a row; "
                    "put a cell that holds quotes in quotes and double those inside, or use JSON"
                )
            elif separator != "\t" and (cut := cut_prompt(header, cells)) and separator.join(cut) in typed[-1]:
                raise _Unreadable(
                    f"{cut[1]!r} starts with a space, so it may be the rest of {cut[0]!r}; "
                    "if a prompt contains the separator put it in quotes, and if not, remove the space"
                )
            yield cells
    except csv.Error as error:
        advice = f"{error}; put a cell that holds quotes in quotes, and double those inside"
        too_long = "field limit" in str(error)
        unclosed = ", or a quote is never closed" * (reader.line_num > done + 1)
        raise _Unreadable(_TOO_LONG + unclosed if too_long else advice) from None


def _swallows_rows(typed: list[str], separator: str, columns: int) -> bool:
    lines = [line for line in typed if line.strip()]
    if separator == "\t":
        return len(lines) > 1 and all(line.count("\t") >= min(columns - 1, 2) for line in lines)
    # In running text a space follows a comma.
    return len(lines) > 1 and all(len(re.findall(rf"\{separator}(?! )", line)) >= columns - 1 for line in lines)


def _sheet_rows(path: Path, is_header: HeaderTest) -> Iterator[Row] | None:
    _check_size(path)
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise PromptError(f"{path}: not an xlsx workbook ({error})") from None

    found = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some writers state a size that would cut the sheet short.
        lines = ([_cell_text(cell) for cell in cells] for cells in sheet.iter_rows())
        for number, line in enumerate(islice(lines, _HEADER_WITHIN), 1):
            if is_header([str(cell) for cell in line]):
                found[sheet.title] = (sheet, number)
                break
    if len(found) > 1:
        raise PromptError(f"{path}: sheets {' and '.join(found)} all hold prompts; keep one such sheet per file")
    for sheet, number in found.values():
        lines = ([_cell_text(cell) for cell in cells] for cells in sheet.iter_rows(min_row=number))
        return _table_rows(str(path), lines, number)
    return None


def _cell_text(cell: Any) -> str | Converted:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return Converted(value) if cell.data_type == "e" else value
    if type(value) is int and set(cell.number_format) == {"0"}:
        return str(value).zfill(len(cell.number_format))
    if type(value) in (int, float) and cell.number_format in ("General", "@"):
        return str(value)
    return Converted(str(value))


def _table_rows(file: str, lines: Iterable[Sequence[Any]], header_row: int) -> Iterator[Row]:
    header: list[str] = []
    number = header_row - 1
    try:
        for number, line in enumerate(lines, header_row):
            place = f"{file}, row {number}"
            if not header:
                header = _keys(place, map(str, line))
            elif any(str(cell).strip() for cell in line):
                # The first column may be an unnamed index; any other cell with no name would be lost.
                for name, cell in islice(zip_longest(header, line, fillvalue=""), 1, None):
                    if not name and str(cell).strip():
                        raise PromptError(
                            f"{place}: {str(cell)!r} is under no column name; "
                            "if a prompt contains the separator, put it in quotes"
                        )
                if any(len(str(cell)) > MAX_CELL for cell in line):
                    raise PromptError(f"{place}: {_TOO_LONG}")
                if len(line) > 1 and all(name == column_key(str(c)) for name, c in zip(header, line, strict=False)):
                    raise PromptError(f"{place}: repeats the header; remove this row")
                yield place, {name: cell for name, cell in zip_longest(header, line, fillvalue="") if name}
    except _Unreadable as error:
        raise PromptError(f"{file}, row {number + 1}: {error}") from None


def _keys(place: str, names: Iterable[str]) -> list[str]:
    keys = [column_key(name) for name in names]
    for key, count in Counter(keys).items():
        if key and count > 1:
            raise PromptError(f"{place}: the column {key!r} appears twice")
    return keys


def _json_rows(path: Path) -> Iterator[Row]:
    text = read_text(path)

    def parse(source: str, line: int = 1) -> Any:
        def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            keys = _keys(f"{path}, from row {line}", (key for key, _ in pairs))
            return dict(zip(keys, (value for _, value in pairs), strict=True))

        try:
            return json.loads(source, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=mapping)
        except json.JSONDecodeError as error:
            raise PromptError(f"{path}, row {line + error.lineno - 1}: not valid JSON ({error.msg})") from None
        except RecursionError:
            raise PromptError(f"{path}: the JSON is nested too deeply") from None

    shared: dict[str, Any] = {}
    items: Iterable[tuple[str, Any]]
    if _JSON_LINES.match(text):
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        check_count(path, len(lines))
        items = ((f"{path}, row {number}", parse(line, number)) for number, line in lines)
    else:
        document = parse(text)
        if isinstance(document, dict) and "prompts" in document:
            shared = {"word_idxs": document["word_idxs"]} if "word_idxs" in document else {}
            document = document["prompts"]
        listed = document if isinstance(document, list) else [document]
        check_count(path, len(listed))
        items = ((f"{path}, item {number}", item) for number, item in enumerate(listed, 1))
    for place, item in items:
        if not isinstance(item, dict):
            raise PromptError(f"{place}: expected an object with a prompt and its answers, found {item!r:.60}")
        yield place, shared | item
