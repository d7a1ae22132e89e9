"""Attention over exact tokens, in a Triton program. `triton_kernel` calls it, and defines its words."""

import triton
import triton.language as tl

from .triton_memory import Entries, Place, Run, dtype_of, entries_in, span_of
from .triton_softmax import Rows, Running, is_shown, mask_of, product, weigh, with_values


@triton.jit
def _tokens(
    entries: Entries, start: tl.tensor, token: tl.tensor, channel: tl.tensor, is_stored: tl.tensor, DIM: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointer = entries.pointer + start * entries.stride + (token * entries.stride + channel)
    return tl.load(pointer, is_stored & (channel < DIM), other=0.0).to(dtype_of(TILING.products))


@triton.jit
def _attend_tile(
    running: Running, rows: Rows, query: tl.tensor, keys: Entries, values: Entries, start: tl.tensor,
    column: tl.tensor, is_stored: tl.tensor, shown: tl.tensor, KIND: tl.constexpr, TILING: tl.constexpr,
) -> Running:  # fmt: skip
    mask = mask_of(rows, column, shown, KIND)
    token = tl.arange(0, TILING.exact_tokens)
    key_channel, value_channel = tl.arange(0, TILING.key_width), tl.arange(0, TILING.value_width)
    key_tile = _tokens(keys, start, token[:, None], key_channel[None, :], is_stored[:, None], KIND.key_dim, TILING)
    weights, running = weigh(running, product(key_tile, query), rows, mask, shown, KIND)
    tile = _tokens(values, start, token[None, :], value_channel[:, None], is_stored[None, :], KIND.value_dim, TILING)
    return with_values(running, tile, weights)


@triton.jit
def attend_exact(
    running: Running, rows: Rows, query: tl.tensor, run: Run, place: Place, low: tl.tensor, high: tl.tensor,
    first_column: tl.tensor, KIND: tl.constexpr, TILING: tl.constexpr,
) -> Running:  # fmt: skip
    """Add the run's tokens `low` to `high`. Its token 0 is in `first_column`."""
    keys = entries_in(span_of(run, 0), place, KIND.key_dtype, KIND.key_dim)
    values = entries_in(span_of(run, 1), place, KIND.value_dtype, KIND.value_dim)
    for start in tl.range(low, high, TILING.exact_tokens, num_stages=TILING.exact_stages):
        token = start + tl.arange(0, TILING.exact_tokens)
        column, is_stored = first_column + token, token < high
        shown = is_shown(rows, column, is_stored, KIND)
        running = _attend_tile(running, rows, query, keys, values, start, column, is_stored, shown, KIND, TILING)
    return running


@triton.jit
def attend_first(
    running: Running, rows: Rows, query: tl.tensor, spans: tl.tuple, place: Place, length: tl.tensor,
    KIND: tl.constexpr, TILING: tl.constexpr,
) -> Running:  # fmt: skip
    """Add the first tokens. Each takes the mask of the column that it replaces, and without one it is hidden."""
    keys = entries_in(spans[0], place, KIND.key_dtype, KIND.key_dim)
    values = entries_in(spans[1], place, KIND.value_dtype, KIND.value_dim)
    for start in tl.range(0, KIND.first, TILING.exact_tokens, num_stages=1):
        token = start + tl.arange(0, TILING.exact_tokens)
        column = tl.load(rows.first_columns + token, token < KIND.first, other=-1)
        shown = (column >= 0) & (column < length)
        running = _attend_tile(running, rows, query, keys, values, start, column, shown, shown, KIND, TILING)
    return running
