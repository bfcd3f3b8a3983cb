"""The three fixtures that a claim asks for. A project may override `model` and `prompts`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

import pytest

from circuitcheck.errors import CircuitcheckError, ModelError
from circuitcheck.models import load_model

if TYPE_CHECKING:
    from circuitcheck.engine.model import Model
    from circuitcheck.evidence import Evidence
    from circuitcheck.prompts.sets import PromptSet


@pytest.fixture(scope="session")
def model(request: pytest.FixtureRequest) -> Model:
    """The model under test, loaded once and kept on its device."""
    config = request.config
    usual = config.getini("circuitcheck_model")
    name = config.getoption("circuitcheck_model", None) or usual
    try:
        return session_model(config, name, config.getini("circuitcheck_revision") if name == usual else None)
    except ModelError:
        request.session.shouldfail = "no claim can run without the model"
        raise


@pytest.fixture
def prompts(request: pytest.FixtureRequest) -> PromptSet:
    """The file in prompts/ that `parametrize("prompts", [...], indirect=True)` names."""
    from circuitcheck.prompts.load import load_prompts

    if not isinstance(getattr(request, "param", None), str | Path):
        raise CircuitcheckError('name the file: @pytest.mark.parametrize("prompts", ["mine.csv"], indirect=True)')
    return load_prompts(request.config.rootpath / "prompts" / request.param)


@pytest.fixture
def evidence(request: pytest.FixtureRequest) -> Evidence:
    """Judges measurements against the claim, and keeps them for the report."""
    from circuitcheck.evidence import Evidence

    if (marker := request.node.get_closest_marker("claim")) is None:
        pytest.fail('a test that uses evidence needs @pytest.mark.claim("id", "statement")', pytrace=False)
    return Evidence(is_control=marker.args[0].startswith("control-"))


def session_model(config: pytest.Config, name: str, revision: str | None = None) -> Model:
    """Load a model with this run's device, precision, stored measurements and progress bars."""
    device = config.getoption("circuitcheck_device", None)
    if worker := getattr(config, "workerinput", None):
        from circuitcheck.engine.devices import worker_device

        device = worker_device(device, int(worker["workerid"].removeprefix("gw")), worker["workercount"])
    loaded = load_model(
        name,
        revision=revision or None,
        device=device,
        precision=config.getoption("circuitcheck_precision", None) or "float32",
        cache=config.cache.mkdir("circuitcheck") if hasattr(config, "cache") else None,
    )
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
