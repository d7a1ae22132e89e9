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
_BIASES = "a mask of biases"


class Call(NamedTuple):
    """The host's call of `attend`."""

    codec: kvplugins.Codec
    attention: kvplugins.Attention
    is_answered: bool


def has_attend(layer: Any) -> bool:
    return layer.codec is not None and type(layer.codec).attend is not kvplugins.Codec.attend


def _owner(codec: kvplugins.Codec, *methods: str) -> Any:
    """The most derived of the codec's classes that defines any of these methods."""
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
    calls: list[Call] = []
    owner = _owner(codec, "attend")
    attend = owner.attend

    def noting(codec: kvplugins.Codec, attention: kvplugins.Attention) -> Any:
        as_given = replace(attention)  # a copy, since the codec may set its fields
        before = [(name, x, x.clone()) for name, x in _tensors(attention)]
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
    length, _ = answer.span
    generator = torch.Generator().manual_seed(length)
    query = _query(answer, form, loudest, generator).to(keys)
    tolerance = _tolerance(layer, keys.dtype, form, loudest)
    masks = _masks(answer, mask, real_columns, query, generator)
    requests = {name: (given, _SCALE) for name, given in masks.items()}
    if keys.dtype == torch.float32:
        requests["scores too large for a plain exp"] = masks["a boolean mask"], 8.0
    # A fixed-shape part stores its columns in rings, so the codec's calls have them in another order than `keys`.
    is_reordered = any(part.compileable and part.part == "kv" for part in layer.parts)

    with calls_of_attend(layer.codec) as calls:
        for name, (given, scale) in requests.items():
            truth = scaled_dot_product_attention(query, keys, values, given, scale=scale, enable_gqa=True)
            found = scaled_dot_product_attention(query, *answer.kv, given, scale=scale, enable_gqa=True)
            expect_equal("the dtype of attention", truth.dtype, found.dtype)
            if is_reordered and name == _BIASES:
                # A query of padding sees nothing, so a finite mask gives it the mean of all columns, of which a ring
                # has another number. No model reads that result: it only has to be finite.
                assert given is not None
                is_padding = (given == torch.finfo(given.dtype).min).all(-1, keepdim=True)
                truth = torch.where(is_padding, found.nan_to_num(0, 0, 0), truth)
            # A lossy codec may compute its scores in 16 bits, so its error grows with them.
            growth = scale / _SCALE if layer.tolerance else 1
            expect_close(f"attention with {name}", truth.nan_to_num(), found, tolerance * growth)
    answered = [call.is_answered for call in calls]
    if not calls or is_reordered:
        return answered

    # Call the codec directly, with the first call's tokens and other fields.
    variations: dict[str, dict[str, Any]] = {}
    if not all(answered):  # the host asks no more in a step once the codec has declined, but any mask may come first
        for name, given in masks.items():
            variations[name] = {"mask": given}
    for name, fields in _optional_fields(understood(layer), query, generator).items():
        variations[name] = {"mask": masks[_BIASES], **fields}
    for name, fields in variations.items():
        attention = replace(calls[0].attention, **fields)
        truth = _plain_attention(attention, keys, values)
        output = calls[0].codec.attend(attention)
        answered.append(output is not None)
        if output is not None:
            expect_close(f"attention with {name}", truth, output, tolerance)
    return answered


def _query(answer: Answer, form: Format, loudest: float, generator: torch.Generator) -> Tensor:
    """A random query for each new token, small enough that its scores are of a usual size."""
    batch, _, new_tokens, _ = answer.inputs[0].shape
    query = torch.randn(batch, form.query_heads, new_tokens, form.key_dim, generator=generator)
    query *= min((32 / form.key_dim) ** 0.5, 1)  # as models scale their scores
    key_size = float(form.activations.keys.float().std()) if form.activations else loudest
    return query / key_size


def _tolerance(layer: Any, dtype: torch.dtype, form: Format, loudest: float) -> float:
    """How far any number of the output may be off."""
    value_size = float(form.activations.values.abs().max()) if form.activations else loudest
    if dtype != torch.float32:
        return value_size * 8e-2
    tolerance = value_size * 1e-3
    if layer.tolerance:  # a lossy codec may multiply in 16 bits
        tolerance *= max(form.key_dim / 32, 1) ** 0.5  # each channel adds its rounding
        tolerance *= max(form.key_dim / 128, 1) ** 0.5  # a wide sum fits 32 bits only if its terms get fewer
    return tolerance


def _masks(
    answer: Answer, mask: Tensor, real_columns: Tensor | None, query: Tensor, generator: torch.Generator
) -> dict[str, Tensor | None]:
    """Each kind of mask that a model may give, by its description. `mask` is `[batch, tokens]`, False for padding."""
    length, offset = answer.span
    _, heads, queries, _ = query.shape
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
        _BIASES: biases.masked_fill(~visible, torch.finfo(query.dtype).min),
        "a mask for each head": visible & (torch.rand(heads, queries, length, generator=generator) < 0.7),
        "a query that sees nothing": blind,
    }
    on_device: dict[str, Tensor | None] = {name: x.to(query.device) for name, x in masks.items()}
    is_real = mask if real_columns is None else real_columns
    if is_real.all():
        on_device["no mask"] = None
    return on_device


def _optional_fields(names: set[str], query: Tensor, generator: torch.Generator) -> dict[str, dict[str, Any]]:
    """Those fields of `Attention` in `names` that only some models set: each alone, and both together."""
    sink_logits = (4 + 2 * torch.randn(1, query.shape[1], 1, generator=generator)).to(query)
    variations: dict[str, dict[str, Any]] = {}
    if "softcap" in names:
        variations["softcap"] = {"softcap": _SOFTCAP}
    if "sink_logits" in names:
        variations["sink_logits"] = {"sink_logits": sink_logits}
    if "softcap" in names and "sink_logits" in names:
        variations["softcap and sink_logits"] = {"softcap": _SOFTCAP, "sink_logits": sink_logits}
    return variations


def _plain_attention(attention: kvplugins.Attention, keys: Tensor, values: Tensor) -> Tensor:
    """As the contract words it, in float32."""
    query, mask = attention.query.float(), attention.mask
    keys, values = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = query @ keys.mT * attention.scale
    if attention.softcap is not None:
        scores = attention.softcap * torch.tanh(scores / attention.softcap)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -torch.inf)
    elif mask is not None:
        scores = scores + mask
    if attention.sink_logits is not None:
        scores = torch.cat([scores, attention.sink_logits.float().expand(scores.shape[:3]).unsqueeze(3)], 3)
    return scores.softmax(3)[..., : keys.shape[2]].nan_to_num() @ values
