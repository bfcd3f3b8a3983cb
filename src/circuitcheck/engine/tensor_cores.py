"""A float32 product on a GPU's float16 tensor cores, usually with less error than cuBLAS's float32 one.

Each number is split into two float16s, and three of their four products are added; the fourth is about float32's last
bit. Tensor cores round toward zero, so they take only short sums, which are added up outside them. The method is from
Ootomo and Yokota (2022), arXiv:2203.03341.
"""

# mypy: allow-untyped-decorators

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_SIDE = tl.constexpr(128)
"""Of a square tile of the result."""
_STEP = tl.constexpr(64)
"""How many terms the tensor cores add up."""
_STRETCH = tl.constexpr(1024)
"""How much of a row is split at once."""
_OPTIONS = {"enable_fp_fusion": True}  # Triton warns unless it is told.


def split_product(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    """`x @ weight.T + bias`, and then the tanh form of GELU if asked."""
    rows, columns = x.numel() // x.shape[-1], len(weight)
    out, bias = x.new_empty(*x.shape[:-1], columns), None if bias is None else bias.contiguous()
    padded = math.ceil(x.shape[-1] / _STEP.value) * _STEP.value
    tiles = math.ceil(rows / _SIDE.value) * math.ceil(columns / _SIDE.value)
    with torch.cuda.device(x.get_device()):
        operands = (*_split(x, padded), *_split(weight, padded), bias)
        _multiply[tiles,](*operands, out, rows, columns, padded, gelu, num_warps=8, num_stages=3, **_OPTIONS)
    return out


def _split(x: Tensor, padded: int) -> tuple[Tensor, Tensor]:
    """[row, high or low, padded], and for each row the power of two that brings their sum back to its values."""
    rows = x.numel() // x.shape[-1]
    parts, scales = x.new_empty(rows, 2, padded, dtype=torch.float16), x.new_empty(rows, dtype=torch.float32)
    _split_row[rows,](x.contiguous(), parts, scales, x.shape[-1], padded, **_OPTIONS)
    return parts, scales


@triton.jit
def _split_row(x: tl.tensor, parts: tl.tensor, scales: tl.tensor, width: tl.tensor, padded: tl.tensor) -> None:
    row, largest = tl.program_id(0).to(tl.int64), tl.zeros((_STRETCH,), tl.float32)
    for start in range(0, width, _STRETCH):
        at = start + tl.arange(0, _STRETCH)
        largest = tl.maximum(largest, tl.abs(tl.load(x + row * width + at, at < width, other=0.0)))
    # Float16's range is narrow, so the largest value is brought to between 2^14 and 2^15. That changes no digit.
    exponent = tl.maximum((tl.max(largest).to(tl.int32, bitcast=True) >> 23) - 14, 1)
    tl.store(scales + row, (exponent << 23).to(tl.float32, bitcast=True))
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    for start in range(0, padded, _STRETCH):
        at = start + tl.arange(0, _STRETCH)
        values = tl.load(x + row * width + at, at < width, other=0.0) * inverse
        high = values.to(tl.float16)
        tl.store(parts + 2 * row * padded + at, high, at < padded)
        tl.store(parts + (2 * row + 1) * padded + at, (values - high.to(tl.float32)).to(tl.float16), at < padded)


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    gelu: tl.constexpr,
) -> None:
    tile, across = tl.program_id(0), tl.cdiv(columns, _SIDE)
    row, column = tile // across * _SIDE + tl.arange(0, _SIDE), tile % across * _SIDE + tl.arange(0, _SIDE)
    # A tile that overhangs wraps around, so that no load needs a mask.
    left = x + (row % rows).to(tl.int64)[:, None] * 2 * width + tl.arange(0, _STEP)[None, :]
    right = weight + (column % columns).to(tl.int64)[None, :] * 2 * width + tl.arange(0, _STEP)[:, None]
    total = tl.zeros((_SIDE, _SIDE), tl.float32)
    for at in range(0, width, _STEP):
        left_high, right_high = tl.load(left + at), tl.load(right + at)
        small = tl.dot(left_high, tl.load(right + width + at), tl.dot(tl.load(left + width + at), right_high))
        total += tl.dot(left_high, right_high, small)
    total = total * tl.load(weight_scales + column % columns)[None, :] * tl.load(x_scales + row % rows)[:, None]
    if bias is not None:
        total += tl.load(bias + column % columns)[None, :]
    if gelu:  # (1 + tanh u) / 2 = sigmoid 2u
        total *= tl.sigmoid((8 / math.pi) ** 0.5 * (total + 0.044715 * total * total * total))
    is_inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * columns + column[None, :], total, is_inside)
