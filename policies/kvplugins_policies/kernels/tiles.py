"""Unpacks the tokens of a call in plain torch, a tile at a time.

Tiles end at fixed counts of blocks or tokens, wherever the segments do. So the same tokens give the same bits however
they are cut, and many short segments are unpacked together.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import kvplugins

from . import reference, transform
from .layout import Form, Packing, check_length, checked_entries
from .transform import Coder, Transform

# The most numbers in a tile's keys, in its values or in its scores, unless a single block has more.
NUMBERS_ON_CPU = 1 << 19  # about what the processor's cache holds
NUMBERS_ON_ACCELERATOR = 1 << 24  # there, each tile costs some dozens of launches

Parts = Mapping[str, Tensor]


class Tile(NamedTuple):
    start: int
    """The column of its first token."""
    keys: Tensor
    """float32 `[batch, heads, tokens, dim]`, with at least one token."""
    values: Tensor


class _Reader:
    """Reads a segment, which it checks first. Its entries are the blocks or the exact tokens."""

    def __init__(self, segment: kvplugins.Segment, form: Form, device: torch.device) -> None:
        self.segment = segment
        self.entries = checked_entries(segment, form)
        self._rows = None
        if segment.rows is not None:  # put together on the device, since a copy from the host would wait for it
            numbers = torch.arange(max(segment.rows) + 1, device=device)
            self._rows = torch.stack([numbers[row] for row in segment.rows])

    def excerpt(self, role: str, start: int, end: int) -> Parts:
        """Some entries of the `"keys"` or `"values"`, still packed, as `[batch, heads, entries, ...]`."""
        parts = self.segment.keys if role == "keys" else self.segment.values
        starts = self.segment.starts
        if starts is None:
            parts = {name: x[:, :, start:end] for name, x in parts.items()}
        else:
            rows = torch.arange(len(starts), device=starts.device).view(-1, 1, 1)
            entries = starts.unsqueeze(2) + torch.arange(start, end, device=starts.device)
            parts = {name: x[rows, 0, entries.clamp(0, x.shape[2] - 1)] for name, x in parts.items()}
        if self._rows is None:
            return parts
        return {name: x.index_select(0, self._rows) for name, x in parts.items()}


def tiles_of(call: kvplugins.Attention, form: Form) -> Iterator[Tile]:
    """All columns in order, as they are stored: first tokens have not replaced any.

    No variable here holds a tile's tensors, or they would live on while the next are unpacked.
    """
    assert form.packing is not None
    readers = [_Reader(segment, form, call.query.device) for segment in _segments(call)]
    sealed = [reader for reader in readers if reader.segment.sealed]
    exact = [reader for reader in readers if not reader.segment.sealed]
    blocks = sum(reader.entries for reader in sealed)
    exact_tokens = sum(reader.entries for reader in exact)
    check_length(call, form, blocks, exact_tokens)

    block_tokens = form.packing.group_size
    tokens_at_once = _tokens_at_once(call, form)
    blocks_at_once = max(tokens_at_once // block_tokens, 1)
    for start in range(call.skip // block_tokens, blocks, blocks_at_once):
        end = start + blocks_at_once
        skip = max(call.skip - start * block_tokens, 0)
        yield Tile(
            start=start * block_tokens + skip - call.skip,
            keys=_unpacked_keys(_joined(sealed, "keys", start, end), form.packing, form.key_dtype)[:, :, skip:],
            values=_unpacked_values(_joined(sealed, "values", start, end), form.packing, form.value_dtype)[:, :, skip:],
        )
    for start in range(0, exact_tokens, tokens_at_once):
        end = start + tokens_at_once
        yield Tile(
            start=blocks * block_tokens - call.skip + start,
            keys=_joined(exact, "keys", start, end)["tokens"].float(),
            values=_joined(exact, "values", start, end)["tokens"].float(),
        )


def _segments(call: kvplugins.Attention) -> list[kvplugins.Segment]:
    """With joined blocks and the tail as segments too."""
    keys, values = call.keys, call.values
    joined = [kvplugins.Segment(keys=keys.blocks, values=values.blocks, sealed=True)] if keys.blocks else []
    tail = kvplugins.Segment(keys={"tokens": keys.tail}, values={"tokens": values.tail}, sealed=False)
    return [*joined, *call.segments, tail]


def _tokens_at_once(call: kvplugins.Attention, form: Form) -> int:
    rows = call.query.shape[1] // form.heads * call.query.shape[2]
    numbers_per_token = form.batch * form.heads * max(form.key_dim, form.value_dim, rows)
    most_numbers = NUMBERS_ON_CPU if call.query.is_cpu else NUMBERS_ON_ACCELERATOR
    return max(most_numbers // numbers_per_token, 1)


def _joined(readers: Sequence[_Reader], role: str, start: int, end: int) -> Parts:
    """The entries from `start` to `end`, counted through all these segments. `end` may lie past the last."""
    excerpts = []
    passed = 0
    for reader in readers:
        own_start, own_end = max(start - passed, 0), min(end - passed, reader.entries)
        if own_start < own_end:
            excerpts.append(reader.excerpt(role, own_start, own_end))
        passed += reader.entries
    return {name: torch.cat([parts[name] for parts in excerpts], 2).contiguous() for name in excerpts[0]}


def _unpacked_keys(parts: Parts, packing: Packing | Transform, dtype: torch.dtype) -> Tensor:
    if isinstance(packing, Transform):
        return _untransformed(parts, packing.keys)
    # Side by side, the blocks are one block with a group for each. Moving the codes costs less than moving floats.
    side_by_side = {
        "codes": parts["codes"].transpose(2, 3).flatten(3),
        "scales": parts["scales"].squeeze(4).transpose(2, 3),
    }
    return reference.dequantize(side_by_side, packing.key_bits, packing.group_size, dtype).mT


def _unpacked_values(parts: Parts, packing: Packing | Transform, dtype: torch.dtype) -> Tensor:
    if isinstance(packing, Transform):
        return _untransformed(parts, packing.values)
    return reference.dequantize(parts, packing.value_bits, packing.group_size, dtype).flatten(2, 3)


def _untransformed(parts: Parts, coder: Coder) -> Tensor:
    return torch.cat(list(transform.decoded_tiles(parts, coder)), 2).flatten(2, 3)
