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
    of_blocks, of_exact = block_means(scores[..., :sealed].unflatten(2, (-1, size))), scores[..., sealed:]
    levelled = torch.cat([of_blocks.repeat_interleave(size, 2), of_exact], 2)
    if score.per_head == "adaptive":
        counts = shared_by_heads(levelled, counts)
    stays = among_best(levelled, counts)
    if sealed:
        assert store.codec is not None and store.codec.residual is not None
        # Within these bounds, heads with equal counts end up with equally many blocks, and so with no holes.
        fewest = -(((of_exact > -torch.inf).sum(2, keepdim=True) - counts) // size)
        most = (counts - store.codec.residual) // size
        blocks = (stays[..., :sealed].sum(2, keepdim=True) // size).maximum(fewest).minimum(most).clamp_min(0)
        block_stays = among_best(of_blocks, blocks)
        exact_stays = among_best(of_exact, counts - block_stays.sum(2, keepdim=True) * size)
        stays = torch.cat([block_stays.repeat_interleave(size, 2), exact_stays], 2)
    return (stays | (levelled == torch.inf)) & (scores > -torch.inf)
