"""Users' own hooks. They need TransformerLens's forward pass, so they run at its speed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.engine.edits import unit_masks
from circuitcheck.engine.fills import Fills, Means, source_rows
from circuitcheck.engine.forward import Recorder, Site, embed, forward
from circuitcheck.engine.jobs import Case, Job
from circuitcheck.engine.network import Network
from circuitcheck.engine.packing import Rows, Tree, indices
from circuitcheck.engine.workspace import Workspace
from circuitcheck.prompts.tokens import Tokens

Hook = tuple[str, Callable[..., Any]]
Step = int | Hook
"""A slot of the job, or a hook."""
_LAST_HOOK = "unembed.hook_in"
_HOOK_NAMES = {"mlp": "hook_mlp_out", "neuron": "mlp.out.hook_in"} | {kind: f"attn.hook_{kind}" for kind in "zqkv"}


class _Reached(Exception):
    """Stops the pass before it computes logits for every position."""


def hooked_states(
    bridge: Any, steps: Sequence[Step], space: Workspace, cases: Sequence[Case], job: Job, means: Means
) -> Tensor:
    """[case, 1, d_model]. A batch holds prompts of one length, so a hook never sees padding."""
    by_length: dict[int, list[int]] = defaultdict(list)
    for index, case in enumerate(cases):
        by_length[len(case.tokens)].append(index)
    network = space.network
    states = network.embedding.new_empty(len(cases), 1, network.embedding.shape[1])
    for length, members in by_length.items():
        at_once = max(space.rows // length, 1)
        for start in range(0, len(members), at_once):
            batch = members[start : start + at_once]
            some = [cases[index] for index in batch]
            hooks = list(_as_hooks(network, steps, some, job, means))
            states[indices(network, batch), 0] = last_states(bridge, [case.tokens for case in some], hooks)
            space.advance(len(batch))
    return states


def _as_hooks(network: Network, steps: Sequence[Step], cases: Sequence[Case], job: Job, means: Means) -> Iterator[Hook]:
    donors, recorder = Tree(), Recorder(job.sites("donor"))
    sources = np.hstack([np.reshape(source_rows(case, donors, means), (-1, len(case.tokens))) for case in cases])
    if len(donors):
        rows = Rows.of(network, donors)
        forward(network, rows, embed(network, donors, rows), recorder)
    fills, masks = Fills(network, job, sources.T, recorder.seen, means), unit_masks(network, [job.variants[0].parts])

    def edit(slot: int, site: Site, activation: Tensor, hook: Any) -> Tensor:
        flat = activation.reshape(1, sources.shape[1], -1)
        if flat.shape[-1] != network.width(site[0]):
            raise CircuitcheckError("this model's heads share keys and values, so beside a hook one's cannot be edited")
        return torch.where(masks[site][slot] & fills.edited[slot], fills(slot, site), flat).reshape(activation.shape)

    for step in steps:
        if isinstance(step, int):
            sites = (site for site in masks if step in masks[site])
            yield from ((f"blocks.{site[1]}.{_HOOK_NAMES[site[0]]}", partial(edit, step, site)) for site in sites)
        else:
            yield step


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
