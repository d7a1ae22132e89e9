"""Copies between a buffer that is placed elsewhere and the device that its layer computes on.

All tensors are `[rows, heads, entries, ...]`. The buffer has its entries outermost in memory, so any run of them is one
stretch. Both sides of a copy are given that layout: between any others, torch goes through a temporary tensor in
pageable memory, and the host waits.
"""

import threading
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Fetch = Callable[[], Tensor]
"""Gives the fetched tensor, ready for the computation that calls it."""


class Link:
    """Plain copies, which torch orders itself. They work between any two devices."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def write(self, target: Tensor, source: Tensor) -> None:
        """Copy `source`, which is on the device, into the buffer."""
        _as_stored(target).copy_(_as_stored(source).contiguous())

    def fetch(self, source: Tensor) -> Fetch:
        """Bring a part of the buffer to the device. A copy that makes the host wait is put off until it is needed."""
        return partial(self._copied, source)

    def drain(self) -> None:
        """Wait until the host may read all that was written."""

    def _copied(self, source: Tensor) -> Tensor:
        return _as_stored(source).to(self.device, copy=True).movedim(0, 2)


class StreamLink(Link):
    """Between one buffer in host memory and a CUDA device. With pinned memory, the host never waits for a copy.

    A write runs on the computation's stream, so its source may be changed or freed at once. A fetch runs beside the
    computation, on a stream of the calling thread. Forks read the buffer from any thread, so an event orders the two.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._written: torch.cuda.Event | None = None
        """Follows all writes so far."""

    def write(self, target: Tensor, source: Tensor) -> None:
        compute = torch.cuda.current_stream(self.device)
        if self._written is not None:  # the last write may have been on another stream
            compute.wait_event(self._written)
        _as_stored(target).copy_(_as_stored(source).contiguous(), non_blocking=target.is_pinned())
        self._written = compute.record_event()

    def fetch(self, source: Tensor) -> Fetch:
        # Nothing would keep pageable memory, such as a mapped file, alive until an asynchronous copy has read it.
        if not source.is_pinned():
            return super().fetch(source)
        return _Prefetch(source, self.device, self._written).claim

    def drain(self) -> None:
        if self._written is not None:
            self._written.synchronize()


class _Prefetch:
    """A copy to the device, under way on a side stream.

    Its target is allocated on the computation's stream, which can reuse the memory as soon as the layer drops it.
    Memory of the side stream would be free only once the device got there, and the host runs many layers ahead.
    """

    _is_unclaimed = False

    def __init__(self, source: Tensor, device: torch.device, written: torch.cuda.Event | None) -> None:
        self._device = device
        self._owner = torch.cuda.current_stream(device)
        self._side = _side_streams.of(device)
        source = _as_stored(source)
        with torch.inference_mode(False):  # a later call may use it, in any mode
            self._target = torch.empty(source.shape, dtype=source.dtype, device=device)
        self._side.wait_stream(self._owner)  # earlier work may still use the target's memory
        if written is not None:
            self._side.wait_event(written)
        self._is_unclaimed = True
        with torch.cuda.stream(self._side):
            self._target.copy_(source, non_blocking=True)
        self._arrived = self._side.record_event()

    def claim(self) -> Tensor:
        compute = torch.cuda.current_stream(self._device)
        compute.wait_event(self._arrived)
        if compute != self._owner:
            self._target.record_stream(compute)
        self._is_unclaimed = False
        return self._target.movedim(0, 2)

    def __del__(self) -> None:
        if self._is_unclaimed:  # nobody has waited for the copy, so the allocator must
            self._target.record_stream(self._side)


class _SideStreams(threading.local):
    """Each thread has its own, so that its fetches do not queue behind another's."""

    def __init__(self) -> None:
        self._by_device: dict[torch.device, torch.cuda.Stream] = {}

    def of(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._by_device:
            self._by_device[device] = torch.cuda.Stream(device)
        return self._by_device[device]


_side_streams = _SideStreams()


def _as_stored(x: Tensor) -> Tensor:
    """A view with the axes in the order of the buffer's memory: `[entries, rows, heads, ...]`."""
    return x.movedim(2, 0)


def link_between(storage: torch.device, compute: torch.device) -> Link | None:
    """A new link for a buffer on one device that serves computation on another. MPS has no second stream."""
    if storage == compute:
        return None
    if storage.type == "cpu" and compute.type == "cuda":
        return StreamLink(compute)
    return Link(compute)
