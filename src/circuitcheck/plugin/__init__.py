"""The pytest plugin. pytest loads it on every run, so the rest is imported only once a claim turns up."""

from collections.abc import Generator
from pathlib import Path

import pytest

from circuitcheck.engine.loading import DEFAULT_CACHE_MB, DEFAULT_MODEL
from circuitcheck.plugin.collector import Collector
from circuitcheck.plugin.fixtures import evidence, model, models, prompts
from circuitcheck.plugin.progress import keep_terminal

__all__ = ["evidence", "model", "models", "prompts"]

_MARKERS = (
    "claim(id, statement, section=None, question='supported', headline=False): this test checks a claim",
    "question(name, aside=''): for one case of a claim: reproduces, supported, generalises or robust",
    "claims: added to every claim that is not a follow-up",
    "followups: claims with a report of their own, outside -m claims",
)
_SETTINGS = {
    "model": (DEFAULT_MODEL, "the model under test: a hub name or a folder"),
    "revision": ("", "its revision on the hub"),
    "value_biases": ("folded", "how zero ablation and DLA count value biases: folded or raw"),
    "run": ("", "packed or hooked (default: packed wherever it agrees with the model)"),
    "device_map": ("", "accelerate's device_map, such as auto, for a model too large for one GPU"),
    "cache_mb": (str(DEFAULT_CACHE_MB), "how many megabytes of measurements are kept on disk"),
    "title": ("Claim report", "the report's title"),
    "about": ("", "a few sentences under the title"),
    "conclusion": ("", "what the study found, in a sentence or two, for the top of the report"),
    "glossary": ("", "lines of `term: meaning`, for the study's own words and the names of its prompt sets"),
    "record": ("verdicts.json", "the record of expected verdicts"),
    "reports": ("reports", "the folder that reports are written to"),
}
_COMMON_OPTIONS = {
    "--model": "a hub name or a folder, in place of circuitcheck_model",
    "--device": "cpu, cuda or cuda:N (default: cuda when present)",
    "--precision": "float32 (default), float64, tf32, bfloat16 or float16",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("circuitcheck").addoption(
        "--record-verdicts", action="store_true", help="record this run's verdicts as the expected ones"
    )
    for name, (default, description) in _SETTINGS.items():
        parser.addini(f"circuitcheck_{name}", description, default=default)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> Generator[None]:
    """Other projects define --model and --device too, so we take them only when they are typed and no one else has."""
    yield
    typed = {str(argument).partition("=")[0] for argument in args}
    for option, description in _COMMON_OPTIONS.items():
        if typed & {option, "-h", "--help"} and not _is_taken(parser, args, option):
            parser.getgroup("circuitcheck").addoption(option, dest=f"circuitcheck_{option[2:]}", help=description)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """pytest has read the FOLDER of `--model FOLDER` as a test path and sought its settings there. Start again."""
    args, name = list(map(str, config.invocation_params.args)), config.getoption("circuitcheck_model", None)
    if name and "--model" in args and Path(name).exists():
        at = args.index("--model")
        args[at : at + 2] = [f"--model={args[at + 1]}"]
        return pytest.main(args, config.invocation_params.plugins)
    return None


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    keep_terminal(config)
    config.pluginmanager.register(Collector(config), "circuitcheck-collector")


def _is_taken(parser: pytest.Parser, args: list[str], option: str) -> bool:
    trial = f"{option}=trial"
    try:
        return trial not in parser.parse_known_and_unknown_args([trial, *args])[1]
    except pytest.UsageError:  # Its owner does not accept that value.
        return True
