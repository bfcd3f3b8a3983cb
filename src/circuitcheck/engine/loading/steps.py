"""The steps of loading: fetch the model, put TransformerLens's hooks in it, and show that it is still the same."""

import copy
import os
from typing import Any

import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import PreTrainedModel

from circuitcheck.core.errors import ModelError
from circuitcheck.engine.devices import DTYPES, choose_device, matmul_precision
from circuitcheck.engine.hooked.bridge import Bridge
from circuitcheck.engine.loading import sources
from circuitcheck.engine.loading.request import Request
from circuitcheck.engine.loading.value_biases import fold_value_biases
from circuitcheck.engine.probing.agreement import disagreement, probe_tokens
from circuitcheck.engine.probing.examine import examine
from circuitcheck.engine.resident import Loaded, Resident
from circuitcheck.prompts.tokens import Tokens


def load(request: Request) -> tuple[Resident, Any]:
    """The model and its tokenizer. It may be called in the midst of a user's test, which must not notice."""
    # TransformerLens initialises the layers that it then fills, and weights made in inference mode refuse gradients.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus, device_type="cuda"), torch.inference_mode(False):
        return _load(request)


def _load(request: Request) -> tuple[Resident, Any]:
    precision, value_biases, run = request.precision, request.value_biases, request.run
    _one_of("precision", precision, tuple(DTYPES))
    _one_of("value_biases", value_biases, ("folded", "raw"))
    _one_of("run", run or "packed", ("packed", "hooked"))
    source = _placed(request)
    model, name = source.model, source.name
    is_bridge = isinstance(model, TransformerBridge)
    if is_bridge and model.compatibility_mode and value_biases == "raw":
        raise ModelError(f"{name} is in compatibility mode, so its value biases may be folded already")
    architecture = None if is_bridge else sources.architecture_of(name, model)
    first = next(model.parameters()).device
    probe = probe_tokens(name, source.tokenizer, model.cfg if is_bridge else model.config.get_text_config())

    with torch.no_grad(), matmul_precision(first, "float32"):
        own = _own_logits(model, probe, first)
        bridge = Bridge(model if is_bridge else _bridged(name, _merged(model), architecture, source.tokenizer))
        anatomy = examine(bridge, probe, name, precision)
        unfolded = fold_value_biases(bridge, anatomy, probe) if value_biases == "folded" else None
        if problem := disagreement(bridge.run([probe]), own, precision):
            raise ModelError(f"{name} cannot be run exactly: under TransformerLens's hooks {problem}")
    loaded = Loaded(name, source.revision, precision, value_biases, unfolded, run, probe)
    return Resident(bridge.model, loaded), source.tokenizer


def _placed(request: Request) -> sources.Source:
    """In the wanted precision, on the wanted devices."""
    given, tokenizer, revision = request.given, request.tokenizer, request.revision
    device, device_map, dtype = request.device, request.device_map, DTYPES[request.precision]
    if device and device_map:
        raise ModelError("give a device or a device_map, not both")
    if isinstance(given, str | os.PathLike):
        device = None if device_map else choose_device(device)
        source = sources.from_name(given, tokenizer, revision, dtype, device_map)
    elif revision or device_map:
        raise ModelError("revision= and device_map= are for a name or a folder; a model in memory keeps its own")
    else:
        device, source = device and choose_device(device), sources.from_memory(given, tokenizer)
    model = source.model.eval()
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ModelError(
            f"{source.name} has weights that are offloaded; give it more devices, or use precision='bfloat16'"
        )
    if device and getattr(model, "hf_device_map", None) and len({each.device for each in model.parameters()}) > 1:
        raise ModelError(f"{source.name} is spread over several devices already; leave out device=")
    if dtype == torch.float64 and isinstance(inner := sources.unwrapped(model), PreTrainedModel):
        inner.set_experts_implementation("eager")  # torch's grouped product has no float64.
    if isinstance(model, TransformerBridge):
        for target in filter(None, (dtype, device)):
            model.to(target, print_details=False)
        return source
    for parameter in model.parameters():  # Not `model.to(dtype)`, which would round the rotary frequencies too.
        parameter.data, parameter.grad = parameter.data.to(dtype), None
    if device:
        model.to(device)
    return source


def _own_logits(model: Any, probe: Tokens, device: torch.device) -> Tensor:
    output = model(torch.tensor([probe], device=device), use_cache=False)
    return output if isinstance(output, Tensor) else output.logits


def _merged(model: Any) -> Any:
    """With any PEFT adapters added into the weights, so that a head's projections are the ones that it uses."""
    if hasattr(model, "get_base_model"):
        return model.merge_and_unload()
    for place, module in list(model.named_modules()):  # As transformers' own `load_adapter` leaves them.
        if hasattr(module, "merge") and hasattr(module, "get_base_layer"):
            module.merge()
            model.set_submodule(place, module.get_base_layer())
    return model


def _bridged(name: str, model: Any, architecture: str | None, tokenizer: Any) -> Any:
    # TransformerLens gives a tokenizer a BOS, and would fetch it again by name to do so.
    theirs = copy.deepcopy(tokenizer)
    theirs.name_or_path = ""
    theirs.init_kwargs.pop("name_or_path", None)
    model.set_attn_implementation("eager")
    try:
        return build_bridge_from_module(
            model, architecture, hf_config=copy.deepcopy(model.config), tokenizer=theirs, model_name=name
        )
    except Exception as error:  # Each of its adapters raises its own kinds.
        raise ModelError(f"TransformerLens cannot load {name}: {error}") from None


def _one_of(option: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ModelError(f"unknown {option} {value!r}; expected one of {', '.join(allowed)}")
