"""How a Triton program finds its tokens: the other side of `triton_runs`. All addresses and offsets have 64 bits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import triton_runs

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
BEGIN = tl.constexpr(triton_runs.BEGIN)
TOKENS = tl.constexpr(triton_runs.TOKENS)
_ROWS = tl.constexpr(triton_runs.ROWS)
_STARTS = tl.constexpr(triton_runs.STARTS)
_STORED = tl.constexpr(triton_runs.STORED)
_SPANS = tl.constexpr(triton_runs.SPANS)
_SPAN_LENGTH = tl.constexpr(triton_runs.SPAN_LENGTH)
_VECTOR_BYTES = tl.constexpr(triton_runs.VECTOR_BYTES)


class Run(NamedTuple):
    """Where the fields of a run are: in a column of the table, or else among the arguments."""

    table: Any
    segments: Any
    column: Any
    is_in_table: Any
    arguments: Any


class Place(NamedTuple):
    """What one row and head reads of a run."""

    row: Any
    head: Any
    entry: Any
    """The stored entry that stands for the run's first."""


class Entries(NamedTuple):
    """One row and head of a tensor."""

    pointer: Any
    stride: Any
    """From entry to entry, in numbers."""


@triton.constexpr_function
def dtype_of(name: str) -> tl.dtype:
    return tl.dtype(name)


@triton.constexpr_function
def size_of(name: str) -> int:
    return tl.dtype(name).primitive_bitwidth // 8


@triton.constexpr_function
def _largest_power_of_two_in(number: int) -> int:
    return number & -number


@triton.jit
def pointer_to(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(dtype_of(DTYPE)))


@triton.jit
def address_in(span: tl.tuple, row: tl.tensor, head: tl.tensor, entry: tl.tensor) -> tl.tensor:
    return span[0] + row.to(tl.int64) * span[1] + head.to(tl.int64) * span[2] + entry.to(tl.int64) * span[3]


@triton.jit
def entries_in(span: tl.tuple, place: Place, DTYPE: tl.constexpr, NUMBERS: tl.constexpr) -> Entries:
    """`NUMBERS` is the size of an entry. The compiler is told of the alignment that `triton_runs.span` guarantees."""
    SIZE: tl.constexpr = size_of(DTYPE)
    ALIGNMENT: tl.constexpr = min(_largest_power_of_two_in(NUMBERS * SIZE), _VECTOR_BYTES)
    pointer = tl.multiple_of(pointer_to(address_in(span, place.row, place.head, place.entry), DTYPE), ALIGNMENT)
    return Entries(pointer, span[3].to(tl.int64) // ALIGNMENT * (ALIGNMENT // SIZE))


@triton.jit
def field(run: Run, INDEX: tl.constexpr) -> tl.tensor:
    listed = tl.load(run.table + INDEX * run.segments + run.column, run.is_in_table, other=0)
    return tl.where(run.is_in_table, listed, run.arguments[INDEX].to(tl.int64))


@triton.jit
def span_of(run: Run, TENSOR: tl.constexpr) -> tl.tuple:
    AT: tl.constexpr = _SPANS + TENSOR * _SPAN_LENGTH
    return field(run, AT), field(run, AT + 1), field(run, AT + 2), field(run, AT + 3)


@triton.jit
def span_of_head(run: Run, head: tl.tensor, TENSOR: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    """The span of tensor `TENSOR + 2 * head`, which has only that head."""
    AT: tl.constexpr = _SPANS + TENSOR * _SPAN_LENGTH
    address, row_stride = _field_of_head(run, head, AT, HEADS), _field_of_head(run, head, AT + 1, HEADS)
    return address, row_stride, 0, _field_of_head(run, head, AT + 3, HEADS)


@triton.jit
def _field_of_head(run: Run, head: tl.tensor, INDEX: tl.constexpr, HEADS: tl.constexpr) -> tl.tensor:
    listed = run.table + (INDEX + 2 * _SPAN_LENGTH * head) * run.segments + run.column
    found = tl.load(listed, run.is_in_table, other=0)
    for other in tl.static_range(HEADS):  # arguments cannot be indexed by a variable
        argument = run.arguments[INDEX + 2 * _SPAN_LENGTH * other].to(tl.int64)
        found = tl.where(run.is_in_table | (head != other), found, argument)
    return found


@triton.jit
def locate(
    run: Run, batch: tl.tensor, head: tl.tensor, heads: tl.tensor, low: tl.tensor, high: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    """The `Place` of a row and head, and the run's tokens `low` to `high`, cut down to those that are stored.

    An entry has `GROUP` tokens.
    """
    rows, starts = field(run, _ROWS), field(run, _STARTS)
    row = tl.where(rows != 0, tl.load(run.table + rows + batch, rows != 0, other=0), batch)
    entry = tl.load(pointer_to(starts, "int64") + row * heads + head, starts != 0, other=0)
    low = tl.maximum(low, -entry * GROUP)
    high = tl.minimum(high, (field(run, _STORED) - entry) * GROUP)
    return Place(row, head, entry), low.to(tl.int32), high.to(tl.int32)
