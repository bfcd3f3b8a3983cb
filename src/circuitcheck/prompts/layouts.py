"""Rows that are laid out for other tools, rearranged into our columns: by `columns=`, or by their data set."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import column_key
from circuitcheck.prompts.columns import MEANING

Cells = dict[str, Any]
_MOST_LISTED = 30


class Verbatim(str):
    """An answer that follows its prompt exactly as it is, with no space put before it."""


def arranged(place: str, cells: Cells, columns: Mapping[str, str] | None) -> Cells:
    if columns:
        return _moved(place, cells, columns)
    # A file that has its answers under our names is ours, whatever else it holds.
    if "correct" in cells or {"correct", "incorrect"} <= {MEANING.get(name, "").removesuffix("_idx") for name in cells}:
        return cells
    return next((layout(place, cells) for needs, layout in _LAYOUTS if cells.keys() >= set(needs.split())), cells)


def how_to_map(cells: Cells, column: str) -> str:
    fields = list(_fields(cells))
    listed = ", ".join(fields[:_MOST_LISTED]) + ", ..." * (len(fields) > _MOST_LISTED)
    return (
        f"(columns: {listed}); if it is one of those, say so with load_prompts(..., columns={{{column!r}: 'ITS.NAME'}})"
    )


def _fields(cells: Mapping[str, Any], depth: int = 3) -> Iterator[str]:
    for name, cell in cells.items():
        if isinstance(cell, Mapping) and cell and depth:
            yield from (f"{name}.{inner}" for inner in _fields(cell, depth - 1))
        else:
            yield name


def _moved(place: str, cells: Cells, columns: Mapping[str, str]) -> Cells:
    """A column whose name or meaning is taken by another is kept, with "original_" before its name."""
    found = {column_key(ours): _field(place, cells, theirs) for ours, theirs in columns.items()}
    taken, used = {MEANING.get(name, name) for name in found}, set(map(column_key, columns.values()))
    rest = {name: cell for name, cell in cells.items() if name not in used or name not in MEANING}
    return {
        f"original_{name}" if MEANING.get(name, name) in taken else name: cell for name, cell in rest.items()
    } | found


def _field(place: str, cells: Cells, path: str) -> Any:
    """`path` is a column, or a nested field such as "target.str" or "choices.0"."""
    found: Any = cells
    for step in [path] if column_key(path) in cells else path.split("."):
        if isinstance(found, list | tuple):
            found = {str(index): item for index, item in enumerate(found)}
        inner = {column_key(str(key)): item for key, item in found.items()} if isinstance(found, Mapping) else {}
        if column_key(step) not in inner:
            raise PromptError(f"{place}: no field {path!r} (columns: {', '.join(_fields(cells))})")
        found = inner[column_key(step)]
    return found


def _renamed(**columns: str) -> Callable[[str, Cells], Cells]:
    return lambda place, cells: _moved(place, cells, columns)


def _whole_sentences(place: str, cells: Cells) -> Cells:
    raise PromptError(f"{place}: this BLiMP paradigm has no common prefix; only its one-prefix paradigms can be read")


def _counterfact(place: str, cells: Cells) -> Cells:
    names = {"correct": "target_true.str", "incorrect": "target_new.str", "relation_id": "relation_id"}
    names |= {"template": "prompt", "subject": "subject"}
    found = _moved(place, cells, {ours: f"requested_rewrite.{theirs}" for ours, theirs in names.items()})
    return found | {"prompt": str(found["template"]).replace("{}", str(found["subject"]))}


def _mib(twin: str, answer: Callable[[Callable[[str], Any]], Any]) -> Callable[[str, Cells], Cells]:
    """`answer` finds it in the row or in its twin. Each counterfactual becomes a column for `corrupted_by`."""

    def layout(place: str, cells: Cells) -> Cells:
        others = {name: cell or {} for name, cell in cells.items() if name.endswith("_counterfactual")}
        found = cells | {
            name: _field(place, cells, f"{name}.prompt") if cell else None for name, cell in others.items()
        }
        found |= {"correct": answer(lambda path: _field(place, cells, path)), "corrupted": found[twin]}
        foil = answer(lambda path: _field(place, cells, f"{twin}.{path}")) if found[twin] else found["correct"]
        if str(foil) != str(found["correct"]):
            found["incorrect"] = foil
        if str(found["prompt"]).endswith("="):
            found |= {side: Verbatim(found[side]) for side in ("correct", "incorrect") if side in found}
        return found

    return layout


def _mib_ioi(place: str, cells: Cells) -> Cells:
    found = _mib("s2_io_flip_counterfactual", lambda field: field(f"choices.{field('answerKey')}"))(place, cells)
    name, subject = found["correct"], found.get("incorrect")
    return found | {"indirect_object": name, "subject": f"{subject}#1", "repeat": f"{subject}#2"}


# Each with the columns that tell it.
_LAYOUTS: list[tuple[str, Callable[[str, Cells], Cells]]] = [
    (
        "one_prefix_prefix one_prefix_word_good one_prefix_word_bad",
        _renamed(prompt="one_prefix_prefix", correct="one_prefix_word_good", incorrect="one_prefix_word_bad"),
    ),
    ("sentence_good sentence_bad", _whole_sentences),
    ("requested_rewrite", _counterfact),
    ("prompt target_true target_false", _renamed(correct="target_true", incorrect="target_false")),
    ("prompt known_id attribute", _renamed(correct="attribute")),
    ("prompt choices answerkey s2_io_flip_counterfactual", _mib_ioi),
    (
        "prompt choices answerkey symbol_counterfactual",
        _mib("symbol_counterfactual", lambda field: field(f"choices.label.{field('answerKey')}")),
    ),
    ("prompt label random_counterfactual", _mib("random_counterfactual", lambda field: field("label"))),
    ("clean country corrupted_country", _renamed(correct="country", incorrect="corrupted_country")),
    ("clean answers corrupted_answers", _renamed(incorrect="corrupted_answers")),
]
