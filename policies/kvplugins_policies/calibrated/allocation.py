"""Shares the bits of a model among its heads. Each byte goes where it removes the most error.

The result shapes the stored blocks, so a change here or to `fitting.ERRORS` would keep saved sessions from opening.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ..kernels import fitting
from ..kernels.transform import RUNS, header_length
from ..kernels.turning import BLOCK

ROLES = ("keys", "values")

Calibration = Mapping[int, Mapping[str, Tensor]]


def head_bytes(calibration: Calibration, bits: float) -> dict[tuple[int, str], tuple[int, ...]]:
    """For each layer and role, the bytes that a token's codes take in each head.

    Layers with a window hold fewer tokens than others. Each kind has the mean by itself, so it holds at any length.
    """
    kinds: dict[int, dict[int, Mapping[str, Tensor]]] = defaultdict(dict)
    for index, layer in calibration.items():
        kinds[int(layer["window"])][index] = layer
    return {place: counts for layers in kinds.values() for place, counts in _shared(layers, bits).items()}


def _shared(layers: Calibration, bits: float) -> dict[tuple[int, str], tuple[int, ...]]:
    gains, block_bytes = {}, 0.0
    for index, layer in layers.items():
        for role in ROLES:
            heads, dim = layer[f"{role}.worth"].shape
            overhead = 2 * header_length(dim) + (4 * RUNS if role == "keys" and layer["turns"] else 0)
            block_bytes += heads * (bits * dim * BLOCK / 8 - overhead) if dim else 0
            gains[index, role] = _byte_gains(layer[f"{role}.worth"].double())
    flat = torch.cat([x.flatten() for x in gains.values()])
    is_spent = flat.isinf()
    is_spent[flat.argsort(descending=True, stable=True)[: max(int(block_bytes // BLOCK), 0)]] = True
    parts = is_spent.split([x.numel() for x in gains.values()])
    return {place: tuple(part.view(x.shape).sum(1).tolist()) for (place, x), part in zip(gains.items(), parts)}


def _byte_gains(worth: Tensor) -> Tensor:
    """`[heads, bytes]`: the error that each further byte removes. Each head gets its first, whatever it costs."""
    totals = fitting.gains(worth).sort(1, descending=True).values.cumsum(1)[:, 7::8]
    first = worth.new_full((len(worth), 1), torch.inf)
    return torch.cat([first, totals.diff(dim=1)], 1)
