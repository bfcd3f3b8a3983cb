"""A model with its weights in memory: its runs, and the profile that examining them gives."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from circuitcheck.core.versions import versions
from circuitcheck.engine.choice import Runs
from circuitcheck.engine.devices import device_name
from circuitcheck.engine.profile import Profile
from circuitcheck.engine.store import digest
from circuitcheck.engine.tensors import margins, tensors_in
from circuitcheck.prompts.tokens import Tokens


@dataclass(frozen=True)
class Loaded:
    """What loading settled."""

    name: str
    revision: str | None
    precision: str
    value_biases: str
    """As they were asked for."""
    unfolded: str | None
    """Why they are raw, if that was not asked for."""
    run: str | None
    """The one that was asked for, if any."""
    probe: Tokens


class Resident:
    def __init__(self, bridge: Any, loaded: Loaded) -> None:
        self.bridge, self._loaded = bridge, loaded
        self.examine()

    def examine(self) -> None:
        loaded, original = self._loaded, self.bridge.original_model
        self.runs = runs = Runs(self.bridge, loaded.probe, loaded.name, loaded.precision, loaded.unfolded, loaded.run)
        anatomy, packed = runs.anatomy, None if runs.why_hooked else runs.packed
        weights = _checksum(tensors_in(runs.packed.network) if runs.packed else original.state_dict().values())
        config = getattr(original, "config", None) or self.bridge.cfg
        settings = sorted((config.to_dict() | {"_name_or_path": None}).items())
        windows = packed.network.windows if packed else ()
        self.profile = Profile(
            name=loaded.name,
            revision=loaded.revision,
            precision=loaded.precision,
            device=str(anatomy.device),
            device_name=device_name(self.bridge),
            weights=weights,
            identity=digest(weights, settings, loaded.precision, anatomy.device.type, software()),
            value_biases="raw" if loaded.unfolded else loaded.value_biases,
            layout=anatomy.without_weights(),
            vocabulary=len(anatomy.unembedding.weight),
            context=self.bridge.cfg.n_ctx,
            why_hooked=runs.why_hooked,
            graph=packed.graph if packed else None,
            untried_windows=tuple(sorted({each for each in windows if each and each >= len(loaded.probe)})),
            rounding=runs.rounding,
        )

    def fingerprint(self) -> str:
        """Changes with the weights, and does not copy them from a GPU."""
        tensors = self.bridge.original_model.state_dict().values()
        return _checksum(tensor if tensor.is_cpu else margins(tensor) for tensor in tensors)


def software() -> str:
    """Changes with the libraries and with the engine's source."""
    return digest(versions(), _engine_code())


def _checksum(tensors: Iterable[Tensor]) -> str:
    checksum = xxhash.xxh3_128()
    for tensor in tensors:
        as_stored = tensor.T if tensor.ndim == 2 and tensor.stride(0) == 1 else tensor
        checksum.update(as_stored.detach().contiguous().flatten().cpu().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


@cache
def _engine_code() -> str:
    return digest([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])
