"""Where each token lies in buffers of a fixed size. It follows from two counts, so a graph can compute it.

A layer that has `seen` tokens keeps those before the position `sealed` in blocks, and the others exact, in its tail.
Both are rings. With blocks of 2 tokens, a window of 7 and 9 tokens seen, of which 6 are sealed:

    blocks   [. .] [. 3] [4 5] [. .]     a block that begins at position p is in slot p // 2 % 4
    scratch  [. .]                       what a graph encodes when no block is due
    tail     [8 . 6 7]                   position p is in slot p % 4

Attention does not mind the order of its columns, so nothing ever moves: the mask is put in this order instead.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._policy import Codec, Window
from .counter import Count

STEP = 8
"""The most new tokens that the rings have spare room for. Longer updates read the layer before they write to it."""


@dataclass(frozen=True, kw_only=True)
class Rings:
    max_length: int
    window: Window
    """`Window()` if the layer ends before it would slide."""
    room: int
    """The most tokens held."""
    tail_slots: int
    block_slots: int = 0
    """Without the scratch. 0 if nothing is ever sealed."""
    block_tokens: int = 1
    residual: int = 0

    @classmethod
    def of(cls, max_length: int, window: Window, codec: Codec | None) -> "Rings":
        if window.held is not None and window.held < max_length:
            slides = True
            room = window.held
        else:
            slides = False
            room = max_length
            window = Window()
        if codec is None or codec.residual is None or room < codec.residual + codec.block_tokens:
            tail_slots = room + STEP if slides else room
            return cls(max_length=max_length, window=window, room=room, tail_slots=tail_slots)
        size, residual = codec.block_tokens, codec.residual
        if slides:  # a step must not seal over a block that its own attention still reads
            block_slots = (room - residual + STEP - 1) // size + 2
        else:
            block_slots = (room - residual) // size
        return cls(
            max_length=max_length,
            window=window,
            room=room,
            tail_slots=residual + size - 1 + STEP,
            block_slots=block_slots,
            block_tokens=size,
            residual=residual,
        )

    @property
    def slides(self) -> bool:
        return self.window.size is not None

    @property
    def is_flat(self) -> bool:
        """Whether each token lies exact in the column of its position, as the model's mask has it."""
        return not (self.slides or self.block_slots)

    @property
    def block_columns(self) -> int:
        """The stored columns before the tail's."""
        return (self.block_slots + 1) * self.block_tokens if self.block_slots else 0

    def columns_for(self, count: int) -> int:
        """How many columns the model's mask has, in an update of `count` tokens."""
        return self.room + count if self.slides else self.room

    def slots_of_blocks(self, first_positions: Tensor) -> Tensor:
        """The slots of the blocks that begin at these positions."""
        return first_positions // self.block_tokens % self.block_slots


@dataclass(frozen=True)
class Span:
    """The tokens at the positions from `start` up to `end`, of which those before `sealed` are in blocks."""

    rings: Rings
    device: torch.device
    start: Count
    sealed: Count
    end: Count

    def columns_of(self, positions: Tensor) -> Tensor:
        """The stored column of each of these positions."""
        rings = self.rings
        in_tail = rings.block_columns + positions % rings.tail_slots
        if not rings.block_slots:
            return in_tail
        within_block = (positions - self.sealed) % rings.block_tokens
        in_blocks = rings.slots_of_blocks(positions - within_block) * rings.block_tokens + within_block
        return torch.where(positions < self.sealed, in_blocks, in_tail)

    def positions(self) -> Tensor:
        """The position in each stored column, or -1 if it has none of these tokens."""
        rings = self.rings
        last = self.end - 1
        positions = last - (last - self._range(rings.tail_slots)) % rings.tail_slots  # the latest to reach each slot
        if rings.block_slots:
            size = rings.block_tokens
            slots = self._range(rings.block_slots + 1)
            ages = (self.sealed // size - 1 - slots) % rings.block_slots  # 0 for the block that was sealed last
            is_in_ring = slots < rings.block_slots  # the other is the scratch
            firsts = torch.where(is_in_ring, self.sealed - (ages + 1) * size, -size)
            in_blocks = firsts.unsqueeze(1) + self._range(size)
            in_tail = torch.where(positions >= self.sealed, positions, -1)
            positions = torch.cat([in_blocks.flatten(), in_tail])
        return torch.where(positions >= self.start, positions, -1)

    def filled(self) -> tuple[Count, Count]:
        """How many slots of the blocks, and of the tail, have ever been reached."""
        blocks = self.sealed // self.rings.block_tokens
        return _at_most(blocks, self.rings.block_slots), _at_most(self.end, self.rings.tail_slots)

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)


def _at_most(count: Count, most: int) -> Count:
    return count.clamp_max(most) if isinstance(count, Tensor) else min(count, most)
