"""KeyDiff (Park et al., 2025, arXiv 2504.15364)."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import normalize

import kvplugins


@dataclass(frozen=True)
class KeyDiff(kvplugins.Score):
    """The tokens whose keys point furthest from the mean direction of all keys."""

    def score(self, view: kvplugins.View) -> Tensor:
        directions = normalize(view.keys.float(), dim=3)  # [batch, heads, tokens, dim]
        mean = normalize(directions.sum(2, keepdim=True), dim=3)  # padding is zeros, and adds nothing
        similarity = (directions * mean).sum(3)
        return -similarity
