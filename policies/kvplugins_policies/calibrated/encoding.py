"""Encodes blocks: turns keys back, takes tokens to coordinates, and has a kernel fit those."""

import warnings

import torch
from torch import Tensor

import kvplugins

from .. import kernels
from ..kernels import transform
from ..kernels.transform import RUNS, Coder
from ..kernels.turning import BLOCK


def encode(x: Tensor, site: kvplugins.Site, coder: Coder) -> dict[str, Tensor]:
    assert site.positions is not None
    with torch.autocast(x.device.type, enabled=False):
        parts, channels = {}, x.float().mT
        if coder.turning:
            runs = _runs(site.positions, BLOCK) if site.scattered else _runs(site.positions[:, :1], RUNS)
            parts["runs"] = runs.expand(-1, x.shape[1], -1, -1)
            positions, slow_positions = transform.positions_of(runs)
            channels = coder.turning.turned(channels, -positions, -slow_positions)
        parts["header"], codes = kernels.fit(coder.analysis.unsqueeze(1) @ channels, site.positions >= 0, coder)
    return parts | {f"codes@{head}": codes[:, head : head + 1, :, :n] for head, n in enumerate(coder.head_bytes)}


def _runs(positions: Tensor, count: int) -> Tensor:
    """`[..., count]`: the runs of consecutive positions in each block. A token at -1 joins the run before it."""
    places, is_known = torch.arange(BLOCK, device=positions.device), positions >= 0
    first_known = is_known.to(torch.uint8).argmax(-1, keepdim=True)
    offsets = (positions - places).gather(-1, places.where(is_known, first_known).cummax(-1).values)
    run_of = offsets.diff(dim=-1, prepend=offsets[..., :1]).ne(0).cumsum(-1)
    last = run_of[..., -1:]
    if count < BLOCK and bool((last >= count).any()):
        warnings.warn(
            f"The positions of {BLOCK} tokens in a row have more than {count - 1} gaps or jumps, so calibrated cannot "
            "undo the rotation of all their keys, and those lose more. kivi does not depend on positions.",
            stacklevel=1,
        )
    starts = torch.searchsorted(run_of, places[:count].minimum(last))
    return (offsets.gather(-1, starts) * BLOCK + starts).to(torch.int32)
