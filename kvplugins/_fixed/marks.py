"""The padding and the position ids of a fixed-shape cache's tokens, in tables that a graph can read and write.

A forward pass gets them once, and `cache.update` never does. So the cache notes them here, and marks each layer.
"""

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .counter import Count
from .memory import assigned, zeros
from .part import FixedKV


class MarkTables:
    """Each is `[batch, max_length]` once anything has been said, and then stays at its address."""

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._real: Tensor | None = None
        """0 for padding. They are integers, since inductor's code for the CPU does not compile on booleans here."""
        self._skews: Tensor | None = None
        """Each token's id less its position."""

    def note_mask(self, mask: Tensor | None, end: Count | None = None) -> None:
        """`mask` is `[batch, any length]`. What it says from the position `end` on does not count."""
        if mask is None or not mask.shape[1]:
            self.forget_from(0)
            return
        width = mask.shape[1]
        columns = torch.arange(self._max_length, device=mask.device)
        is_said = columns < width
        if end is not None:
            is_said = is_said & (columns < end)
        real = (mask != 0).long().index_select(1, columns.clamp_max(width - 1))
        self._real = _in_table(self._real, torch.where(is_said, real, 1))

    def note_position_ids(self, position_ids: Tensor, seen: Count) -> None:
        """`[batch, tokens]`, of those that follow `seen`. Later tokens go on counting."""
        count, device = position_ids.shape[1], position_ids.device
        skews = position_ids.long() - seen - torch.arange(count, device=device)
        columns = (torch.arange(self._max_length, device=device) - seen).clamp(0, count - 1)
        self._skews = _in_table(self._skews, skews.index_select(1, columns))

    def mark(self, part: FixedKV, rows: int, count: int) -> None:
        """Tell the part about the `count` tokens of its coming update."""
        if self._real is not None:
            if len(self._real) == rows:
                part.mark_padding(self._real.index_select(1, self._positions(part, count, self._real)) != 0)
            elif torch.compiler.is_compiling() or self._real.all():
                self._real = None  # of an earlier batch
            else:
                raise KVPluginsError(f"The attention mask has {len(self._real)} rows, but the keys have {rows}.")
        if self._skews is not None and len(self._skews) == rows:
            positions = self._positions(part, count, self._skews)
            part._mark_position_ids(self._skews.index_select(1, positions) + positions)

    def _positions(self, part: FixedKV, count: int, table: Tensor) -> Tensor:
        seen = part.seen
        if isinstance(seen, Tensor):
            seen = seen.to(table.device)
        return (torch.arange(count, device=table.device) + seen).clamp_max(self._max_length - 1)

    def forget_from(self, position: int) -> None:
        if self._real is not None:
            self._real[:, position:] = 1
        if self._skews is not None and not position:
            self._skews.zero_()

    def select(self, rows: Tensor, among: int) -> None:
        """Keep these rows of a batch of `among`. A table of another size is of an earlier batch."""
        if self._real is not None and len(self._real) == among:
            self._real = assigned(self._real, self._real.index_select(0, rows.to(self._real.device)))
        if self._skews is not None and len(self._skews) == among:
            self._skews = assigned(self._skews, self._skews.index_select(0, rows.to(self._skews.device)))


def _in_table(table: Tensor | None, new: Tensor) -> Tensor:
    """The numbers of `new`, at the address of `table` if there is one on their device."""
    if table is None or table.device != new.device:
        table = zeros(new, new.shape)
    return assigned(table, new)
