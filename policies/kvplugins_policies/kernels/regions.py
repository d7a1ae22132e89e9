"""Describes a call's stored tokens to the C kernel, as three regions: first tokens, sealed blocks and exact tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import kvplugins

from . import abi, coders
from .layout import Form, check_length, checked_entries
from .transform import Transform


@dataclass(slots=True)
class _Description:
    """A segment that was checked. It must not refer to the segment, or `_known` would never let go of either."""

    form: Form
    """What it was checked against."""
    entries: int
    struct: abi.Segment
    tensors: list[Tensor]
    """What the struct points into."""
    addresses: list[int]
    """Where they lay then. `share_memory_` moves even a tensor whose numbers never change."""


# Threads need no lock: at worst two describe the same segment, and each holds its own description during its call.
_known: WeakKeyDictionary[kvplugins.Segment, _Description] = WeakKeyDictionary()
_address = Tensor.data_ptr


def fill(arguments: abi.Call, call: kvplugins.Attention, form: Form, alive: list[Any]) -> None:
    """Check the stored tokens and set the regions of `arguments`. `alive` gets all that those point to."""
    keys, values = call.keys, call.values
    sealed: list[abi.Segment] = []
    exact: list[abi.Segment] = []
    alive += [sealed, exact]  # each struct holds the spans that it points to
    blocks = tokens = 0
    if keys.blocks or values.blocks:
        if call.segments:
            raise kvplugins.KVPluginsError("The attention kernel got both segments and joined blocks.")
        blocks = checked_entries(kvplugins.Segment(keys=keys.blocks, values=values.blocks, sealed=True), form)
        sealed.append(_of_blocks(blocks, keys.blocks, values.blocks, form, alive))
    for segment in call.segments:  # a segment never changes, so it is checked and described only once
        known = _known.get(segment)
        if known is None or known.form != form or known.addresses != [*map(_address, known.tensors)]:
            known = _known[segment] = _describe(segment, form)
        alive.append(known)
        if not segment.sealed:
            exact.append(known.struct)
            tokens += known.entries
        elif exact:
            raise kvplugins.KVPluginsError("The attention kernel got a sealed segment after an exact one.")
        else:
            sealed.append(known.struct)
            blocks += known.entries
    tail = keys.tail.shape[2]
    exact.append(_of_tokens(tail, keys.tail, values.tail, alive))
    check_length(call, form, blocks, tokens + tail)

    arguments.exact = abi.Region(b"".join(exact), tokens + tail)
    if sealed:
        arguments.sealed = abi.Region(b"".join(sealed), blocks)
    if call.first_columns is not None and keys.first is not None and values.first is not None:
        first = _of_tokens(keys.first.shape[2], keys.first, values.first, alive)
        alive.append(first)
        arguments.first = abi.Region(bytes(first), first.entries)


def _describe(segment: kvplugins.Segment, form: Form) -> _Description:
    entries = checked_entries(segment, form)
    tensors: list[Tensor] = []
    if segment.sealed:
        struct = _of_blocks(entries, segment.keys, segment.values, form, tensors)
    else:
        struct = _of_tokens(entries, segment.keys["tokens"], segment.values["tokens"], tensors)
    if segment.rows is not None:
        rows = torch.tensor(segment.rows, dtype=torch.int64, device="cpu")
        tensors.append(rows)
        struct.rows = rows.data_ptr()
    if segment.starts is not None:
        starts = segment.starts.to("cpu").contiguous()
        tensors.append(starts)
        struct.starts = starts.data_ptr()
        struct.stored = next(iter(segment.keys.values())).shape[2]  # the entries of all heads together
    return _Description(form, entries, struct, tensors, [x.data_ptr() for x in tensors])


def _of_tokens(entries: int, keys: Tensor, values: Tensor, alive: list[Tensor]) -> abi.Segment:
    return abi.Segment(entries=entries, keys=abi.span(keys, alive), values=abi.span(values, alive))


def _of_blocks(
    entries: int, keys: Mapping[str, Tensor], values: Mapping[str, Tensor], form: Form, alive: list[Tensor]
) -> abi.Segment:
    if isinstance(form.packing, Transform):
        return coders.of_blocks(entries, keys, values, alive)
    return abi.Segment(
        entries=entries,
        keys=abi.span(keys["codes"], alive),
        values=abi.span(values["codes"], alive),
        key_scales=abi.span(keys["scales"], alive),
        value_scales=abi.span(values["scales"], alive),
    )
