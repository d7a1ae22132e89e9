"""The running softmax of a Triton program.

Scores are `[tokens, query rows]` and sums of values `[channels, query rows]`. Tensor cores take 16 or 64 rows on the
left but only 8 columns on the right, so the few query rows of a decode step go on the right.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .triton_memory import dtype_of

LOWEST = tl.constexpr(-3.4028234663852886e38)
_UNROLLED_FIRST_TOKENS = tl.constexpr(8)


class Rows(NamedTuple):
    """A program's query rows, and all that turns their products with keys into scores."""

    query: Any
    """`[rows]`: a pointer to each."""
    mask: Any
    """`[rows]`: a pointer to each one's first column."""
    first_columns: Any
    scale: Any
    softcap: Any


class Running(NamedTuple):
    peak: Any
    """`[rows]`: the highest score so far. The others are relative to it."""
    weights: Any
    """`[tokens, rows]`: the weights, summed over tiles. Summing over tokens takes all warps, so it comes last."""
    output: Any
    """`[channels, rows]`."""


@triton.jit
def nothing_yet(TOKENS: tl.constexpr, KIND: tl.constexpr, TILING: tl.constexpr) -> Running:
    return Running(
        tl.full([KIND.rows], LOWEST, tl.float32),
        tl.zeros([TOKENS, KIND.rows], tl.float32),
        tl.zeros([TILING.value_width, KIND.rows], tl.float32),
    )


@triton.jit
def product(left: tl.tensor, right: tl.tensor, onto: tl.tensor = None) -> tl.tensor:
    """On tensor cores. float32 takes three products there, which keep nearly all its digits."""
    if left.dtype == tl.float32:
        result = tl.dot(left, right, onto, input_precision="tf32x3")
    else:
        result = tl.dot(left, right, onto)
    return result


@triton.jit
def query_of(rows: Rows, channel: tl.tensor, KIND: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """`[channels, rows]`, with zeros for channels that the keys do not have."""
    query = tl.load(rows.query[None, :] + channel[:, None], channel[:, None] < KIND.key_dim, other=0.0)
    return query.to(dtype_of(TILING.products))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the quotient would lose its digits, so a series stands in there."""
    square, falling = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (1 + square * (-1 / 3 + square * (2 / 15)))
    return tl.where(square < 0.01, series, tl.where(x < 0, falling - 1, 1 - falling) / (1 + falling))


@triton.jit
def _first_column(rows: Rows, index: tl.tensor) -> tl.tensor:
    """In 32 bits, which are compared faster."""
    column = tl.load(rows.first_columns + index)
    return tl.where(column == column.to(tl.int32), column, -1).to(tl.int32)


@triton.jit
def is_shown(rows: Rows, column: tl.tensor, is_stored: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Which tokens of a tile count: not those that are skipped, nor those that a first token replaces."""
    shown = is_stored & (column >= 0)
    if KIND.first <= _UNROLLED_FIRST_TOKENS:  # the compiler does not pipeline a loop that has another inside
        for index in tl.static_range(KIND.first):
            shown &= column != _first_column(rows, index)
    else:
        for index in range(KIND.first):
            shown &= column != _first_column(rows, index)
    return shown


@triton.jit
def mask_of(rows: Rows, column: tl.tensor, shown: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A tile of the mask, for `weigh`. Ask for it early: it is not aligned, so the compiler cannot fetch it ahead."""
    if KIND.mask == "":
        mask = shown[:, None]
    else:
        mask = tl.load(rows.mask[None, :] + column[:, None], shown[:, None], other=0)
    return mask


@triton.jit
def weigh(
    running: Running, products: tl.tensor, rows: Rows, mask: tl.tensor, shown: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """The weights of a tile, and the running softmax, whose output lacks only the tile's values."""
    scores = products * rows.scale
    if KIND.has_softcap:
        scores = rows.softcap * _tanh(scores * (1 / rows.softcap))
    if KIND.mask == "" or KIND.mask == "uint8":
        scores = tl.where(mask != 0, scores, float("-inf"))
    else:
        scores = tl.where(shown[:, None], scores + mask.to(tl.float32), float("-inf"))
    peak = tl.maximum(running.peak, tl.max(scores, 0))
    weights, decay = tl.exp(scores - peak[None, :]), tl.exp(running.peak - peak)[None, :]
    return weights, Running(peak, running.weights * decay + weights, running.output * decay)


@triton.jit
def with_values(running: Running, values: tl.tensor, weights: tl.tensor) -> Running:
    """`values` is `[channels, tokens]`."""
    return Running(running.peak, running.weights, product(values, weights.to(values.dtype), running.output))
