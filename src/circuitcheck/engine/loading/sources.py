"""From a name, a folder or an object in memory to a model of our own, with its tokenizer."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.model_registry.registry_io import resolve_model_alias
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto import modeling_auto

from circuitcheck.core.errors import ModelError
from circuitcheck.engine.loading.hub import explained, fetch_config, own_tokenizer, snapshot_of
from circuitcheck.engine.tensors import copied

# The second is for decoders that come with a vision tower, such as Mistral 3.
_LOADERS = {
    AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


@dataclass(frozen=True)
class Source:
    model: Any
    """A transformers model, a PEFT model or a bridge, which nothing else refers to."""
    tokenizer: Any
    name: str
    revision: str | None


def from_name(
    given: str | os.PathLike[str], tokenizer: Any, revision: str | None, dtype: torch.dtype, device_map: Any
) -> Source:
    name = os.fspath(given)
    # A folder comes before TransformerLens's short names, such as "gpt2-small".
    is_folder = Path(name).is_dir()
    path = name if is_folder else resolve_model_alias(name) or name
    with explained(name):
        # A refusal must come before any weights are fetched or any code is run.
        loader = _loader(name, fetch_config(path, revision))
        snapshot = None if is_folder else snapshot_of(path, revision)
        revision = None if is_folder else snapshot.name if snapshot else revision
        tokenizer = own_tokenizer(path, revision) if tokenizer is None else tokenizer
        model, loading = loader.from_pretrained(
            path,
            revision=revision,
            dtype=dtype,
            device_map=device_map,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(loading["missing_keys"]):
        raise ModelError(
            f"{name} was saved without {missing[0]}{f' and {len(missing) - 1} more' * (len(missing) > 1)}, which would "
            "be random. Save the model with its language-model head, as AutoModelForCausalLM loads it"
        )
    if is_folder:
        # Weights are mapped from their file, which could be rewritten under a checksum already taken.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
    return Source(model, tokenizer, name, revision)


def from_memory(given: Any, tokenizer: Any) -> Source:
    is_bridge, inner = isinstance(given, TransformerBridge), unwrapped(given)
    if not is_bridge and not isinstance(inner, PreTrainedModel):
        raise ModelError(
            "expected a name on the hub, a folder, a transformers or PEFT model, or a TransformerLens bridge; "
            f"found {type(given).__name__}"
        )
    origin = getattr(inner, "name_or_path", "")
    name = f"{origin or type(inner).__name__} (in memory)"
    if getattr(getattr(given, "active_peft_config", None), "is_prompt_learning", False):
        raise ModelError(f"{name} cannot be run: its adapter adds virtual tokens, which would move every position")
    if getattr(getattr(inner, "config", None), "quantization_config", None):
        raise ModelError(f"{name} cannot be run exactly: its weights are quantised")
    for place, module in inner.named_modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if getattr(module, "fwd_hooks", None) or not all(map(_is_a_librarys, hooks)):
            raise ModelError(f"{name} has a hook attached at {place!r}; remove it, and pass it as hook(name, function)")
    if tokenizer is None:
        tokenizer = _tokenizer_of(name, origin, given.tokenizer if is_bridge else None)
    # A copy that shared its weights would mix old and new ones if the caller went on training.
    return Source(copied(given), tokenizer, name, None)


def architecture_of(name: str, given: Any) -> str:
    """Its class as TransformerLens knows it."""
    model = unwrapped(given)
    known = [each.__name__ for each in type(model).__mro__ if each.__name__ in SUPPORTED_ARCHITECTURES]
    if model.get_output_embeddings() is None:
        raise ModelError(f"{name} has no language-model head; load it with AutoModelForCausalLM")
    if not known or model.config.is_encoder_decoder:
        raise ModelError(
            f"{name} is a {type(model).__name__}, which is not a causal decoder that TransformerLens loads"
        )
    return known[0]


def unwrapped(model: Any) -> Any:
    """The transformers model inside a bridge or a PEFT model."""
    if isinstance(model, TransformerBridge):
        return model.original_model
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _loader(name: str, config: dict[str, Any]) -> Any:
    kind = config.get("model_type")
    loaders = [loader for loader, classes in _LOADERS.items() if classes.get(kind) in SUPPORTED_ARCHITECTURES]
    if not config:
        problem = "it has no config.json; for an adapter, pass the PeftModel itself"
    elif not loaders and ("auto_map" in config or kind is None):
        problem = "it needs code of its own, which is never run; load it yourself, and pass the model or its bridge"
    elif not loaders or config.get("is_encoder_decoder"):
        problem = f"its architecture is {kind!r}, which is not a causal decoder that TransformerLens loads"
    elif config.get("quantization_config"):
        problem = "its weights are quantised"
    else:
        return loaders[0]
    raise ModelError(f"cannot load the model {name!r}: {problem}")


def _tokenizer_of(name: str, origin: str, bridges: Any) -> Any:
    """TransformerLens gives its tokenizers a BOS that they may not have, so the saved one is preferred."""
    origin = origin if bridges is None else bridges.name_or_path
    if not origin and bridges is None:
        raise ModelError(f"{name} does not say where its tokenizer is; pass tokenizer=")
    with explained(f"{origin}'s tokenizer"):
        saved = own_tokenizer(origin) if origin else bridges
    return saved if bridges is None or saved.get_vocab() == bridges.get_vocab() else bridges


def _is_a_librarys(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith(("transformers.", "transformer_lens.", "peft."))
