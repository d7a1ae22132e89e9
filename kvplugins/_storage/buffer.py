"""Memory that is written once, from front to back. Its tensors are `[rows, heads, capacity, ...]`."""

import os
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._policy import Placement
from . import transfer
from .entries import Entries, count_of
from .room import spare_for

_process = object()  # stands for this process; asking the system for its id at each step would cost more


def _note_fork() -> None:
    global _process
    _process = object()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@dataclass(frozen=True, kw_only=True)
class Home:
    """Where the entries of a layer live."""

    device: torch.device
    """Where the layer computes."""
    placement: Placement | None
    layer_index: int
    tokens_per_entry: int = 1

    def spare_for(self, entries: int) -> int:
        return spare_for(entries, self.tokens_per_entry, self.layer_index)


class Buffer:
    """An allocation of `capacity` entries for each named tensor. No entry below `filled` is ever written again."""

    is_uneven = False

    def __init__(self, tensors: Entries) -> None:
        """Hold `tensors` as they are, with no room."""
        self.tensors = tensors
        self.rows = next(iter(tensors.values())).shape[0]
        self.capacity = self.filled = count_of(tensors)
        self._in_graph = any(x.requires_grad for x in tensors.values())
        self.is_lent = False
        """Whether a caller has the tensors themselves, and may do anything to them. No fork shares those."""
        self.placement: Placement | None = None
        self.link: transfer.Link | None = None
        """What copies the entries, if they do not lie on the device where the layer computes."""
        self.is_shared = False
        """Whether a fork or a checkpoint may read it too."""
        self._writable: Entries = {}
        """The memory of `tensors` under other version counters, so that autograd does not mind a write to the room."""
        self._slots: Entries = {}
        """`_writable` as `[capacity, rows, heads, 1, ...]`, if each step writes it: indexing is faster than narrow."""
        self._process = _process

    @classmethod
    def allocate(cls, like: Entries, rows: int, capacity: int, home: Home) -> Self:
        """An empty buffer for entries of the dtypes and the sizes of `like`."""
        with torch.inference_mode(False):  # so that it can be written both in and out of inference mode
            allocations = {name: _allocate(x, rows, capacity, home) for name, x in like.items()}
            buffer = cls({name: tensor for name, (tensor, _) in allocations.items()})
            buffer._writable = {name: tensor.data for name, tensor in buffer.tensors.items()}
            if home.tokens_per_entry == 1 and home.placement is None:
                buffer._slots = {name: x.unsqueeze(3).movedim(2, 0) for name, x in buffer._writable.items()}
        buffer.filled = 0
        buffer.placement = home.placement
        buffer.link = next((link for _, link in allocations.values() if link), None)
        return buffer

    @property
    def room(self) -> int:
        """Entries that can still be written. A forked process has none, since a mapped file is its parent's too."""
        return self.capacity - self.filled if self._process is _process else 0

    @property
    def in_graph(self) -> bool:
        """Whether autograd tracks the tensors."""
        if self.is_lent:  # the caller may have changed that
            return any(x.requires_grad for x in self.tensors.values())
        return self._in_graph

    @property
    def on_disk(self) -> bool:
        return self.placement is not None and self.placement.on_disk

    def view(self, start: int, length: int) -> Entries:
        if self._slots and start + length <= self.capacity:
            return {name: _narrowed(x, start, length) for name, x in self.tensors.items()}
        if self.is_lent:
            if any(x.shape[2] != self.capacity or len(x) != self.rows for x in self.tensors.values()):
                raise KVPluginsError(
                    "A layer's keys or values were resized in place, as by setting their .data. Call cache.reset(), "
                    "and assign layer.keys and layer.values instead."
                )
            if length == self.capacity:  # the very tensors, so that hooks on them and their gradients count
                return dict(self.tensors)
        return {name: x.narrow(2, start, length) for name, x in self.tensors.items()}

    def write(self, entries: Entries, count: int) -> None:
        """Copy `count` entries into the room."""
        fills_one_slot = count == 1 and self._slots
        for name, source in entries.items():
            if fills_one_slot:
                target = self._slots[name][self.filled]
            else:
                target = self._writable[name].narrow(2, self.filled, count)
            if source.requires_grad:
                source = source.detach()
            if self.link and source.device == self.link.device:
                self.link.write(target, source)
            else:
                target.copy_(source)
        self.filled += count


def _narrowed(x: Tensor, start: int, length: int) -> Tensor:
    """`x.narrow(2, start, length)` in less time, for a tensor that begins its storage and needs no gradient."""
    rows, heads, _, *inner = x.shape
    strides = x.stride()
    return x.as_strided((rows, heads, length, *inner), strides, start * strides[2])


def _allocate(like: Tensor, rows: int, capacity: int, home: Home) -> tuple[Tensor, transfer.Link | None]:
    heads, inner = like.shape[1], like.shape[3:]
    shape = (rows, heads, capacity, *inner)
    if home.placement is None or 0 in shape:
        return torch.empty(shape, dtype=like.dtype, device=home.device), None
    tensor = home.placement.allocate(shape, like.dtype, home.device)
    link = transfer.link_between(tensor.device, home.device)
    if link:  # entries outermost: any run of them is one stretch of memory, which can be copied asynchronously
        tensor = tensor.view(capacity, rows, heads, *inner).movedim(0, 2)
    return tensor, link
