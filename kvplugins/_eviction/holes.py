"""Lines up heads that keep different numbers of entries. Where one has fewer than another, it gets holes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """What the columns of a layer become. Both tensors are `[batch, heads, new columns]`."""

    sources: Tensor
    """The old column of each. A hole repeats its head's first."""
    is_filled: Tensor
    """False for a hole."""

    def of_tokens(self, block_tokens: int, tail: range) -> "Layout":
        """Given that of blocks, the layout of their tokens and of the columns `tail`, which all stay."""
        device = self.sources.device
        in_blocks = (self.sources.unsqueeze(3) * block_tokens + torch.arange(block_tokens, device=device)).flatten(2)
        in_tail = torch.arange(tail.start, tail.stop, device=device).expand(*self.sources.shape[:2], -1)
        is_filled = self.is_filled.repeat_interleave(block_tokens, 2)
        return Layout(
            torch.cat([in_blocks, in_tail], 2), torch.nn.functional.pad(is_filled, (0, len(tail)), value=True)
        )


def right_aligned(stays: Tensor) -> Layout:
    """The entries that a boolean `[batch, heads, entries]` marks, in order, with the holes on the left."""
    counts = stays.sum(2, keepdim=True)
    from_end = torch.arange(int(counts.max()), 0, -1, device=stays.device)
    return counted_from_the_end(stays, from_end, from_end <= counts)


def counted_from_the_end(stays: Tensor, from_end: Tensor, is_filled: Tensor) -> Layout:
    """`from_end` names each new column's entry: 1 is the last that stays, 2 the one before, and so on."""
    order = stays.to(torch.uint8).argsort(dim=2, stable=True)  # those that stay come last
    from_end = from_end.where(is_filled, stays.sum(2, keepdim=True).clamp_min(1))
    return Layout(order.gather(2, stays.shape[2] - from_end), is_filled)
