"""Each row's first real tokens, which are kept aside, exact, and replace their columns when a layer is read.

They serve a codec's `exact_first` and a window's sinks. Under left padding they lie at other positions in each row.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._policy import Codec, Retention, Window
from .._rotation import Rotation
from .coding import sealing
from .entries import KEYS, Entries, count_of, take, with_axes_of
from .padding import Padding


def first_count(codec: Codec | None, retention: Window | Retention) -> int:
    """How many of each row's first real tokens are kept aside."""
    sealer = sealing(codec)
    exact_first = sealer.exact_first if sealer else 0
    sinks = retention.sinks if isinstance(retention, Window) else 0
    return max(exact_first, sinks)


@dataclass(frozen=True, kw_only=True)
class FirstTokens:
    count: int
    positions: Tensor
    """`[batch or 1, 1, count]`: where they are in the sequence, or will be."""
    end: int
    """No first token, and no padding, lies at this position or later."""
    tokens: Entries | None = None
    """`[batch, heads, count, dim]`. Those that have not come yet are zeros. None before the first update."""

    @classmethod
    def under(cls, padding: Padding, count: int, device: torch.device, tokens: Entries | None) -> "FirstTokens":
        """Where the first `count` real tokens of each row lie under this padding."""
        positions = padding.first_positions(count, device)
        return cls(count=count, positions=positions, end=padding.end + count, tokens=tokens)

    def after_update(self, tokens: Entries, seen: int) -> "FirstTokens":
        """Having copied the first tokens that are among the new `tokens`, which follow `seen` earlier ones."""
        if seen:
            return self.with_tokens(tokens, self.positions - seen)
        has_padding = self.end > self.count
        if has_padding or count_of(tokens) < self.count:
            return self.with_tokens(tokens, self.positions)
        leftmost = {name: x[:, :, : self.count] for name, x in tokens.items()}
        copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in leftmost.items()}
        return replace(self, tokens=copies)

    def with_tokens(self, tokens: Entries, columns: Tensor) -> "FirstTokens":
        """Having copied each first token from its column of `tokens`. One whose column is out of range stays."""
        nearest = columns.clamp(0, count_of(tokens) - 1)
        is_elsewhere = (nearest != columns).unsqueeze(-1)
        noted = {}
        for name, x in tokens.items():
            picked = take(x, nearest)
            if self.tokens:
                noted[name] = torch.where(is_elsewhere, self.tokens[name], picked)
            else:
                noted[name] = picked.masked_fill(is_elsewhere, 0)
        return replace(self, tokens=noted)

    def moved_to(self, positions: Tensor, rotation: Rotation) -> "FirstTokens":
        """With keys as the model would have rotated them at these positions."""
        assert self.tokens is not None
        keys = rotation.shift(self.tokens[KEYS], positions - self.positions)
        return replace(self, tokens=self.tokens | {KEYS: keys})


def columns_among(first: FirstTokens, positions: Tensor) -> Tensor:
    """`[batch, heads, count]`: where the first tokens are among columns of these `positions`, or -1."""
    matches = positions.unsqueeze(2) == first.positions.unsqueeze(3)
    return torch.where(matches.any(3), matches.to(torch.uint8).argmax(3), -1)


def overlaid(runs: list[Tensor], first: Tensor, columns: Tensor) -> Tensor:
    """Join `runs` along their tokens, and put each of `first` in its column, if that is in range."""
    # Those that are out of range go to one spare column. To leave them out, the host would have to wait for the device.
    joined = torch.cat([*runs, first[:, :, :1]], 2)
    spare = joined.shape[2] - 1
    columns = torch.where(columns < 0, spare, columns.clamp_max(spare))
    return joined.scatter_(2, with_axes_of(columns, first).expand_as(first), first)[:, :, :spare]
