"""Tiny random models in folders, GPT-2 itself, and a scratch project for the plugin."""

import json
import sys
from functools import cache
from textwrap import dedent

import pytest
from helpers import ARCHITECTURES, ROWS, save_tiny_model
from huggingface_hub.constants import HF_HOME
from hypothesis import settings
from oracle import Oracle
from plain import Plain

# Imported now because pytester forgets the modules that a run inside it imports, and some cannot be imported twice.
import circuitcheck.engine.loading.recall
import circuitcheck.engine.loading.steps
import circuitcheck.plugin.publish  # noqa: F401
from circuitcheck import interval, load_model, load_prompts

pytest_plugins = ["pytester"]
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
interval([True] * 5)  # Likewise SciPy.


def pytest_itemcollected(item):
    """Our use of anything deprecated would fill users' output with warnings."""
    item.add_marker(pytest.mark.filterwarnings("error::DeprecationWarning:circuitcheck"))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return cache(lambda kind="gpt2": save_tiny_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return load_model(tiny_folder("gpt2"), device="cpu")


@pytest.fixture(scope="session")
def tiny_oracle(tiny_folder):
    return Oracle(tiny_folder("gpt2"))


@pytest.fixture(scope="session")
def gpt2(pytestconfig):
    return load_model(revision=pytestconfig.getini("circuitcheck_revision"), device="cpu")


@pytest.fixture(
    scope="session", params=[*((kind, "packed") for kind in ARCHITECTURES), ("llama", "hooked")], ids="-".join
)
def pair(request, tiny_folder):
    """A model, and the same folder loaded separately by TransformerLens."""
    kind, run = request.param
    return load_model(tiny_folder(kind), device="cpu", run=run), Oracle(tiny_folder(kind))


@pytest.fixture(scope="session")
def mixed():
    return load_prompts(ROWS, name="mixed")


@pytest.fixture
def model_downloads(pytester, monkeypatch):
    """pytester gives its runs an empty home folder, where they would download GPT-2 again."""
    monkeypatch.setenv("HF_HOME", HF_HOME)


@pytest.fixture
def project(pytester, tiny_folder, tiny, monkeypatch):
    """Write claims, run pytest on them, and read what it wrote."""

    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Claims are rewritten within one second.

    class Project:
        path = pytester.path

        def __init__(self):
            pytester.makeini(f"[pytest]\ncircuitcheck_model = {tiny_folder('gpt2')}\n")
            (self.path / "prompts").mkdir()
            (self.path / "prompts/mixed.json").write_text(json.dumps(ROWS))

        def write(self, body, name="test_claims"):
            header = (
                "import os, numpy as np, pytest\nfrom circuitcheck import *\n"
                "UP = np.linspace(1, 2, 20); DOWN = -UP; FLAT = np.linspace(-1, 1.1, 20)\n"
                "mixed = pytest.mark.parametrize('prompts', ['mixed.json'], indirect=True)\n"
            )
            (self.path / f"{name}.py").write_text(header + dedent(body))

        def claims(self, **bodies):
            self.write(
                "".join(
                    f"@pytest.mark.claim('{id.replace('_', '-')}', 'It is {id}')\n"
                    f"def test_{id}(evidence):\n    {body}\n"
                    for id, body in bodies.items()
                )
            )

        def run(self, *args, separately=False, **options):
            runner = pytester.runpytest_subprocess if separately else pytester.runpytest_inprocess
            return runner("-m", "claims", "--tb=short", *args, **options)

        def report(self, name="replication"):
            return json.loads((self.path / f"reports/{name}.json").read_text())

        def verdicts(self):
            return {result["claim"]: result["verdict"] for result in self.report()["results"]}

    return Project()


@pytest.fixture(
    scope="session", params=["gpt2/packed", "gemma2/packed", "gemma2/hooked", "bloom/hooked", "GPT-2 Small"]
)
def both(request, tiny_folder):
    """A model on one of the runs, and the same under plain transformers hooks."""
    if request.param == "GPT-2 Small":
        return request.getfixturevalue("gpt2"), Plain("openai-community/gpt2")
    kind, run = request.param.split("/")
    return load_model(tiny_folder(kind), device="cpu", run=run), Plain(tiny_folder(kind))
