"""Copies between an accelerator and host memory, on a side stream and ordered by events."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


class Link:
    """The side stream of one device.

    Writes and fetches share the stream, so a fetch always sees the writes before it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.Stream(device)

    def _compute(self) -> Any:
        return torch.accelerator.current_stream(self.device)

    def write(self, target: Tensor, source: Tensor) -> None:
        """Start copying `source` to the host, once the computation that makes it is done."""
        self._stream.wait_event(self._compute().record_event())
        with self._stream:
            target.copy_(source, non_blocking=True)
        source.record_stream(self._stream)

    def fetch(self, source: Tensor) -> tuple[Tensor, Any]:
        """Start copying `source` to the device. Pass the result to `claim` before using it."""
        with self._stream:
            return source.to(self.device, non_blocking=True, copy=True), self._stream.record_event()

    def claim(self, fetched: tuple[Tensor, Any]) -> Tensor:
        """Make the computation wait for a fetch."""
        tensor, arrived = fetched
        self._compute().wait_event(arrived)
        tensor.record_stream(self._compute())
        return tensor

    def drain(self) -> None:
        """Wait until the host may touch its memory."""
        self._stream.synchronize()


_shared_link = cache(Link)


def link_between(storage: torch.device, compute: torch.device) -> Link | None:
    """The link that storage on one device needs to serve computation on another."""
    return None if storage == compute else _shared_link(compute)
