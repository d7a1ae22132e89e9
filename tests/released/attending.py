"""Two codecs with an `attend` of their own. They know the fields that `Attention` had in 0.1.0, and no later one."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import kvplugins


class Call(NamedTuple):
    """What one call of `attend` was given."""

    blocks: int
    skip: int
    has_first: bool
    has_mask: bool


CALLS: list[Call] = []


def columns(codec: kvplugins.Codec, stored: kvplugins.Stored, attention: kvplugins.Attention) -> Tensor:
    """The keys or the values as `[batch, heads, length, dim]`."""
    x = stored.tail
    batch, heads, _, dim = x.shape
    assert (dim, x.dtype) == (stored.site.width, stored.site.dtype)
    if stored.blocks:
        blocks = codec.decode(dict(stored.blocks), stored.site).to(x.dtype)
        assert blocks.shape == (batch, heads, blocks.shape[2], codec.block_tokens, dim)
        assert 0 <= attention.skip < codec.block_tokens
        x = torch.cat([blocks.flatten(2, 3)[:, :, attention.skip :], x], 2)
    assert x.shape[2] == attention.length

    if attention.first_columns is not None:
        rows, column_heads, count = attention.first_columns.shape
        assert rows in (1, batch) and column_heads in (1, heads) and attention.first_columns.dtype == torch.int64
        assert stored.first.shape == (batch, heads, count, dim)
        for column, token in zip(attention.first_columns.unbind(2), stored.first.unbind(2)):
            is_here = torch.arange(attention.length) == column.unsqueeze(2)
            x = torch.where(is_here.unsqueeze(3), token.unsqueeze(2), x)
    return x


def softmax_attention(codec: kvplugins.Codec, attention: kvplugins.Attention) -> Tensor:
    query, mask = attention.query, attention.mask
    assert (attention.keys.site.role, attention.values.site.role) == ("keys", "values")
    assert query.ndim == 4 and 1 <= query.shape[2] <= 8
    keys, values = columns(codec, attention.keys, attention), columns(codec, attention.values, attention)
    repeats = query.shape[1] // keys.shape[1]
    scores = query @ keys.repeat_interleave(repeats, 1).mT * attention.scale
    if mask is not None:
        assert torch.broadcast_shapes(mask.shape, scores.shape) == scores.shape
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(3).nan_to_num(0) @ values.repeat_interleave(repeats, 1)


def note(attention: kvplugins.Attention) -> None:
    blocks = max((part.shape[2] for part in attention.keys.blocks.values()), default=0)
    CALLS.append(Call(blocks, attention.skip, attention.first_columns is not None, attention.mask is not None))


@dataclass(frozen=True)
class Split(kvplugins.Codec):
    """Each number as the sum of two bfloat16. That is nearly exact, so the stock cache is its oracle."""

    block_tokens = 4
    residual = 2
    exact_first = 2
    tolerance = 1e-4

    def encode(self, x: Tensor, site: kvplugins.Site) -> dict[str, Tensor]:
        assert x.shape[3:] == (self.block_tokens, site.width)
        high = x.bfloat16()
        return {"high": high, "low": (x - high).bfloat16()}

    def decode(self, parts: dict[str, Tensor], site: kvplugins.Site) -> Tensor:
        assert set(parts) == {"high", "low"}
        return parts["high"].float() + parts["low"].float()

    def attend(self, attention: kvplugins.Attention) -> Tensor:
        note(attention)
        return softmax_attention(self, attention)


@dataclass(frozen=True)
class OwnKivi(kvplugins.installed_policies()["kivi"]):
    """The built-in kivi. It reads the packed keys, then attends itself or, with `delegate`, leaves that to kivi."""

    delegate: bool = False

    def attend(self, attention: kvplugins.Attention) -> Tensor | None:
        note(attention)
        if blocks := attention.keys.blocks:
            batch, heads, _, dim = attention.keys.tail.shape
            codes, scales = blocks["codes"], blocks["scales"]
            assert set(blocks) == {"codes", "scales"}
            assert (codes.dtype, scales.dtype) == (torch.uint8, torch.bfloat16)
            assert codes.shape == (batch, heads, codes.shape[2], dim * self.bits // 8, self.group_size)
            assert scales.shape == (batch, heads, codes.shape[2], 2, 1, dim)
        return super().attend(attention) if self.delegate else softmax_attention(self, attention)


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {"split": Split, "own_kivi": OwnKivi}
