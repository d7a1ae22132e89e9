"""Attention over the blocks of `kivi` or `calibrated` in plain torch, on any device.

It unpacks one tile of tokens at a time and keeps a running softmax, so its memory does not grow with the length. It
never reads a number from the device, and never copies one there.
"""

import torch
from torch import Tensor

import kvplugins

from . import fallback, tiles
from .abi import FORMATS
from .layout import Form, Packing, broadcast, checked_form, has_blocks
from .transform import Transform

_LOWEST = torch.finfo(torch.float32).min


def serves(call: kvplugins.Attention, packing: Packing | Transform | None) -> bool:
    """Whether `attend` should take this call. Torch's own attention is better for exact tokens, and for gradients."""
    if packing is None or not has_blocks(call) or call.query.dtype not in FORMATS:
        return False
    inputs = (call.query, call.mask, call.sink_logits, call.keys.tail, call.values.tail)
    needs_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    return not needs_gradient


def attend(call: kvplugins.Attention, packing: Packing | Transform | None) -> Tensor:
    """What `reference.attend` computes, in the query's dtype. Hidden tokens are read too, so they must be finite."""
    assert packing is not None
    form = checked_form(call, packing)
    fallback.warn_once(call)
    with torch.no_grad(), torch.autocast(call.query.device.type, enabled=False):
        softmax = _RunningSoftmax(call, form)
        mask = None
        if call.mask is not None:
            mask = broadcast(call.mask, (*call.query.shape[:3], call.length), "a mask").unflatten(1, (form.heads, -1))

        if call.first_columns is not None:
            _add_first_tokens(softmax, call, mask)
        for tile in tiles.tiles_of(call, form):
            _add_tile(softmax, tile, call.first_columns, mask)
            del tile  # or it would live on while the next is unpacked
    return softmax.output.view(*call.query.shape[:3], form.value_dim).to(call.query.dtype)


class _RunningSoftmax:
    """Attention to the tokens that have been added so far. A `row` is one query of one query head of a stored head."""

    def __init__(self, call: kvplugins.Attention, form: Form) -> None:
        self._query = call.query.float().reshape(form.batch, form.heads, -1, form.key_dim) * call.scale
        self._query_count = call.query.shape[2]
        self._softcap = call.softcap
        by_row = self._query.shape[:3]
        self.output = self._query.new_zeros(*by_row, form.value_dim)
        """`[batch, heads, rows, value dim]`."""

        # The sum of exp(score - top), where `top` is the highest score. That stays finite, so no difference is NaN.
        self._top = self._query.new_full((*by_row, 1), _LOWEST)
        self._total = torch.zeros_like(self._top)
        if call.sink_logits is not None:
            sinks = broadcast(call.sink_logits.float(), call.query.shape[:3], "sink logits").reshape(*by_row, 1)
            self._top = sinks.clamp_min(_LOWEST)
            self._total = (sinks - self._top).exp()

    def add(self, keys: Tensor, values: Tensor, mask: Tensor | None, is_hidden: Tensor | None) -> None:
        """Take in float32 `[batch, heads, tokens, dim]`.

        `mask` is `[batch, heads, query heads of one, queries, tokens]`. `is_hidden` is `[batch, heads, tokens]`, or
        broadcasts to that.
        """
        scores = self._query @ keys.mT
        if self._softcap is not None:
            scores.div_(self._softcap).tanh_().mul_(self._softcap)
        if mask is not None:
            by_query = scores.unflatten(2, (-1, self._query_count))
            if mask.dtype == torch.bool:
                by_query.masked_fill_(~mask, -torch.inf)
            else:
                by_query.add_(mask)
        if is_hidden is not None:
            scores.masked_fill_(is_hidden.unsqueeze(2), -torch.inf)

        top = torch.maximum(self._top, scores.amax(3, keepdim=True))
        earlier = self._total * (self._top - top).exp_()
        weights = scores.sub_(top).exp_()
        self._top = top
        self._total = earlier + weights.sum(3, keepdim=True)
        # The top score adds 1, so the total is less only in a row that has seen nothing. Its output stays 0.
        divisor = self._total.clamp_min(1)
        self.output = (weights.div_(divisor) @ values).addcmul_(self.output, earlier / divisor)


def _add_first_tokens(softmax: _RunningSoftmax, call: kvplugins.Attention, mask: Tensor | None) -> None:
    """Each is masked as the column that it replaces."""
    columns, keys, values = call.first_columns, call.keys.first, call.values.first
    assert columns is not None and keys is not None and values is not None
    if not (columns.shape[2] and call.length):
        return
    in_range = columns.clamp(0, call.length - 1)
    if mask is not None:
        mask = mask.gather(4, in_range[:, :, None, None].expand(*mask.shape[:4], -1))
    softmax.add(keys.float(), values.float(), mask, is_hidden=columns != in_range)


def _add_tile(softmax: _RunningSoftmax, tile: tiles.Tile, first_columns: Tensor | None, mask: Tensor | None) -> None:
    """All of its columns but those that first tokens replace."""
    count = tile.keys.shape[2]
    if mask is not None:
        mask = mask.narrow(4, tile.start, count)
    is_replaced = None
    if first_columns is not None:
        # A spare column at each end takes those that lie outside the tile.
        places = (first_columns - (tile.start - 1)).clamp_(0, count + 1)
        marks = places.new_zeros((*places.shape[:2], count + 2), dtype=torch.bool)
        is_replaced = marks.scatter_(2, places, True)[:, :, 1:-1]
    softmax.add(tile.keys, tile.values, mask, is_hidden=is_replaced)
