"""How `calibrated` turns keys by their positions, as the model's rotary embedding does.

It encodes keys with that rotation undone, since only then do they vary along the same directions at every position.

An angle is a 32-bit *phase*, in which a whole turn overflows. So every kernel finds the same one, where a float32
product would lose digits as positions grow.

Channels turn in pairs. *Slow* pairs turn by less than half a radian from the middle of a block to its ends. If a
block's positions are consecutive, the slow pairs of all its keys are turned by the middle position, and the little
rotation that is left is encoded with them. That costs almost nothing, and a kernel can turn the query instead of
rebuilding these channels.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

import kvplugins

BLOCK = 128
TURN = 2**32
_SLOW = 1 / BLOCK  # radians per position


@dataclass(frozen=True, eq=False)
class Turning:
    channels: Tensor
    """int64 `[pairs, 2]`: those that turn together, the fastest first."""
    rates: Tensor
    """int32 `[pairs]`: the phase that each position adds."""
    fast_pairs: int
    """An even number, or all."""

    def turned(self, x: Tensor, positions: Tensor, slow_positions: Tensor) -> Tensor:
        """`[..., dim, tokens]`, turned on by `[..., tokens]`. The slow pairs have positions of their own."""
        turned = x.clone(memory_format=torch.contiguous_format)
        fast, slow = slice(self.fast_pairs), slice(self.fast_pairs, None)
        for pairs, own_positions in ((fast, positions), (slow, slow_positions)):
            cos, sin = _cos_and_sin(self.rates[pairs], own_positions)
            firsts, seconds = self.channels[pairs].unbind(1)
            first, second = turned.index_select(-2, firsts), turned.index_select(-2, seconds)
            turned.index_copy_(-2, firsts, (first * cos).addcmul_(second, sin, value=-1))
            turned.index_copy_(-2, seconds, second.mul_(cos).addcmul_(first, sin))
        return turned

    @cached_property
    def within_block(self) -> Tensor:
        """`[fast pairs, 2, 128]`: the cosines and sines of the positions 0 to 127, and zeros up to an even number."""
        angles = _cos_and_sin(self.rates[: self.fast_pairs], torch.arange(BLOCK, device=self.rates.device))
        return torch.nn.functional.pad(torch.stack(angles, 1), (0, 0, 0, 0, 0, self.fast_pairs % 2))

    @cached_property
    def by_channel(self) -> Tensor:
        """int32 `[4, channels up to the last that turns]`, for a kernel that turns each channel by itself.

        Its rows are the other channel of the pair; the sign of that one's term, or 0 for a channel that does not turn;
        the rate; and whether the pair is fast.
        """
        pairs = self.channels.tolist()
        columns = [(0, 0, 0, 0)] * (max(map(max, pairs)) + 1)
        for rank, ((first, second), rate) in enumerate(zip(pairs, self.rates.tolist())):
            is_fast = int(rank < self.fast_pairs)
            columns[first] = (second, -1, rate, is_fast)
            columns[second] = (first, 1, rate, is_fast)
        return torch.tensor(list(zip(*columns)), dtype=torch.int32, device=self.rates.device)


def _cos_and_sin(rates: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each `[..., pairs, tokens]`."""
    phases = positions.to(torch.int32).unsqueeze(-2) * rates.unsqueeze(1)
    angles = phases.float().mul_(2 * math.pi / TURN)
    return angles.cos(), angles.sin_()


@lru_cache(maxsize=64)
def turning_of(rotation: kvplugins.Rotation | None, device: torch.device) -> Turning | None:
    """None if nothing is known to turn. The rotation's scale stays in the keys."""
    if rotation is None or not rotation.frequencies:
        return None
    frequencies = rotation.frequencies
    pairs = len(frequencies)
    order = sorted(range(pairs), key=lambda pair: -abs(frequencies[pair]))
    if rotation.interleaved:
        channels = [(2 * pair, 2 * pair + 1) for pair in order]
    else:
        channels = [(pair, pairs + pair) for pair in order]
    rates = [round(frequencies[pair] / (2 * math.pi) * TURN) % TURN for pair in order]
    fast = sum(abs(frequency) > _SLOW for frequency in frequencies)
    with torch.inference_mode(False):
        return Turning(
            channels=torch.tensor(channels, device=device) + rotation.start,
            rates=torch.tensor(rates, device=device).to(torch.int32),
            fast_pairs=min(fast + fast % 2, pairs),
        )
