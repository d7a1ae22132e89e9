"""The blocks of `calibrated`: their layout, which all kernels share, and their decoding in plain torch.

A block has 128 tokens. A token is its coordinates times its head's basis; a key is then turned to its position.

    codes@<head>   uint8 [bytes, 128]   each coordinate's level, from -1 to 1; see `trellis`
    header         int16 [dim + 2]      a coordinate's width in 3 bits, its scale in 6, its mean in 6 and a sign;
                                        then two bfloat16 numbers, `share` and `top`
    runs           int32 [8 or 128]     keys that turn: from token `run % 128` on, a position is `token + run // 128`.
                                        Runs that are not needed repeat the last.

    coordinate = share * the calibration's mean + top * (mean + scale * level)

A coordinate's *width* is the number of bits in its code. Its scale and mean are stored as *notches*: notch `n` stands
for 2**(-n / 4). For a mean, the lowest notch stands for 0. A *run* is a stretch of tokens with consecutive positions.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

import kvplugins

from . import trellis
from .turning import BLOCK, Turning

MAX_WIDTH = 7
RUNS = 8
"""In a block, unless a score has chosen its tokens. Then each may need its own."""
NOTCHES_PER_OCTAVE = 4
LOWEST_NOTCH = 63
# Where a coordinate's fields begin in its int16. The width comes first. `MAX_WIDTH` and `LOWEST_NOTCH` are their masks.
_SCALE_BIT = 3
_MEAN_BIT = 9
_SIGN_BIT = 15
_NUMBERS_AT_ONCE_ON_CPU = 1 << 19
_NUMBERS_AT_ONCE = 1 << 24


@dataclass(frozen=True, eq=False, kw_only=True)
class Coder:
    """What the blocks of a layer's keys, or of its values, are relative to."""

    basis: Tensor
    """float32 `[heads, dim, dim]`: a row for each coordinate."""
    mean: Tensor
    """float32 `[heads, dim]`, in coordinates."""
    head_bytes: tuple[int, ...]
    turning: Turning | None

    @cached_property
    def analysis(self) -> Tensor:
        """`[heads, dim, dim]`: this times a token, as a column, gives its coordinates."""
        return torch.linalg.inv(self.basis.cpu().double()).mT.float().contiguous().to(self.basis.device)

    @cached_property
    def head_bits(self) -> Tensor:
        """int64 `[heads]`, on the device: the bits of a token's codes."""
        return torch.tensor([8 * count for count in self.head_bytes], device=self.basis.device)

    def check_blocks(self, heads: int, dim: int, tokens: int) -> None:
        """Raise unless a kernel may read the tables for blocks of these sizes."""
        if (heads, dim, tokens) != (*self.mean.shape, BLOCK) or len(self.head_bytes) != heads:
            raise kvplugins.KVPluginsError(
                f"This calibration cannot encode blocks of {tokens} tokens with {heads} heads of {dim}."
            )


@dataclass(frozen=True, eq=False)
class Transform:
    """How `calibrated` has packed a layer's blocks. It takes the place of `kivi`'s `Packing`."""

    keys: Coder
    values: Coder

    group_size = BLOCK


def header_length(dim: int) -> int:
    return dim + 2


def magnitude_of(notches: Tensor) -> Tensor:
    return torch.exp2(notches / -NOTCHES_PER_OCTAVE)


def mean_of(notches: Tensor, is_negative: Tensor) -> Tensor:
    magnitudes = magnitude_of(notches).masked_fill(notches == LOWEST_NOTCH, 0)
    return torch.where(is_negative, -magnitudes, magnitudes)


def header_of(
    widths: Tensor, scale_notches: Tensor, mean_notches: Tensor, is_negative: Tensor, share: Tensor, top: Tensor
) -> Tensor:
    fields = widths | (scale_notches.long() << _SCALE_BIT)
    fields = fields | (mean_notches.long() << _MEAN_BIT) | (is_negative.long() << _SIGN_BIT)
    return torch.cat([fields.to(torch.int16), share.view(torch.int16), top.view(torch.int16)], -1)


def positions_of(runs: Tensor) -> tuple[Tensor, Tensor]:
    """For `[..., runs]`, the int64 `[..., 128]` that fast pairs turn by, and those of slow pairs. See `turning`."""
    runs = runs.long()
    first_tokens, offsets = (runs % BLOCK).contiguous(), runs // BLOCK
    tokens = torch.arange(BLOCK, device=runs.device)
    own_run = torch.searchsorted(first_tokens, tokens.expand(*runs.shape[:-1], -1).contiguous(), right=True) - 1
    positions = tokens + offsets.gather(-1, own_run.clamp_min(0))
    is_one_run = runs[..., :1] == runs[..., -1:]
    return positions, torch.where(is_one_run, positions[..., BLOCK // 2, None], positions)


def decode(parts: Mapping[str, Tensor], coder: Coder, dtype: torch.dtype) -> Tensor:
    """float32 `[batch, heads, blocks, 128, dim]`, finite in `dtype` if the tokens were."""
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return torch.cat(list(decoded_tiles(parts, coder)), 2).clamp_(-largest, largest)


def decoded_tiles(parts: Mapping[str, Tensor], coder: Coder) -> Iterator[Tensor]:
    """The same, some blocks at a time, since decoding takes several times the memory of its result."""
    rows, heads, blocks = parts["header"].shape[:3]
    at_once = _NUMBERS_AT_ONCE_ON_CPU if parts["header"].is_cpu else _NUMBERS_AT_ONCE
    step = max(at_once // (rows * heads * BLOCK * coder.basis.shape[1]), 1)
    for start in range(0, max(blocks, 1), step):
        yield _decoded({name: x[:, :, start : start + step] for name, x in parts.items()}, coder)


def _decoded(parts: Mapping[str, Tensor], coder: Coder) -> Tensor:
    fields = parts["header"][..., :-2].long()
    share, top = parts["header"][..., -2:].view(torch.bfloat16).float().split(1, -1)
    scales = top * magnitude_of((fields >> _SCALE_BIT) & LOWEST_NOTCH)
    means = share * coder.mean.unsqueeze(1) + top * mean_of((fields >> _MEAN_BIT) & LOWEST_NOTCH, fields < 0)
    most_bytes = max(coder.head_bytes)
    codes = [pad(parts[f"codes@{head}"], (0, 0, 0, most_bytes - count)) for head, count in enumerate(coder.head_bytes)]
    with torch.autocast(fields.device.type, enabled=False):
        levels = trellis.levels(torch.cat(codes, 1), fields & MAX_WIDTH)
        channels = coder.basis.mT.unsqueeze(1) @ levels.mul_(scales.unsqueeze(-1)).add_(means.unsqueeze(-1))
    if coder.turning:
        channels = coder.turning.turned(channels, *positions_of(parts["runs"]))
    return channels.mT
