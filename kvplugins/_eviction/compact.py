"""Frees the tokens that do not stay. A head that keeps fewer than another gets holes, which attention must not see."""

import math

import torch
from torch import Tensor

from .._storage.encoder import Origins
from .._storage.entries import take
from .._storage.store import Store
from .holes import Layout, counted_from_the_end, right_aligned


def compact(store: Store, stays: Tensor, origins: Origins, equal_tails: bool) -> Layout:
    """Keep the tokens that `stays` marks, and seal what can be. Like `origins`, it is `[batch, heads, stored tokens]`.

    Each head fills its own blocks, so that their contents do not depend on any other. With `equal_tails`, all heads
    are left with as many exact tokens, so that later blocks do not either.
    """
    size = store.block_tokens
    sealed = store.blocks * size

    # First the exact tokens. Until the end, `sources` and `is_filled` describe all that is stored.
    exact, new_blocks = _for_sealing(store, stays[..., sealed:], equal_tails)
    store.keep_tokens(exact.sources)
    earlier = torch.arange(sealed, device=stays.device).expand(*stays.shape[:2], -1)
    sources = torch.cat([earlier, exact.sources + sealed], 2)
    is_filled = torch.cat([stays[..., :sealed], exact.is_filled], 2)
    if new_blocks:
        usable, positions = origins.mapped(lambda x: take(x, sources[..., sealed:]))
        usable = exact.is_filled if usable is None else usable & exact.is_filled
        store.seal(new_blocks, Origins(usable, positions))
    if not store.codec:
        return Layout(sources, is_filled)

    # Then the blocks, old and new. One with no token left goes.
    sealed = store.blocks * size
    blocks = right_aligned(is_filled[..., :sealed].unflatten(2, (-1, size)).any(3))
    store.keep_blocks(blocks.sources)
    kept = blocks.of_tokens(size, range(sealed, sources.shape[2]))
    return Layout(take(sources, kept.sources), take(is_filled, kept.sources) & kept.is_filled)


def _for_sealing(store: Store, stays: Tensor, equal_tails: bool) -> tuple[Layout, int]:
    """The exact tokens that stay as some blocks and a tail, each right-aligned; and the number of those blocks."""
    if store.codec is None or store.codec.residual is None or not stays.shape[2]:
        return right_aligned(stays), 0
    size, residual = store.block_tokens, store.codec.residual
    counts = stays.sum(2, keepdim=True)
    if equal_tails:
        tails = counts.clamp_max(residual)
        tail_columns = min(residual, stays.shape[2])
    else:
        whole_blocks = (counts - residual).clamp_min(0) // size
        tails = counts - whole_blocks * size
        tail_columns = int(tails.max())
    blocks = math.ceil(int((counts - tails).max()) / size)
    # Which of the tokens that stay each column takes, counted from the end.
    in_blocks = tails + torch.arange(blocks * size, 0, -1, device=stays.device)
    in_tail = torch.arange(tail_columns, 0, -1, device=stays.device).expand(*stays.shape[:2], -1)
    is_filled = torch.cat([in_blocks <= counts, in_tail <= tails], 2)
    return counted_from_the_end(stays, torch.cat([in_blocks, in_tail], 2), is_filled), blocks
