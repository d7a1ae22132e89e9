"""Lengths that a graph can advance, and that the host knows without waiting for the device.

Each is a tensor on the device. The host *notes* what it last wrote there, beside the tensor's version. The note holds
until a graph writes the tensor. Notes lie outside the counters, so that a graph does not depend on them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .memory import zeros

Count = Any
"""An int, or in a graph an int64 scalar on the device. The same arithmetic serves both."""


class _Note(NamedTuple):
    """What a tensor held at one version. A compiled graph that changes the tensor raises its version."""

    version: int
    value: int


_CAPTURED = _Note(version=-1, value=0)  # a CUDA graph may change the tensor at any time, unseen
_notes = WeakIdKeyDictionary()


def is_traced(like: Tensor) -> bool:
    """Whether this call is being recorded as a graph, which must not depend on today's lengths."""
    return torch.compiler.is_compiling() or (like.is_cuda and torch.cuda.is_current_stream_capturing())


def at_least(count: Count, least: Count) -> Count:
    """`max`, with no branch, for ints and tensors in any mix."""
    return count + (least - count) * (least > count)


class Counter:
    def __init__(self, like: Tensor) -> None:
        self.tensor = zeros(like, (), torch.int64)
        self._note(0)

    def get(self) -> Count:
        """An int outside a graph. That waits for the device only if a graph has changed the count."""
        if is_traced(self.tensor):
            return self.tensor.clone()
        value = self._known()
        if value is None:
            value = int(self.tensor)
            self._note(value)
        return value

    def peek(self) -> Count:
        """An int if that needs no waiting, and otherwise a tensor."""
        if is_traced(self.tensor) or not (self.tensor.is_cpu or self._known() is not None):
            return self.tensor.clone()
        return self.get()

    def get_like(self, other: Count) -> Count:
        """A tensor if `other` is one."""
        return self.tensor.clone() if isinstance(other, Tensor) else self.get()

    def set(self, value: Count) -> None:
        if isinstance(value, Tensor):
            self.tensor.copy_(value)
            if not torch.compiler.is_compiling() and is_traced(value):
                _notes[self.tensor] = _CAPTURED
        elif torch.compiler.is_compiling() or value != self._known():
            self.tensor.fill_(value)
            self._note(value)

    def _known(self) -> int | None:
        note = _notes.get(self.tensor)
        if note is None or note is _CAPTURED or note.version != self.tensor._version:
            return None
        return note.value

    def _note(self, value: int) -> None:
        if torch.compiler.is_compiling() or self.tensor.is_inference():  # a graph made it, and it has no version
            return
        if _notes.get(self.tensor) is not _CAPTURED:
            _notes[self.tensor] = _Note(self.tensor._version, value)
