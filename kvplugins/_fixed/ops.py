"""A codec's three methods as custom operators, which a compiler calls without looking inside.

On an accelerator they never read a tensor, so a CUDA graph can hold them. On the CPU, reading is free and saves work.
Each has a *fake*, which tells the compiler the shapes of its results. Operators can take only lists of tensors:

    tail    the keys and the values
    blocks  the codec's tensors, in the order of `Form.blank`
    first   nothing, or the first keys, their values and their columns
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._policy import Attention, Stored
from .._storage import coding
from .._storage.entries import concatenated, of_role
from .._storage.first import overlaid
from .coder import Coder, by_number

_DENSE = torch.contiguous_format
_library = torch.library.Library("kvplugins", "DEF")
_library.define(
    "encode(SymInt coder, Tensor keys, Tensor values, Tensor labels, Tensor slots, Tensor is_due) -> Tensor[]"
)
_library.define("decode(SymInt coder, str role, Tensor[] tail, Tensor[] blocks) -> Tensor")
_library.define(
    "attend(SymInt coder, Tensor query, Tensor mask, Tensor[] tail, Tensor[] blocks, Tensor[] first, Tensor filled, "
    "float scale, float? softcap, Tensor? sink_logits) -> Tensor"
)


def _encode(number: int, keys: Tensor, values: Tensor, labels: Tensor, slots: Tensor, is_due: Tensor) -> list[Tensor]:
    """The tokens in these slots, as `len(is_due)` blocks. Those that are not due come out blank."""
    coder = by_number[number]
    if is_due.is_cpu and not is_due[0]:
        blank = coder.form(keys, values).blank.values()
        return [x.expand(len(keys), -1, len(is_due), *x.shape[3:]).clone(memory_format=_DENSE) for x in blank]
    is_due = is_due.unsqueeze(1).expand(-1, coder.codec.block_tokens).flatten()
    labels = torch.where(is_due, labels.index_select(2, slots), -1)
    blocks = concatenated(list(coder.slabs(keys.index_select(2, slots), values.index_select(2, slots), labels)))
    return [x.clone(memory_format=_DENSE) for x in blocks.values()]


def _encode_fake(
    number: int, keys: Tensor, values: Tensor, labels: Tensor, slots: Tensor, is_due: Tensor
) -> list[Tensor]:
    blank = by_number[int(number)].form(keys, values).blank.values()
    rows, count = keys.shape[0], is_due.shape[0]
    return [keys.new_empty((rows, x.shape[1], count, *x.shape[3:]), dtype=x.dtype) for x in blank]


def _decode(number: int, role: str, tail: list[Tensor], blocks: list[Tensor]) -> Tensor:
    """The tokens of the blocks. `tail` gives only their shapes and dtypes."""
    coder = by_number[number]
    return coder.decode(role, blocks, coder.form(*tail)).clone(memory_format=_DENSE)


def _decode_fake(number: int, role: str, tail: list[Tensor], blocks: list[Tensor]) -> Tensor:
    keys, values = tail
    like = keys if role == "keys" else values
    tokens = blocks[0].shape[2] * by_number[int(number)].codec.block_tokens
    return like.new_empty((*like.shape[:2], tokens, like.shape[3]))


def _attend(
    number: int,
    query: Tensor,
    mask: Tensor,
    tail: list[Tensor],
    blocks: list[Tensor],
    first: list[Tensor],
    filled: Tensor,
    scale: float,
    softcap: float | None,
    sink_logits: Tensor | None,
) -> Tensor:
    """A graph cannot go back to the model's own function, so torch attends if the codec declines."""
    coder = by_number[number]
    used = filled.tolist() if filled.is_cpu else filled
    call = call_of(coder, query, mask, tail, blocks, first, used, scale)
    call.softcap, call.sink_logits = softcap, sink_logits
    output = ask(coder, call)
    if output is None:
        output = _plain_attention(coder, call)
    return output.to(query.dtype).contiguous()


def _attend_fake(number: int, query: Tensor, mask: Tensor, tail: list[Tensor], *others: object) -> Tensor:
    _, values = tail
    return query.new_empty((*query.shape[:3], values.shape[3]))


for _name, _real, _fake in (
    ("encode", _encode, _encode_fake),
    ("decode", _decode, _decode_fake),
    ("attend", _attend, _attend_fake),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvplugins::{_name}", _fake, lib=_library)

encode = torch.ops.kvplugins.encode.default
decode = torch.ops.kvplugins.decode.default
attend = torch.ops.kvplugins.attend.default


def call_of(
    coder: Coder,
    query: Tensor,
    mask: Tensor,
    tail: Sequence[Tensor],
    blocks: Sequence[Tensor],
    first: Sequence[Tensor],
    filled: Sequence[int] | Tensor,
    scale: float,
) -> Attention:
    """What the codec is asked. `mask` is in the stored order.

    `filled` has the slots in use, of the blocks and of the tail. If the host knows them, the codec gets no others.
    """
    form = coder.form(*tail)
    size = coder.codec.block_tokens
    if not isinstance(filled, Tensor):
        used_blocks, used_tail = filled
        tail_start = blocks[0].shape[2] * size if blocks else 0
        tail_mask = mask.narrow(-1, tail_start, used_tail)
        tail = [x.narrow(2, 0, used_tail) for x in tail]
        if used_blocks:
            mask = torch.cat([mask.narrow(-1, 0, used_blocks * size), tail_mask], -1)
            blocks = [x.narrow(2, 0, used_blocks) for x in blocks]
        else:
            mask, blocks, first = tail_mask, [], []
    named = form.named(blocks)
    sites = form.encoder.sites
    tail_keys, tail_values = tail
    first_keys, first_values, first_columns = first if first else (None, None, None)
    return Attention(
        query=query,
        keys=Stored(site=sites.keys, blocks=of_role("keys", named), tail=tail_keys, first=first_keys),
        values=Stored(site=sites.values, blocks=of_role("values", named), tail=tail_values, first=first_values),
        mask=mask,
        scale=scale,
        length=mask.shape[-1],
        skip=0,
        first_columns=first_columns,
        filled=filled if isinstance(filled, Tensor) else None,
    )


def ask(coder: Coder, call: Attention) -> Tensor | None:
    """The codec's own attention, or None if it cannot or will not."""
    needed = [name for name in ("softcap", "sink_logits") if getattr(call, name) is not None]
    if needed and not coder.form(call.keys.tail, call.values.tail).understood.issuperset(needed):
        return None
    return coder.codec.attend(call)


def _plain_attention(coder: Coder, call: Attention) -> Tensor:
    assert call.mask is not None
    keys, values = _decoded(coder, call, call.keys), _decoded(coder, call, call.values)
    rows, query_heads, queries, _ = call.query.shape
    grouped = call.query.reshape(rows, keys.shape[1], -1, keys.shape[3]).to(keys.dtype) * call.scale
    scores = (grouped @ keys.mT).float().view(rows, query_heads, queries, -1)
    if call.softcap is not None:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    if call.mask.dtype == torch.bool:
        scores = scores.masked_fill(~call.mask, -torch.inf)
    else:
        scores = scores + call.mask
    if call.sink_logits is not None:
        scores = torch.cat([scores, call.sink_logits.float().expand(scores.shape[:3]).unsqueeze(3)], 3)
    sees_nothing = scores.isneginf().all(3, keepdim=True)
    weights = scores.softmax(3).masked_fill(sees_nothing, 0)[..., : call.length]
    output = weights.reshape(*grouped.shape[:3], -1).to(values.dtype) @ values
    return output.view(rows, query_heads, queries, -1)


def _decoded(coder: Coder, call: Attention, stored: Stored) -> Tensor:
    if not (call.keys.blocks or call.values.blocks):
        return stored.tail
    sealed = coding.decode(coder.codec, dict(stored.blocks), stored.site, stored.tail.shape[1])
    if stored.first is None or call.first_columns is None:
        return torch.cat([sealed, stored.tail], 2)
    return overlaid([sealed, stored.tail], stored.first, call.first_columns)
