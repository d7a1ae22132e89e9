"""How a layer turns its keys and queries by their positions (RoPE), for policies that undo or change that."""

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
    """The first of the `2 * len(frequencies)` channels that turn."""
    interleaved: bool = False
    """Whether a pair is two neighbours. Otherwise it has one channel in each half of those that turn."""

    def apply(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate as the model does."""
        return self._turned(x, positions, self.scale)

    def undo(self, x: Tensor, positions: Tensor) -> Tensor:
        """Invert `apply`."""
        return self._turned(x, -positions, 1 / self.scale)

    def shift(self, x: Tensor, distance: Tensor) -> Tensor:
        """Move `x`, which is already rotated, `distance` positions later."""
        return self._turned(x, distance, 1.0)

    def _turned(self, x: Tensor, positions: Tensor, scale: float) -> Tensor:
        if not self.frequencies:
            return x
        end = self.start + 2 * len(self.frequencies)
        angles = positions.to(x.device, torch.float32).unsqueeze(-1) * _as_tensor(self.frequencies, x.device)
        cos, sin = angles.cos() * scale, angles.sin() * scale
        if self.interleaved:
            pair_axis = -1
            pairs = x[..., self.start : end].unflatten(-1, (-1, 2))
        else:
            pair_axis = -2
            pairs = x[..., self.start : end].unflatten(-1, (2, -1))
        first, second = pairs.unbind(pair_axis)
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_axis)
        turned = turned.flatten(-2).to(x.dtype)
        if turned.shape[-1] == x.shape[-1]:
            return turned
        x = x.expand(*turned.shape[:-1], -1)  # the positions may have broadcast it
        return torch.cat([x[..., : self.start], turned, x[..., end:]], -1)


@lru_cache(maxsize=64)
def _as_tensor(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it is cached, and a later call may need gradients
        return torch.tensor(frequencies, dtype=torch.float32, device=device)
