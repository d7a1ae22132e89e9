"""The position of each column of a layer, where a score or a selection has chosen each head's tokens."""

from typing import NamedTuple

import torch
from torch import Tensor


class Chosen(NamedTuple):
    listed: Tensor
    """`[batch, heads, columns]`: those of the tokens that were chosen."""
    latest: range = range(0)
    """Those of the tokens that have come since, in all heads. With a range, a step need not copy `listed`."""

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
