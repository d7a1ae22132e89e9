"""Quantization and attention in plain torch. The kernels are tested against this, and it serves where they cannot."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

import kvplugins

from . import transform
from .layout import Packing
from .transform import Transform

REFIT_ROUNDS = 4
_LARGEST = torch.finfo(torch.bfloat16).max


def quantize(x: Tensor, bits: int, group_size: int) -> dict[str, Tensor]:
    """Quantize `[..., depth, lanes]`. All arithmetic is on halves of the numbers, whose differences cannot overflow."""
    halves = x.float().clamp(-_LARGEST, _LARGEST) * 0.5
    lanes = x.shape[-1]
    in_whole_groups = lanes // group_size * group_size
    pieces = []  # each is [..., depth, groups, lanes of a group]
    if in_whole_groups:
        pieces.append(halves[..., :in_whole_groups].unflatten(-1, (-1, group_size)))
    if in_whole_groups < lanes:  # a shorter last group
        pieces.append(halves[..., in_whole_groups:].unsqueeze(-2))
    fitted = [_fit(groups, levels=2**bits - 1) for groups in pieces]
    codes = torch.cat([codes.flatten(-2) for codes, _ in fitted], -1)
    scales = torch.cat([scales for _, scales in fitted], -1)
    return {"codes": _pack(codes, bits), "scales": scales.mT.contiguous()}


def _fit(halves: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """Codes for `[..., depth, groups, lanes]`, and their scales and offsets as `[..., 2, depth, groups]`."""
    low = halves.amin(-1, keepdim=True)
    span = halves.amax(-1, keepdim=True) - low
    # Each group is moved to the range 0 to 1. There a code stands for `base + step * code`.
    unit = (halves - low) / span.clamp_min(torch.finfo(torch.float32).tiny)
    mean = unit.mean(-1, keepdim=True)
    step, base = torch.full_like(low, 1 / levels), torch.zeros_like(low)
    for _ in range(REFIT_ROUNDS):  # choose codes for the line, then the least-squares line for the codes
        codes = ((unit - base) / step).round().clamp(0, levels)
        code_mean = codes.mean(-1, keepdim=True)
        centered = codes - code_mean
        variance = (centered * centered).sum(-1, keepdim=True)
        step = torch.where(variance > 0, (centered * unit).sum(-1, keepdim=True) / variance, step)
        base = mean - step * code_mean
    # The offset is rounded down and the scale reaches from there to the top, so rounding clips nothing.
    bottom = (2 * (low + base * span)).clamp(-_LARGEST, _LARGEST)
    offset = bottom.bfloat16()
    offset = torch.where(offset > bottom, offset.nextafter(torch.full_like(offset, -torch.inf)), offset)
    half_offset = offset.float() * 0.5
    scale = (2 * (step * span + (bottom * 0.5 - half_offset) / levels)).clamp_max(_LARGEST).bfloat16()
    codes = ((halves - half_offset) / (scale.float() * 0.5)).nan_to_num(0).round().clamp(0, levels)
    return codes.to(torch.uint8), torch.stack([scale[..., 0], offset[..., 0]], -3)


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device).unsqueeze(1)


def _pack(codes: Tensor, bits: int) -> Tensor:
    per_byte = 8 // bits
    codes = pad(codes, (0, 0, 0, -codes.shape[-2] % per_byte)).unflatten(-2, (-1, per_byte))
    return (codes << _shifts(bits, codes.device)).sum(-2, dtype=torch.uint8)


def dequantize(parts: Mapping[str, Tensor], bits: int, group_size: int, dtype: torch.dtype) -> Tensor:
    """Invert `quantize`. The result is finite in `dtype`."""
    packed = parts["codes"]
    # Halves again, each as [..., depth, groups, 1].
    scale, offset = (parts["scales"].float() * 0.5).mT.unsqueeze(-1).unbind(-4)
    depth, groups, _ = scale.shape[-3:]
    lanes = packed.shape[-1]
    codes = (packed.unsqueeze(-2) >> _shifts(bits, packed.device)).bitwise_and_(2**bits - 1)
    codes = codes.flatten(-3, -2)[..., :depth, :]
    if lanes > group_size and lanes % group_size:
        codes = pad(codes, (0, -lanes % group_size))
    x = codes.unflatten(-1, (groups, -1)).float().mul_(scale).add_(offset).mul_(2)
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return x.clamp_(-largest, largest).flatten(-2)[..., :lanes]


def attend(call: kvplugins.Attention, packing: Packing | Transform | None) -> Tensor:
    """What every attention kernel must compute, in float32."""
    repeats = call.query.shape[1] // call.keys.tail.shape[1]
    keys = columns(call, "keys", packing).repeat_interleave(repeats, 1)
    values = columns(call, "values", packing).repeat_interleave(repeats, 1)
    scores = (call.query.float() @ keys.mT) * call.scale  # [batch, query heads, queries, length]
    if call.softcap is not None:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if call.mask is not None and call.mask.dtype == torch.bool:
        scores = scores.masked_fill(~call.mask, -torch.inf)
    elif call.mask is not None:
        scores = scores + call.mask.float()
    if call.sink_logits is not None:  # one more column, which takes weight but has no value
        scores = torch.cat([scores, call.sink_logits.float().expand(scores.shape[:3]).unsqueeze(3)], 3)
    sees_nothing = scores.isneginf().all(3, keepdim=True)
    weights = scores.softmax(3).masked_fill(sees_nothing, 0)
    return weights[..., : call.length] @ values


def columns(call: kvplugins.Attention, role: str, packing: Packing | Transform | None) -> Tensor:
    """The `"keys"` or `"values"` that a call attends to, as float32 `[batch, heads, length, dim]`."""
    stored = call.keys if role == "keys" else call.values
    pieces = []
    if stored.blocks:
        pieces.append(_unpack(stored.blocks, role, packing))
    pieces += [_tokens_of(segment, role, packing) for segment in call.segments]
    pieces.append(stored.tail.float())
    x = torch.cat(pieces, 2)[:, :, call.skip :]

    # Each of the first tokens replaces the column that `first_columns` names.
    if call.first_columns is not None and stored.first is not None:
        for column, token in zip(call.first_columns.unbind(2), stored.first.float().unbind(2)):
            here = torch.arange(call.length, device=x.device) == column.unsqueeze(2)
            x = torch.where(here.unsqueeze(3), token.unsqueeze(2), x)
    return x


def _tokens_of(segment: kvplugins.Segment, role: str, packing: Packing | Transform | None) -> Tensor:
    """What the rows of the batch read of a segment, as `[batch, heads, tokens, dim]`."""
    parts = segment.keys if role == "keys" else segment.values
    if segment.starts is not None:  # the heads lie end to end in one stored head
        rows = torch.arange(len(segment.starts)).view(-1, 1, 1)
        entries = (segment.starts.unsqueeze(2) + torch.arange(segment.length)).clamp_min(0)
        parts = {name: x[rows, 0, entries] for name, x in parts.items()}
    tokens = _unpack(parts, role, packing) if segment.sealed else parts["tokens"].float()
    return tokens if segment.rows is None else tokens[list(segment.rows)]


def _unpack(parts: Mapping[str, Tensor], role: str, packing: Packing | Transform | None) -> Tensor:
    """The tokens of sealed blocks, as `[rows, heads, tokens, dim]`."""
    assert packing is not None
    if isinstance(packing, Transform):
        coder = packing.keys if role == "keys" else packing.values
        return transform.decode(parts, coder, torch.float32).flatten(2, 3)
    if role == "keys":
        return dequantize(parts, packing.key_bits, packing.group_size, torch.float32).mT.flatten(2, 3)
    return dequantize(parts, packing.value_bits, packing.group_size, torch.float32).flatten(2, 3)
