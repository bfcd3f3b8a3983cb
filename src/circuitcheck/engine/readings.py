"""Looking inside an unedited pass: attention, direct attribution and gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from circuitcheck.core.parts import Part
from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.jobs import Case
from circuitcheck.engine.run import Workspace
from circuitcheck.engine.scores import logit_difference
from circuitcheck.engine.tensors import tensors_in, widened
from circuitcheck.prompts.tokens import Answers, Tokens


@dataclass(frozen=True)
class Survey:
    """What one unedited pass gives, so that logit difference, DLA and attention share it.

    Layers that lack something are left at zero; `Anatomy` refuses whatever would read them.
    """

    answers: list[Answers]
    """Those that `written` is for."""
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
        return sum(tensor.nbytes for tensor in tensors_in(self))


def survey(space: Workspace, cases: Sequence[Case]) -> Survey:
    found = [_survey_batch(space, cases[batch]) for batch in space.batches([case.tokens for case in cases])]
    return Survey([case.answers for case in cases], *map(torch.cat, zip(*found, strict=True)))


def _survey_batch(space: Workspace, cases: Sequence[Case]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    anatomy = space.run.anatomy
    norm, resid = anatomy.final_norm, ("resid", anatomy.n_layers)
    heads = [site for site in anatomy.writers if site[0] == "z"]
    patterns = [("pattern", layer) for layer in anatomy.layers("pattern")]
    sites = {anatomy.state, *patterns, *([resid, *heads] if norm else [])}
    seen = space.run.record_last([case.tokens for case in cases], sites)

    attention = anatomy.zeros(sum(len(case.tokens) for case in cases), anatomy.n_layers, anatomy.n_heads)
    for site in patterns:
        attention[:, site[1]] = seen[site]
    written = anatomy.zeros(len(cases), anatomy.n_layers, anatomy.n_heads)
    if norm is None:
        return seen[anatomy.state], anatomy.zeros(len(cases)), written, attention
    directions = norm.pull_back(_answer_directions(anatomy, cases))
    for site in heads:
        along = seen[site] * anatomy.writers[site].pull_back(directions, seen[site])
        written[:, site[1]] = along.unflatten(-1, (anatomy.n_heads, -1)).sum(-1)
    return seen[anatomy.state], norm.scale(seen[resid]), written, attention


def sum_at(anatomy: Anatomy, per_token: Tensor, cases: Sequence[Case], positions: Sequence[Tokens]) -> Tensor:
    """[token, ...] to [case, ...], adding up each case's chosen positions."""
    starts = np.cumsum([0, *(len(case.tokens) for case in cases)])
    case, token = np.array([(index, starts[index] + at) for index, some in enumerate(positions) for at in some]).T
    sums = per_token.new_zeros(len(cases), *per_token.shape[1:])
    return sums.index_add_(0, anatomy.indices(case), per_token[anatomy.indices(token)])


def activations(space: Workspace, cases: Sequence[Case], part: Part) -> Tensor:
    """[case, width]: the part's mean over each case's chosen positions."""
    anatomy, site, found = space.run.anatomy, (part.kind, part.layer), []
    for batch in space.batches([case.tokens for case in cases]):
        some = cases[batch]
        seen = space.run.record([case.tokens for case in some], {site})
        values = seen.values[site][0].unflatten(-1, (anatomy.units(site), -1))[:, part.unit]
        per_token = widened(values[anatomy.indices(np.concatenate(seen.paths))])
        counts = anatomy.indices([[len(case.read_at)] for case in some])
        found.append(sum_at(anatomy, per_token, some, [case.read_at for case in some]) / counts)
    return torch.cat(found)


def lens_states(space: Workspace, cases: Sequence[Case]) -> Tensor:
    """[case, layer, d_model]: the residual stream at the last token, through the final norm."""
    anatomy, found = space.run.anatomy, []
    assert anatomy.final_norm
    sites = [("resid", layer) for layer in range(anatomy.n_layers + 1)]
    for batch in space.batches([case.tokens for case in cases]):
        seen = space.run.record_last([case.tokens for case in cases[batch]], sites)
        found.append(anatomy.final_norm(torch.stack([seen[site] for site in sites], 1)))
    return torch.cat(found)


def written_per_source(space: Workspace, cases: Sequence[Case], head: Part, toward_source: bool) -> Tensor:
    """[token]: what the head would write if it attended only to that token, before the final norm's division.

    It is read along the answer direction, or along that token's own unembedding less the vocabulary's mean.
    """
    anatomy, found = space.run.anatomy, []
    assert anatomy.final_norm
    values, outputs = ("v", head.layer), ("z", head.layer)
    unembedding = anatomy.unembedding
    centre = unembedding.weight.mean(0)
    for batch in space.batches([case.tokens for case in cases]):
        sequences = [case.tokens for case in cases[batch]]
        seen = space.run.record(sequences, {values, outputs})
        case_of = np.repeat(np.arange(len(sequences)), list(map(len, sequences)))
        if toward_source:
            directions = (unembedding.weight[anatomy.indices(np.concatenate(sequences))] - centre) * unembedding.scale
        else:
            directions = _answer_directions(anatomy, cases[batch])[anatomy.indices(case_of)]
        at_last = seen.values[outputs][0, anatomy.indices([seen.paths[case][-1] for case in case_of])]
        read = anatomy.writers[outputs].pull_back(anatomy.final_norm.pull_back(directions), at_last)
        along = seen.values[values][0, anatomy.indices(np.concatenate(seen.paths))] * read
        found.append(along.unflatten(-1, (anatomy.n_heads, -1))[:, head.unit].sum(-1))
    return torch.cat(found)


def linear_effects(space: Workspace, cases: Sequence[Case], kind: str) -> Tensor:
    """[case, layer, unit]: attribution patching, (donor's activation − own) · gradient of the logit difference."""
    run, anatomy, found = space.run, space.run.anatomy, []
    sites = [(kind, layer) for layer in anatomy.layers(kind)]
    # The backward pass keeps every layer's activations, so a batch holds far fewer rows.
    costs = [len(case.tokens) * anatomy.n_layers / 3 for case in cases]
    for batch in space.batches([case.tokens for case in cases], costs):
        some = cases[batch]
        theirs = run.record([case.placements[0].donor for case in some], sites)
        donor_rows = anatomy.indices(np.concatenate(list(map(_donor_rows, some, theirs.paths, strict=True))))
        with torch.enable_grad():
            ours = run.record([case.tokens for case in some], [*sites, anatomy.state], gradients=True)
            states = ours.values[anatomy.state][0, anatomy.indices([path[-1] for path in ours.paths])]
            total = logit_difference(anatomy, states[:, None], some).sum()
            gradients = torch.autograd.grad(total, [ours.values[site] for site in sites])
        effects = [
            ((theirs.values[site][0, donor_rows] - ours.values[site][0]) * gradient[0])
            .unflatten(-1, (anatomy.units(site), -1))
            .sum(-1)
            for site, gradient in zip(sites, gradients, strict=True)
        ]
        found.append(sum_at(anatomy, torch.stack(effects, 1), some, [case.placements[0].positions for case in some]))
    return torch.cat(found)


def _donor_rows(case: Case, path: Sequence[int]) -> np.ndarray:
    """For each of the case's tokens. Those that are not patched get any row, and are left out of the sum."""
    rows, placement = np.zeros(len(case.tokens), np.int64), case.placements[0]
    rows[list(placement.positions)] = np.take(path, placement.sources)
    return rows


def _answer_directions(anatomy: Anatomy, cases: Sequence[Case]) -> Tensor:
    """[case, d_model]. Meaningful for single answers only; callers refuse sets."""
    pairs = [(case.answers.correct[0], (case.answers.incorrect or case.answers.correct)[0]) for case in cases]
    correct, incorrect = anatomy.indices(pairs).T
    return (anatomy.unembedding.weight[correct] - anatomy.unembedding.weight[incorrect]) * anatomy.unembedding.scale
