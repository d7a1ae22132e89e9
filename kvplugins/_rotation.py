"""How a layer turns its keys and queries by their positions."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Rotation:
    """Rotary position embedding, as it shows in the keys that a layer caches. `Rotation()` turns nothing.

    Pair `i` of channels turns by `position * frequencies[i]`. The methods take `x` as `[..., tokens, dim]`, and
    positions that broadcast to `[..., tokens]`.
    """

    frequencies: tuple[float, ...] = ()
    """Radians per position."""
    scale: float = 1.0
    """Multiplies the channels that turn."""
    start: int = 0
    """The first channel that turns. `2 * len(frequencies)` do."""
    interleaved: bool = False
    """Whether a pair is two neighbours. Otherwise it has one channel in each half of those that turn."""

    def apply(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate as the model does."""
        return self._turned(x, positions, self.scale)

    def undo(self, x: Tensor, positions: Tensor) -> Tensor:
        """Invert `apply`."""
        return self._turned(x, -positions, 1 / self.scale)

    def shift(self, x: Tensor, distance: Tensor) -> Tensor:
        """Move what is already rotated to a position that is so much later."""
        return self._turned(x, distance, 1.0)

    def _turned(self, x: Tensor, positions: Tensor, scale: float) -> Tensor:
        if not self.frequencies:
            return x
        end = self.start + 2 * len(self.frequencies)
        angles = positions.to(x.device, torch.float32).unsqueeze(-1) * _as_tensor(self.frequencies, x.device)
        cos, sin = angles.cos() * scale, angles.sin() * scale
        pair_axis = -1 if self.interleaved else -2
        pairs = x[..., self.start : end].unflatten(-1, (-1, 2) if self.interleaved else (2, -1))
        first, second = pairs.unbind(pair_axis)
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_axis)
        turned = turned.flatten(-2).to(x.dtype)
        if turned.shape[-1] == x.shape[-1]:
            return turned
        x = x.expand(*turned.shape[:-1], -1)
        return torch.cat([x[..., : self.start], turned, x[..., end:]], -1)


@lru_cache(maxsize=64)
def _as_tensor(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(frequencies, dtype=torch.float32, device=device)
