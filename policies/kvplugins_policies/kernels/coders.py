"""Describes the tables and the blocks of `calibrated` to the C kernel."""

import ctypes
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from . import abi
from .transform import Coder, Transform


class _Described(NamedTuple):
    struct: abi.Transform
    tensors: list[Tensor]
    """What it points into."""


_known: WeakKeyDictionary[Transform, _Described] = WeakKeyDictionary()


def address_of(transform: Transform) -> int:
    """Of its `struct transform`, which lives as long as it does."""
    return ctypes.addressof((_known.get(transform) or _known.setdefault(transform, _described(transform))).struct)


def _described(transform: Transform) -> _Described:
    tensors: list[Tensor] = []

    def held(x: Tensor) -> int:
        tensors.append(x.contiguous())
        return tensors[-1].data_ptr()

    def coder(of: Coder, basis: Tensor) -> abi.Coder:
        return abi.Coder(held(basis), held(of.mean), held(torch.tensor(of.head_bytes, device="cpu")))

    keys, values, turning = transform.keys, transform.values, transform.keys.turning
    paired = turning.channels.flatten().tolist() if turning else []
    channels = torch.tensor([*paired, *sorted(set(range(keys.basis.shape[2])) - set(paired))], device="cpu")
    struct = abi.Transform(
        keys=coder(keys, keys.basis[..., channels] if turning else keys.basis),
        values=coder(values, values.basis),
        most_bytes=max(keys.head_bytes + values.head_bytes),
        channels=held(channels),
    )
    if turning:
        struct.pairs, struct.fast_pairs = len(turning.rates), turning.fast_pairs
        struct.rates, struct.within_block = held(turning.rates), held(turning.within_block)
    return _Described(struct, tensors)


def of_blocks(
    entries: int, keys: Mapping[str, Tensor], values: Mapping[str, Tensor], alive: list[Tensor]
) -> abi.Segment:
    heads = range(keys["header"].shape[1])
    segment = abi.Segment(
        entries=entries,
        keys=b"".join(abi.span(keys[f"codes@{head}"], alive) for head in heads),
        values=b"".join(abi.span(values[f"codes@{head}"], alive) for head in heads),
        key_scales=abi.span(keys["header"], alive),
        value_scales=abi.span(values["header"], alive),
    )
    if "runs" in keys:
        segment.runs, segment.run_count = abi.span(keys["runs"], alive), keys["runs"].shape[3]
    return segment
