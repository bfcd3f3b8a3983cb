"""A loaded model: its weights, its tokenizer and the measurements made with it."""

from __future__ import annotations

from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

import torch
import xxhash

from circuitcheck.engine.devices import device_name, matmul_precision
from circuitcheck.engine.executor import Executor, Work
from circuitcheck.engine.forward import Tap, embed, forward
from circuitcheck.engine.hooks import Hook, hooked_states, last_states
from circuitcheck.engine.network import Network, read_network
from circuitcheck.engine.packing import Rows, Tree
from circuitcheck.engine.store import Store, digest
from circuitcheck.errors import ModelError
from circuitcheck.prompts.tokens import Tokeniser

LIBRARIES = ("circuitcheck", "torch", "transformer-lens", "transformers", "tokenizers", "numpy", "scipy")
_PROBE_TOLERANCE = {"float32": 2e-3, "float64": 2e-3, "tf32": 0.05, "float16": 0.1, "bfloat16": 0.5}


class Model:
    def __init__(self, bridge: Any, name: str, revision: str | None, precision: str, store: Store) -> None:
        self.name, self.revision, self.precision, self.store = name, revision, precision, store
        self.device = str(bridge.cfg.device)
        self.n_layers: int = bridge.cfg.n_layers
        self.n_heads: int = bridge.cfg.n_heads
        self.tokeniser = Tokeniser(bridge.tokenizer, bridge.cfg.d_vocab, bridge.cfg.n_ctx)
        self.progress_stream: TextIO | None = None
        self._bridge, self._shared = bridge, False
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

    def hooked(self, hooks: tuple[Hook, ...]) -> Work:
        return partial(hooked_states, self._bridge, hooks)

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.name,
            "revision": self.revision,
            "weights": self.weights,
            "device": device_name(self.device),
            "precision": self.precision,
            "versions": _versions(),
        }

    def __repr__(self) -> str:
        return f"<{self.name}: {self.n_layers} layers of {self.n_heads} heads, {self.precision} on {self.device}>"

    def _refresh(self) -> None:
        if self._shared and (hooked := [name for name, point in self._bridge.hook_dict.items() if point.fwd_hooks]):
            raise ModelError(f"a hook is attached at {hooked[0]} and would be ignored; pass it as hook(name, function)")
        network = read_network(self._bridge)
        weights = _checksum(network)
        if weights != self._weights:
            self._check_exact(network)
            config = self._bridge.original_model.config.to_dict() | {"_name_or_path": None}
            device = torch.device(self.device).type
            identity = digest(weights, sorted(config.items()), self.precision, device, _versions(), _engine_code())
            self._executor = Executor(lambda: network, identity, self.device, self.precision, self.store)
            self._weights = weights

    def _check_exact(self, network: Network) -> None:
        """A last guard against an option of a known architecture that the engine does not follow."""
        tree = Tree()
        tokens = tuple(37 * position % len(network.embedding) for position in range(1, min(9, self._bridge.cfg.n_ctx)))
        rows = Rows.of(network, tree, tree.add(tokens)[-1:])
        with torch.no_grad(), matmul_precision(network.device, self.precision):
            ours = network.final_norm(forward(network, rows, embed(network, tree, rows), Tap()))[0]
            theirs = last_states(self._bridge, [tokens])
        error = float((ours - theirs).norm() / theirs.norm())
        if not error <= _PROBE_TOLERANCE[self.precision]:
            raise ModelError(f"{self.name} cannot be run exactly: the engine and TransformerLens differ by {error:.2%}")


def _checksum(network: Network) -> str:
    checksum = xxhash.xxh3_128()
    for tensor in network.tensors():
        as_stored = tensor.T if tensor.ndim == 2 and tensor.stride(0) == 1 else tensor
        checksum.update(as_stored.contiguous().cpu().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def _versions() -> dict[str, str]:
    return {library: version(library) for library in LIBRARIES}


@cache
def _engine_code() -> str:
    return digest([path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))])
