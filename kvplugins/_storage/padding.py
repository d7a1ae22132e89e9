"""Which positions of each row are padding."""

import torch
from torch import Tensor


class Padding:
    """It never changes, so forks and snapshots share it."""

    def __init__(self, real: Tensor | None = None) -> None:
        self.real = real
        """Boolean `[batch, positions]`, up to the last update that had padding. Later positions are real."""

    @property
    def end(self) -> int:
        """No position from here on is padding."""
        return 0 if self.real is None else self.real.shape[1]

    def before(self, position: int, rows: int) -> list[int]:
        """How many of each row's tokens before `position` are padding."""
        if self.real is None:
            return [0] * rows
        return (~self.real[:, :position]).sum(1).tolist()

    def extended(self, seen: int, real: Tensor) -> "Padding":
        """With the marks of new tokens that follow `seen` earlier ones."""
        earlier = [] if self.real is None else [self.real]
        unmarked = real.new_ones(real.shape[0], seen - self.end)
        return Padding(torch.cat([*earlier, unmarked, real], 1))

    def cropped(self, seen: int) -> "Padding":
        if self.real is None or seen >= self.end:
            return self
        return Padding(self.real[:, :seen].clone())

    def selected(self, rows: Tensor) -> "Padding":
        if self.real is None:
            return self
        return Padding(self.real.index_select(0, rows.to(self.real.device)))

    def first_positions(self, count: int, device: torch.device) -> Tensor:
        """`[batch or 1, 1, count]`: where each row's first real tokens are, or will be."""
        if self.real is None:
            return torch.arange(count, device=device).view(1, 1, -1)
        totals = torch.nn.functional.pad(self.real, (0, count), value=True).cumsum(1)
        ordinals = torch.arange(1, count + 1, device=device).expand(len(totals), -1).contiguous()
        return torch.searchsorted(totals, ordinals).unsqueeze(1)

    def between(self, start: int, end: int) -> Tensor:
        """Boolean `[batch, 1, end - start]`: whether these positions are real. There must be padding."""
        assert self.real is not None
        real = self.real[:, None, start:end]
        missing = end - start - real.shape[2]
        return torch.nn.functional.pad(real, (0, missing), value=True) if missing else real

    def ranks(self, positions: Tensor) -> Tensor:
        """For each of `positions`, `[batch or 1, heads or 1, tokens]`, its index among the real tokens of its row.

        Padding gets -1, and so does a hole, whose position is -1.
        """
        if self.real is None:
            return positions
        real = torch.nn.functional.pad(self.real, (0, 1), value=True)
        table = torch.where(real, real.cumsum(1) - 1, -1)
        positions = positions.expand(len(real), -1, -1)
        inside = positions.clamp(0, self.end)  # past the table's end, ranks go on counting
        ranks = table.gather(1, inside.flatten(1)).view(inside.shape) + (positions - inside)
        return ranks.masked_fill_(positions < 0, -1)
