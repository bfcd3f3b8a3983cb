"""An edited pass: a plan and the user's own hooks, as hooks. The batch holds its prompts once for each branch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.edits import Editor
from circuitcheck.engine.hooked.bridge import Bridge, Hook, calling_instead
from circuitcheck.engine.hooked.groups import Turns
from circuitcheck.engine.hooked.patterns import Remix, replaced
from circuitcheck.engine.hooked.rows import as_activation, as_rows
from circuitcheck.engine.hooked.skipping import Skipper
from circuitcheck.engine.jobs import Case, Job, Site, UserHook


@dataclass(frozen=True)
class HookedRerun:
    anatomy: Anatomy
    bridge: Bridge
    skipper: Skipper
    cases: Sequence[Case]
    job: Job
    sources: np.ndarray

    def states(self, editor: Editor) -> Tensor:
        plan, turns = editor.plan, self._turns(editor)
        start = self.skipper.first_layer(plan.start)
        wanted = list(self._hooks(editor, start, turns))
        silent = {name for name, _ in wanted}

        def heard(name: str, function: Callable[..., Any]) -> Hook:
            def call(activation: Tensor, hook: Any) -> Any:
                silent.discard(name)
                return function(activation, hook)

            return name, call

        hooks = [heard(*each) for each in wanted]
        with ExitStack() as stack:
            stack.enter_context(self.skipper.starting_at(start))
            for layer, each in turns.items():
                stack.enter_context(calling_instead(self.bridge.blocks[layer].attn, each.attend))
            states = self.bridge.last_states([case.tokens for case in self.cases] * plan.n_branches, hooks)
        if silent:
            raise CircuitcheckError(f"the hook {min(silent)!r} never ran before the unembedding")
        return states.to(self.anatomy.device).unflatten(0, (plan.n_branches, -1))

    def _hooks(self, editor: Editor, start: int, turns: dict[int, Turns]) -> Iterator[Hook]:
        """Those at one point act in this order."""
        plan = editor.plan

        def on_rows(site: Site, change: Callable[[Tensor], Tensor]) -> Hook:
            def call(activation: Tensor, hook: Any) -> Tensor:
                rows = change(as_rows(self.anatomy, site, activation, plan.n_branches))
                is_shared = site[0] in ("k", "v") and site[1] in turns
                return as_activation(activation, turns[site[1]].shared(rows) if is_shared else rows)

            return self.bridge.point(site), call

        patterns = [(site[1], slot) for site, slots in plan.masks.items() if site[0] == "pattern" for slot in slots]
        remixes = [(at, Remix(*editor.patterns(slot, at))) for at, slot in patterns if not self.anatomy.patterns_act]
        yield from ((self.bridge.point(("z", layer)), each.outputs) for layer, each in remixes)
        yield from ((self.bridge.point(("z", layer)), each.gather) for layer, each in turns.items())
        if start:
            resid = editor.fills.unedited(("resid", start))
            yield on_rows(("resid", start), lambda rows: resid.repeat(plan.n_branches, 1, 1))
        for layer in {layer for _, layer in plan.masks if plan.senders}:
            yield on_rows(("resid", layer), partial(editor.enter, layer))
        for step in self.job.steps:
            if isinstance(step, UserHook):
                yield step.name, partial(step.call, cases=self.cases)
            else:
                for site in (site for site, slots in plan.masks.items() if step in slots):
                    if site[0] != "pattern":
                        yield on_rows(site, partial(editor.edit_slot, step, site))
                    elif not remixes:
                        yield self.bridge.point(site), partial(replaced, *editor.patterns(step, site[1]))
        yield from ((self.bridge.point(("v", layer)), each.keep_values) for layer, each in remixes)

    def _turns(self, editor: Editor) -> dict[int, Turns]:
        """For the layers in which an edit meets keys or values that a group shares."""
        groups = {layer: self.anatomy.groups[layer] for kind, layer in editor.plan.masks if kind in ("k", "v")}
        blocks, n_heads = self.bridge.blocks, self.anatomy.n_heads
        return {layer: Turns(blocks[layer].attn.forward, n_heads, size) for layer, size in groups.items() if size > 1}
