"""The check that every measurement makes of its first two arguments."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.prompt_set import PromptSet


def takes_model_and_prompts[F: Callable[..., Any]](function: F) -> F:
    @wraps(function)
    def checked(model: Any, prompts: Any, *args: Any, **options: Any) -> Any:
        if not hasattr(type(model), "executor"):  # Not isinstance, which would import torch.
            raise CircuitcheckError(
                f"{function.__name__} takes a model from load_model(...) first, found {type(model).__name__}; "
                "load_model also takes a transformers model, a PEFT model or a TransformerLens bridge"
            )
        if not isinstance(prompts, PromptSet):
            raise CircuitcheckError(f"{function.__name__} takes prompts from load_prompts(...), found {prompts!r:.60}")
        return function(model, prompts, *args, **options)

    return cast(F, checked)
