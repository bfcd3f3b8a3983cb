"""Which run serves. The packed one does, but only where it has been shown to agree with the hooked one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch

from circuitcheck.core.errors import ModelError
from circuitcheck.engine.devices import matmul_precision
from circuitcheck.engine.hooked.bridge import Bridge
from circuitcheck.engine.hooked.run import HookedRun
from circuitcheck.engine.hooked.skipping import Skipper
from circuitcheck.engine.jobs import Case, Job
from circuitcheck.engine.packed.network import Unpackable, read_network
from circuitcheck.engine.packed.run import PackedRun
from circuitcheck.engine.probing.agreement import disagreement
from circuitcheck.engine.probing.examine import examine
from circuitcheck.engine.probing.rounding import logit_rounding
from circuitcheck.engine.profile import Profile
from circuitcheck.engine.run import Run
from circuitcheck.prompts.tokens import Tokens

_COMPARED_TOKENS = 32


def choose_run(
    profile: Profile, cases: Sequence[Case], job: Job | None, crosses_rightly: Callable[[int], bool]
) -> type[Run]:
    if profile.why_hooked or (job and job.has_hooks):
        return HookedRun
    pooled = (member.tokens for pool in (job.pools.values() if job else ()) for member in pool)
    longest = max(map(len, [*(tokens for case in cases for tokens in (*case.sequences, case.baseline)), *pooled]))
    if all(crosses_rightly(window) for window in profile.untried_windows if window < longest):
        return PackedRun
    if job and job.writers:
        raise ModelError("edges need the packed run, which disagrees with this model past its sliding window")
    return HookedRun


class Runs:
    @torch.no_grad()
    def __init__(
        self, model: Any, probe: Tokens, name: str, precision: str, unfolded: str | None, wanted: str | None
    ) -> None:
        bridge, self._probe, self._precision = Bridge(model), probe, precision
        self._context = model.cfg.n_ctx
        self._agrees_past: dict[int, bool] = {}
        self.packed: PackedRun | None = None
        self.why_hooked = "that was asked for" if wanted == "hooked" else None
        with matmul_precision(model.unembed.original_component.weight.device, "float32"):
            self.anatomy = replace(examine(bridge, probe, name, precision), unfolded=unfolded)
            self.hooked = HookedRun(self.anatomy, bridge, Skipper(self.anatomy, bridge, probe))
            try:
                packed = PackedRun(self.anatomy, read_network(model, self.anatomy))
                if problem := self._disagreement(packed, probe):
                    raise Unpackable(f"in the packed run {problem}")
                self.packed = packed
            except Unpackable as reason:
                if wanted == "packed":
                    raise ModelError(f"the packed run was asked for, but {reason}") from None
                self.why_hooked = str(reason)
            self.rounding = logit_rounding(self.hooked, self.packed, probe, precision)

    def of(self, kind: type[Run]) -> Run:
        return next(run for run in (self.packed, self.hooked) if isinstance(run, kind))

    def crosses_rightly(self, window: int) -> bool:
        """A window may be thousands of tokens long, so one that the probe does not cross is tried on first need."""
        if window not in self._agrees_past:
            assert self.packed
            tokens = tuple(islice(cycle(self._probe), min(window + window // 4 + 1, self._context)))
            self._agrees_past[window] = not self._disagreement(self.packed, tokens)
        return self._agrees_past[window]

    def _disagreement(self, packed: PackedRun, tokens: Tokens) -> str | None:
        """`examine` has shown that the unembedding, with its scale and cap, gives the model's final logits."""
        state, unembedding = self.anatomy.state, self.anatomy.unembedding
        with torch.no_grad(), matmul_precision(self.anatomy.device, "float32"):
            ours, theirs = (run.record([tokens], {state}).values[state] for run in (packed, self.hooked))
            logits = [unembedding.logits(states[0, -_COMPARED_TOKENS:]) for states in (ours, theirs)]
            return disagreement(logits[0], logits[1], self._precision)
