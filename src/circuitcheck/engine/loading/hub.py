"""A model's small files, from the hub or a folder. These import neither TransformerLens nor any model's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer, PreTrainedConfig

from circuitcheck.core.errors import ModelError

_CAUSES = {
    hub_errors.GatedRepoError: "it is gated; accept its terms on the hub, then log in with `hf auth login`",
    hub_errors.RevisionNotFoundError: "the hub has no such revision of it",
    hub_errors.RepositoryNotFoundError: "there is no such folder, and no such model on the hub that you may read",
    hub_errors.HFValidationError: "there is no such folder, and that is not a name on the hub",
    hub_errors.LocalEntryNotFoundError: "it is not on this machine, and the hub did not give it; check the network",
}


def fetch_config(path: str, revision: str | None) -> dict[str, Any]:
    """As plain JSON, so no code is run. This is where the hub says which commit a branch is at."""
    return PreTrainedConfig.get_config_dict(path, revision=revision)[0]


def snapshot_of(name: str, revision: str | None) -> Path | None:
    """The folder of the downloaded commit."""
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def own_tokenizer(path: str, revision: str | None = None) -> Any:
    # Asked for by name with no network, a tokenizer that is on disk is retried for two minutes.
    snapshot = None if Path(path).is_dir() else snapshot_of(path, revision)
    on_disk = snapshot and all((snapshot / file).exists() for file in ("tokenizer.json", "tokenizer_config.json"))
    if Path(path).is_dir() and not any(Path(path).glob("*token*")) and not any(Path(path).glob("vocab*")):
        raise ModelError(
            f"{path} holds no tokenizer; save one there with tokenizer.save_pretrained, or pass tokenizer="
        )
    return AutoTokenizer.from_pretrained(snapshot if on_disk else path, revision=revision, trust_remote_code=False)


@contextmanager
def explained(name: str) -> Iterator[None]:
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
