"""From a name, a folder or an object in memory to a model of our own, with its tokenizer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import try_to_load_from_cache
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.model_registry.registry_io import resolve_model_alias
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto import modeling_auto

from circuitcheck.core.errors import ModelError
from circuitcheck.engine.tensors import copied

# The second is for decoders that come with a vision tower, such as Mistral 3.
_LOADERS = {
    AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_CAUSES = {
    hub_errors.GatedRepoError: "it is gated; accept its terms on the hub, then log in with `hf auth login`",
    hub_errors.RevisionNotFoundError: "the hub has no such revision of it",
    hub_errors.RepositoryNotFoundError: "there is no such folder, and no such model on the hub that you may read",
    hub_errors.HFValidationError: "there is no such folder, and that is not a name on the hub",
    hub_errors.LocalEntryNotFoundError: "it is not on this machine, and the hub did not give it; check the network",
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
    with _explained(name):
        # Read as plain JSON first, so that a refusal comes before any weights are fetched or any code is run.
        loader = _loader(name, PreTrainedConfig.get_config_dict(path, revision=revision)[0])
        snapshot = None if is_folder else _snapshot(path, revision)
        revision = None if is_folder else snapshot.name if snapshot else revision
        tokenizer = _own_tokenizer(path, revision) if tokenizer is None else tokenizer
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
    is_bridge, inner = isinstance(given, TransformerBridge), _unwrapped(given)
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
    model = _unwrapped(given)
    known = [each.__name__ for each in type(model).__mro__ if each.__name__ in SUPPORTED_ARCHITECTURES]
    if model.get_output_embeddings() is None:
        raise ModelError(f"{name} has no language-model head; load it with AutoModelForCausalLM")
    if not known or model.config.is_encoder_decoder:
        raise ModelError(
            f"{name} is a {type(model).__name__}, which is not a causal decoder that TransformerLens loads"
        )
    return known[0]


def _unwrapped(model: Any) -> Any:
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


def _snapshot(name: str, revision: str | None) -> Path | None:
    """The folder of the downloaded commit."""
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _own_tokenizer(path: str, revision: str | None = None) -> Any:
    # Asked for by name with no network, a tokenizer that is on disk is retried for two minutes.
    snapshot = None if Path(path).is_dir() else _snapshot(path, revision)
    on_disk = snapshot and all((snapshot / file).exists() for file in ("tokenizer.json", "tokenizer_config.json"))
    if Path(path).is_dir() and not any(Path(path).glob("*token*")) and not any(Path(path).glob("vocab*")):
        raise ModelError(
            f"{path} holds no tokenizer; save one there with tokenizer.save_pretrained, or pass tokenizer="
        )
    return AutoTokenizer.from_pretrained(snapshot if on_disk else path, revision=revision, trust_remote_code=False)


def _tokenizer_of(name: str, origin: str, bridges: Any) -> Any:
    """TransformerLens gives its tokenizers a BOS that they may not have, so the saved one is preferred."""
    origin = origin if bridges is None else bridges.name_or_path
    if not origin and bridges is None:
        raise ModelError(f"{name} does not say where its tokenizer is; pass tokenizer=")
    with _explained(f"{origin}'s tokenizer"):
        saved = _own_tokenizer(origin) if origin else bridges
    return saved if bridges is None or saved.get_vocab() == bridges.get_vocab() else bridges


def _is_a_librarys(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith(("transformers.", "transformer_lens.", "peft."))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # The hub, transformers and safetensors each raise their own kinds.
        raise ModelError(f"cannot load the model {name!r}: {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    inner: BaseException | None = error
    while inner:
        if known := [cause for kind, cause in _CAUSES.items() if isinstance(inner, kind)]:
            return known[0]
        inner = inner.__cause__ or inner.__context__
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
