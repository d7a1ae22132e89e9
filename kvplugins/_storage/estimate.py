"""Predicts what the storage engine allocates, without allocating it."""

import torch

from .._eviction.counts import layer_count
from .._eviction.declarations import has_own_counts
from .._policy import Codec, Retention, Score
from .buffer import spare_for
from .chain import _SHORT_TOKENS, MAX_PIECES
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


def peak_bytes(choices: Choices, tokens: int, is_padded: bool) -> int | None:
    """The most bytes in memory between two steps, for one row on its way to `tokens` in steps of any sizes.

    None under a score or a selection: what those keep beside the tokens does not follow from a layer's sizes.
    """
    layer, codec, retention, placement, selection, _ = choices
    if selection or isinstance(retention, Retention):
        return None
    held = tokens if retention.held is None else min(tokens, retention.held)
    slides = held < tokens
    token_bytes = layer.heads * (layer.key_dim + layer.value_dim) * layer.dtype.itemsize
    resident = first_count(codec, retention) * (token_bytes + torch.int64.itemsize)
    if is_padded:
        resident += tokens * torch.bool.itemsize

    def capacity(entries: int, tokens_per_entry: int, loses_oldest: bool) -> int:
        grows = not layer.cross_attention  # that is written in one step
        return _peak_capacity(entries, tokens_per_entry, layer.index, loses_oldest, grows)

    if codec and codec.residual is not None and (blocks := sealable_blocks(codec, held)):
        size = codec.block_tokens
        resident += capacity(codec.residual + size - 1, 1, True) * token_bytes
        blocks += slides  # a block stays until the window has passed all its tokens
        placed = capacity(blocks, size, slides) * _block_bytes(codec, choices)
    elif codec and codec.residual is not None:
        return resident + capacity(held, 1, slides) * token_bytes
    else:
        placed = capacity(held, 1, slides) * token_bytes
    return resident if placement and placement.on_disk else resident + placed


def _peak_capacity(entries: int, tokens_per_entry: int, layer_index: int, loses_oldest: bool, grows: bool) -> int:
    """The most that a `Chain` of up to so many entries has allocated.

    Its last piece has spare room. An earlier piece keeps the room that was too small for a step, and the first one
    the entries that it has lost, until that is over twice the piece's own spare room.
    """

    def spare(count: int) -> int:
        return spare_for(count, tokens_per_entry, layer_index)

    short = max(_SHORT_TOKENS // tokens_per_entry, 1)
    earlier_pieces = min(entries // (short + 1), MAX_PIECES - 1) if grows else 0
    lost = 2 * spare(entries) if loses_oldest else 0
    # Room is sized before the oldest entries go, for a step that may be as long as the chain.
    room = spare(2 * entries + lost) if loses_oldest else spare(entries)
    tolerated = 2 * (spare(entries) + earlier_pieces * spare(short))
    return entries + room + min(lost + earlier_pieces * room, tolerated)


def _block_bytes(codec: Codec, choices: Choices) -> int:
    layer, total = choices.layer, 0
    for site in (
        site_of(choices, "keys", layer.key_dim, layer.dtype),
        site_of(choices, "values", layer.value_dim, layer.dtype),
    ):
        block = torch.ones(1, layer.heads, 1, codec.block_tokens, site.width, dtype=site.dtype)
        total += sum(part.nbytes for part in encode(codec, block, site).values())
    return total
