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
        # By position, since under a codec or adaptive heads one column may have another token in each head.
        attention, positions = view.attention(), view.positions.clamp_min(0).flatten(1)
        totals = torch.zeros(len(positions), int(positions.max()) + 1, device=attention.device)
        totals.scatter_add_(1, positions, attention.flatten(1))
        return totals.gather(1, positions).view_as(attention) / attention.shape[1]
