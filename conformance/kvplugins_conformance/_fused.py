"""Holds a codec's own attention against plain attention on its decoded tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import kvplugins

from ._model import Answer
from ._oracle import Format
from ._verdicts import expect, expect_close, expect_equal

_SCALE = 0.3
_SOFTCAP = 1.5


class Call(NamedTuple):
    """The host's call of `attend`."""

    codec: kvplugins.Codec
    attention: kvplugins.Attention
    is_answered: bool


def has_attend(layer: Any) -> bool:
    return layer.codec is not None and type(layer.codec).attend is not kvplugins.Codec.attend


def _owner(codec: kvplugins.Codec, *methods: str) -> Any:
    return next(cls for cls in type(codec).__mro__ if vars(cls).keys() & methods)


def understood(layer: Any) -> set[str]:
    """What the codec of a planned layer declares. A declaration for a base class's `attend` does not count."""
    if not has_attend(layer) or "understands" not in vars(_owner(layer.codec, "attend", "understands")):
        return set()
    return set(layer.codec.understands(layer.layer))


def _tensors(attention: kvplugins.Attention) -> Iterator[tuple[str, Tensor]]:
    yield "the query", attention.query
    if attention.mask is not None:
        yield "the mask", attention.mask
    for role, stored in (("keys", attention.keys), ("values", attention.values)):
        yield f"the tail of the {role}", stored.tail
        for parts in (stored.blocks, *(getattr(segment, role) for segment in attention.segments)):
            yield from ((f"the {role}' {name!r}", x) for name, x in parts.items())


@contextmanager
def calls_of_attend(codec: kvplugins.Codec) -> Iterator[list[Call]]:
    """Note the calls of all codecs that share this one's `attend`. None may write to what it is given."""
    owner, calls = _owner(codec, "attend"), []
    attend = owner.attend

    def noting(codec: kvplugins.Codec, attention: kvplugins.Attention) -> Any:
        as_given, before = replace(attention), [(name, x, x.clone()) for name, x in _tensors(attention)]
        output = attend(codec, attention)
        for name, x, copy in before:
            is_same = x.equal(copy) or ((x == copy) | (x.isnan() & copy.isnan())).all()
            expect(is_same, f"{name} that attend was given", "no change", "other contents")
        calls.append(Call(codec, as_given, output is not None))
        return output

    with mock.patch.object(owner, "attend", noting):
        yield calls


def check_attention(
    layer: Any, answer: Answer, mask: Tensor, real_columns: Tensor | None, form: Format, loudest: float
) -> list[bool]:
    """Attention on what an update returned must equal attention on plain copies of it.

    Under a score, `real_columns` is False where a head has filler, which any mask has to hide. `loudest` is the
    largest gain of a token. Returns, for each time that the codec was asked, whether it answered.
    """
    assert answer.kv is not None
    if not has_attend(layer):
        return []
    keys, values = (x.clone() for x in answer.kv)
    generator = torch.Generator().manual_seed(answer.span[0])
    shape = (len(keys), form.query_heads, answer.inputs[0].shape[2], form.key_dim)
    query = torch.randn(shape, generator=generator) * min((32 / form.key_dim) ** 0.5, 1)  # as models scale their scores
    if form.activations:
        query, size = query / float(form.activations.keys.float().std()), float(form.activations.values.abs().max())
    else:
        query, size = query / loudest, loudest
    query = query.to(keys)
    tolerance = size * (1e-3 if keys.dtype == torch.float32 else 8e-2)
    if layer.tolerance and keys.dtype == torch.float32:  # each channel adds the rounding of 16 bits
        tolerance *= max(form.key_dim / 32, 1) ** 0.5
        tolerance *= max(form.key_dim / 128, 1) ** 0.5  # a wide sum fits 32 bits only if its terms get fewer
    masks = _masks(answer, mask, real_columns, query, generator)
    requests = {name: (given, _SCALE) for name, given in masks.items()}
    if keys.dtype == torch.float32:
        requests["scores too large for a plain exp"] = masks["a boolean mask"], 8.0

    with calls_of_attend(layer.codec) as calls:
        for name, (given, scale) in requests.items():
            truth = scaled_dot_product_attention(query, keys, values, given, scale=scale, enable_gqa=True)
            found = scaled_dot_product_attention(query, *answer.kv, given, scale=scale, enable_gqa=True)
            expect_equal("the dtype of attention", truth.dtype, found.dtype)
            # A lossy codec may compute its scores in 16 bits, so its error grows with them.
            growth = scale / _SCALE if layer.tolerance else 1
            expect_close(f"attention with {name}", truth.nan_to_num(), found, tolerance * growth)
    answered = [call.is_answered for call in calls]
    is_reordered = any(part.compileable and part.part == "kv" for part in layer.parts)  # its columns, in rings
    if calls and not is_reordered:
        # The host asks no more in a step once the codec has declined, but a model may begin with any of these.
        extras = _with_all_it_understands(understood(layer), query, generator)
        asked: dict[str, dict[str, Any]] = (
            {} if all(answered) else {name: {"mask": given} for name, given in masks.items()}
        )
        asked |= {name: {"mask": masks["a mask of biases"], **fields} for name, fields in extras.items()}
        for name, fields in asked.items():
            attention = replace(calls[0].attention, **fields)
            truth = _plain_attention(attention, keys, values)
            output = calls[0].codec.attend(attention)
            answered.append(output is not None)
            if output is not None:
                expect_close(f"attention with {name}", truth, output, tolerance)
    return answered


def _masks(
    answer: Answer, mask: Tensor, real_columns: Tensor | None, query: Tensor, generator: torch.Generator
) -> dict[str, Tensor | None]:
    (length, offset), (_, heads, queries, _) = answer.span, query.shape
    columns = torch.arange(offset, offset + length)
    causal = columns <= torch.arange(mask.shape[1] - queries, mask.shape[1]).unsqueeze(1)
    if real_columns is None:
        visible = causal & mask[:, None, None, columns.clamp_max(mask.shape[1] - 1)]
    else:
        visible = causal & real_columns.repeat_interleave(heads // real_columns.shape[1], 1).unsqueeze(2)
    blind = visible.clone()
    blind[-1, :, 0] = False
    biases = 2 * torch.randn(len(visible), heads, queries, length, generator=generator).to(query.dtype)
    masks = {
        "a boolean mask": visible,
        "an additive mask": torch.zeros(visible.shape, dtype=query.dtype).masked_fill(~visible, -torch.inf),
        "a mask of biases": biases.masked_fill(~visible, torch.finfo(query.dtype).min),
        "a mask for each head": visible & (torch.rand(heads, queries, length, generator=generator) < 0.7),
        "a query that sees nothing": blind,
    }
    on_device: dict[str, Tensor | None] = {name: x.to(query.device) for name, x in masks.items()}
    if (mask if real_columns is None else real_columns).all():
        on_device["no mask"] = None
    return on_device


def _with_all_it_understands(names: set[str], query: Tensor, generator: torch.Generator) -> dict[str, dict[str, Any]]:
    """Fields of `Attention` that only some models set: each alone, and both."""
    sink_logits = (4 + 2 * torch.randn(1, query.shape[1], 1, generator=generator)).to(query)
    fields = {name: x for name, x in (("softcap", _SOFTCAP), ("sink_logits", sink_logits)) if name in names}
    alone = {name: {name: x} for name, x in fields.items()}
    return alone | {" and ".join(fields): fields} if fields else {}


def _plain_attention(attention: kvplugins.Attention, keys: Tensor, values: Tensor) -> Tensor:
    """As the contract words it, in float32."""
    query, mask = attention.query.float(), attention.mask
    keys, values = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = query @ keys.mT * attention.scale
    if attention.softcap is not None:
        scores = attention.softcap * torch.tanh(scores / attention.softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if attention.sink_logits is not None:
        scores = torch.cat([scores, attention.sink_logits.float().expand(scores.shape[:3]).unsqueeze(3)], 3)
    return scores.softmax(3)[..., : keys.shape[2]].nan_to_num() @ values
