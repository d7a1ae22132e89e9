"""Describes a call's stored tokens to the Triton kernel, as lists of integers.

A *run* is a segment, the joined blocks or the tail. It is described by the fields below, and then by a *span* for each
of its tensors: an address, and the strides in bytes from row to row, head to head and entry to entry. The tensors are:

    exact tokens         keys, values
    packed blocks        key codes, value codes, key scales, value scales
    transformed blocks   key header, value header, the keys' "runs" of positions, and each head's key and value codes

The joined blocks and the tail travel as arguments of the launch, so a CUDA graph can hold them. Segments are in a
table on the device, `[fields, segments]`, which is uploaded once for a list of segments.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

import kvplugins

from .layout import Form, checked_entries
from .transform import Transform

BEGIN = 0
"""The tokens before the run, among the sealed or among the exact ones."""
TOKENS = 1
ROWS = 2
"""Where in the table the stored row of each row of the batch is listed, or 0."""
STARTS = 3
"""The address of `Segment.starts`, or 0."""
STORED = 4
"""The entries that the tensors have."""
SPANS = 5
SPAN_LENGTH = 4
VECTOR_BYTES = 16
NO_SPAN = (0,) * SPAN_LENGTH


def span(x: Tensor, alive: list[Tensor]) -> tuple[int, int, int, int]:
    """The span of `[rows, heads, entries, ...]`. If the kernel cannot read it where it lies, `alive` gets a copy.

    The kernel takes each entry to be dense, and as well aligned as it would be in a tensor of its own.
    """
    shape, strides, size, address = x.shape, x.stride(), x.element_size(), x.data_ptr()
    row, head, entry = strides[0] * size, strides[1] * size, strides[2] * size
    numbers, is_dense = 1, True
    for axis in range(len(shape) - 1, 2, -1):
        is_dense &= strides[axis] == numbers or shape[axis] == 1
        numbers *= shape[axis]
    if is_dense and not (address | row | head | entry) % gcd(numbers * size, VECTOR_BYTES):
        return address, row, head, entry
    alive.append(copy := x.clone(memory_format=torch.contiguous_format))
    entry = numbers * size
    return copy.data_ptr(), shape[1] * shape[2] * entry, shape[2] * entry, entry


def of_tokens(begin: int, keys: Tensor, values: Tensor, alive: list[Tensor]) -> tuple[int, ...]:
    tokens = keys.shape[2]
    return begin, tokens, 0, 0, tokens, *span(keys, alive), *span(values, alive)


def of_blocks(
    begin: int, keys: Mapping[str, Tensor], values: Mapping[str, Tensor], form: Form, alive: list[Tensor]
) -> tuple[int, ...]:
    assert form.packing is not None
    if isinstance(form.packing, Transform):
        tensors = [keys["header"], values["header"], keys["runs" if form.packing.keys.turning else "header"]]
        tensors += [side[f"codes@{head}"] for head in range(form.heads) for side in (keys, values)]
    else:
        tensors = [keys["codes"], values["codes"], keys["scales"], values["scales"]]
    blocks = tensors[0].shape[2]
    spans = [field for x in tensors for field in span(x, alive)]
    return begin, blocks * form.packing.group_size, 0, 0, blocks, *spans


def length_of_blocks(code_heads: int) -> int:
    """The number of fields that `of_blocks` gives. `code_heads` is 0 for packed blocks."""
    return SPANS + SPAN_LENGTH * (3 + 2 * code_heads if code_heads else 4)


@dataclass(slots=True, kw_only=True)
class Table:
    """Segments that were checked and uploaded. It must not refer to them, or `_known` would never let go of either."""

    segments: list["ref[kvplugins.Segment]"]
    form: Form
    stream: int
    """Only work on this stream is sure to come after the upload, and before the memory is used again."""
    address: int
    sealed: int
    """How many of the segments are sealed."""
    sealed_tokens: int
    exact_tokens: int
    alive: list[Tensor]


# Threads need no lock: at worst two upload the same table, and each holds its own until its launch is queued.
_known: WeakKeyDictionary[kvplugins.Segment, Table] = WeakKeyDictionary()


def table_of(segments: Sequence[kvplugins.Segment], form: Form, device: torch.device, stream: int) -> Table:
    """The table on the device. It is kept with the last segment: forks that share that nearly always share the rest."""
    table = _known.get(segments[-1])
    if table is None or table.stream != stream or table.form != form or table.segments != [*map(ref, segments)]:
        table = _known[segments[-1]] = _uploaded(segments, form, device, stream)
    return table


def _uploaded(segments: Sequence[kvplugins.Segment], form: Form, device: torch.device, stream: int) -> Table:
    sealed = sum(segment.sealed for segment in segments)
    if any(segment.sealed for segment in segments[sealed:]):
        raise kvplugins.KVPluginsError("The attention kernel got a sealed segment after an exact one.")
    if len({segment.keys["runs"].shape[3:] for segment in segments if "runs" in segment.keys}) > 1:
        raise kvplugins.KVPluginsError("The attention kernel got segments with different numbers of runs in a block.")
    alive: list[Tensor] = []
    runs: list[list[int]] = []
    tokens = {True: 0, False: 0}
    for segment in segments:
        runs.append(_of_segment(tokens[segment.sealed], segment, form, device, alive))
        tokens[segment.sealed] += runs[-1][TOKENS]

    fields = max(map(len, runs))
    rows: list[int] = []
    for run, segment in zip(runs, segments):
        run += [0] * (fields - len(run))
        if segment.rows is not None:
            run[ROWS] = fields * len(runs) + len(rows)
            rows += segment.rows
    numbers = [number for field in zip(*runs) for number in field] + rows
    # From pinned memory the copy does not wait, and torch keeps that memory until the copy is done.
    on_host = torch.tensor(numbers, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    alive.append(on_device := on_host.to(device, non_blocking=True))
    return Table(
        segments=[*map(ref, segments)],
        form=form,
        stream=stream,
        address=on_device.data_ptr(),
        sealed=sealed,
        sealed_tokens=tokens[True],
        exact_tokens=tokens[False],
        alive=alive,
    )


def _of_segment(
    begin: int, segment: kvplugins.Segment, form: Form, device: torch.device, alive: list[Tensor]
) -> list[int]:
    entries = checked_entries(segment, form)
    check_device(device, *segment.keys.values(), *segment.values.values())
    if segment.sealed:
        run = [*of_blocks(begin, segment.keys, segment.values, form, alive)]
    else:
        run = [*of_tokens(begin, segment.keys["tokens"], segment.values["tokens"], alive)]
    if segment.starts is not None:
        alive.append(starts := segment.starts.to(device, non_blocking=True).contiguous())
        run[STARTS], run[TOKENS] = starts.data_ptr(), entries * (run[TOKENS] // run[STORED])
        for head_stride in range(SPANS + 2, len(run), SPAN_LENGTH):
            run[head_stride] = 0  # all heads lie in the one that is stored
    return run


def check_device(device: torch.device, *tensors: Tensor | None) -> None:
    """The kernel gets bare addresses, so nothing after this would notice one of another device."""
    for x in tensors:
        if x is not None and x.device != device:
            raise kvplugins.KVPluginsError(f"The attention kernel got a query on {device} and a tensor on {x.device}.")
