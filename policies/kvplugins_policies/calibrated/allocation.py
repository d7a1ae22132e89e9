"""Shares out bits: among the heads of a model once, and among the coordinates of a head in each block.

Each bit goes where it removes the most error. The heads' bytes shape the stored blocks, so a change to `head_bytes` or
to `ERRORS` would keep saved sessions from opening.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ..kernels.transform import MAX_WIDTH, RUNS, header_length
from ..kernels.turning import BLOCK

ERRORS = (1.0, 0.33, 0.093, 0.0255, 0.007, 0.0019, 0.0005, 0.00014)
"""The share of a coordinate's variance that is lost with 0 to 7 bits."""
ROLES = ("keys", "values")

Calibration = Mapping[int, Mapping[str, Tensor]]


def _gains(variances: Tensor) -> Tensor:
    """`[..., dim * MAX_WIDTH]`: the error that each further bit of each coordinate removes."""
    errors = variances.new_tensor(ERRORS)
    return (variances.unsqueeze(-1) * (errors[:-1] - errors[1:])).flatten(-2)


def widths(variances: Tensor, bits: Tensor) -> Tensor:
    """The bits of each coordinate, `[..., dim]`. They add up to `bits`, which broadcasts to `[..., 1]`."""
    order = _gains(variances).argsort(dim=-1, descending=True, stable=True)
    is_spent = (torch.arange(order.shape[-1], device=order.device) < bits).expand_as(order)
    return torch.zeros_like(variances, dtype=torch.int64).scatter_add_(-1, order // MAX_WIDTH, is_spent.long())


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
    totals = _gains(worth).sort(1, descending=True).values.cumsum(1)[:, 7::8]
    first = worth.new_full((len(worth), 1), torch.inf)
    return torch.cat([first, totals.diff(dim=1)], 1)
