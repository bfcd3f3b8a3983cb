"""Between a hook's view of an activation, [branch × sequence, position, ...], and the engine's rows."""

from torch import Tensor
from torch.nn import functional

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.jobs import Site
from circuitcheck.engine.tensors import per_head


def as_rows(anatomy: Anatomy, site: Site, activation: Tensor, branches: int = 1) -> Tensor:
    """[branch, row, width], on the engine's device."""
    rows = activation.reshape(branches, -1, activation[0, 0].numel()).to(anatomy.device)
    return per_head(rows, anatomy.n_heads, anatomy.widths[site])


def as_activation(like: Tensor, rows: Tensor) -> Tensor:
    return rows.reshape(like.shape).to(like.device)


def patterns_as_rows(anatomy: Anatomy, patterns: Tensor, longest: int) -> Tensor:
    """From [sequence, head, query, key] to [1, row, head, key], with as many keys as the longest sequence has."""
    return (
        functional.pad(patterns.transpose(1, 2), (0, longest - patterns.shape[-1]))
        .flatten(0, 1)[None]
        .to(anatomy.device)
    )
