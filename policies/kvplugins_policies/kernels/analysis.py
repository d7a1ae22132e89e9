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
    channels = x.float().mT
    runs = None
    if coder.turning:
        source, count = source_of_runs(positions, scattered)
        runs = _runs(source, count, overflow)
        fast_positions, slow_positions = transform.positions_of(runs)
        channels = coder.turning.turned(channels, -fast_positions, -slow_positions)
        runs = runs.expand(-1, x.shape[1], -1, -1)
    return Analysed(coder.analysis.unsqueeze(1) @ channels, runs)


def source_of_runs(positions: Tensor, scattered: bool) -> tuple[Tensor, int]:
    """The positions that runs are made of, and how many runs a block stores. Heads differ only under a score."""
    if scattered:
        return positions, BLOCK
    return positions[:, :1], RUNS


def _runs(positions: Tensor, count: int, overflow: Tensor) -> Tensor:
    """`[..., count]`: the runs of consecutive positions in each block. A token at -1 joins the run before it."""
    places = torch.arange(BLOCK, device=positions.device)
    is_known = positions >= 0
    first_known = is_known.to(torch.uint8).argmax(-1, keepdim=True)
    latest_known = places.where(is_known, first_known).cummax(-1).values
    # Within a run, a token's position lies at one offset from its place in the block.
    offsets = (positions - places).gather(-1, latest_known)
    run_numbers = offsets.diff(dim=-1, prepend=offsets[..., :1]).ne(0).cumsum(-1)
    last_run = run_numbers[..., -1:]
    if count < BLOCK:
        overflow.bitwise_or_((last_run >= count).any())
    starts = torch.searchsorted(run_numbers, places[:count].minimum(last_run))
    return (offsets.gather(-1, starts) * BLOCK + starts).to(torch.int32)
