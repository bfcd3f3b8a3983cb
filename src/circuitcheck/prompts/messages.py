"""The conversation in a row: a list of `messages`, or the columns system, user and assistant."""

import json
from collections.abc import Mapping
from typing import Any

from circuitcheck.core.errors import PromptError
from circuitcheck.core.prompt import column_key

SPEAKERS = ("system", "user", "assistant")
CHAT_COLUMNS = ("messages", "user")
"""In a file with no prompt column, either makes each row a chat."""

Message = tuple[str, Any]
"""Who speaks, and the cell that holds their words."""


def take_messages(place: str, cells: dict[str, Any]) -> list[Message]:
    """Removes their columns from `cells`."""
    if "messages" not in cells:
        given = [(speaker, _trimmed(cells.pop(speaker, None))) for speaker in SPEAKERS]
        return [(speaker, cell) for speaker, cell in given if speaker == "user" or str(cell or "").strip()]
    if both := [speaker for speaker in SPEAKERS if speaker in cells]:
        raise PromptError(f"{place}: both 'messages' and {both[0]!r} give the conversation; keep one")
    return listed_messages(place, cells.pop("messages"))


def _trimmed(cell: Any) -> Any:
    """Spaces around a table's cell are a slip. In a list of messages they are kept."""
    return cell.strip(" \t") if isinstance(cell, str) else cell


def is_listed(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, str) and "".join(cell.split()).startswith('[{"'))


def listed_messages(place: str, cell: Any) -> list[Message]:
    expected = 'expected messages like [{"role": "user", "content": "..."}]'
    try:
        items = json.loads(cell) if isinstance(cell, str) else cell
    except json.JSONDecodeError, RecursionError:
        items = None
    if not (items and isinstance(items, list | tuple) and all(isinstance(item, Mapping) for item in items)):
        raise PromptError(f"{place}: {expected}, found {cell!r:.60}")
    messages = []
    for number, item in enumerate(items, 1):
        fields = {column_key(key): value for key, value in item.items()}
        if fields.keys() != {"role", "content"}:
            raise PromptError(f"{place}: message {number} has {', '.join(fields) or 'nothing'}; {expected}")
        if (speaker := str(fields["role"]).strip().casefold()) not in SPEAKERS:
            raise PromptError(f"{place}: message {number} is from {speaker!r}; expected {', '.join(SPEAKERS)}")
        messages.append((speaker, fields["content"]))
    if all(speaker != "user" for speaker, _ in messages) or messages[-1][0] == "system":
        raise PromptError(f"{place}: a chat must end with the user's message, or with the start of the reply to it")
    return messages
