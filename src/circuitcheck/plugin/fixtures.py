"""The fixtures that a claim asks for. A project may override `model` and `prompts`."""

from __future__ import annotations  # Or pytest would read them, and import torch.

import atexit
import gc
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest

from circuitcheck.core.errors import CircuitcheckError, ModelError
from circuitcheck.engine.loading import load_model
from circuitcheck.plugin.cases import USAGE, describe_case
from circuitcheck.plugin.progress import TERMINAL
lazy from circuitcheck.core.origins import keeping
lazy from circuitcheck.core.prompt_set import PromptSet
lazy from circuitcheck.engine.devices import worker_device
lazy from circuitcheck.engine.model import Model
lazy from circuitcheck.evidence.evidence import Evidence
lazy from circuitcheck.prompts.load import load_prompts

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
    """`models(name, revision=None)` loads a further model. It takes whatever `load_model` does."""
    by_name = cache(partial(session_model, request.config))

    def load(name: Any, revision: str | None = None, **options: Any) -> Model:
        # A model in memory may have been trained since it was last asked for.
        is_fixed = isinstance(name, str | os.PathLike) and all(isinstance(each, str) for each in options.values())
        return (
            by_name(name, revision, **options) if is_fixed else session_model(request.config, name, revision, **options)
        )

    return load


@pytest.fixture
def prompts(request: pytest.FixtureRequest) -> PromptSet:
    """The file in prompts/ that `parametrize("prompts", [...], indirect=True)` names."""
    if not isinstance(getattr(request, "param", None), str | Path):
        raise CircuitcheckError('name the file: @pytest.mark.parametrize("prompts", ["mine.csv"], indirect=True)')
    return load_prompts(request.config.rootpath / "prompts" / request.param)


@pytest.fixture
def evidence(request: pytest.FixtureRequest) -> Iterator[Evidence]:
    """Judges measurements against the claim, and keeps them for the report."""
    if (case := describe_case(request.node)) is None:
        pytest.fail(f"a test that uses evidence needs {USAGE}", pytrace=False)
    found = Evidence(is_control=case.is_control)
    with keeping(found.journal):
        yield found


def session_model(config: pytest.Config, name: Any, revision: str | None = None, **options: Any) -> Model:
    """`load_model`, with this run's device, precision, stored measurements and progress bars."""
    pinned = config.getini("circuitcheck_revision") if name == config.getini("circuitcheck_model") else None
    if name != _usual_name(config) or revision not in (None, pinned) or options:
        return _load(config, name, revision or pinned, options)
    if _USUAL not in config.stash:
        config.stash[_USUAL] = _load(config, name, pinned, {})
    return config.stash[_USUAL]


def _usual_name(config: pytest.Config) -> str:
    return config.getoption("circuitcheck_model", None) or config.getini("circuitcheck_model")


def _cache_folder(config: pytest.Config) -> Path | None:
    with suppress(AttributeError, OSError):  # The cache is switched off, or the project is read-only.
        return config.cache.mkdir("circuitcheck")
    return None


def _import_the_engine() -> None:
    """Its libraries make some 400,000 objects that never die, which every garbage collection would go through."""
    if "torch" in sys.modules or not gc.isenabled():  # A model of the user's may exist, and must stay collectable.
        return
    gc.disable()
    try:
        import_module("circuitcheck.engine.loading.recall")
        gc.freeze()
        atexit.register(gc.unfreeze)  # Or what is frozen, the user's objects included, would never be finalised.
        atexit.register(gc.disable)  # That spares one of the collections at exit; the others still run.
    finally:
        gc.enable()


def _load(config: pytest.Config, source: Any, revision: str | None, options: dict[str, Any]) -> Model:
    _import_the_engine()
    device = config.getoption("circuitcheck_device", None)
    is_named = isinstance(source, str | os.PathLike)
    device_map = options.get("device_map", config.getini("circuitcheck_device_map") if is_named and not device else "")
    if (worker := getattr(config, "workerinput", None)) and not device_map:
        device = worker_device(device, int(worker["workerid"].removeprefix("gw")), worker["workercount"])
    try:
        cache_mb = float(config.getini("circuitcheck_cache_mb"))
    except ValueError:
        raise ModelError(f"circuitcheck_cache_mb is not a number: {config.getini('circuitcheck_cache_mb')}") from None
    settings = {
        "revision": revision or None,
        "device": device,
        "device_map": device_map or None,
        "precision": config.getoption("circuitcheck_precision", None) or "float32",
        "value_biases": config.getini("circuitcheck_value_biases"),
        "run": config.getini("circuitcheck_run") or None,
        "cache": _cache_folder(config),
        "cache_mb": cache_mb,
    }
    loaded = load_model(source, **settings | options)
    loaded.store.counts = config.stash.setdefault(_COUNTS, Counter())
    loaded.progress_stream = config.stash.get(TERMINAL, None)
    return loaded
