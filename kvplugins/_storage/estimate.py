"""Predicts what the storage engine allocates for one row of one layer, without allocating it.

A placement moves a layer's blocks, or its exact tokens if it never seals. Those bytes are `placed` below. The others
are `resident`: they stay in memory.
"""

from typing import NamedTuple

import torch

from .._architecture import Layer
from .._eviction.counts import layer_count
from .._eviction.declarations import has_own_counts
from .._policy import Codec, Retention, Score, Selection
from .choices import Choices
from .coding import encode, sealable_blocks, sealing, site_of
from .first import first_count
from .room import peak_capacity, spare_for


class Bytes(NamedTuple):
    memory: int
    disk: int


def estimate_bytes(choices: Choices, tokens: int) -> Bytes:
    """After a prefill of `tokens`. It leaves out a score's own state."""
    layer, codec, selection = choices.layer, sealing(choices.codec), choices.selection
    held = _held(choices, tokens)

    def capacity(entries: int, tokens_per_entry: int = 1) -> int:
        return entries + spare_for(entries, tokens_per_entry, layer.index)

    resident = first_count(codec, choices.retention) * _token_bytes(layer)
    if isinstance(choices.retention, Retention):
        resident += held * layer.heads * torch.int32.itemsize  # the positions of each head's tokens
    if selection:
        summaries = capacity(tokens // selection.block_tokens, selection.block_tokens)
        resident += summaries * _summary_bytes(selection, layer)
    if codec:
        blocks = sealable_blocks(codec, held)
        resident += capacity(held - blocks * codec.block_tokens) * _token_bytes(layer)
        placed = capacity(blocks, codec.block_tokens) * _block_bytes(codec, choices)
    else:
        placed = capacity(held) * _token_bytes(layer)
    return _by_place(choices, resident, placed)


def peak_bytes(choices: Choices, tokens: int, is_padded: bool) -> int | None:
    """The most bytes in memory between two steps, on the way to `tokens` in steps of any sizes.

    None under a score or a selection: what those keep beside the tokens does not follow from a layer's sizes.
    """
    if choices.selection or isinstance(choices.retention, Retention):
        return None
    layer, codec = choices.layer, sealing(choices.codec)
    held = _held(choices, tokens)
    slides = held < tokens

    def capacity(entries: int, tokens_per_entry: int = 1, *, loses_oldest: bool) -> int:
        grows = not layer.cross_attention  # that is written in one step
        return peak_capacity(entries, tokens_per_entry, layer.index, loses_oldest=loses_oldest, grows=grows)

    resident = first_count(codec, choices.retention) * (_token_bytes(layer) + torch.int64.itemsize)
    if is_padded:
        resident += tokens * torch.bool.itemsize
    blocks = sealable_blocks(codec, held)
    if codec is None:
        placed = capacity(held, loses_oldest=slides) * _token_bytes(layer)
    elif blocks == 0:
        resident += capacity(held, loses_oldest=slides) * _token_bytes(layer)
        placed = 0
    else:
        assert codec.residual is not None
        most_exact = codec.residual + codec.block_tokens - 1
        resident += capacity(most_exact, loses_oldest=True) * _token_bytes(layer)
        if slides:
            blocks += 1  # a block stays until the window has passed all its tokens
        placed = capacity(blocks, codec.block_tokens, loses_oldest=slides) * _block_bytes(codec, choices)
    return _by_place(choices, resident, placed).memory


def _held(choices: Choices, tokens: int) -> int:
    """How many of `tokens` a head keeps. For a score that counts them itself, the bound is all."""
    retention = choices.retention
    if isinstance(retention, Score):
        if has_own_counts(retention):
            return tokens
        return min(tokens, layer_count(retention, choices.depth, tokens))
    most = retention.budget if isinstance(retention, Retention) else retention.held
    return tokens if most is None else min(tokens, most)


def _by_place(choices: Choices, resident: int, placed: int) -> Bytes:
    if choices.placement and choices.placement.on_disk:
        return Bytes(memory=resident, disk=placed)
    return Bytes(memory=resident + placed, disk=0)


def _token_bytes(layer: Layer) -> int:
    return layer.heads * (layer.key_dim + layer.value_dim) * layer.dtype.itemsize


def _summary_bytes(selection: Selection, layer: Layer) -> int:
    block_of_one_head = torch.ones(1, 1, 1, selection.block_tokens, layer.key_dim, dtype=layer.dtype)
    return layer.heads * sum(x.nbytes for x in selection.summarize(block_of_one_head).values())


def _block_bytes(codec: Codec, choices: Choices) -> int:
    layer = choices.layer
    keys = site_of(choices, "keys", layer.key_dim, layer.dtype)
    values = site_of(choices, "values", layer.value_dim, layer.dtype)
    total = 0
    for site in (keys, values):
        block = torch.ones(1, layer.heads, 1, codec.block_tokens, site.width, dtype=site.dtype)
        total += sum(x.nbytes for x in encode(codec, block, site).values())
    return total
