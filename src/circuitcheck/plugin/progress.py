"""A way to the terminal for progress bars, while pytest captures a test's output."""

import os
from typing import TextIO

import pytest

TERMINAL: pytest.StashKey[TextIO] = pytest.StashKey()
_STANDARD_ERROR = 2


def keep_terminal(config: pytest.Config) -> None:
    """Call this while pytest is being configured, when it captures nothing."""
    if os.isatty(_STANDARD_ERROR) and not hasattr(config, "workerinput"):
        config.stash[TERMINAL] = os.fdopen(os.dup(_STANDARD_ERROR), "w", errors="replace")
        config.add_cleanup(config.stash[TERMINAL].close)
