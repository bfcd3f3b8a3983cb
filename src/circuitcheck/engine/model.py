"""A loaded model: its weights, its tokenizer and the measurements made with it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, TextIO

import torch
import xxhash

from circuitcheck.core.errors import ModelError
from circuitcheck.core.origins import ModelStamp, Origin, journal
from circuitcheck.core.versions import versions
from circuitcheck.engine.devices import device_name, matmul_precision
from circuitcheck.engine.executor import Executor, Run
from circuitcheck.engine.hooks import Step, hooked_states
from circuitcheck.engine.network import Network, read_network
from circuitcheck.engine.rounding import PROBE, logit_rounding
from circuitcheck.engine.store import Store, digest
from circuitcheck.prompts.tokens import Tokeniser


class Model:
    def __init__(self, bridge: Any, name: str, revision: str | None, precision: str, store: Store) -> None:
        self.name, self.revision, self.precision, self.store = name, revision, precision, store
        self.device = str(bridge.cfg.device)
        self.n_layers: int = bridge.cfg.n_layers
        self.n_heads: int = bridge.cfg.n_heads
        self.tokeniser = Tokeniser(bridge.tokenizer, bridge.cfg.d_vocab, bridge.cfg.n_ctx)
        self.progress_stream: TextIO | None = None
        self._bridge, self._shared = bridge, False
        self.rounding = 0.0
        """How far rounding can move a logit difference."""
        self._weights = ""
        self._refresh()

    @property
    def bridge(self) -> Any:
        """The TransformerLens model. Once it is handed out, every measurement checks the weights for edits."""
        self._shared = True
        return self._bridge

    @property
    def weights(self) -> str:
        """A checksum of the weights, whatever name or folder they came from."""
        if self._shared:
            self._refresh()
        return self._weights

    @property
    def executor(self) -> Executor:
        if self._shared:
            self._refresh()
        self._executor.progress_stream = self.progress_stream
        return self._executor

    @property
    def stamp(self) -> ModelStamp:
        return ModelStamp(self.name, self.revision, self._weights, self.precision, device_name(self.device))

    @property
    def origin(self) -> Origin:
        """For a measurement made now."""
        journal().models[self.stamp] = None
        return Origin((self.stamp,))

    def hooked(self, steps: Sequence[Step]) -> Run:
        return partial(hooked_states, self._bridge, steps)

    def __repr__(self) -> str:
        return f"<{self.name}: {self.n_layers} layers of {self.n_heads} heads, {self.precision} on {self.device}>"

    def _refresh(self) -> None:
        if self._shared and (hooked := [name for name, point in self._bridge.hook_dict.items() if point.fwd_hooks]):
            raise ModelError(f"a hook is attached at {hooked[0]} and would be ignored; pass it as hook(name, function)")
        network = read_network(self._bridge)
        weights = _checksum(network)
        if weights != self._weights:
            self.rounding = self._logit_rounding(network)
            config = self._bridge.original_model.config.to_dict() | {"_name_or_path": None}
            device = torch.device(self.device).type
            identity = digest(weights, sorted(config.items()), self.precision, device, versions(), _engine_code())
            self._executor = Executor(lambda: network, identity, self.device, self.precision, self.store)
            self._weights = weights

    def _logit_rounding(self, network: Network) -> float:
        tokenizer = self._bridge.tokenizer
        start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        tokens = (*start, *tokenizer.encode(PROBE, add_special_tokens=False))[: self._bridge.cfg.n_ctx]
        with torch.no_grad(), matmul_precision(network.device, self.precision):
            return logit_rounding(network, self._bridge, tokens, self.name, self.precision)


def _checksum(network: Network) -> str:
    checksum = xxhash.xxh3_128()
    for tensor in network.tensors():
        as_stored = tensor.T if tensor.ndim == 2 and tensor.stride(0) == 1 else tensor
        checksum.update(as_stored.contiguous().cpu().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


@cache
def _engine_code() -> str:
    return digest([path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))])
