"""A rule that derives from `Retention` directly. It scores the tokens, and the host evicts padding and the worst.

The host calls such a rule at every step past its budget. `kvplugins new NAME --kind score` starts a faster `Score`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import kvplugins


@dataclass(frozen=True)
class KeyNorm(kvplugins.Retention):
    """Keeps `budget` tokens per head: the `recent` latest, and those whose keys have the smallest norm."""

    budget: int
    recent: int = 0

    examples = ({"budget": 12, "recent": 2},)

    def __post_init__(self) -> None:
        if not 0 <= self.recent <= self.budget:
            raise ValueError(f"recent must be from 0 to the budget of {self.budget}, not {self.recent}.")

    def score(self, view: kvplugins.View) -> Tensor:
        is_recent = view.positions > view.positions[..., -1:] - self.recent
        # Repeats of a token have the same norm up to float noise. Rounding makes them tie, in any batch.
        norms = view.keys.float().norm(dim=-1).half()
        return torch.where(is_recent, torch.inf, -norms)


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {"keynorm": KeyNorm}
