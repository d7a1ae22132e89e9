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
"""By the index of each layer: the tensors that `statistics` lists."""
HeadBytes = dict[tuple[int, str], tuple[int, ...]]
"""By the index of each layer and the role: the bytes that a token's codes take in each head."""


def head_bytes(calibration: Calibration, bits: float) -> HeadBytes:
    """Layers of each window size have the mean of `bits` among themselves, so that it holds at any length."""
    by_window: dict[int, dict[int, Mapping[str, Tensor]]] = defaultdict(dict)
    for index, layer in calibration.items():
        by_window[int(layer["window"])][index] = layer
    allocated: HeadBytes = {}
    for layers in by_window.values():
        allocated |= _share_among(layers, bits)
    return allocated


def _share_among(layers: Calibration, bits: float) -> HeadBytes:
    gains = {}
    for index, layer in layers.items():
        for role in ROLES:
            gains[index, role] = _byte_gains(layer[f"{role}.worth"].double())

    # All the bytes that any head could get compete in one list, which is then cut up again.
    all_gains = torch.cat([x.flatten() for x in gains.values()])
    is_spent = all_gains.isinf()
    best_first = all_gains.argsort(descending=True, stable=True)
    is_spent[best_first[: _bytes_per_token(layers, bits)]] = True
    pieces = is_spent.split([x.numel() for x in gains.values()])
    return {place: tuple(piece.view(x.shape).sum(1).tolist()) for (place, x), piece in zip(gains.items(), pieces)}


def _bytes_per_token(layers: Calibration, bits: float) -> int:
    """What `bits` leaves for the codes of all heads of these layers, after the headers and runs of their blocks."""
    block_bytes = 0.0
    for layer in layers.values():
        for role in ROLES:
            heads, dim = layer[f"{role}.worth"].shape
            overhead = torch.int16.itemsize * header_length(dim)
            if role == "keys" and layer["turns"]:
                overhead += torch.int32.itemsize * RUNS
            if dim:
                block_bytes += heads * (bits * dim * BLOCK / 8 - overhead)
    return max(int(block_bytes // BLOCK), 0)


def _byte_gains(worth: Tensor) -> Tensor:
    """`[heads, bytes]`: the error that each further byte removes. Each head gets its first, whatever it costs."""
    bit_gains = fitting.gains(worth).sort(1, descending=True).values
    totals = bit_gains.cumsum(1)[:, 7::8]  # after every eighth bit
    first = worth.new_full((len(worth), 1), torch.inf)
    return torch.cat([first, totals.diff(dim=1)], 1)
