"""Looking inside an unedited run: attention, direct attribution and gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from circuitcheck.core.parts import Part
from circuitcheck.engine.forward import Recorder, Tap, embed, forward, is_narrowed
from circuitcheck.engine.jobs import Case
from circuitcheck.engine.network import Network
from circuitcheck.engine.packing import Rows, Tree, indices
from circuitcheck.engine.readout import answer_directions, logit_difference
from circuitcheck.engine.workspace import Workspace
from circuitcheck.prompts.tokens import Answers, Tokens


@dataclass(frozen=True)
class Survey:
    """What one unedited pass gives, so that logit difference, DLA and attention share it."""

    states: Tensor
    """[case, d_model]: what the unembedding reads."""
    scale: Tensor
    """[case]: what the final norm divides by."""
    written: Tensor
    """[case, layer, head]: each head's output along the answer direction, before that division."""
    attention: Tensor
    """[token, layer, head]: from the last token to each token, case after case."""

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, field.name).nbytes for field in fields(self))


class _Surveyor(Tap):
    def __init__(self, network: Network, paths: Sequence[Sequence[int]], directions: Tensor) -> None:
        self._network, self._directions = network, directions
        lengths = [len(path) for path in paths]
        self._shape = (len(paths), max(lengths), network.n_heads)
        self._last = indices(network, [path[-1] for path in paths])
        self._rows = indices(network, np.concatenate(paths))
        self._case = indices(network, np.repeat(np.arange(len(paths)), lengths))
        self._position = indices(network, np.concatenate([np.arange(length) for length in lengths]))
        self._keys = torch.empty(0)
        self.written: list[Tensor] = []
        self.attention: list[Tensor] = []

    def __call__(self, kind: str, layer: int, value: Tensor) -> Tensor:
        if kind == "keys":
            self._keys = value[0]
        elif kind in ("queries", "z"):
            block = self._network.blocks[layer]
            at_last = value[0] if is_narrowed(self._network, kind, layer) else value[0, self._last]
            if kind == "z":
                self.written.append(self._by_head(at_last * (self._directions @ block.o.weight)))
            else:
                scores = value.new_full(self._shape, -torch.inf)
                products = at_last.index_select(0, self._case).mul_(self._keys.index_select(0, self._rows))
                scores[self._case, self._position] = self._by_head(products) * block.score_scale
                self.attention.append(scores.softmax(1)[self._case, self._position])
        return value

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self._network.n_heads, -1)).sum(-1)


def survey(space: Workspace, cases: Sequence[Case], answers: Sequence[Answers]) -> Survey:
    network, found = space.network, []
    for batch in space.batches([case.tokens for case in cases]):
        tree = Tree()
        paths = [tree.add(case.tokens) for case in cases[batch]]
        rows = Rows.of(network, tree, [path[-1] for path in paths])
        tap = _Surveyor(network, paths, network.final_norm.pull_back(answer_directions(network, answers[batch])))
        x = forward(network, rows, embed(network, tree, rows), tap)[0]
        norm = network.final_norm
        found.append((norm(x), norm.scale(x), torch.stack(tap.written, 1), torch.stack(tap.attention, 1)))
    return Survey(*(torch.cat(column) for column in zip(*found, strict=True)))


def sum_at(network: Network, per_token: Tensor, cases: Sequence[Case], positions: Sequence[Tokens]) -> Tensor:
    """[token, ...] to [case, ...], adding up each case's chosen positions."""
    starts = np.cumsum([0, *(len(case.tokens) for case in cases)])
    case, token = np.array([(index, starts[index] + at) for index, some in enumerate(positions) for at in some]).T
    sums = per_token.new_zeros(len(cases), *per_token.shape[1:])
    return sums.index_add_(0, indices(network, case), per_token[indices(network, token)])


def written_per_source(
    space: Workspace, cases: Sequence[Case], answers: Sequence[Answers], head: Part, toward_source: bool
) -> Tensor:
    """[token]: what the head would write if it attended only to that token, before the final norm's division.

    It is read along the answer direction, or along that token's own unembedding less the vocabulary's mean.
    """
    network, found = space.network, []
    unembedding = network.unembedding.weight
    centre = unembedding.mean(0)
    output = network.blocks[head.layer].o.weight.unflatten(1, (network.n_heads, -1))[:, head.unit]
    for batch in space.batches([case.tokens for case in cases]):
        tree, recorder = Tree(), Recorder({("v", head.layer)})
        paths = [tree.add(case.tokens) for case in cases[batch]]
        rows = Rows.of(network, tree)
        forward(network, rows, embed(network, tree, rows), recorder, stop=head.layer + 1)
        values = recorder.seen["v", head.layer][0].unflatten(-1, (network.n_heads, -1))[:, head.unit]
        if toward_source:
            directions = unembedding[indices(network, np.concatenate([case.tokens for case in cases[batch]]))] - centre
        else:
            case_of = np.repeat(np.arange(len(paths)), [len(path) for path in paths])
            directions = answer_directions(network, answers[batch])[indices(network, case_of)]
        read = network.final_norm.pull_back(directions) @ output
        found.append((values[indices(network, np.concatenate(paths))] * read).sum(-1))
    return torch.cat(found)


def linear_effects(space: Workspace, cases: Sequence[Case], answers: Sequence[Answers], kind: str) -> Tensor:
    """[case, layer, unit]: attribution patching, (donor's activation − own) · gradient of the logit difference."""
    network, found = space.network, []
    sites = [(kind, layer) for layer in range(network.n_layers)]
    # The backward pass keeps every layer's activations, so a batch holds far fewer rows.
    for batch in space.batches(
        [case.tokens for case in cases], [len(case.tokens) * network.n_layers / 3 for case in cases]
    ):
        donors, own = Tree(), Tree()
        donor_rows = indices(network, np.concatenate([donors.add(case.placements[0].donor) for case in cases[batch]]))
        paths = [own.add(case.tokens, share=False) for case in cases[batch]]  # Shared rows would mix the gradients.
        theirs, ours, rows = Recorder(set(sites)), Recorder(set(sites)), Rows.of(network, donors)
        forward(network, rows, embed(network, donors, rows), theirs)
        with torch.enable_grad():
            rows = Rows.of(network, own)
            x = forward(network, rows, embed(network, own, rows).requires_grad_(), ours)
            states = network.final_norm(x[0, indices(network, [path[-1] for path in paths])])
            total = logit_difference(network, states[:, None], answers[batch]).sum()
            gradients = torch.autograd.grad(total, [ours.seen[site] for site in sites])
        effects = [
            ((theirs.seen[site][0, donor_rows] - ours.seen[site][0]) * gradient[0])
            .unflatten(-1, (network.units(kind), -1))
            .sum(-1)
            for site, gradient in zip(sites, gradients, strict=True)
        ]
        edited = [case.placements[0].positions for case in cases[batch]]
        found.append(sum_at(network, torch.stack(effects, 1), cases[batch], edited))
    return torch.cat(found)
