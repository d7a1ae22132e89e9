"""The positions of a layer's columns, where each head has tokens of its own."""

from typing import NamedTuple

import torch
from torch import Tensor


class Chosen(NamedTuple):
    """The latest columns are a plain range, so that a step need not copy the others' positions."""

    listed: Tensor
    """`[batch, heads, columns]`."""
    latest: range = range(0)

    def extended(self, seen: int, count: int) -> "Chosen":
        """With `count` new tokens that follow `seen` earlier ones."""
        return Chosen(self.listed, range(seen - len(self.latest), seen + count))

    def positions(self) -> Tensor:
        """`[batch, heads, all columns]`."""
        listed, latest = self
        if not latest:
            return listed
        later = torch.arange(latest.start, latest.stop, dtype=listed.dtype, device=listed.device)
        return torch.cat([listed, later.expand(*listed.shape[:2], -1)], 2)
