"""A loaded model: its weights, its tokenizer and the measurements made with it."""

from __future__ import annotations

import os
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

import torch
import xxhash

from circuitcheck.engine.devices import DTYPES, choose_device, device_name, matmul_precision
from circuitcheck.engine.executor import Executor, Work
from circuitcheck.engine.forward import Tap, embed, forward
from circuitcheck.engine.hooks import Hook, hooked_states, last_states
from circuitcheck.engine.network import Network, fold_value_biases, read_network
from circuitcheck.engine.packing import Rows, Tree
from circuitcheck.engine.store import Store, digest
from circuitcheck.errors import ModelError
from circuitcheck.prompts.tokens import Tokeniser

LIBRARIES = ("circuitcheck", "torch", "transformer-lens", "transformers", "tokenizers", "numpy", "scipy")
_ARCHITECTURES = ("gpt2", "gpt_neox", "llama")
# Other kinds of rotary embedding change with the longest prompt in the batch.
_ROTARY_KINDS = ("default", "linear", "llama3", "yarn")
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


def load(
    name: str | os.PathLike[str], revision: str | None, device: str | None, precision: str, cache: Path | None
) -> Model:
    name = os.fspath(name)
    if precision not in DTYPES:
        raise ModelError(f"unknown precision {precision!r}; expected one of {', '.join(DTYPES)}")
    device = choose_device(device)

    from huggingface_hub import try_to_load_from_cache
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import PreTrainedConfig

    try:
        # Read as plain JSON first, so that a refusal comes before any weights are fetched or any code is run.
        config, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
        _check_architecture(name, config)
        bridge = TransformerBridge.boot_transformers(name, device=device, dtype=DTYPES[precision], revision=revision)
    except ModelError:
        raise
    except Exception as error:  # The hub, transformers and safetensors each raise their own kinds.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ModelError(
            f"cannot load the model {name!r}: check its name and the network, or give a folder that holds it ({reason})"
        ) from None
    if Path(name).is_dir():
        # Weights are mapped from their file, which could be rewritten under a checksum already taken.
        for parameter in bridge.parameters():
            parameter.data = parameter.data.clone()
        revision = None
    elif isinstance(config_file := try_to_load_from_cache(name, "config.json", revision=revision), str):
        revision = Path(config_file).parent.name
    fold_value_biases(read_network(bridge))
    return Model(bridge, name, revision, precision, Store(cache))


def _check_architecture(name: str, config: dict[str, Any]) -> None:
    if not config:
        raise FileNotFoundError("it has no config.json")
    kind = config.get("model_type")
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rotary_kind = rotary.get("rope_type", rotary.get("type", "default"))
    if kind not in _ARCHITECTURES:
        problem = f"its architecture is {kind!r}, and the engine handles {', '.join(_ARCHITECTURES)}"
    elif rotary_kind not in _ROTARY_KINDS:
        problem = f"its {rotary_kind!r} rotary embedding depends on the batch"
    elif config.get("quantization_config"):
        problem = "its weights are quantised"
    else:
        return
    raise ModelError(f"{name} cannot be run exactly: {problem}")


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
