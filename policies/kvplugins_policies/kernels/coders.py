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
    described = _known.get(transform)
    if described is None:
        described = _known.setdefault(transform, _describe(transform))  # of two threads, both use the first's
    return ctypes.addressof(described.struct)


def _describe(transform: Transform) -> _Described:
    tensors: list[Tensor] = []

    def address(x: Tensor) -> int:
        tensors.append(x.contiguous())
        return tensors[-1].data_ptr()

    def describe_coder(coder: Coder, basis: Tensor) -> abi.Coder:
        head_bytes = torch.tensor(coder.head_bytes, device="cpu")
        return abi.Coder(basis=address(basis), mean=address(coder.mean), bytes=address(head_bytes))

    keys, values = transform.keys, transform.values
    channels = _turning_first(keys)
    key_basis = keys.basis[..., channels] if keys.turning else keys.basis
    struct = abi.Transform(
        keys=describe_coder(keys, key_basis),
        values=describe_coder(values, values.basis),
        most_bytes=max(keys.head_bytes + values.head_bytes),
        channels=address(channels),
    )
    if keys.turning:
        struct.pairs = len(keys.turning.rates)
        struct.fast_pairs = keys.turning.fast_pairs
        struct.rates = address(keys.turning.rates)
        struct.within_block = address(keys.turning.within_block)
    return _Described(struct, tensors)


def _turning_first(keys: Coder) -> Tensor:
    """The order in which the kernel takes the keys' channels: the pairs that turn, and then the others."""
    paired = keys.turning.channels.flatten().tolist() if keys.turning else []
    others = sorted(set(range(keys.basis.shape[2])) - set(paired))
    return torch.tensor([*paired, *others], device="cpu")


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
        segment.runs = abi.span(keys["runs"], alive)
        segment.run_count = keys["runs"].shape[3]
    return segment
