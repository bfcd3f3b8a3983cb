"""A loaded model: its weights, its tokenizer and the measurements made with it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TextIO

import torch
import xxhash
from torch import Tensor

from circuitcheck.core.errors import ModelError
from circuitcheck.core.graph import Graph
from circuitcheck.core.origins import ModelStamp, Origin, journal
from circuitcheck.core.versions import versions
from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.choice import Runs
from circuitcheck.engine.devices import device_name
from circuitcheck.engine.executor import Executor
from circuitcheck.engine.jobs import Case, Job
from circuitcheck.engine.schedule import Scheduler
from circuitcheck.engine.store import Store, digest
from circuitcheck.engine.tensors import margins, tensors_in
from circuitcheck.prompts.tokens import Tokeniser, Tokens


@dataclass(frozen=True)
class Loaded:
    """What loading settled."""

    name: str
    revision: str | None
    precision: str
    value_biases: str
    """As they are: "folded" or "raw"."""
    unfolded: str | None
    """Why they are raw, if that was not asked for."""
    run: str | None
    """The one that was asked for, if any."""
    probe: Tokens


class Model:
    def __init__(self, bridge: Any, tokeniser: Tokeniser, loaded: Loaded, store: Store) -> None:
        self.name, self.revision, self.precision = loaded.name, loaded.revision, loaded.precision
        self.value_biases, self.tokeniser, self.store = loaded.value_biases, tokeniser, store
        self.progress_stream: TextIO | None = None
        self._bridge, self._loaded, self._shared, self._state = bridge, loaded, False, ""
        self._examine()
        self.device = str(self.anatomy.device)
        self.n_layers, self.n_heads = self.anatomy.n_layers, self.anatomy.n_heads

    @property
    def bridge(self) -> Any:
        """The TransformerLens model. Once it is handed out, every measurement checks the weights for edits."""
        if not self._shared:
            self._shared, self._state = True, self._fingerprint()
        return self._bridge

    @property
    def anatomy(self) -> Anatomy:
        return self._runs.anatomy

    @property
    def graph(self) -> Graph:
        """Its edges."""
        return self._runs.graph

    @property
    def run(self) -> str:
        """The run that serves it, "packed" or "hooked". Your own hooks always take the hooked one."""
        return "hooked" if self._runs.why_hooked else "packed"

    @property
    def rounding(self) -> float:
        """How far rounding can move a logit difference."""
        return self._runs.rounding

    @property
    def weights(self) -> str:
        """A checksum of the weights, whatever name or folder they came from."""
        self._notice_edits()
        return self._weights

    @property
    def stamp(self) -> ModelStamp:
        return ModelStamp(
            model=self.name,
            revision=self.revision,
            weights=self._weights,
            precision=self.precision,
            device=self._device_name,
            value_biases=self.value_biases,
            bos="".join(map(self.tokeniser.decode, self.tokeniser.start)),
            why_hooked=self._runs.why_hooked,
        )

    def executor(self, cases: Sequence[Case], job: Job | None = None, untrained: int | None = None) -> Executor:
        """`untrained` is a seed for random weights, in place of the model's."""
        self._notice_edits()
        run = self._runs.choose(cases, job)
        schedule = partial(Scheduler, run, self._identity, self.precision, self.store)
        if run.name not in self._schedulers:
            self._schedulers[run.name] = schedule()
        origin = Origin((self.stamp,), runs=(run.name,))
        journal().note(origin)
        scheduler = self._schedulers[run.name] if untrained is None else schedule(untrained)
        return Executor(cases, job, origin, scheduler, self.progress_stream)

    def __repr__(self) -> str:
        shape = f"{self.n_layers} layers of {self.n_heads} heads"
        return f"<{self.name}: {shape}, {self.precision} on {self.device}, {self.run} run>"

    def _notice_edits(self) -> None:
        if not self._shared:
            return
        if hooked := [name for name, point in self._bridge.hook_dict.items() if point.fwd_hooks]:
            raise ModelError(f"a hook is attached at {hooked[0]} and would be ignored; pass it as hook(name, function)")
        if (state := self._fingerprint()) != self._state:
            self._examine()
            self._state = state

    def _examine(self) -> None:
        loaded = self._loaded
        self._runs = Runs(self._bridge, loaded.probe, self.name, self.precision, loaded.unfolded, loaded.run)
        packed = self._runs.packed
        self._weights = _checksum(tensors_in(packed.network)) if packed else self._checksum_of_everything()
        config = getattr(self._bridge.original_model, "config", None) or self._bridge.cfg
        settings = sorted((config.to_dict() | {"_name_or_path": None}).items())
        device, self._device_name = self.anatomy.device.type, device_name(self._bridge)
        self._identity = digest(self._weights, settings, self.precision, device, versions(), _engine_code())
        self._schedulers: dict[str, Scheduler] = {}

    def _checksum_of_everything(self) -> str:
        return _checksum(self._bridge.original_model.state_dict().values())

    def _fingerprint(self) -> str:
        """Changes with the weights, and does not copy them from a GPU."""
        tensors = self._bridge.original_model.state_dict().values()
        return _checksum(tensor if tensor.is_cpu else margins(tensor) for tensor in tensors)


def _checksum(tensors: Iterable[Tensor]) -> str:
    checksum = xxhash.xxh3_128()
    for tensor in tensors:
        as_stored = tensor.T if tensor.ndim == 2 and tensor.stride(0) == 1 else tensor
        checksum.update(as_stored.detach().contiguous().flatten().cpu().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


@cache
def _engine_code() -> str:
    return digest([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])
