"""Calls a retention's `score` and checks the result. Scores are `[batch, heads, tokens]`."""

import torch
from torch import Tensor

from .._architecture import Layer
from .._errors import KVPluginsError
from .._policy import Retention, Score
from .._view import View


def score_tokens(retention: Retention, layer: Layer, keys: Tensor, values: Tensor, ranks: Tensor) -> Tensor:
    """As `scores_of`, for a retention that is no `Score`, and so sees only the tokens and their ranks."""
    padding = ranks < 0
    keys, values = (x.detach().masked_fill(padding.unsqueeze(-1), 0) for x in (keys, values))
    return scores_of(retention, View(keys=keys, values=values, positions=ranks, layer=layer))


def scores_of(retention: Retention, view: View) -> Tensor:
    """Finite for real tokens, and minus infinity for padding."""
    padding = view.positions < 0
    scores = retention.score(view)
    rows, heads, tokens = padding.shape
    if not isinstance(scores, Tensor) or scores.shape not in ((rows, heads, tokens), (rows, 1, tokens)):
        found = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise KVPluginsError(
            f"{type(retention).__name__}.score must return [batch, heads or 1, tokens] = {(rows, heads, tokens)}, "
            f"not {found}."
        )
    if isinstance(retention, Score) and bool((scores.isnan() & ~padding).any()) and bool(view.keys.isfinite().all()):
        raise KVPluginsError(
            f"{type(retention).__name__}.score gave a real token NaN. Does it divide by zero, or mix in padding?"
        )
    finite = scores.float().nan_to_num(nan=torch.finfo(torch.float32).min)
    return finite.expand(rows, heads, tokens).masked_fill(padding, -torch.inf)


def block_means(scores: Tensor) -> Tensor:
    """The mean score of the real tokens in each of `[batch, heads, blocks, tokens]`; minus infinity if it has none."""
    is_real = scores > -torch.inf
    return (scores.where(is_real, 0).sum(3) / is_real.sum(3)).where(is_real.any(3), -torch.inf)


def best(scores: Tensor, count: int) -> Tensor:
    """The indices of the `count` highest scores along the last axis, in order. Among equals, the later stay."""
    ascending = scores.argsort(dim=-1, stable=True)
    return ascending[..., scores.shape[-1] - count :].sort(dim=-1).values
