"""A score with state that rewrites what stays. The host moves and saves the state, and frees what goes.

It shows the hooks, and is no gain in quality. On SmolLM2-135M-Instruct with `budget=64`, over two passages of
WikiText-2 (a prompt of 256 tokens, then 128 scored), the KL from the exact cache was 0.26, and 0.24 without merging.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

import kvplugins

CHUNK = 256  # tokens that look for their match at once, so that memory stays linear


@dataclass(frozen=True)
class Merging(kvplugins.Score):
    """Keeps what the latest queries attend to, and merges an evicted value into the token with the most similar key.

    A value weighs its attention times the number of tokens that it stands for. Keys, sinks and the window stay exact.
    """

    window: int = 16
    sinks: int = 4
    similarity: float | None = 0.8  # the least cosine between keys that merge; -1 merges all tokens, and None none

    needs = ("queries",)
    examples = ({"budget": 12, "window": 2, "sinks": 1, "similarity": 0.0},)

    def __post_init__(self) -> None:
        if self.window < 1:
            raise ValueError(f"window must be at least 1, since its queries give the score, not {self.window}.")
        if self.similarity is not None and not -1 <= self.similarity <= 1:
            raise ValueError(f"similarity must be from -1 to 1, or None, not {self.similarity}.")

    def observe(self, view: kvplugins.View) -> kvplugins.View:
        sizes = view.state.get("sizes", torch.zeros_like(view.positions))
        return replace(view, state={"sizes": sizes.clamp_min(1)})  # a new token comes with 0, and stands for itself

    def score(self, view: kvplugins.View) -> Tensor:
        return view.attention()

    def rewrite(self, view: kvplugins.View, stays: Tensor) -> kvplugins.View:
        if self.similarity is None:
            return view
        positions, sizes, values = view.positions, view.state["sizes"], view.values.float()
        can_take = stays & (positions >= self.sinks) & (positions <= positions[..., -1:] - self.window)
        cosines, targets = nearest(view.keys, can_take)
        merges = ~stays & (positions >= 0) & (cosines >= self.similarity)

        weights = sizes * view.attention().clamp_min(1e-12)
        totals = weights.scatter_add(2, targets, weights * merges)
        shares = weights * merges / totals.gather(2, targets)
        # The weighted mean, as a step from the target's value, so that no other value or sealed block changes.
        index = targets[..., None].expand_as(values)
        values = values.scatter_add(2, index, shares[..., None] * (values - values.gather(2, index)))
        sizes = sizes.scatter_add(2, targets, sizes * merges)
        return replace(view, values=values.to(view.values.dtype), state={"sizes": sizes})


def nearest(keys: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """For each key, the best cosine with an allowed one, and that one's column. Minus infinity if none is allowed."""
    directions, hidden = normalize(keys.float(), dim=-1), ~allowed[:, :, None]
    best = [(part @ directions.mT).masked_fill_(hidden, -torch.inf).max(-1) for part in directions.split(CHUNK, 2)]
    return torch.cat([found.values for found in best], 2), torch.cat([found.indices for found in best], 2)


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {"merging": Merging}
