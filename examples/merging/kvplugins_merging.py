"""A score that merges evicted tokens into those that stay. `observe` keeps state, and `rewrite` does the merging.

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

    In the merged mean, a value's weight is its attention times its size: the number of tokens that it stands for.
    Keys, sinks and the window stay exact.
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
        # Find the token that each evicted one merges into. These tensors are all [batch, heads, tokens].
        is_real = view.positions >= 0
        is_past_sinks = view.positions >= self.sinks
        is_before_window = view.positions <= view.positions[..., -1:] - self.window
        cosines, targets = nearest(view.keys, allowed=stays & is_past_sinks & is_before_window)
        merges = ~stays & is_real & (cosines >= self.similarity)

        # Find its share of the weight that gathers there.
        sizes = view.state["sizes"]
        weights = sizes * view.attention().clamp_min(1e-12)
        totals = weights.scatter_add(2, targets, weights * merges)
        shares = weights * merges / totals.gather(2, targets)

        # Take the weighted mean as a step from the target's value, so that no other value or sealed block changes.
        values = view.values.float()
        index = targets[..., None].expand_as(values)
        values = values.scatter_add(2, index, shares[..., None] * (values - values.gather(2, index)))
        sizes = sizes.scatter_add(2, targets, sizes * merges)
        return replace(view, values=values.to(view.values.dtype), state={"sizes": sizes})


def nearest(keys: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """For each key, the best cosine with an allowed one, and that one's column. Minus infinity if none is allowed."""
    directions = normalize(keys.float(), dim=-1)
    hidden = ~allowed[:, :, None]
    cosines, columns = [], []
    for chunk in directions.split(CHUNK, 2):
        best = (chunk @ directions.mT).masked_fill_(hidden, -torch.inf).max(-1)
        cosines.append(best.values)
        columns.append(best.indices)
    return torch.cat(cosines, 2), torch.cat(columns, 2)


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {"merging": Merging}
