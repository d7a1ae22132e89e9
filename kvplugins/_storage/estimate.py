"""Predicts what the storage engine allocates, without allocating it."""

import torch

from .._eviction.counts import layer_count
from .._eviction.declarations import has_own_counts
from .._policy import Codec, Retention, Score
from .buffer import spare_for
from .choices import Choices
from .coding import encode, sealable_blocks, site_of
from .first import first_count


def estimate_bytes(choices: Choices, tokens: int) -> tuple[int, int]:
    """Bytes in memory and on disk for one row, after a prefill of `tokens`. It leaves out a score's own state."""
    layer, codec, retention, placement, selection, depth = choices

    def capacity(entries: int, tokens_per_entry: int = 1) -> int:
        return entries + spare_for(entries, tokens_per_entry, layer.index)

    most: int | None
    if isinstance(retention, Score):
        most = None if has_own_counts(retention) else layer_count(retention, depth, tokens)
    else:
        most = retention.budget if isinstance(retention, Retention) else retention.held
    held = tokens if most is None else min(tokens, most)
    token_bytes = layer.heads * (layer.key_dim + layer.value_dim) * layer.dtype.itemsize
    resident = first_count(codec, retention) * token_bytes
    if isinstance(retention, Retention):
        resident += held * layer.heads * torch.int32.itemsize
    if selection:
        size = selection.block_tokens
        summaries = selection.summarize(torch.ones(1, 1, 1, size, layer.key_dim, dtype=layer.dtype))
        resident += capacity(tokens // size, size) * layer.heads * sum(x.nbytes for x in summaries.values())
    if codec and codec.residual is not None:
        blocks = sealable_blocks(codec, held)
        resident += capacity(held - blocks * codec.block_tokens) * token_bytes
        placed = capacity(blocks, codec.block_tokens) * _block_bytes(codec, choices)
    else:
        placed = capacity(held) * token_bytes
    if placement and placement.on_disk:
        return resident, placed
    return resident + placed, 0


def _block_bytes(codec: Codec, choices: Choices) -> int:
    layer, total = choices.layer, 0
    for site in (
        site_of(choices, "keys", layer.key_dim, layer.dtype),
        site_of(choices, "values", layer.value_dim, layer.dtype),
    ):
        block = torch.ones(1, layer.heads, 1, codec.block_tokens, site.width, dtype=site.dtype)
        total += sum(part.nbytes for part in encode(codec, block, site).values())
    return total
