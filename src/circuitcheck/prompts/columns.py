"""Which column of a prompt file is which."""

from collections.abc import Sequence

from circuitcheck.core.prompt import column_key
from circuitcheck.prompts.messages import CHAT_COLUMNS, SPEAKERS

# Our name first, then those of auto-circuit, EAP-IG, MIB and feature-circuits.
NAMES = {
    "prompt": ("prompt", "clean", "clean_prefix"),
    "corrupted": ("corrupted", "corrupt", "patch_prefix"),
    "correct": ("correct", "answers", "clean_answer"),
    "incorrect": ("incorrect", "wrong_answers", "patch_answer"),
    "correct_idx": ("correct_idx", "clean_answer_idx"),
    "incorrect_idx": ("incorrect_idx", "corrupted_answer_idx"),
    "cluster": ("cluster",),
    "roles": ("roles",),
    "word_idxs": ("word_idxs",),
}
MEANING = {name: meaning for meaning, names in NAMES.items() for name in names}
_TEXTS = ("prompt", "corrupted")
_REQUIRED = ("prompt", "correct", "incorrect", "correct_idx", "incorrect_idx")


def is_header(cells: Sequence[str], prompt: str | None = None) -> bool:
    """`prompt` is that column's name, if the user gave one."""
    names = [column_key(cell) for cell in cells if cell.strip()]
    if prompt:
        return column_key(prompt) in names
    is_chat = not set(CHAT_COLUMNS).isdisjoint(names) and any(MEANING.get(name) in _REQUIRED for name in names)
    return len(names) > 1 and (is_chat or any(MEANING.get(name) == "prompt" for name in names))


def cut_prompt(header: Sequence[str], cells: Sequence[str]) -> tuple[str, str] | None:
    """A prompt and the cell after it, if they may be one text that was cut at a comma.

    The row then still fits the header, provided that it left out a last cell that it could do without.
    """
    last = min(len(cells), len(header)) - 1
    if last < 1 or any(MEANING.get(name) in _REQUIRED for name in header[last:]):
        return None
    spoken = () if any(MEANING.get(name) == "prompt" for name in header) else SPEAKERS
    for at, name in enumerate(header[:last]):
        if (MEANING.get(name) in _TEXTS or name in spoken) and cells[at + 1].startswith(" ") and cells[at + 1].strip():
            # Answers are often typed with their space, but then both are, and no label after them is.
            is_pair = MEANING.get(header[at + 1]) in _REQUIRED and "".join(cells[at + 2 : at + 3]).startswith(" ")
            if not is_pair or cells[last].startswith(" "):
                return cells[at], cells[at + 1]
    return None
