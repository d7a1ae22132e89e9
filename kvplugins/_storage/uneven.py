"""Storage for heads that hold different numbers of entries, in which holes take no memory.

    from outside   head 0: [1 4 5 6]   head 1: [2 2 2 6], of which the first two are holes
    stored         [1 4 5 6 2 6]       ends: 4 and 6     starts: 0 and 2     firsts: 0 and 4

A *slot* is an index into what is stored.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .buffer import Buffer, Home
from .entries import Entries, count_of, head_of, picked


class UnevenBuffer(Buffer):
    """The heads of a row lie end to end in one stored head, `[rows, 1, entries of all heads, ...]`.

    From outside it is `[rows, heads, capacity, ...]` as any buffer, with each head's entries on the right. The holes
    on their left repeat the head's first entry, so that a codec can decode them. A tensor that one head has to itself
    keeps that head's last entries, as many as any row has.
    """

    is_uneven = True
    _ends: Tensor
    """`[rows, heads]`: the slot that follows each head's last."""
    owners: dict[str, int]
    """The tensors that are one head's alone, with that head."""

    @classmethod
    def without_holes(cls, entries: Entries, holes: Tensor, home: Home) -> "UnevenBuffer":
        """Hold a copy of `entries`, but for the first `holes` of each row and head."""
        width = count_of(entries)
        device = next(iter(entries.values())).device
        ends = (width - holes.to(device)).clamp(1, width).cumsum(1)
        # The row, head and column that each slot takes. A row that is shorter than another repeats its last entry.
        total = int(ends.max())
        slots = torch.arange(total, device=device).repeat(len(ends), 1).minimum(ends[:, -1:] - 1)
        heads = torch.searchsorted(ends, slots, right=True)
        columns = slots + width - ends.gather(1, heads)
        rows = torch.arange(len(ends), device=device).unsqueeze(1)

        owners: dict[str, int] = {}
        tensors: Entries = {}
        link = None
        for name, x in entries.items():
            owner = head_of(name, x)
            if owner is None:
                kept = picked(x, rows, heads, columns).unsqueeze(1)
            else:
                owners[name] = owner
                holes_in_all_rows = min(int(holes[:, owner].min()), width - 1)
                kept = x[:, :, holes_in_all_rows:]
            single = Buffer.allocate({name: kept}, len(ends), kept.shape[2], home)  # the tensors differ in length
            single.write({name: kept}, kept.shape[2])
            tensors[name] = single.tensors[name]
            if single.link:
                link = single.link

        buffer = cls(tensors)
        buffer.owners = owners
        buffer.placement = home.placement
        buffer.link = link
        buffer.capacity = buffer.filled = width
        buffer._ends = ends.to(next(iter(buffer.tensors.values())).device)
        return buffer

    @property
    def starts(self) -> Tensor:
        """`[rows, heads]`: the slot that each head's column 0 would have, if its holes were stored."""
        return self._ends - self.capacity

    @property
    def _firsts(self) -> Tensor:
        """`[rows, heads]`: the slot of each head's first entry."""
        return torch.nn.functional.pad(self._ends[:, :-1], (1, 0))

    def view(self, start: int, length: int) -> Entries:
        """These columns, with their holes. Unlike another buffer's, they are copies."""
        if self.link:
            self.link.drain()
        device = self._ends.device
        columns = torch.arange(start, start + length, device=device)
        slots = (self.starts.unsqueeze(2) + columns).maximum(self._firsts.unsqueeze(2))
        rows = torch.arange(self.rows, device=device).view(-1, 1, 1)
        outermost = 2 if self.link else 0  # as in any buffer that is copied to a device
        found = {}
        for name, x in self.tensors.items():
            index = slots
            if name in self.owners:
                head = self.owners[name]
                index = (slots - self._ends.unsqueeze(2))[:, head : head + 1] + x.shape[2]
            by_row, index = rows.movedim(outermost, 0), index.movedim(outermost, 0)
            found[name] = picked(x, by_row, torch.zeros_like(by_row), index).movedim(0, outermost)
        return found

    def excerpt(self, rows: Sequence[int], start: int, length: int, home: Home) -> "UnevenBuffer":
        """A new buffer with some rows and columns."""
        entries = {name: x[list(rows)] for name, x in self.view(start, length).items()}
        holes = self._firsts - self.starts - start
        return self.without_holes(entries, holes[list(rows)], home)
