"""Eviction by the norm of the key (Devoto et al., 2024, arXiv 2406.11430)."""

from dataclasses import dataclass

from torch import Tensor

import kvplugins


@dataclass(frozen=True)
class KNorm(kvplugins.Score):
    """The tokens whose keys are shortest."""

    def score(self, view: kvplugins.View) -> Tensor:
        # From [batch, heads, tokens, dim] to [batch, heads, tokens]. The highest scores stay.
        return -view.keys.float().norm(dim=3)
