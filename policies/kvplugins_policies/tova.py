"""TOVA (Oren et al., 2024, arXiv 2401.06104)."""

from dataclasses import dataclass

import torch
from torch import Tensor

import kvplugins


@dataclass(frozen=True)
class Tova(kvplugins.Score):
    """The tokens that the last query attends to, averaged over all heads of the layer."""

    window = 1
    needs = ("queries",)

    def score(self, view: kvplugins.View) -> Tensor:
        attention = view.attention()
        batch, heads, _ = attention.shape
        # Under a codec or adaptive heads, one column may hold another token in each head. So the heads' attention is
        # summed by position, and then read back into the columns. Padding has none, and so may join position 0.
        positions = view.positions.clamp_min(0).flatten(1)
        by_position = torch.zeros(batch, int(positions.max()) + 1, device=attention.device)
        by_position.scatter_add_(1, positions, attention.flatten(1))
        return by_position.gather(1, positions).view_as(attention) / heads
