"""A tensor that grows at one end and shrinks at both, at amortized constant cost."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._policy import Placement
from . import transfer

_SPARE_TOKENS = 32


def capacity_for(entries: int, tokens_per_entry: int, layer_index: int) -> int:
    """Room for `entries` and a few percent more. It differs by layer, so that layers do not all grow in one step."""
    least = min(entries, max(_SPARE_TOKENS // tokens_per_entry, 1))
    return entries + max(least, entries * (32 + layer_index % 32) // 1024)


class Buffer:
    """Entries along axis 2 of `[batch, heads, entries, ...]`.

    Appending, dropping from the front and trimming never overwrite an entry, so earlier views stay valid.
    """

    def __init__(
        self, like: Tensor, layer_index: int, placement: Placement | None = None, tokens_per_entry: int = 1
    ) -> None:
        self._placement = placement
        self._sizing = tokens_per_entry, layer_index
        self.device = like.device
        self._data = like.new_empty((*like.shape[:2], 0, *like.shape[3:]))
        # An alias with its own version counter: autograd need not mind writes past the views that it has saved.
        self._writable: Tensor | None = None
        self._start = self._capacity = self.length = 0
        self._link: transfer.Link | None = None
        self._fetched: tuple[Tensor, Any] | None = None

    @property
    def nbytes(self) -> int:
        return self._data.untyped_storage().nbytes()

    @property
    def on_disk(self) -> bool:
        return self._placement is not None and self._placement.on_disk and self._writable is not None

    def view(self) -> Tensor:
        """The entries where they lie."""
        if self._link:
            self._link.drain()
        return self._data.narrow(2, self._start, self.length)

    def prefetch(self) -> None:
        """Start bringing the entries to the layer's device."""
        if self._link and self._fetched is None:
            self._fetched = self._link.fetch(self._data.narrow(2, self._start, self.length))

    def read(self) -> Tensor:
        """The entries on the layer's device."""
        if self._link is None:
            return self._data.narrow(2, self._start, self.length)
        fetched, self._fetched = self._fetched, None
        return self._link.claim(fetched or self._link.fetch(self._data.narrow(2, self._start, self.length)))

    def reserve(self, entries: int) -> None:
        """Make room to append `entries`."""
        if self._start + self.length + entries > self._capacity or self._writable is None:
            self._move(self.view(), capacity_for(self.length + entries, *self._sizing))

    def append(self, entries: Tensor) -> None:
        if (entries.requires_grad or self._data.requires_grad) and torch.is_grad_enabled():
            self._hold_in_graph(torch.cat([self.read(), entries], 2))
        else:
            self.reserve(entries.shape[2])
            self._write(entries)

    def extend(self, entries: Tensor) -> Tensor:
        """Append, and return all entries on the layer's device. Only the new ones travel back from it."""
        if self._link:
            joined = torch.cat([self.read(), entries], 2)
            self.append(entries)
            return joined
        self.append(entries)
        return self.read()

    def drop(self, front: int = 0, back: int = 0) -> None:
        self._start += front
        self.length -= front + back
        self._fetched = None

    def trim(self) -> None:
        """Give back room if much is unused."""
        capacity = capacity_for(self.length, *self._sizing)
        if self._capacity <= 2 * capacity - self.length:
            return
        if self._data.requires_grad and torch.is_grad_enabled():
            self._hold_in_graph(self.read().clone())
            return
        with suppress(KVPluginsError):  # a full disk only postpones it
            self._move(self.view(), capacity)

    def replace(self, entries: Tensor) -> None:
        """Hold `entries` instead. They are written in place if they fit, which needs no new room on a disk."""
        if self._writable is None or entries.shape[0] != self._data.shape[0] or entries.shape[2] > self._capacity:
            self._move(entries, capacity_for(entries.shape[2], *self._sizing))
        else:
            self._start = self.length = 0
            self._write(entries)

    def select(self, rows: Tensor) -> None:
        entries = self.view()
        self.replace(entries.index_select(0, rows.to(entries.device)))

    def _hold_in_graph(self, entries: Tensor) -> None:
        self._data, self._writable, self._link, self._fetched = entries, None, None, None
        self._start = 0
        self._capacity = self.length = entries.shape[2]

    def _write(self, entries: Tensor) -> None:
        assert self._writable is not None
        count = entries.shape[2]
        target = self._writable.narrow(2, self._start + self.length, count)
        if entries.requires_grad:
            entries = entries.detach()
        if self._link and entries.device == self.device:
            self._link.write(target, entries)
        else:
            target.copy_(entries)
        self.length += count
        self._fetched = None

    def _move(self, entries: Tensor, capacity: int) -> None:
        shape = (*entries.shape[:2], capacity, *entries.shape[3:])
        with torch.inference_mode(False):  # so that it can be written both in and out of inference mode
            if self._placement is None or 0 in shape:
                data, link = torch.empty(shape, dtype=entries.dtype, device=self.device), None
            else:
                data = self._placement.allocate(shape, entries.dtype, self.device)
                if link := transfer.link_between(data.device, self.device):
                    # Entries outermost: any run of them is one stretch of memory, which can be copied asynchronously.
                    data = data.view(capacity, *shape[:2], *shape[3:]).movedim(0, 2)
            self._data, self._writable, self._link = data, data.data, link
        self._start, self.length, self._capacity = 0, 0, capacity
        self._write(entries)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Buffer":
        twin = object.__new__(Buffer)
        vars(twin).update(vars(self))
        twin._move(self.view(), self._capacity)
        return twin
