"""The standard questions about a circuit, as one class of claims."""

import math
from typing import Any

lazy import pytest

from circuitcheck.core.circuit import Circuit, Parts
from circuitcheck.core.defaults import BARS
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.interventions import Reference, ablate, only
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.evidence.evidence import Evidence
from circuitcheck.measures.chance import FEWEST_SETS, RANDOM_SETS, chance, other_sets
from circuitcheck.measures.circuits import minimality, necessity, sufficiency
from circuitcheck.measures.grids import Grid, ablation_grid, grid
from circuitcheck.measures.predictions import logit_diff
from circuitcheck.prompts.twins import pair_problems


def battery(
    prompts: PromptSet,
    parts: Parts,
    *,
    method: str | None = None,
    reference: Reference = None,
    task: float = BARS["task"].value,
    lost: float = BARS["lost"].value,
    kept: float = BARS["kept"].value,
    each: float = BARS["each"].value,
    name: str = "circuit",
) -> type:
    """Claims that the model does the task, and that the circuit is necessary, sufficient, minimal and no accident.

    In a test file, write `test_circuit = battery(prompts, "9.9 9.6 10.0")`. `task` and `each` are bars in logits, and
    `lost` and `kept` shares. `method` is "mean" by default, or for edges "corrupt". `name` starts each claim's id.
    """
    if not isinstance(prompts, PromptSet):
        raise CircuitcheckError(f"battery takes prompts from load_prompts(...), found {prompts!r:.60}")
    if not all(isinstance(bar, int | float) and math.isfinite(bar) for bar in (task, lost, kept, each)):
        raise CircuitcheckError(f"the bars must be finite numbers, found {task}, {lost}, {kept} and {each}")
    circuit = Circuit(parts)
    usual = method or ("corrupt" if circuit.edges else "mean")
    alone, without = (way(circuit, usual, reference=reference) for way in (only, ablate))
    heads = [part for part in circuit.parts if part.kind == "z"]

    def claim(id: str, statement: str = "", **options: Any) -> pytest.MarkDecorator:
        return pytest.mark.claim(f"{name}-{id}", statement, **options)

    class Battery:
        __test__ = True

        @claim(
            "task", f"The model does the task: it prefers the right answer{f' by over {task:g} logits' * bool(task)}"
        )
        def test_task(self, model: Any, evidence: Evidence) -> None:
            assert evidence.above(logit_diff(model, prompts), task)

        @claim("necessary", f"Necessary: without {circuit}, over {lost:.0%} of the preference is lost")
        def test_necessary(self, model: Any, evidence: Evidence) -> None:
            assert evidence.above(necessity(model, prompts, circuit, usual, reference=reference), lost)

        @claim("sufficient", f"Sufficient: with only {circuit}, over {kept:.0%} is kept", headline=True)
        def test_sufficient(self, model: Any, evidence: Evidence) -> None:
            assert evidence.above(sufficiency(model, prompts, circuit, usual, reference=reference), kept)

        @claim("minimal", f"Minimal: the lone circuit needs each part{f' for over {each:g} logits' * bool(each)}")
        def test_minimal(self, model: Any, evidence: Evidence) -> None:
            nodes = circuit.nodes or None  # Of a circuit of edges, each head and MLP.
            assert evidence.above(minimality(model, prompts, circuit, usual, reference=reference, parts=nodes), each)

        @claim("chance", "No accident: it does more than random circuits of its size")
        def test_chance(self, model: Any, evidence: Evidence) -> None:
            sets = RANDOM_SETS if circuit.edges else min(other_sets(heads, model.n_heads), RANDOM_SETS)
            if sets < FEWEST_SETS:
                pytest.skip(f"only {sets} other sets have as many heads in its layers, and a pass needs {FEWEST_SETS}")
            # Whatever has an early MLP, or an edge from the input, does harm when ablated. So those run alone.
            edit = without if len(heads) == len(circuit) else alone
            assert evidence.beats_chance(chance(model, prompts, edit, sets=sets))

        @claim("robust", "Robust: ablating it hurts by every method", question="robust")
        def test_robust(self, model: Any, evidence: Evidence) -> None:
            assert evidence.below(ablation_grid(model, prompts, circuit, reference=reference), 0)

        @claim("necessary", question="robust")
        def test_necessary_by_other_methods(self, model: Any, evidence: Evidence) -> None:
            assert evidence.above(by_each_method(necessity, model, prompts, circuit, reference), lost)

        @claim("sufficient", question="robust")
        def test_sufficient_by_other_methods(self, model: Any, evidence: Evidence) -> None:
            assert evidence.above(by_each_method(sufficiency, model, prompts, circuit, reference), kept)

    return Battery


def by_each_method(question: Any, model: Any, prompts: PromptSet, circuit: Circuit, reference: Reference) -> Grid:
    """Zero is left out: zeroing nearly every head breaks a model, whichever are spared."""
    twins = prompts.corrupted_by(reference) if isinstance(reference, str) else prompts
    has_twins = not isinstance(reference, PromptSet) and (twins.noise or all(row.corrupted for row in twins))
    line_up = has_twins and not any(pair_problems(model.tokeniser, twins))
    methods = ["mean", "resample", *["corrupt"] * bool(line_up)]
    return grid(lambda method: question(model, prompts, circuit, method, reference=reference), method=methods)
