"""Predicts what the storage engine allocates, without allocating it."""

import torch

from .._architecture import Layer
from .._policy import Codec, Placement, Retention, Site, Window
from .buffer import capacity_for
from .engine import first_tokens, sealable_blocks
from .track import encode


def estimate_bytes(
    layer: Layer, codec: Codec | None, retention: Window | Retention, placement: Placement | None, tokens: int
) -> tuple[int, int]:
    """Bytes in memory and on disk for one row, after a prefill of `tokens`."""
    most = retention.budget if isinstance(retention, Retention) else retention.held
    held = tokens if most is None else min(tokens, most)
    token_bytes = layer.heads * (layer.key_dim + layer.value_dim) * layer.dtype.itemsize
    resident = first_tokens(codec, retention) * token_bytes
    if isinstance(retention, Retention):
        resident += capacity_for(held, 1, layer.index) * layer.heads * torch.int32.itemsize
    if codec and codec.residual is not None:
        blocks = sealable_blocks(codec, held)
        resident += capacity_for(held - blocks * codec.block_tokens, 1, layer.index) * token_bytes
        placed = capacity_for(blocks, codec.block_tokens, layer.index) * layer.heads * _block_bytes(codec, layer)
    else:
        placed = capacity_for(held, 1, layer.index) * token_bytes
    return (resident, placed) if placement and placement.on_disk else (resident + placed, 0)


def _block_bytes(codec: Codec, layer: Layer) -> int:
    sites = (
        Site(role="keys", layer=layer, width=layer.key_dim, dtype=layer.dtype),
        Site(role="values", layer=layer, width=layer.value_dim, dtype=layer.dtype),
    )
    blocks = ((torch.ones(1, 1, 1, codec.block_tokens, site.width, dtype=site.dtype), site) for site in sites)
    return sum(part.nbytes for block, site in blocks for part in encode(codec, block, site).values())
