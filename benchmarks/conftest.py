"""Times contenders on one job, checks that they agree, and prints their ratios."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch

from circuitcheck import load_model
from circuitcheck.engine.devices import choose_device
from circuitcheck.engine.products import gelu_of_product, product

SECONDS = defaultdict(dict)
ANSWERS = {}
REMARKS = defaultdict(list)


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="run the peers on all of a large job, not on a twelfth")


@pytest.fixture(scope="session")
def load(pytestconfig):
    """A new model each time, so nothing is cached."""
    name = pytestconfig.getoption("circuitcheck_model", None)
    options = {} if name else {"revision": pytestconfig.getini("circuitcheck_revision")}
    options["device"] = pytestconfig.getoption("circuitcheck_device", None)
    return partial(load_model, name or pytestconfig.getini("circuitcheck_model"), **options)


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels(pytestconfig):
    """A GPU's are compiled once for a machine, so that is not timed, as the peers' first pass is not."""
    if (device := choose_device(pytestconfig.getoption("circuitcheck_device", None))) != "cpu":
        x = torch.ones(2048, 2048, device=device)
        product(x, x), product(x, x, x[0]), gelu_of_product(x, x, x[0], None)


@pytest.fixture(scope="module")
def spare(load):
    """For the peers, and for work that is not timed."""
    return load()


@pytest.fixture
def race(benchmark):
    def race(job, contender, run, setup=tuple, rounds=1, columns=None, total=None):
        """`columns` of `total` says which part of the answer, [prompt, column], this contender computed."""

        def finished(*args):
            answer = run(*args)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            return answer

        benchmark.group = job
        answer = benchmark.pedantic(finished, setup=lambda: (setup(), {}), rounds=rounds)
        seconds = benchmark.stats.stats.median * (total / len(columns) if columns else 1)
        SECONDS[job][
            contender + (f" ({len(columns)} of {total}, scaled)" if columns and len(columns) < total else "")
        ] = seconds
        if answer is not None:
            answer = np.asarray(answer).reshape(len(answer), -1)
            if contender == "circuitcheck":
                ANSWERS[job] = answer
            else:
                np.testing.assert_allclose(ANSWERS[job][:, columns or slice(None)], answer, atol=2e-4, rtol=0)
        return seconds

    race.record = lambda job, contender, seconds: SECONDS[job].update({contender: seconds})
    race.remark = lambda job, text: REMARKS[job].append(text)
    return race


def pytest_terminal_summary(terminalreporter):
    for job, times in SECONDS.items():
        terminalreporter.write_line(job, bold=True)
        first = next(iter(times.values()))
        for contender, seconds in times.items():
            terminalreporter.write_line(f"  {contender:<50}{seconds:9.3f} s {seconds / first:7.2f}×")
        for remark in REMARKS[job]:
            terminalreporter.write_line(f"  {remark}")
