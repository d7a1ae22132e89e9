"""Attention over the blocks of `calibrated` in plain torch, on any device. It unpacks only a tile at a time."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

import kvplugins

from . import reference, transform
from .abi import FORMATS
from .layout import Packing, checked_form, has_blocks
from .transform import Coder, Transform

MAX_QUERIES = 8
"""The scores of more would take as much memory as the decoded layer does."""
UNDERSTANDS: tuple[str, ...] = ()


def serves(call: kvplugins.Attention, packing: Packing | Transform | None) -> bool:
    is_step = call.query.shape[2] <= MAX_QUERIES and call.query.dtype in FORMATS
    return isinstance(packing, Transform) and is_step and has_blocks(call)


def attend(call: kvplugins.Attention, packing: Packing | Transform | None) -> Tensor:
    """`reference.attend`. The scores of all columns are held at once, since a step has few queries."""
    assert isinstance(packing, Transform)
    form = checked_form(call, packing)
    batch, query_heads, queries, _ = call.query.shape
    with torch.autocast(call.query.device.type, enabled=False):
        rows = call.query.float().reshape(batch, form.heads, -1, form.key_dim)
        scores = torch.cat([rows @ tile.mT for tile in _tiles(call, "keys", packing.keys)], 3)[..., call.skip :]
        if (columns := _first_columns(call, rows)) is not None:
            assert call.keys.first is not None
            scores = torch.nn.functional.pad(scores, (0, 1)).scatter_(3, columns, rows @ call.keys.first.float().mT)
        weights = reference.weights_of(call, scores[..., : call.length].reshape(batch, query_heads, queries, -1))
        weights = torch.nn.functional.pad(weights.reshape(*rows.shape[:3], -1), (call.skip, 1))

        output = rows.new_zeros(*rows.shape[:3], form.value_dim)
        if columns is not None:
            assert call.values.first is not None
            output += weights.gather(3, columns + call.skip) @ call.values.first.float()
            weights.scatter_(3, columns + call.skip, 0)
        start = 0
        for tile in _tiles(call, "values", packing.values):
            output += weights[..., start : start + tile.shape[2]] @ tile
            start += tile.shape[2]
    return output.view(batch, query_heads, queries, form.value_dim).to(call.query.dtype)


def _first_columns(call: kvplugins.Attention, rows: Tensor) -> Tensor | None:
    """`[batch, heads, rows, first tokens]`. Those that are out of range get a spare column after the last."""
    if (columns := call.first_columns) is None:
        return None
    columns = columns.masked_fill((columns < 0) | (columns >= call.length), call.length)
    return columns.unsqueeze(2).expand(*rows.shape[:3], -1)


def _tiles(call: kvplugins.Attention, role: str, coder: Coder) -> Iterator[Tensor]:
    """All stored tokens in order, as float32 `[batch, heads, some tokens, dim]`."""
    stored = call.keys if role == "keys" else call.values
    if stored.blocks:
        yield from _decoded(stored.blocks, coder)
    for segment in call.segments:
        parts = segment.keys if role == "keys" else segment.values
        for tile in _decoded(parts, coder) if segment.sealed else [parts["tokens"].float()]:
            yield tile if segment.rows is None else tile[list(segment.rows)]
    yield stored.tail.float()


def _decoded(parts: Mapping[str, Tensor], coder: Coder) -> Iterator[Tensor]:
    return (tile.flatten(2, 3) for tile in transform.decoded_tiles(parts, coder))
