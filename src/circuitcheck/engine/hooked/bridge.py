"""One pass through a TransformerLens model, with hooks attached for just that pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.engine.jobs import Site
from circuitcheck.engine.noise import Noise
from circuitcheck.engine.products import quicker_routine
from circuitcheck.engine.weights import Linear
from circuitcheck.prompts.noise import plain
from circuitcheck.prompts.tokens import Tokens

Hook = tuple[str, Callable[..., Tensor | None]]
"""A hook point's name, and `function(activation, hook)`."""

STATE = "unembed.hook_in"
_POINTS = {"resid": "hook_in", "mlp": "hook_mlp_out", "neuron": "mlp.out.hook_in"}
_POINTS |= {kind: f"attn.hook_{kind}" for kind in ("q", "k", "v", "z", "pattern")}
# These points cost memory, so TransformerLens keeps each behind a switch.
_SWITCHES = {
    ("attn.hook_result",): "use_attn_result",
    ("hook_q_input", "hook_k_input", "hook_v_input"): "use_split_qkv_input",
    ("hook_attn_in",): "use_attn_in",
    ("hook_mlp_in",): "use_hook_mlp_in",
}


class Reached(Exception):
    """Raised by a hook to end the pass, so that later layers and the logits of every position are not computed."""


class Bridge:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.points: dict[str, Any] = model.hook_dict
        self.blocks: list[Any] = list(getattr(model, "blocks", ()))

    def point(self, site: Site) -> str:
        kind, layer = site
        if kind == "state":
            return STATE
        return f"blocks.{layer - 1}.hook_out" if layer == len(self.blocks) else f"blocks.{layer}.{_POINTS[kind]}"

    def run(self, sequences: Sequence[Tokens], hooks: Sequence[Hook] = ()) -> Tensor | None:
        """The logits, unless a hook ends the pass. The sequences have one length, so no hook ever sees padding."""
        ids = np.array(sequences)
        tokens = torch.from_numpy(plain(ids)).to(self.model.cfg.device)
        if (ids != plain(ids)).any():
            hooks = [("embed.hook_out", lambda embedded, hook: self._noise.added_to(embedded, ids)), *hooks]
        with ExitStack() as stack, suppress(Reached):
            for name, function in hooks:
                if name not in self.points:
                    raise CircuitcheckError(f"the model has no hook {name!r}; `model.bridge.hook_dict` lists its own")
                stack.enter_context(self._switched_on(name))
                self.points[name].add_hook(function)
                stack.callback(self.points[name].remove_hooks, "fwd")
            for module in (each for each in self._projections if quicker_routine(each.weight, ids.size)):
                stack.enter_context(calling_instead(module, partial(_project, module)))
            return self.model(tokens, use_cache=False)
        return None

    def last_states(self, sequences: Sequence[Tokens], hooks: Sequence[Hook] = ()) -> Tensor:
        """[sequence, d_model]: what the unembedding reads at the last token."""
        found = []

        def stop(activation: Tensor, hook: Any) -> None:
            found.append(activation[:, -1])
            raise Reached

        self.run(sequences, [*hooks, (STATE, stop)])
        return found[0]

    @cached_property
    def _projections(self) -> list[Any]:
        """The plain ones, which nothing else has taken over."""
        plain = (each for each in self.model.modules() if type(each) in (torch.nn.Linear, Conv1D))
        return [each for each in plain if "forward" not in vars(each)]

    @cached_property
    def _noise(self) -> Noise:
        embed = self.model.embed.original_component
        return Noise(embed.weight.detach(), float(getattr(embed, "embed_scale", 1)))

    @contextmanager
    def _switched_on(self, name: str) -> Iterator[None]:
        switch = next((switch for endings, switch in _SWITCHES.items() if name.endswith(endings)), None)
        if switch is None or getattr(self.model.cfg, switch):
            yield
            return
        turn = getattr(self.model, f"set_{switch}")
        try:
            turn(True)
        except (NotImplementedError, ValueError) as error:
            raise CircuitcheckError(f"the hook {name!r} cannot run here: {error}") from None
        try:
            yield
        finally:
            turn(False)


def _project(module: Any, x: Tensor) -> Tensor:
    linear = Linear.of_module(module)
    assert linear
    return linear(x)


@contextmanager
def calling_instead(module: Any, function: Callable[..., Any]) -> Iterator[None]:
    """Put `function` in the place of a module's forward method."""
    before = vars(module).get("forward")
    vars(module)["forward"] = function
    try:
        yield
    finally:
        del vars(module)["forward"]
        if before:
            vars(module)["forward"] = before
