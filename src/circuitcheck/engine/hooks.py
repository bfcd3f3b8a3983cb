"""Users' own hooks. They need TransformerLens's forward pass, so they run at its speed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from circuitcheck.engine.executor import Piece
from circuitcheck.engine.packing import indices
from circuitcheck.engine.runs import Workspace
from circuitcheck.errors import CircuitcheckError
from circuitcheck.prompts.tokens import Tokens

Hook = tuple[str, Callable[..., Any]]
_LAST_HOOK = "unembed.hook_in"


class _Reached(Exception):
    """Stops the pass before it computes logits for every position."""


def hooked_states(bridge: Any, hooks: Sequence[Hook], space: Workspace, piece: Piece) -> Tensor:
    """[case, 1, d_model]. A batch holds prompts of one length, so a hook never sees padding."""
    by_length: dict[int, list[int]] = defaultdict(list)
    for index, case in enumerate(piece.cases):
        by_length[len(case.tokens)].append(index)
    network = space.network
    states = network.embedding.new_empty(len(piece.cases), 1, network.embedding.shape[1])
    for length, members in by_length.items():
        step = max(space.rows // length, 1)
        for start in range(0, len(members), step):
            batch = members[start : start + step]
            states[indices(network, batch), 0] = last_states(bridge, [piece.cases[i].tokens for i in batch], hooks)
            space.advance(len(batch))
    return states


def last_states(bridge: Any, tokens: Sequence[Tokens], hooks: Sequence[Hook] = ()) -> Tensor:
    silent = set(range(len(hooks)))
    states = []

    def watched(index: int, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(activation: Tensor, hook: Any) -> Any:
            silent.discard(index)
            return function(activation, hook=hook)

        return call

    def stop(activation: Tensor, hook: Any) -> None:
        states.append(activation[:, -1])
        raise _Reached

    for name, _ in hooks:
        if name not in bridge.hook_dict:
            raise CircuitcheckError(f"the model has no hook {name!r}; `model.bridge.hook_dict` lists those it has")
    attached = [(name, watched(index, function)) for index, (name, function) in enumerate(hooks)]
    batch = torch.tensor(tokens, device=bridge.cfg.device)
    with suppress(_Reached):
        bridge.run_with_hooks(batch, fwd_hooks=[*attached, (_LAST_HOOK, stop)])
    if silent:
        raise CircuitcheckError(f"the hook {hooks[min(silent)][0]!r} never ran before the unembedding")
    return states[0]
