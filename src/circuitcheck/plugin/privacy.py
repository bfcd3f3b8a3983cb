"""Keeping secrets and this machine's folders out of the report and the record, which are made to be shared."""

import os
import re
import shlex
import zlib
from pathlib import Path
from typing import Any

import pytest

from circuitcheck.evidence.results import from_json, to_json

_HIDDEN = "…"
# Any other option may be a project's own, and its value a secret.
_SHOWN = {"-m", "-k", "-n", "-p", "--model", "--device", "--precision", "--tb", "--maxfail", "--deselect", "--ignore"}
_FLAGS = re.compile(r"-[qvxsl]+|-n(\d+|auto)|--[\w-]+")
_SECRET_NAME = re.compile(r"TOKEN(?!I[SZ])|SECRET|PASSWORD|API_?KEY", re.IGNORECASE)
_SHORTEST_SECRET = 6
# As a secret is typed into a test: one long word given to such a name, a hub token, or a URL's password.
_WRITTEN_SECRET = re.compile(
    rf"""((?:{_SECRET_NAME.pattern})\w*["']?\]?\s*(?::\s*str\s*)?[=:]\s*[rb]?["'])[^\s"'<]{{8,}}(?=["'])"""
    r"""|\bhf_[a-z0-9]{30,}|(://)[^\s/"'@]+(?=@)""",
    re.IGNORECASE,
)


class Privacy:
    def __init__(self, config: pytest.Config) -> None:
        self._command, hidden = _command(config)
        settings = [*os.environ.items(), *vars(config.option).items()]
        hidden += [value for name, value in settings if isinstance(value, str) and _SECRET_NAME.search(name)]
        self._secrets = sorted((text for text in hidden if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)
        self._root, self._home = (
            "|".join(re.escape(str(form)) for form in (folder, folder.resolve()) if form.name) or "(?!)"
            for folder in (config.rootpath, Path.home())
        )

    @property
    def command(self) -> str:
        return shlex.join(["pytest", *map(self.clean, self._command)]).replace(f"'{_HIDDEN}'", _HIDDEN)

    def cleaned[T](self, result: T) -> T:
        """The same for one of our typed results."""
        return from_json(type(result), self.clean(to_json(result)))

    def clean(self, value: Any, is_free_text: bool = False) -> Any:
        """Plain JSON, with paths made relative to the project or cut to their last name."""
        if isinstance(value, dict):
            return {
                self.clean(key): each if key == "table" else self.clean(each, key in ("message", "notes", "source"))
                for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.clean(each, is_free_text) for each in value]
        if not isinstance(value, str):
            return value
        text = value.encode(errors="replace").decode()
        for secret in self._secrets if is_free_text else ():
            text = text.replace(secret, _HIDDEN)
        if is_free_text:
            text = _WRITTEN_SECRET.sub(lambda found: "".join(found.groups("")) + _HIDDEN, text)
        if os.sep not in text:
            return text
        text = re.sub(rf"(?<!\w)(?:{self._root})(?:([/\\])|(?![\w.-]))", lambda match: "" if match[1] else ".", text)
        # A folder's name may hold spaces, so it runs to the last separator before any punctuation.
        return re.sub(rf"(?<!\w)(?:{self._home})(?![\w.-])([^\n'\"`,:;()\[\]]*(?=[/\\]))?", _stand_in, text)


def _stand_in(folder: re.Match[str]) -> str:
    """A short checksum keeps run1/final and run2/final apart."""
    return _HIDDEN + (f"{zlib.crc32(folder[1].encode()):08x}"[:4] if folder[1] else "")


def _command(config: pytest.Config) -> tuple[list[str], list[str]]:
    """The arguments that may be shown, and the values that were hidden."""
    shown: list[str] = []
    hidden = []
    for argument in map(str, config.invocation_params.args):
        option, _, value = argument.partition("=")
        if (
            option in _SHOWN
            or _FLAGS.fullmatch(argument)
            or (shown and shown[-1] in _SHOWN)
            or option.startswith("circuitcheck_")
            or (argument in config.args and not argument.startswith("-"))
        ):
            shown.append(argument)
        elif argument.startswith("--"):
            shown.append(f"{option}={_HIDDEN}")
            hidden.append(value)
        else:
            start = argument[:2] if argument.startswith("-") else ""
            shown.append(start + (_HIDDEN if argument != start else ""))
            hidden += [argument.removeprefix(start), value]
    return shown, hidden
