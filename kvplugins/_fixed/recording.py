"""What lets rings go back: their state when a recording began, and the updates since then."""

from dataclasses import dataclass

from torch import Tensor

from .blocks import Marks
from .buffers import Buffers
from .memory import assigned


@dataclass
class _Update:
    keys: Tensor
    values: Tensor
    real: Tensor | None
    position_ids: Tensor | None


class Recording:
    def __init__(self, buffers: Buffers) -> None:
        blocks = buffers.blocks
        self._seen, self._sealed = buffers.seen.peek(), blocks.sealed.peek() if blocks else 0
        self._tail = {name: x.clone() for name, x in buffers.tail.items()}
        self._by_row = {name: x.clone() for name, x in blocks.by_row.items()} if blocks else {}
        # Without a window, no block is ever written over.
        self._blocks = [x.clone() for x in blocks.tensors] if blocks and buffers.rings.slides else []
        self._updates: list[_Update] = []

    @property
    def tokens(self) -> int:
        return sum(update.keys.shape[2] for update in self._updates)

    def tensors(self) -> list[Tensor]:
        fed = [x for update in self._updates for x in vars(update).values() if x is not None]
        return [*self._tail.values(), *self._by_row.values(), *self._blocks, *fed]

    def note(self, keys: Tensor, values: Tensor, marks: Marks) -> None:
        real, position_ids = (None if x is None else x.clone() for x in marks)
        self._updates.append(_Update(keys.clone(), values.clone(), real, position_ids))

    def select(self, rows: Tensor) -> None:
        self._tail = {name: x.index_select(0, rows) for name, x in self._tail.items()}
        self._by_row = {name: x.index_select(0, rows) for name, x in self._by_row.items()}
        self._blocks = [x.index_select(0, rows) for x in self._blocks]
        for update in self._updates:
            vars(update).update({name: x.index_select(0, rows) for name, x in vars(update).items() if x is not None})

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
            if count := min(update.keys.shape[2], tokens):
                marks = Marks(*(None if x is None else x[:, :count] for x in (update.real, update.position_ids)))
                buffers.append(update.keys[:, :, :count], update.values[:, :, :count], marks)
                tokens -= count
