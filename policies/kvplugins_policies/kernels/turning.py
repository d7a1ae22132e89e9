"""Rotary positions in whole numbers, so that every kernel turns a key by the same angle, at any position.

An angle is a 32-bit phase, in which a whole turn overflows. A float32 product would lose digits as positions grow.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

import kvplugins

_TURN = 2**32


@dataclass(frozen=True, eq=False)
class Turning:
    channels: Tensor
    """int64 `[pairs, 2]`: those that turn together."""
    rates: Tensor
    """int64 `[pairs]`: the phase that each position adds."""

    def cos_and_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each `[..., pairs, tokens]`, for `[..., tokens]`."""
        phases = (positions.unsqueeze(-2) * self.rates.unsqueeze(1)).to(torch.int32)
        angles = phases.float() * (2 * math.pi / _TURN)
        return angles.cos(), angles.sin()

    def turned(self, x: Tensor, positions: Tensor) -> Tensor:
        """`[..., dim, tokens]`, turned on by so many positions."""
        cos, sin = self.cos_and_sin(positions)
        turned = x.clone(memory_format=torch.contiguous_format)
        firsts, seconds = self.channels.unbind(1)
        first, second = turned.index_select(-2, firsts), turned.index_select(-2, seconds)
        turned.index_copy_(-2, firsts, first * cos - second * sin)
        return turned.index_copy_(-2, seconds, second * cos + first * sin)

    @cached_property
    def within_block(self) -> Tensor:
        """`[pairs, 2, 128]`: the cosines and sines of the positions 0 to 127."""
        return torch.stack(self.cos_and_sin(torch.arange(128, device=self.rates.device)), 1)


@lru_cache(maxsize=64)
def turning_of(rotation: kvplugins.Rotation, device: torch.device) -> Turning:
    """It leaves the rotation's scale in the keys."""
    channels = torch.arange(2 * len(rotation.frequencies), device=device) + rotation.start
    channels = channels.view(-1, 2) if rotation.interleaved else channels.view(2, -1).T.contiguous()
    rates = [round(frequency / (2 * math.pi) * _TURN) % _TURN for frequency in rotation.frequencies]
    return Turning(channels, torch.tensor(rates, dtype=torch.int64, device=device))
