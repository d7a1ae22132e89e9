"""The blocks of `kivi`, as all kernels read them, and the checks that a call's tensors have the sizes that it claims.

A block is a matrix `[depth, lanes]`, quantized in groups of `group_size` lanes. Keys are `[channels, tokens]` and
values are `[tokens, channels]`, so attention contracts over depth in both, and one routine serves both.

    codes    uint8    [ceil(depth * bits / 8), lanes]   consecutive depths share a byte, lowest bits first
    scales   bfloat16 [2, ceil(lanes / group_size), depth]   scale, then offset: x = code * scale + offset

Stored tensors begin with `[rows, heads, entries]`, where an *entry* is a block or an exact token. Blocks come either in
segments, or *joined* in one tensor. The kernels get bare addresses, so a size that is not checked here could make them
read out of bounds.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

import kvplugins

from .transform import Transform, header_length
from .turning import BLOCK

BITS = (2, 4, 8)


class Packing(NamedTuple):
    """How `kivi` has packed its blocks. An argument `packing` may also be the `Transform` of `calibrated`."""

    key_bits: int
    value_bits: int
    group_size: int


class Form(NamedTuple):
    """What all the stored tokens of a call must fit."""

    batch: int
    heads: int
    key_dim: int
    value_dim: int
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    packing: Packing | Transform | None


def block_shapes(depth: int, lanes: int, bits: int, group_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of one block's codes and scales."""
    byte_count = -(-depth * bits // 8)  # both are rounded up
    groups = -(-lanes // group_size)
    return (byte_count, lanes), (2, groups, depth)


def has_blocks(call: kvplugins.Attention) -> bool:
    """Whether a call has sealed blocks, be they joined or in segments."""
    return bool(call.keys.blocks or (call.segments and call.segments[0].sealed))


def checked_form(call: kvplugins.Attention, packing: Packing | Transform | None) -> Form:
    """The form of a call, after checking that its query, tail and first tokens agree on it."""
    keys, values = call.keys, call.values
    batch, query_heads, _, key_dim = call.query.shape
    _, heads, tail, value_dim = values.tail.shape
    form = Form(batch, heads, key_dim, value_dim, keys.tail.dtype, values.tail.dtype, packing)
    _expect(keys.tail, (batch, heads, tail, key_dim))
    _expect(values.tail, (batch, heads, tail, value_dim))
    if not heads or query_heads % heads:
        raise kvplugins.KVPluginsError(f"The attention kernel got {query_heads} query heads for {heads} heads.")
    if isinstance(packing, Transform):
        _check_transform(packing, form)
    elif packing and not (packing.key_bits in BITS and packing.value_bits in BITS and packing.group_size > 0):
        raise kvplugins.KVPluginsError(f"The attention kernel cannot read blocks packed as {packing}.")
    if (columns := call.first_columns) is not None:
        shape = columns.shape
        first = shape[-1]
        column_rows = 1 if shape[0] == 1 else batch
        column_heads = 1 if shape[1] == 1 else heads
        _expect(columns, (column_rows, column_heads, first), torch.int64)
        _expect(keys.first, (batch, heads, first, key_dim), form.key_dtype)
        _expect(values.first, (batch, heads, first, value_dim), form.value_dtype)
    return form


def checked_entries(segment: kvplugins.Segment, form: Form) -> int:
    """The number of a segment's blocks or exact tokens, after checking every size that a kernel will rely on."""
    keys, values = segment.keys, segment.values
    if not segment.sealed:
        name = "tokens"
    elif isinstance(form.packing, Transform):
        name = "header"
    else:
        name = "codes"
    sample = keys.get(name)
    if sample is None or sample.ndim < 3:
        raise kvplugins.KVPluginsError(f"The attention kernel expected keys with {name!r} by row, head and entry.")
    stored_rows, _, entries = sample.shape[:3]
    _check_rows(segment.rows, stored_rows, form.batch)
    outer = stored_rows, form.heads, entries
    if segment.starts is not None:
        _expect(segment.starts, (stored_rows, form.heads), torch.int64)
        if not entries or segment.length < 0:
            raise kvplugins.KVPluginsError("The attention kernel got uneven heads with no entries.")
        outer = stored_rows, 1, entries  # the heads lie end to end in one
        entries = segment.length

    if not segment.sealed:
        _expect(keys.get("tokens"), (*outer, form.key_dim), form.key_dtype)
        _expect(values.get("tokens"), (*outer, form.value_dim), form.value_dtype)
    elif form.packing is None:
        raise kvplugins.KVPluginsError("The attention kernel got sealed blocks, but not how they are packed.")
    elif isinstance(form.packing, Transform):
        _check_transformed(segment, form.packing, outer)
    else:
        key_bits, value_bits, size = form.packing
        _check_packed(keys, outer, block_shapes(form.key_dim, size, key_bits, size))
        _check_packed(values, outer, block_shapes(size, form.value_dim, value_bits, size))
    return entries


def _check_packed(
    parts: Mapping[str, Tensor], outer: tuple[int, int, int], shapes: tuple[tuple[int, ...], tuple[int, ...]]
) -> None:
    code_shape, scale_shape = shapes
    _expect(parts.get("codes"), outer + code_shape, torch.uint8)
    _expect(parts.get("scales"), outer + scale_shape, torch.bfloat16)


def _check_transform(transform: Transform, form: Form) -> None:
    for coder, dim in ((transform.keys, form.key_dim), (transform.values, form.value_dim)):
        _expect(coder.basis, (form.heads, dim, dim), torch.float32)
        _expect(coder.mean, (form.heads, dim), torch.float32)
        if len(coder.head_bytes) != form.heads or min(coder.head_bytes) < 1:
            raise kvplugins.KVPluginsError("The attention kernel needs at least one byte of codes for each head.")


def _check_transformed(segment: kvplugins.Segment, transform: Transform, outer: tuple[int, int, int]) -> None:
    rows, _, blocks = outer
    if segment.starts is not None:
        raise kvplugins.KVPluginsError("The attention kernel cannot read transformed blocks of uneven heads.")
    for parts, coder in ((segment.keys, transform.keys), (segment.values, transform.values)):
        _expect(parts.get("header"), (*outer, header_length(coder.basis.shape[1])), torch.int16)
        for head, count in enumerate(coder.head_bytes):
            _expect(parts.get(f"codes@{head}"), (rows, 1, blocks, count, BLOCK), torch.uint8)
    if transform.keys.turning:
        runs = segment.keys.get("runs")
        run_count = 1 if runs is None else max(runs.shape[-1], 1)  # any number will do, but not none
        _expect(runs, (*outer, run_count), torch.int32)


def _check_rows(rows: tuple[int, ...] | None, stored_rows: int, batch: int) -> None:
    if rows is None:
        fits = stored_rows == batch
    else:
        fits = len(rows) == batch and all(isinstance(row, int) and 0 <= row < stored_rows for row in rows)
    if not fits:
        raise kvplugins.KVPluginsError(
            f"The attention kernel cannot serve a batch of {batch} from {stored_rows} stored rows with rows={rows}."
        )


def check_length(call: kvplugins.Attention, form: Form, blocks: int, exact_tokens: int) -> None:
    """Check that the stored tokens are the call's columns."""
    sealed = blocks * form.packing.group_size if form.packing else 0
    if not 0 <= call.skip <= sealed or call.length != sealed + exact_tokens - call.skip:
        raise kvplugins.KVPluginsError(
            f"The attention kernel got a length of {call.length} for {sealed} sealed tokens, {exact_tokens} exact ones "
            f"and {call.skip} skipped. These do not fit together."
        )


def broadcast(x: Tensor, shape: tuple[int, ...], what: str) -> Tensor:
    try:
        return x.expand(*shape)
    except RuntimeError:
        raise kvplugins.KVPluginsError(
            f"The attention kernel got {what} of {tuple(x.shape)}, which does not broadcast to {shape}."
        ) from None


def _expect(x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
    if x is None or x.shape != shape or (dtype is not None and x.dtype != dtype):
        found = None if x is None else (tuple(x.shape), x.dtype)
        raise kvplugins.KVPluginsError(f"The attention kernel expected a tensor of {(shape, dtype)}, but got {found}.")
