"""A model as measurements see it. Its weights are asked for only when something must be computed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TextIO

from circuitcheck.core.errors import ModelError
from circuitcheck.core.graph import MOST_EDGES, Graph
from circuitcheck.core.origins import ModelStamp, Origin, journal
from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.choice import Runs, choose_run
from circuitcheck.engine.executor import Executor
from circuitcheck.engine.jobs import Case, Job
from circuitcheck.engine.layout import Layout
from circuitcheck.engine.profile import Profile
from circuitcheck.engine.resident import Resident
from circuitcheck.engine.schedule import Scheduler
from circuitcheck.engine.store import Store
from circuitcheck.prompts.tokens import Tokeniser


class Model:
    def __init__(self, profile: Profile, resident: Callable[[], Resident], tokenizer: Any, store: Store) -> None:
        """`resident` gives the same one each time, and may load it the first."""
        self.name, self.revision, self.precision = profile.name, profile.revision, profile.precision
        self.value_biases, self.device, self.store = profile.value_biases, profile.device, store
        self.n_layers, self.n_heads = profile.layout.n_layers, profile.layout.n_heads
        self.tokeniser = Tokeniser(tokenizer, profile.vocabulary, profile.context, profile.layout.family)
        self.progress_stream: TextIO | None = None
        self._profile, self._resident = profile, resident
        self._fingerprint: str | None = None
        self._schedulers: dict[str, Scheduler] = {}

    @property
    def bridge(self) -> Any:
        """The TransformerLens model. Once it is handed out, every measurement checks the weights for edits."""
        self._fingerprint = self._fingerprint or self._resident().fingerprint()
        return self._resident().bridge

    @property
    def layout(self) -> Layout:
        return self._profile.layout

    @property
    def anatomy(self) -> Anatomy:
        """It needs the weights, so a measurement asks the `layout`."""
        return self._runs.anatomy

    @property
    def graph(self) -> Graph:
        """Its edges."""
        graph, why_hooked = self._profile.graph, self._profile.why_hooked
        if graph is None:
            raise ModelError(f"edges need the packed run, and this model has the hooked one, since {why_hooked}")
        if len(graph) > MOST_EDGES:
            raise ModelError(f"this model has {len(graph):,} edges; the limit is {MOST_EDGES:,}")
        return graph

    @property
    def run(self) -> str:
        """The run that serves it, "packed" or "hooked". Your own hooks always take the hooked one."""
        return "hooked" if self._profile.why_hooked else "packed"

    @property
    def rounding(self) -> float:
        """How far rounding can move a logit difference."""
        return self._profile.rounding

    @property
    def weights(self) -> str:
        """A checksum of the weights, whatever name or folder they came from."""
        self._notice_edits()
        return self._profile.weights

    @property
    def stamp(self) -> ModelStamp:
        return ModelStamp(
            model=self.name,
            revision=self.revision,
            weights=self._profile.weights,
            precision=self.precision,
            device=self._profile.device_name,
            value_biases=self.value_biases,
            bos="".join(map(self.tokeniser.decode, self.tokeniser.start)),
            why_hooked=self._profile.why_hooked,
        )

    def executor(self, cases: Sequence[Case], job: Job | None = None, untrained: int | None = None) -> Executor:
        """`untrained` is a seed for random weights, in place of the model's."""
        self._notice_edits()
        resident = self._resident  # A scheduler that held the model itself would keep it from being freed.
        kind = choose_run(self._profile, cases, job, lambda window: self._runs.crosses_rightly(window))
        schedule = partial(Scheduler, kind, lambda: resident().runs.of(kind), self._profile, self.store)
        if kind.name not in self._schedulers:
            self._schedulers[kind.name] = schedule()
        origin = Origin((self.stamp,), runs=(kind.name,))
        journal().note(origin)
        scheduler = self._schedulers[kind.name] if untrained is None else schedule(untrained)
        return Executor(cases, job, origin, scheduler, self.progress_stream)

    def __repr__(self) -> str:
        shape = f"{self.n_layers} layers of {self.n_heads} heads"
        return f"<{self.name}: {shape}, {self.precision} on {self.device}, {self.run} run>"

    @property
    def _runs(self) -> Runs:
        return self._resident().runs

    def _notice_edits(self) -> None:
        if self._fingerprint is None:  # Nobody has been given the weights.
            return
        resident = self._resident()
        if hooked := [name for name, point in resident.bridge.hook_dict.items() if point.fwd_hooks]:
            raise ModelError(f"a hook is attached at {hooked[0]} and would be ignored; pass it as hook(name, function)")
        if (fingerprint := resident.fingerprint()) != self._fingerprint:
            resident.examine()
            self._profile, self._fingerprint, self._schedulers = resident.profile, fingerprint, {}
