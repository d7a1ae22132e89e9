"""Lets a layer go back although its rings write over old tokens, as speculative decoding needs.

A recording has the buffers as they were when it began, and the updates since. A crop restores the first, and repeats as
many of the second as stay.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .blocks import Marks
from .buffers import Buffers
from .counter import Count
from .memory import assigned


class _Update(NamedTuple):
    keys: Tensor
    values: Tensor
    marks: Marks

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "_Update":
        return _Update(change(self.keys), change(self.values), self.marks.mapped(change))

    def first(self, count: int) -> "_Update":
        return _Update(self.keys[:, :, :count], self.values[:, :, :count], self.marks.mapped(lambda x: x[:, :count]))


class Recording:
    def __init__(self, buffers: Buffers) -> None:
        self._seen = buffers.seen.peek()
        self._tail = {name: x.clone() for name, x in buffers.tail.items()}
        self._sealed: Count = 0
        self._by_row: dict[str, Tensor] = {}
        self._blocks: list[Tensor] = []
        if blocks := buffers.blocks:
            self._sealed = blocks.sealed.peek()
            self._by_row = {name: x.clone() for name, x in blocks.by_row.items()}
            if buffers.rings.slides:  # without a window, no block is ever written over
                self._blocks = [x.clone() for x in blocks.tensors]
        self._updates: list[_Update] = []

    @property
    def tokens(self) -> int:
        return sum(update.keys.shape[2] for update in self._updates)

    def tensors(self) -> list[Tensor]:
        found = [*self._tail.values(), *self._by_row.values(), *self._blocks]
        for update in self._updates:
            found += [update.keys, update.values]
            found += [x for x in update.marks if x is not None]
        return found

    def note(self, keys: Tensor, values: Tensor, marks: Marks) -> None:
        self._updates.append(_Update(keys, values, marks).mapped(lambda x: x.clone()))

    def select(self, rows: Tensor) -> None:
        self._tail = {name: x.index_select(0, rows) for name, x in self._tail.items()}
        self._by_row = {name: x.index_select(0, rows) for name, x in self._by_row.items()}
        self._blocks = [x.index_select(0, rows) for x in self._blocks]
        self._updates = [update.mapped(lambda x: x.index_select(0, rows)) for update in self._updates]

    def replay(self, buffers: Buffers, tokens: int) -> None:
        """Make `buffers` as if only the first `tokens` of the recording had come."""
        seen, sealed = int(self._seen), int(self._sealed)
        if blocks := buffers.blocks:
            if self._blocks:
                blocks.tensors = [assigned(held, x) for held, x in zip(blocks.tensors, self._blocks)]
                blocks.sealed.set(sealed)
            else:
                blocks.go_back(seen, sealed, buffers.tail)
            blocks.by_row = {name: assigned(blocks.by_row[name], x) for name, x in self._by_row.items()}
        buffers.tail = {name: assigned(buffers.tail[name], x) for name, x in self._tail.items()}
        buffers.seen.set(seen)
        for update in self._updates:
            count = min(update.keys.shape[2], tokens)
            if count:
                buffers.append(*update.first(count))
                tokens -= count
