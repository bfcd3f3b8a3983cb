"""What a user's hook may ask of the batch that it sees."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from circuitcheck.core.circuit import Roles, role_names
from circuitcheck.core.interventions import Hook
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.engine.jobs import Case, UserHook
from circuitcheck.prompts.noise import plain
from circuitcheck.prompts.tokens import Tokens

Locate = Callable[[tuple[str, ...]], list[Tokens]]
"""From roles to their positions in each of all the prompts."""


class Batch:
    """The prompts along an activation's first axis. They all have one length."""

    def __init__(self, prompts: PromptSet, cases: Sequence[Case], locate: Locate) -> None:
        self.indices = [case.number for case in cases]
        """Their places among the measured prompts. With answers of several tokens, a prompt is seen more than once."""
        self.tokens = plain(np.array([case.tokens for case in cases]))
        """[prompt, position]: those being run, the twins' in a restoring patch, then any start of an answer."""
        self._all, self._locate = prompts, locate

    @cached_property
    def prompts(self) -> PromptSet:
        return self._all.take(self.indices)

    def at(self, roles: Roles) -> np.ndarray:
        """[prompt, position]: true at the roles' tokens, as in `activation[batch.at("subject")] = 0`."""
        located, mask = self._locate(role_names(roles)), np.zeros(self.tokens.shape, bool)
        for row, index in enumerate(self.indices):
            mask[row, located[index]] = True
        return mask


def bound(own: Hook, prompts: PromptSet, locate: Locate) -> UserHook:
    locate, wants_batch = cache(locate), _requires_batch(own.function)

    def call(activation: Any, point: Any, cases: Sequence[Case]) -> Any:
        extra = {"batch": Batch(prompts, cases, locate)} if wants_batch else {}
        return own.function(activation, hook=point, **extra)

    return UserHook(own.name, call)


def _requires_batch(function: Callable[..., Any]) -> bool:
    """A parameter of that name with a default, as `partial` gives it, is the user's own."""
    parameter = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.get("batch")
    return parameter is not None and parameter.default is parameter.empty
