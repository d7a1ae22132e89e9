"""Storage for heads that hold different numbers of entries."""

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
    """`[rows, heads]`: the stored entry that follows each head's last."""
    owners: dict[str, int]
    """The tensors that are one head's alone, with that head."""

    @classmethod
    def without_holes(cls, entries: Entries, holes: Tensor, home: Home) -> "UnevenBuffer":
        """Hold a copy of `entries`, but for the first `holes` of each row and head."""
        width, device = count_of(entries), next(iter(entries.values())).device
        ends = (width - holes.to(device)).clamp(1, width).cumsum(1)
        total = int(ends.max())
        slots = torch.arange(total, device=device).repeat(len(ends), 1).minimum(ends[:, -1:] - 1)
        heads = torch.searchsorted(ends, slots, right=True)
        columns = slots + width - ends.gather(1, heads)
        rows = torch.arange(len(ends), device=device).unsqueeze(1)
        owners = {name: head for name, x in entries.items() if (head := head_of(name, x)) is not None}
        tensors, link = {}, None
        for name, x in entries.items():
            if name in owners:
                kept = x[:, :, min(int(holes[:, owners[name]].min()), width - 1) :]
            else:
                kept = picked(x, rows, heads, columns).unsqueeze(1)
            single = Buffer.allocate({name: kept}, len(ends), kept.shape[2], home)
            single.write({name: kept}, kept.shape[2])
            tensors[name], link = single.tensors[name], single.link or link

        buffer = cls(tensors)
        buffer.owners, buffer.placement, buffer.link = owners, home.placement, link
        buffer.capacity = buffer.filled = width
        buffer._ends = ends.to(next(iter(buffer.tensors.values())).device)
        return buffer

    @property
    def starts(self) -> Tensor:
        """`[rows, heads]`: the stored entry of each head's first column, if it had no holes."""
        return self._ends - self.capacity

    @property
    def _firsts(self) -> Tensor:
        return torch.nn.functional.pad(self._ends[:, :-1], (1, 0))

    def view(self, start: int, length: int) -> Entries:
        """Copies."""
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
            if (head := self.owners.get(name)) is not None:
                index = (slots - self._ends.unsqueeze(2))[:, head : head + 1] + x.shape[2]
            by_row, index = rows.movedim(outermost, 0), index.movedim(outermost, 0)
            found[name] = picked(x, by_row, torch.zeros_like(by_row), index).movedim(0, outermost)
        return found

    def excerpt(self, rows: Sequence[int], start: int, length: int, home: Home) -> "UnevenBuffer":
        """A new buffer with some rows and columns."""
        entries = {name: x[list(rows)] for name, x in self.view(start, length).items()}
        return self.without_holes(entries, (self._firsts - self.starts - start)[list(rows)], home)
