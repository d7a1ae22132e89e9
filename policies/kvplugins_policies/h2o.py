"""H2O, the heavy-hitter oracle (Zhang et al., 2023, arXiv 2306.14048)."""

from dataclasses import dataclass

import torch
from torch import Tensor

import kvplugins


@dataclass(frozen=True)
class H2O(kvplugins.Score):
    """The tokens with the most attention so far. The share `recent` of those that stay is the latest ones."""

    recent: float = 0.5

    needs = ("summed_attention",)

    def __post_init__(self) -> None:
        if not 0 <= self.recent <= 1:
            raise ValueError(f"recent is a share, from 0 to 1, not {self.recent}.")

    def score(self, view: kvplugins.View) -> Tensor:
        assert view.summed_attention is not None, "the caller needs summed_attention too"
        counts = view.count.flatten().tolist()  # how many tokens stay in each row
        recent_counts = view.count.new_tensor([int(self.recent * count) for count in counts]).view_as(view.count)
        age = view.positions.amax((1, 2), keepdim=True) - view.positions  # 0 for a row's latest token
        return view.summed_attention.masked_fill(age < recent_counts, torch.inf)
