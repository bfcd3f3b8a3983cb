"""From a name or a folder to a model, refusing what the engine cannot run exactly."""

from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer, PreTrainedConfig

from circuitcheck.core.errors import ModelError
from circuitcheck.engine.devices import DTYPES, choose_device
from circuitcheck.engine.model import Model
from circuitcheck.engine.network import fold_value_biases, read_network
from circuitcheck.engine.store import Store

_ARCHITECTURES = ("gpt2", "gpt_neox", "llama")
# Other kinds of rotary embedding change with the longest prompt in the batch.
_ROTARY_KINDS = ("default", "linear", "llama3", "yarn")


def load(name: str, revision: str | None, device: str | None, precision: str, cache: Path | None) -> Model:
    if precision not in DTYPES:
        raise ModelError(f"unknown precision {precision!r}; expected one of {', '.join(DTYPES)}")
    device, is_folder = choose_device(device), Path(name).is_dir()
    try:
        # Read as plain JSON first, so that a refusal comes before any weights are fetched or any code is run.
        _check_architecture(name, PreTrainedConfig.get_config_dict(name, revision=revision)[0])
        revision, tokenizer = (None, None) if is_folder else _downloaded(name, revision)
        bridge = TransformerBridge.boot_transformers(
            name, revision=revision, tokenizer=tokenizer, device=device, dtype=DTYPES[precision]
        )
    except ModelError:
        raise
    except Exception as error:  # The hub, transformers and safetensors each raise their own kinds.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ModelError(
            f"cannot load the model {name!r}: check its name and the network, or give a folder that holds it ({reason})"
        ) from None
    if is_folder:
        # Weights are mapped from their file, which could be rewritten under a checksum already taken.
        for parameter in bridge.parameters():
            parameter.data = parameter.data.clone()
    fold_value_biases(read_network(bridge))
    return Model(bridge, name, revision, precision, Store(cache))


def _downloaded(name: str, revision: str | None) -> tuple[str | None, Any]:
    """The commit, and its tokenizer if that is on disk: asked for by name offline, it retries for two minutes."""
    if not isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
        return revision, None
    snapshot = Path(config).parent
    on_disk = all((snapshot / file).exists() for file in ("tokenizer.json", "tokenizer_config.json"))
    return snapshot.name, AutoTokenizer.from_pretrained(snapshot, trust_remote_code=False) if on_disk else None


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
