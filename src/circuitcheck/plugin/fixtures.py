"""The fixtures that a claim asks for. A project may override `model` and `prompts`."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

import pytest

from circuitcheck.core.errors import CircuitcheckError, ModelError
from circuitcheck.engine.load import load_model
from circuitcheck.plugin.cases import USAGE, describe_case

if TYPE_CHECKING:
    from circuitcheck.core.prompt_set import PromptSet
    from circuitcheck.engine.model import Model
    from circuitcheck.evidence.evidence import Evidence

_USUAL: pytest.StashKey[Model] = pytest.StashKey()
_COUNTS: pytest.StashKey[Counter[str]] = pytest.StashKey()


@pytest.fixture(scope="session")
def model(request: pytest.FixtureRequest) -> Model:
    """The model under test, kept on its device; or each of `parametrize("model", [...], indirect=True)`."""
    if hasattr(request, "param"):
        return session_model(request.config, request.param)
    try:
        return session_model(request.config, _usual_name(request.config))
    except ModelError:
        request.session.shouldfail = "no claim can run without the model"
        raise


@pytest.fixture(scope="module")
def models(request: pytest.FixtureRequest) -> Callable[..., Model]:
    """`models(name, revision=None)` loads a further model, so that one claim can compare several."""
    return cache(partial(session_model, request.config))


@pytest.fixture
def prompts(request: pytest.FixtureRequest) -> PromptSet:
    """The file in prompts/ that `parametrize("prompts", [...], indirect=True)` names."""
    from circuitcheck.prompts.load import load_prompts

    if not isinstance(getattr(request, "param", None), str | Path):
        raise CircuitcheckError('name the file: @pytest.mark.parametrize("prompts", ["mine.csv"], indirect=True)')
    return load_prompts(request.config.rootpath / "prompts" / request.param)


@pytest.fixture
def evidence(request: pytest.FixtureRequest) -> Iterator[Evidence]:
    """Judges measurements against the claim, and keeps them for the report."""
    from circuitcheck.core.origins import keeping
    from circuitcheck.evidence.evidence import Evidence

    if (case := describe_case(request.node)) is None:
        pytest.fail(f"a test that uses evidence needs {USAGE}", pytrace=False)
    found = Evidence(is_control=case["claim"].startswith("control-"))
    with keeping(found.journal):
        yield found


def session_model(config: pytest.Config, name: str | os.PathLike[str], revision: str | None = None) -> Model:
    """Load a model with this run's device, precision, stored measurements and progress bars."""
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"expected a model's name on the hub, or a folder; found {name!r:.60}")
    pinned = config.getini("circuitcheck_revision") if name == config.getini("circuitcheck_model") else None
    if name != _usual_name(config) or revision not in (None, pinned):
        return _load(config, name, revision or pinned)
    if _USUAL not in config.stash:
        config.stash[_USUAL] = _load(config, name, pinned)
    return config.stash[_USUAL]


def _usual_name(config: pytest.Config) -> str:
    return config.getoption("circuitcheck_model", None) or config.getini("circuitcheck_model")


def _cache_folder(config: pytest.Config) -> Path | None:
    with suppress(AttributeError, OSError):  # The cache is switched off, or the project is read-only.
        return config.cache.mkdir("circuitcheck")
    return None


def _load(config: pytest.Config, name: str | os.PathLike[str], revision: str | None) -> Model:
    device = config.getoption("circuitcheck_device", None)
    if worker := getattr(config, "workerinput", None):
        from circuitcheck.engine.devices import worker_device

        device = worker_device(device, int(worker["workerid"].removeprefix("gw")), worker["workercount"])
    loaded = load_model(
        name,
        revision=revision or None,
        device=device,
        precision=config.getoption("circuitcheck_precision", None) or "float32",
        cache=_cache_folder(config),
    )
    loaded.store.counts = config.stash.setdefault(_COUNTS, Counter())
    if not worker and (capture := config.pluginmanager.getplugin("capturemanager")):
        loaded.progress_stream = cast(TextIO, _PastCapture(capture))
    return loaded


class _PastCapture:
    """Standard error as it is outside pytest's capture, so that progress bars reach the terminal."""

    def __init__(self, capture: Any) -> None:
        self._capture = capture

    def isatty(self) -> bool:
        with self._capture.global_and_fixture_disabled():
            return sys.stderr.isatty()

    def write(self, text: str) -> None:
        with self._capture.global_and_fixture_disabled():
            print(text, end="", file=sys.stderr, flush=True)

    def flush(self) -> None:
        """Each write is flushed already."""
