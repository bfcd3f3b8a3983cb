"""Starting a pass at a later layer. TransformerLens's `start_at_layer` still computes the earlier ones."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.hooked.bridge import Bridge, calling_instead
from circuitcheck.engine.tensors import matches
from circuitcheck.prompts.tokens import Tokens


class Skipper:
    def __init__(self, anatomy: Anatomy, bridge: Bridge, probe: Tokens) -> None:
        self._anatomy, self._bridge, self._probe = anatomy, bridge, probe
        self._can_start: dict[int, bool] = {}
        self._outputs: dict[int, Any] = {}
        """Of each layer on the probe. Families differ in what they wrap the residual stream in."""

    def first_layer(self, wanted: int) -> int:
        """`wanted`, if a pass that starts there has been seen to give what a whole one does, and otherwise 0."""
        if wanted and wanted not in self._can_start:
            self._can_start[wanted] = ("resid", wanted) in self._anatomy.widths and self._resumes_rightly(wanted)
        return wanted if self._can_start.get(wanted) else 0

    @contextmanager
    def starting_at(self, layer: int) -> Iterator[None]:
        """Earlier layers hand on their input. A hook must then put in the residual stream."""
        with ExitStack() as stack:
            for index, block in enumerate(self._bridge.blocks[:layer]):
                stack.enter_context(calling_instead(block, partial(_hand_on, block, self._outputs[index])))
            yield

    @cached_property
    def _whole_pass(self) -> tuple[dict[int, Tensor], Tensor]:
        """The probe's residual streams, and its last state."""
        resids: dict[int, Tensor] = {}

        def keep_resid(layer: int, activation: Tensor, hook: Any) -> None:
            resids[layer] = activation.clone()

        def keep_output(layer: int, module: Any, args: Any, output: Any) -> None:
            self._outputs[layer] = output

        layers = [layer for kind, layer in self._anatomy.widths if kind == "resid"]
        with ExitStack() as stack:
            for layer, block in enumerate(self._bridge.blocks):
                stack.enter_context(block.register_forward_hook(partial(keep_output, layer)))
            hooks = [(self._bridge.point(("resid", layer)), partial(keep_resid, layer)) for layer in layers]
            return resids, self._bridge.last_states([self._probe], hooks)

    @torch.no_grad()
    def _resumes_rightly(self, layer: int) -> bool:
        """Not if later layers take more than the residual stream from earlier ones, such as their keys."""
        resids, whole = self._whole_pass
        put_in = (self._bridge.point(("resid", layer)), lambda activation, hook: resids[layer].clone())
        try:
            with self.starting_at(layer):
                return matches(self._bridge.last_states([self._probe], [put_in]), whole)
        except Exception:  # Each family fails in its own way when it misses what a skipped layer would give it.
            return False


def _hand_on(block: Any, usual: Any, *args: Any, **options: Any) -> Any:
    resid = block.hook_out(args[0] if args else options["hidden_states"])
    return resid if isinstance(usual, Tensor) else type(usual)([resid, *[None] * (len(usual) - 1)])
