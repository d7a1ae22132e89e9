"""Decode attention in Triton: the first of its two kernels. Import it only where triton is installed.

A *program* is one instance of a kernel. Each takes one row of the batch, one stored head, some *query rows* (one query
of one query head each), and a *split*: an even share of either the sealed or the exact tokens, wherever the segments
end. It goes through those a *tile* at a time. It leaves a running softmax, and `triton_merge` joins those.

    on the host      triton_variant (what is compiled), triton_launch, triton_runs, triton_bases, triton_trial
    in a program     triton_memory, triton_softmax, and the loops: triton_exact, triton_packed, triton_transformed

Arguments in capitals are fixed when compiling. `KIND` and `TILING` are the `Kind` and `Tiling` of `triton_variant`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .triton_bases import Bases
from .triton_exact import attend_exact, attend_first
from .triton_memory import BEGIN, TOKENS, Place, Run, address_in, field, locate, pointer_to
from .triton_packed import attend_packed, shrinkage, shuffled
from .triton_softmax import Rows, Running, nothing_yet, query_of
from .triton_transformed import attend_transformed

Integer = Any
"""An `int` on the host, and a 64-bit scalar in a program."""


class Call(NamedTuple):
    heads: Integer
    repeats: Integer
    """Query heads for each stored head."""
    queries: Integer
    length: Integer
    skip: Integer
    table: Integer
    """The address of the table of segments."""
    segments: Integer
    filled: Integer
    """The address of `Attention.filled`, or 0."""
    partial: Integer
    """The address of the results, float32 `[batch, query heads, queries, splits, value dim + 2]`.

    After a split's sum of values come its peak and its sum of weights.
    """


class Region(NamedTuple):
    """The sealed tokens, or the exact ones. After its segments comes one more run: the joined blocks, or the tail."""

    tokens: Integer
    segments: Integer
    splits: Integer


@triton.jit
def _attend_region(
    rows: Rows, call: Call, region: Region, last_run: tl.tuple, bases: Bases, batch: tl.tensor, head: tl.tensor,
    split: tl.tensor, first_column: tl.tensor, IS_SEALED: tl.constexpr, KIND: tl.constexpr, TILING: tl.constexpr,
) -> Running:  # fmt: skip
    """The running softmax of one of the region's splits."""
    GROUP: tl.constexpr = KIND.group if IS_SEALED else 1
    TILE: tl.constexpr = TILING.sealed_tokens if IS_SEALED else TILING.exact_tokens
    filled = tl.load(pointer_to(call.filled, "int64") + (0 if IS_SEALED else 1), call.filled != 0, other=0)
    tokens = tl.where(call.filled != 0, tl.minimum(filled * GROUP, region.tokens), region.tokens)
    tiles = tl.cdiv(tokens, TILE)
    split_low = tiles * split // region.splits * TILE
    split_high = tl.minimum(tiles * (split + 1) // region.splits * TILE, tokens)

    query = query_of(rows, tl.arange(0, TILING.key_width), KIND, TILING)
    running = nothing_yet(TILE, KIND, TILING)
    first_segment = 0 if IS_SEALED else call.segments - region.segments
    for index in range(region.segments.to(tl.int32) + 1):
        run = Run(
            pointer_to(call.table, "int64"), call.segments, first_segment + index, index < region.segments, last_run
        )
        begin = field(run, BEGIN)
        run_low, run_high = tl.maximum(split_low - begin, 0), tl.minimum(split_high - begin, field(run, TOKENS))
        if run_low < run_high:
            place, low, high = locate(run, batch, head, call.heads, run_low, run_high, GROUP)
            column = (first_column + begin).to(tl.int32)
            if not IS_SEALED:
                running = attend_exact(running, rows, query, run, place, low, high, column, KIND, TILING)
            elif KIND.blocks == "packed":
                running = attend_packed(running, rows, query, run, place, low, high, column, KIND, TILING)
            else:
                running = attend_transformed(running, rows, bases, run, place, low, high, column, KIND, TILING)
    return running


@triton.jit
def _leave(
    running: Running, result: tl.tensor, is_row: tl.tensor, IS_PACKED: tl.constexpr, KIND: tl.constexpr,
    TILING: tl.constexpr,
) -> None:  # fmt: skip
    """Write a split's running softmax to its place in `Call.partial`."""
    channel, output = tl.arange(0, TILING.value_width)[:, None], running.output
    if IS_PACKED:
        output *= 1 / shrinkage(TILING.products)
        if TILING.is_regular:
            channel = shuffled(channel)
    tl.store(result[None, :] + channel, output, is_row[None, :] & (channel < KIND.value_dim))
    tl.store(result + KIND.value_dim, running.peak, is_row)
    tl.store(result + KIND.value_dim + 1, tl.sum(running.weights, 0), is_row)


@triton.jit
def attend_split(
    call: Call, sealed: Region, exact: Region, blocks: tl.tuple, tail: tl.tuple, query: tl.tuple, mask: tl.tuple,
    first_columns: tl.tuple, first: tl.tuple, bases: Bases, scale: tl.tensor, softcap: tl.tensor,
    KIND: tl.constexpr, TILING: tl.constexpr,
) -> None:  # fmt: skip
    """`blocks` and `tail` are runs, and `query` to `first` are spans; see `triton_runs`. Grid: `[programs, splits]`.

    Programs that read the same tokens are neighbours, so that all but one find them in the L2 cache.
    """
    row_count, split = (call.repeats * call.queries).to(tl.int32), tl.program_id(1)
    row_tiles, heads, queries = tl.cdiv(row_count, KIND.rows), call.heads.to(tl.int32), call.queries.to(tl.int32)
    stored_head = tl.program_id(0) // row_tiles
    batch, head = stored_head // heads, stored_head % heads
    row = tl.program_id(0) % row_tiles * KIND.rows + tl.arange(0, KIND.rows)
    is_row = row < row_count
    row = tl.minimum(row, row_count - 1)  # spare rows repeat the last, so that no load needs to mind them
    query_head, query_index = head * call.repeats + row // queries, row % queries
    rows = Rows(
        pointer_to(address_in(query, batch, query_head, query_index), KIND.query_dtype),
        pointer_to(address_in(mask, batch, query_head, query_index), KIND.mask or "uint8"),
        pointer_to(address_in(first_columns, batch, head, head * 0), "int64"),
        scale,
        softcap,
    )
    result = (stored_head.to(tl.int64) * row_count + row) * tl.num_programs(1) + split
    result = pointer_to(call.partial, "fp32") + result * (KIND.value_dim + 2)

    if split < sealed.splits:
        if KIND.blocks != "":
            of_blocks = _attend_region(
                rows, call, sealed, blocks, bases, batch, head, split, -call.skip, True, KIND, TILING
            )
            _leave(of_blocks, result, is_row, KIND.blocks == "packed", KIND, TILING)
    else:
        exact_split, column = split - sealed.splits, sealed.tokens - call.skip
        running = _attend_region(rows, call, exact, tail, bases, batch, head, exact_split, column, False, KIND, TILING)
        if KIND.first > 0:  # noqa: SIM102 (this is decided when compiling, and the next when running)
            if exact_split == 0:
                whole_query = query_of(rows, tl.arange(0, TILING.key_width), KIND, TILING)
                place = Place(batch, head, head * 0)
                running = attend_first(running, rows, whole_query, first, place, call.length, KIND, TILING)
        _leave(running, result, is_row, False, KIND, TILING)
