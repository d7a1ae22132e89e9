"""Decode attention on the packed layout, in Triton. Import it only where triton is installed.

A program takes one stored head, up to `ROWS` query rows, and either a run of blocks or the exact tokens. A second
kernel merges the programs by log-sum-exp. Every size comes from shapes, so the host never waits for the device.
"""

from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import kvplugins

from .layout import Packing, broadcast_mask, checked_blocks

_ROWS = 16  # the smallest matrix that tl.dot takes
_PROGRAMS = 1024  # enough to fill a large GPU several times over
_MIN_TOKENS_PER_PROGRAM = 128
_MAX_SPLITS = 63


@triton.jit
def _widen(pointer: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Load bfloat16, given as int16."""
    return (tl.load(pointer, inside, other=0).to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _unpack(
    codes: tl.tensor, depth: tl.tensor, lane: tl.tensor, lanes: tl.tensor, inside: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Codes at `[depth, lane]`."""
    packed = tl.load(codes + (depth[:, None] * BITS // 8) * lanes + lane[None, :], inside, other=0).to(tl.int32)
    return ((packed >> (depth[:, None] * BITS % 8)) & ((1 << BITS) - 1)).to(tl.float32)


@triton.jit
def _absorb(
    running: tl.tuple, scores: tl.tensor, values: tl.tensor, columns: tl.tensor, visible: tl.tensor,
    mask: tl.tensor, in_rows: tl.tensor, MASK: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Mask a tile's scores, and add the tile to the running softmax."""
    maximum, total, output = running
    visible = in_rows[:, None] & visible[None, :]
    if MASK == "boolean":
        visible = visible & (tl.load(mask[:, None] + columns[None, :], visible, other=0) != 0)
    if MASK == "additive":
        scores += tl.load(mask[:, None] + columns[None, :], visible, other=0.0)
    scores = tl.where(visible, scores, float("-inf"))
    peak = tl.maximum(maximum, tl.max(scores, 1))
    weights, decay = tl.exp(scores - peak[:, None]), tl.exp(maximum - peak)
    output = output * decay[:, None] + tl.dot(weights, values, input_precision=PRECISION)
    return peak, total * decay + tl.sum(weights, 1), output


@triton.jit
def _not_replaced(columns: tl.tensor, first_columns: tl.tensor, FIRST: tl.constexpr) -> tl.tensor:
    kept = columns >= 0
    for index in range(FIRST):
        kept = kept & (columns != tl.load(first_columns + index))
    return kept


@triton.jit
def _start(span: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return span[0] + batch * span[1] + head * span[2]


@triton.jit
def _exact(
    span: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    inside: tl.tensor,
    channel: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Exact tokens as float32 `[token, channel]`."""
    pointer = _start(span, batch, head) + token[:, None] * span[3] + channel[None, :]
    return tl.load(pointer, inside[:, None] & (channel[None, :] < DIM), other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["blocks", "per_split", "skip", "tail"])
def attend_split(
    query: tl.tuple, mask: tl.tuple, columns: tl.tuple, keys: tl.tuple, values: tl.tuple, partial: tl.tensor,
    heads: tl.int32, repeats: tl.int32, queries: tl.int32, blocks: tl.int32, per_split: tl.int32,
    skip: tl.int32, tail: tl.int32, scale: tl.float32,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr,
    GROUP: tl.constexpr, FIRST: tl.constexpr, MASK: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Tensors come as (pointer, three strides); `keys` and `values` are each (codes, scales, tail, first)."""
    program, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    batch, head = program // heads, program % heads
    row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    in_rows = row < repeats * queries
    query_head, query_index = head * repeats + row // queries, row % queries
    token, key_channel, channel = tl.arange(0, TOKENS), tl.arange(0, KEY_WIDTH), tl.arange(0, VALUE_WIDTH)
    in_keys, in_values = key_channel < KEY_DIM, channel < VALUE_DIM

    query_rows = _start(query, batch, query_head) + query_index * query[3]
    q = tl.load(query_rows[:, None] + key_channel[None, :], in_rows[:, None] & in_keys[None, :], other=0.0)
    q = q.to(tl.float32) * scale
    mask_rows = _start(mask, batch, query_head) + query_index * mask[3]
    first_columns = _start(columns, batch, head)
    lowest = tl.full([ROWS], -3.4028234663852886e38, tl.float32)
    running = lowest, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, VALUE_WIDTH], tl.float32)

    if split < splits - 1:
        in_block = token < GROUP
        for block in range(split * per_split, tl.minimum((split + 1) * per_split, blocks)):
            key_codes = _start(keys[0], batch, head) + block * keys[0][3]
            key_scales = _start(keys[1], batch, head) + block * keys[1][3] + key_channel
            k = _unpack(key_codes, key_channel, token, GROUP, in_keys[:, None] & in_block[None, :], KEY_BITS)
            k = k * _widen(key_scales, in_keys)[:, None] + _widen(key_scales + KEY_DIM, in_keys)[:, None]

            inside = in_block[:, None] & in_values[None, :]
            value_codes = _start(values[0], batch, head) + block * values[0][3]
            value_scales = _start(values[1], batch, head) + block * values[1][3]
            value_scales += (channel[None, :] // GROUP) * GROUP + token[:, None]
            v = _unpack(value_codes, token, channel, VALUE_DIM, inside, VALUE_BITS) * _widen(value_scales, inside)
            v += _widen(value_scales + (VALUE_DIM + GROUP - 1) // GROUP * GROUP, inside)

            column = block * GROUP + token - skip
            visible = in_block & _not_replaced(column, first_columns, FIRST)
            scores = tl.dot(q, k, input_precision=PRECISION)
            running = _absorb(running, scores, v, column, visible, mask_rows, in_rows, MASK, PRECISION)
    else:
        for start in range(0, tail, TOKENS):
            index = start + token
            in_tail, tail_column = index < tail, blocks * GROUP - skip + index
            tail_keys = _exact(keys[2], batch, head, index, in_tail, key_channel, KEY_DIM)
            tail_values = _exact(values[2], batch, head, index, in_tail, channel, VALUE_DIM)
            running = _absorb(
                running, tl.dot(q, tl.trans(tail_keys), input_precision=PRECISION), tail_values, tail_column,
                in_tail & _not_replaced(tail_column, first_columns, FIRST), mask_rows, in_rows, MASK, PRECISION,
            )  # fmt: skip
        for start in range(0, FIRST, TOKENS):
            rank = start + token
            place = tl.load(first_columns + rank, rank < FIRST, other=-1)
            in_range = (place >= 0) & (place < blocks * GROUP - skip + tail)
            first_keys = _exact(keys[3], batch, head, rank, in_range, key_channel, KEY_DIM)
            first_values = _exact(values[3], batch, head, rank, in_range, channel, VALUE_DIM)
            running = _absorb(
                running, tl.dot(q, tl.trans(first_keys), input_precision=PRECISION), first_values, place,
                in_range, mask_rows, in_rows, MASK, PRECISION,
            )  # fmt: skip

    result = partial + ((program * repeats * queries + row) * splits + split) * (VALUE_DIM + 2)
    tl.store(result[:, None] + channel[None, :], running[2], in_rows[:, None] & in_values[None, :])
    tl.store(result + VALUE_DIM, running[0], in_rows)
    tl.store(result + VALUE_DIM + 1, running[1], in_rows)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partial: tl.tensor,
    output: tl.tensor,
    splits: tl.int32,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row, split, channel = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    result, in_splits = partial + (row * splits + split) * (DIM + 2), split < splits
    maxima = tl.load(result + DIM, in_splits, other=float("-inf"))
    shares = tl.exp(maxima - tl.max(maxima, 0))
    total = tl.sum(shares * tl.load(result + DIM + 1, in_splits, other=0.0), 0)
    sums = tl.load(result[:, None] + channel[None, :], in_splits[:, None] & (channel[None, :] < DIM), other=0.0)
    # A row that sees nothing gets zeros, as in torch.
    tl.store(
        output + row * DIM + channel,
        tl.sum(sums * shares[:, None], 0) / tl.where(total == 0, 1.0, total),
        channel < DIM,
    )


def _span(x: Tensor) -> tuple[Any, ...]:
    if x.numel() and not x[0, 0, 0].is_contiguous():
        x = x.contiguous()
    return x, *x.stride()[:3]


def _width(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


def launches(call: kvplugins.Attention, packing: Packing) -> tuple[Tensor, list[tuple[Any, ...]]]:
    """The output tensor, and the (kernel, grid, arguments, constants) that fill it."""
    blocks, query, mask = checked_blocks(call, packing), call.query, broadcast_mask(call)
    batch, query_heads, queries, key_dim = query.shape
    _, heads, tail, value_dim = call.values.tail.shape
    repeats, size = query_heads // heads, packing.group_size
    per_split = max(
        -(-blocks // min(-(-_PROGRAMS // (batch * heads)), _MAX_SPLITS)), _MIN_TOKENS_PER_PROGRAM // size, 1
    )
    splits = -(-blocks // per_split) + 1
    partial = query.new_empty((batch, query_heads, queries, splits, value_dim + 2), dtype=torch.float32)
    output = query.new_empty((batch, query_heads, queries, value_dim))

    columns = call.first_columns
    unused = query.new_empty(1, dtype=torch.int64), 0, 0, 0
    sides = [
        (
            _span(stored.blocks["codes"]),
            _span(stored.blocks["scales"].view(torch.int16)),
            _span(stored.tail),
            _span(stored.tail if columns is None or stored.first is None else stored.first),
        )
        for stored in (call.keys, call.values)
    ]
    arguments = (
        _span(query),
        unused if mask is None else _span(mask),
        unused if columns is None else _span(columns.contiguous().expand(batch, heads, -1)),
        *sides,
        *(partial, heads, repeats, queries, blocks, per_split, call.skip, tail, float(call.scale)),
    )
    constants = {
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "KEY_BITS": packing.key_bits,
        "VALUE_BITS": packing.value_bits,
        "GROUP": size,
        "FIRST": 0 if columns is None else columns.shape[2],
        "MASK": "none" if mask is None else "boolean" if mask.dtype == torch.bool else "additive",
        "PRECISION": "ieee" if query.dtype == torch.float32 else "tf32",
        "ROWS": _ROWS,
        "TOKENS": _width(size),
        "KEY_WIDTH": _width(key_dim),
        "VALUE_WIDTH": _width(value_dim),
    }
    merging = {"DIM": value_dim, "WIDTH": _width(value_dim), "SPLITS": _MAX_SPLITS + 1}
    return output, [
        (attend_split, (batch * heads, splits, -(-repeats * queries // _ROWS)), arguments, constants),
        (merge_splits, (batch * query_heads * queries,), (partial, output, splits), merging),
    ]


def attend(call: kvplugins.Attention, packing: Packing) -> Tensor:
    """Fused attention over at least one sealed block."""
    output, steps = launches(call, packing)
    with torch.cuda.device(output.device) if output.is_cuda else nullcontext():
        for kernel, grid, arguments, constants in steps:
            kernel[grid](*arguments, **constants)
    return output
