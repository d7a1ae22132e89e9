"""Quest (Tang et al., 2024, arXiv 2406.10774)."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

import kvplugins


@dataclass(frozen=True)
class Quest(kvplugins.Selection):
    """Every token, of which a decode step reads `budget`. The model's first `whole_layers` layers read all."""

    budget: int = 1024
    whole_layers: int = 2

    examples = ({"budget": 8, "whole_layers": 0},)

    def __post_init__(self) -> None:
        if self.whole_layers < 0:
            raise ValueError(f"whole_layers must not be negative, but is {self.whole_layers}.")

    def for_layer(self, layer: kvplugins.Layer) -> kvplugins.Policy | None:
        return self if layer.index >= self.whole_layers else None

    def summarize(self, keys: Tensor) -> dict[str, Tensor]:
        """`[batch, heads, blocks, 2 * dim]`: the lowest number of each channel in a block, then the highest."""
        return {"bounds": torch.cat([keys.amin(3), keys.amax(3)], 3)}

    def rank(self, query: Tensor, summaries: Mapping[str, Tensor]) -> Tensor:
        """The highest score that a key within the bounds could get, averaged over the query heads."""
        bounds = summaries["bounds"]
        # A negative channel of the query scores highest with the lowest bound, and a positive one with the highest.
        by_sign = torch.cat([query.clamp_max(0), query.clamp_min(0)], 3)
        mean_query = by_sign.float().mean(2, keepdim=True)
        return (bounds.float() @ mean_query.mT).squeeze(3)  # twice as fast on a CPU as the other way round
