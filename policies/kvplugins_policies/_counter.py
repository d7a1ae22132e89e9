"""A count of tokens that a compiled graph can advance.

It has to be a tensor, or the graph would be compiled anew for each length. But reading a tensor waits for its device,
so the value is noted on the host too. `kvplugins.FixedKV` counts its tokens in the same way.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._tensors import mark_static, zeros


class _Note(NamedTuple):
    """What a tensor held at one version. A compiled graph that changes the tensor raises its version."""

    version: int
    value: int


# By tensor, and outside the counter: a copy of a cache has a tensor with other versions, and must start without a note.
_notes = WeakIdKeyDictionary()


class Counter:
    """It is 0, and stays so, until `start` has given it a device."""

    def __init__(self) -> None:
        self._tensor: Tensor | None = None
        self._was_captured = False
        """Whether a CUDA graph holds the tensor. Replaying one raises no version, so no note can be trusted then."""

    def start(self, like: Tensor) -> None:
        """Begin to count on the device of `like`, unless the count is there already."""
        if self._tensor is None or self._tensor.device != like.device:
            self._tensor = mark_static(zeros(like.new_empty(0, dtype=torch.long), ()))
            _note(self._tensor, 0)

    def add(self, tokens: int) -> None:
        if self._tensor is None:
            return
        before = None if self._is_traced(self._tensor) else self._noted(self._tensor)
        self._tensor.add_(tokens)
        if before is not None:
            _note(self._tensor, before + tokens)

    def get(self) -> Any:
        """A tensor inside a graph, and an int outside."""
        if self._tensor is None:
            return 0
        if self._is_traced(self._tensor):
            return self._tensor.clone()
        value = self._noted(self._tensor)
        if value is None:
            value = int(self._tensor)
            _note(self._tensor, value)
        return value

    def _is_traced(self, tensor: Tensor) -> bool:
        """Whether this call is being recorded as a graph. If that is a CUDA graph, the counter remembers it."""
        if torch.compiler.is_compiling():
            return True
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            self._was_captured = True
            return True
        return False

    def _noted(self, tensor: Tensor) -> int | None:
        """The value, unless a graph may have changed it since the last note."""
        note = _notes.get(tensor)
        if self._was_captured or note is None or note.version != tensor._version:
            return None
        return note.value


def _note(tensor: Tensor, value: int) -> None:
    if torch.compiler.is_compiling() or tensor.is_inference():  # an inference tensor has no version
        return
    _notes[tensor] = _Note(tensor._version, value)
