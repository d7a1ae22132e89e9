"""Encodes blocks: one kernel takes the tokens to coordinates, and another fits those. It never waits for a device."""

import warnings
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

import kvplugins

from .. import kernels
from ..kernels import gpu_encoding
from ..kernels.transform import RUNS, Coder
from ..kernels.turning import BLOCK


def encode(x: Tensor, site: kvplugins.Site, coder: Coder) -> dict[str, Tensor]:
    """From `[batch, heads, blocks, tokens, dim]` to the tensors that `kernels/transform.py` lists."""
    assert site.positions is not None
    # An accelerator's flag is read during a later call, so all calls there share one.
    overflow = _Overflow(x.device) if x.is_cpu else _shared_overflow(x.device)
    without_autocast = nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
    with without_autocast:
        coordinates, runs = kernels.analyse(x, site.positions, coder, site.scattered, overflow.flag)
        header, codes = kernels.fit(coordinates, site.positions >= 0, coder)

    parts = {}
    if runs is not None:
        parts["runs"] = runs
        overflow.report()
    parts["header"] = header
    for head, byte_count in enumerate(coder.head_bytes):
        parts[f"codes@{head}"] = codes[:, head : head + 1, :, :byte_count]
    return parts


class _Overflow:
    """Warns when a block had more runs of consecutive positions than it can store.

    An accelerator sends its flag to the host in the background, so the warning comes with a later block. Replaying a
    CUDA graph runs no Python, so there the flag stays set until blocks are encoded outside one.
    """

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.flag = torch.zeros((), dtype=torch.int32, device=device)
            if device.type == "cpu":
                self._arrived = self.flag
            else:
                self._arrived = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")

    def report(self) -> None:
        if torch.compiler.is_compiling() or self.flag.is_meta or gpu_encoding.is_capturing(self.flag.device):
            return
        if self._arrived:
            self.flag.zero_()
            self._arrived.zero_()
            warnings.warn(
                f"The positions of {BLOCK} tokens in a row have more than {RUNS - 1} gaps or jumps, so calibrated "
                "cannot undo the rotation of all their keys, and those lose more. kivi does not depend on positions.",
                stacklevel=1,
            )
        self._arrived.copy_(self.flag, non_blocking=True)


_shared_overflow = cache(_Overflow)
