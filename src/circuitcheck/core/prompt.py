"""One prompt, and the plain forms in which texts and column names are compared."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from circuitcheck.core.errors import PromptError

BETWEEN_MESSAGES = " ␞ "

Answer = str | int
"""Text exactly as it follows the prompt, or a token id."""


class Level(NamedTuple):
    """The entry of one of a template's lists that went into a prompt."""

    list: str
    key: str
    """The same for the same entry, whichever template or slot it fills."""
    only_with: tuple[str, ...] = ()
    """If any, the entry counts only where one of these words is used: a draw may serve some other column."""


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    correct: tuple[Answer, ...]
    incorrect: tuple[Answer, ...]
    place: str
    """File and row, for error messages."""
    corrupted: str | None = None
    cluster: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """The row's other cells. Any that holds a word of the prompt can be used as a role."""
    token_roles: Mapping[str, int] = field(default_factory=dict)
    """Roles given as a token index, BOS not counted."""
    levels: tuple[Level, ...] = ()
    spelled_ids: tuple[tuple[int, str], ...] = ()
    """Token ids that the file also gives as text, which shows whether its other ids are this tokenizer's."""
    speakers: tuple[str, ...] = ()
    """If this is a chat, who says each message. Its text and its twin are the messages, with BETWEEN_MESSAGES."""

    def twin_from(self, text: str) -> str:
        """In a chat, plain text takes the place of the user's last message."""
        if not self.speakers or BETWEEN_MESSAGES in text:
            return text
        contents = self.text.split(BETWEEN_MESSAGES)
        contents[max(at for at, speaker in enumerate(self.speakers) if speaker == "user")] = text.strip(" \t")
        return BETWEEN_MESSAGES.join(contents)

    def __getitem__(self, column: str) -> str:
        """A cell. Answers come without their leading space, and alternatives with `|` between them."""
        if (key := column_key(column)) in self.columns:
            return self.columns[key]
        if key in ("correct", "incorrect") and (answers := getattr(self, key)):
            return "|".join(str(answer).removeprefix(" ") for answer in answers)
        if key in ("corrupted", "cluster") and (cell := getattr(self, key)):
            return cell
        found = ", ".join([*self.columns, *self.token_roles]) or "none"
        raise PromptError(f"{self.place}: no column {column!r} (other columns: {found})")


def as_it_looks(text: str) -> str:
    """No-break spaces, and accents stored as two code points, look like the plain forms but tokenise differently."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def gist(text: str) -> str:
    """What is left without case, spacing and invisible characters. Texts with one gist are not independent."""
    if not text.isascii():
        text = "".join(c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Cf")
    return " ".join(text.casefold().split())


def column_key(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").replace('"', " ").split())


def show_answers(answers: tuple[Answer, ...]) -> str:
    shown = [answer if isinstance(answer, str) else f"token {answer}" for answer in answers]
    return "|".join(shown if len(shown) <= 4 else [*shown[:2], "…", shown[-1]])
