"""The packed layout that all kernels share, and the check that a call really has it.

A block is a matrix `[depth, lanes]`, quantized in groups of `group_size` lanes. Keys are `[channels, tokens]` and
values are `[tokens, channels]`, so attention contracts over depth in both, and one routine serves both.

    codes    uint8    [ceil(depth * bits / 8), lanes]   consecutive depths share a byte, lowest bits first
    scales   bfloat16 [2, ceil(lanes / group_size), depth]   scale, then offset: x = code * scale + offset
"""

from typing import NamedTuple

import torch
from torch import Tensor

import kvplugins


class Packing(NamedTuple):
    key_bits: int
    value_bits: int
    group_size: int


def block_shapes(depth: int, lanes: int, bits: int, group_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of one block's codes and scales."""
    return (-(-depth * bits // 8), lanes), (2, -(-lanes // group_size), depth)


def checked_blocks(call: kvplugins.Attention, packing: Packing | None) -> int:
    """The number of sealed blocks, after checking every size that a kernel will rely on."""
    keys, values = call.keys, call.values
    rows, query_heads, _, key_dim = call.query.shape
    _, heads, tail, value_dim = values.tail.shape
    blocks = 0
    _expect(keys.tail, (rows, heads, tail, key_dim))
    _expect(values.tail, (rows, heads, tail, value_dim))
    if keys.blocks or values.blocks:
        if packing is None or not {packing.key_bits, packing.value_bits} <= {2, 4, 8}:
            raise kvplugins.KVPluginsError(f"The attention kernel cannot read blocks packed as {packing}.")
        size, blocks = packing.group_size, keys.blocks["codes"].shape[2]
        for parts, shapes in (
            (keys.blocks, block_shapes(key_dim, size, packing.key_bits, size)),
            (values.blocks, block_shapes(size, value_dim, packing.value_bits, size)),
        ):
            _expect(parts["codes"], (rows, heads, blocks, *shapes[0]), torch.uint8)
            _expect(parts["scales"], (rows, heads, blocks, *shapes[1]), torch.bfloat16)
    if (columns := call.first_columns) is not None:
        first = columns.shape[-1]
        _expect(columns, (1 if len(columns) == 1 else rows, 1 if columns.shape[1] == 1 else heads, first), torch.int64)
        _expect(keys.first, (rows, heads, first, key_dim), keys.tail.dtype)
        _expect(values.first, (rows, heads, first, value_dim), values.tail.dtype)
    sealed = blocks * packing.group_size if packing else 0
    if not heads or query_heads % heads or not 0 <= call.skip <= sealed or call.length != sealed + tail - call.skip:
        raise kvplugins.KVPluginsError(
            f"The attention kernel got {query_heads} query heads for {heads} heads, and a length of {call.length} for "
            f"{sealed} sealed tokens, {tail} exact ones and {call.skip} skipped. These do not fit together."
        )
    return blocks


def broadcast_mask(call: kvplugins.Attention) -> Tensor | None:
    """The mask as boolean or float32 `[batch, query heads, queries, length]`, without copying what it repeats."""
    if (mask := call.mask) is None:
        return None
    try:
        return (mask if mask.dtype == torch.bool else mask.float()).expand(*call.query.shape[:3], call.length)
    except RuntimeError:
        raise kvplugins.KVPluginsError(
            f"A mask of {tuple(mask.shape)} does not fit queries of {tuple(call.query.shape)} and {call.length} tokens."
        ) from None


def _expect(x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
    if x is None or x.shape != shape or (dtype is not None and x.dtype != dtype):
        found = None if x is None else (tuple(x.shape), x.dtype)
        raise kvplugins.KVPluginsError(f"The attention kernel expected a tensor of {(shape, dtype)}, but got {found}.")
