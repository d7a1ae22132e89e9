"""Turns scores and counts into the tokens that stay. Scores are `[batch, heads, tokens]`."""

import torch
from torch import Tensor

from .._policy import Score
from .._storage.scores import block_means
from .._storage.store import Store
from .counts import among_best, shared_by_heads


def staying(score: Score, scores: Tensor, counts: Tensor, store: Store) -> Tensor:
    """Boolean, like `scores`. A score of infinity stays whatever the count, and a sealed block stays or goes whole."""
    size = store.block_tokens
    sealed = store.blocks * size
    block_scores = block_means(scores[..., :sealed].unflatten(2, (-1, size)))
    exact_scores = scores[..., sealed:]
    levelled = torch.cat([block_scores.repeat_interleave(size, 2), exact_scores], 2)  # a token has its block's score
    if score.per_head == "adaptive":
        counts = shared_by_heads(levelled, counts)
    stays = among_best(levelled, counts)
    if sealed:
        assert store.codec is not None and store.codec.residual is not None
        # Round to whole blocks: enough that the exact tokens can make up the count, yet with room for the residual.
        # Within these bounds, heads with equal counts end up with equally many blocks, and so with no holes.
        real_exact = (exact_scores > -torch.inf).sum(2, keepdim=True)
        fewest = (counts - real_exact + size - 1) // size
        most = (counts - store.codec.residual) // size
        earned = stays[..., :sealed].sum(2, keepdim=True) // size
        block_stays = among_best(block_scores, earned.maximum(fewest).minimum(most).clamp_min(0))
        exact_stays = among_best(exact_scores, counts - block_stays.sum(2, keepdim=True) * size)
        stays = torch.cat([block_stays.repeat_interleave(size, 2), exact_stays], 2)
    return (stays | (levelled == torch.inf)) & (scores > -torch.inf)
