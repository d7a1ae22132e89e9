"""Takes the tokens of `calibrated` to coordinates, in plain torch. Keys are turned back first.

The Triton kernels are tested against this, and it serves where they cannot.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import transform
from .transform import RUNS, Coder
from .turning import BLOCK


class Analysed(NamedTuple):
    coordinates: Tensor
    """float32 `[batch, heads, blocks, dim, tokens]`."""
    runs: Tensor | None
    """`[batch, heads, blocks, runs]`, if the tokens turn. See `transform`."""


def analyse(x: Tensor, positions: Tensor, coder: Coder, scattered: bool, overflow: Tensor) -> Analysed:
    """Of `[batch, heads, blocks, tokens, dim]`. The int32 `overflow` becomes 1 if a block has more runs than fit."""
    channels, runs = x.float().mT, None
    if coder.turning:
        runs = _runs(*source_of_runs(positions, scattered), overflow)
        fast_positions, slow_positions = transform.positions_of(runs)
        channels = coder.turning.turned(channels, -fast_positions, -slow_positions)
        runs = runs.expand(-1, x.shape[1], -1, -1)
    return Analysed(coder.analysis.unsqueeze(1) @ channels, runs)


def source_of_runs(positions: Tensor, scattered: bool) -> tuple[Tensor, int]:
    """The positions that runs are made of, and how many runs a block stores. Heads differ only under a score."""
    return (positions, BLOCK) if scattered else (positions[:, :1], RUNS)


def _runs(positions: Tensor, count: int, overflow: Tensor) -> Tensor:
    """`[..., count]`: the runs of consecutive positions in each block. A token at -1 joins the run before it."""
    places, is_known = torch.arange(BLOCK, device=positions.device), positions >= 0
    first_known = is_known.to(torch.uint8).argmax(-1, keepdim=True)
    offsets = (positions - places).gather(-1, places.where(is_known, first_known).cummax(-1).values)
    run_of = offsets.diff(dim=-1, prepend=offsets[..., :1]).ne(0).cumsum(-1)
    last = run_of[..., -1:]
    if count < BLOCK:
        overflow.bitwise_or_((last >= count).any())
    starts = torch.searchsorted(run_of, places[:count].minimum(last))
    return (offsets.gather(-1, starts) * BLOCK + starts).to(torch.int32)
