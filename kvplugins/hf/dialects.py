"""What a call of each of transformers' attention functions means. They read the same arguments differently."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

from .._attention import masks
from .._eviction.queries import Asked
from .._storage.snapshot import Snapshot
from . import compat, eager

# Arguments that models pass on to attention, and that no attention function reads on a warm cache.
_IDLE = frozenset({"position_ids", "use_cache", "logits_to_keep", "output_hidden_states", "output_router_logits"})
# A window or a choice of tokens that a whole mask has too. Only flash attention, which gets none, reads them.
_IN_THE_MASK = frozenset({"sliding_window", "indices"})


class Call(NamedTuple):
    function: Callable[..., Any]
    module: torch.nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]


class Request(NamedTuple):
    """A call in the terms of `kvplugins.Attention`."""

    mask: Tensor | None
    scale: float | None
    softcap: float | None = None
    sink_logits: Tensor | None = None


class Dialect:
    """A function that we do not know. It runs itself, on the layer's own mask."""

    options: ClassVar[frozenset[str]] = frozenset({"scaling"})
    """The keyword arguments that `_request` accounts for."""
    takes_masks_by_head: ClassVar[bool] = False

    def mask_for_layer(self, mask: Any, snapshot: Snapshot, query: Tensor) -> Any:
        """The model's mask, in the same form, for just the tokens that the layer holds."""
        if isinstance(mask, BlockMask):
            return _block_mask_for_layer(mask, snapshot, query)
        if not isinstance(mask, Tensor):
            return mask
        if mask.ndim == 2:  # flash attention's padding; a layer's held padding is always its leftmost columns, or holes
            return None if snapshot.has_holes else mask[:, -snapshot.length :]
        return masks.for_layer(mask, snapshot, query.shape[1])

    def asked(self, call: Call) -> Asked:
        """What a score needs to know of the call."""
        options = {name: value for name, value in call.options.items() if name in self.options}
        scale = options.get("scaling") or call.query.shape[3] ** -0.5
        return Asked(call.query, float(scale), options.get("softcap") or None, eager.sink_logits(options))

    def read(self, call: Call) -> Request | None:
        """What the call asks for, or None if there is anything in it that we do not understand."""
        for name, value in call.options.items():
            if name in self.options or name in _IDLE or value is None:
                continue
            if name not in ("dropout", "output_attentions") or value:
                return None
        return self._request(call)

    def _request(self, call: Call) -> Request | None:
        return None


class _Sdpa(Dialect):
    takes_masks_by_head = True
    options = _IN_THE_MASK | {"scaling", "is_causal", "position_bias"}

    def _request(self, call: Call) -> Request | None:
        if call.mask is None and call.query.shape[2] > 1:  # causal, counted from the first column
            return None
        if not _is_4d(call.mask):
            return None
        return Request(_with_bias(call.mask, call.options.get("position_bias")), call.options.get("scaling"))


class _Eager(Dialect):
    takes_masks_by_head = True
    options = _IN_THE_MASK | {"scaling", "is_causal", "position_bias", "softcap", "s_aux", "sinks"}

    def _request(self, call: Call) -> Request | None:
        options = call.options
        if not _is_4d(call.mask) or (call.mask is not None and call.mask.dtype == torch.bool):
            return None
        if eager.weights_are_wanted(call.module):
            return None
        if not eager.is_ordinary(call.function, call.module, call.query, call.key, call.value, options):
            return None
        mask = _with_bias(call.mask, options.get("position_bias"))
        return Request(mask, options.get("scaling"), options.get("softcap"), eager.sink_logits(options))


class _Flash(Dialect):
    """Its mask is only the padding. It applies causality and the window itself, to the real tokens."""

    options = frozenset({"scaling", "is_causal", "sliding_window", "softcap", "s_aux"})

    def _request(self, call: Call) -> Request | None:
        options, real = call.options, call.mask
        queries, length, window = call.query.shape[2], call.key.shape[2], call.options.get("sliding_window")
        is_causal = options.get("is_causal")
        if not (call.module.is_causal if is_causal is None else is_causal) or not isinstance(window, int | None):
            return None
        if real is not None and real.shape != (len(call.query), length):
            return None

        mask = None if real is None else real.bool()[:, None, None]
        reach = min(window or length, length)
        if queries > 1 or reach < length:
            if real is None:
                ranks = torch.arange(length, device=call.query.device).unsqueeze(0)
            else:
                ranks = real.cumsum(1)
            distances = (ranks[:, -queries:, None] - ranks[:, None, :]).unsqueeze(1)
            visible = (distances >= 0) & (distances < reach)
            mask = visible if mask is None else mask & visible
        return Request(mask, options.get("scaling"), options.get("softcap") or None, eager.sink_logits(options))


class _Flex(Dialect):
    options = _IN_THE_MASK | {"scaling", "is_causal", "position_bias", "softcap", "s_aux", "kernel_options"}

    def _request(self, call: Call) -> Request | None:
        mask, options = call.mask, call.options
        if isinstance(mask, BlockMask):
            mask = _dense(mask)
        elif mask is not None:  # flex adds it, and reads its first head only
            if not _is_4d(mask) or mask.dtype == torch.bool:
                return None
            mask = mask[:, :1, :, : call.key.shape[2]]
        mask = _with_bias(mask, options.get("position_bias"))
        return Request(mask, options.get("scaling"), options.get("softcap"), eager.sink_logits(options))


UNKNOWN, SDPA, _EAGER = Dialect(), _Sdpa(), _Eager()
_BY_NAME = {"sdpa": SDPA, "flash": _Flash(), "flex": _Flex()}
_STOCK = [(function, _BY_NAME[name]) for name, function in compat.attention_functions().items()]


def dialect_of(function: object) -> Dialect | None:
    """None unless the function is transformers' own, with no wrapper around it."""
    for stock, dialect in _STOCK:
        if function is stock:
            return dialect
    return _EAGER if eager.is_stock(function) else None


def dialect_in_graph(function: object) -> Dialect | None:
    """Likewise, among those whose masks a compiler can follow."""
    dialect = dialect_of(function)
    return dialect if dialect is SDPA or dialect is _EAGER else None


def _is_4d(mask: object) -> bool:
    """Whether it is no mask, or an ordinary one."""
    return mask is None or (type(mask) is Tensor and mask.ndim == 4)


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if bias is None:
        return mask
    if mask is None:
        return bias
    return bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


_dense_masks: WeakKeyDictionary[BlockMask, Tensor] = WeakKeyDictionary()  # one serves all the layers of a step


def _dense(mask: BlockMask) -> Tensor:
    """Boolean `[batch or 1, heads or 1, queries, columns]`: what the mask's blocks and its function both allow."""
    if mask not in _dense_masks:
        rows, heads, queries, columns = mask.shape
        blocks = mask.to_dense().bool()
        blocks = blocks.repeat_interleave(min(mask.BLOCK_SIZE[0], queries), 2)[:, :, :queries]
        blocks = blocks.repeat_interleave(min(mask.BLOCK_SIZE[1], columns), 3)[..., :columns]
        _dense_masks[mask] = blocks & create_mask(mask.mask_mod, rows, heads, queries, columns, blocks.device)
    return _dense_masks[mask]


def _block_mask_for_layer(mask: BlockMask, snapshot: Snapshot, query: Tensor) -> BlockMask:
    if mask.shape[-1] == snapshot.length != snapshot.seen:
        return mask
    rows, query_heads, queries, _ = query.shape
    dense = masks.for_layer(_dense(mask), snapshot, query_heads).expand(rows, query_heads, -1, -1)
    fitted = create_block_mask(
        lambda row, head, at, column: dense[row, head, at, column],
        rows,
        query_heads,
        queries,
        dense.shape[-1],
        device=query.device,
    )
    _dense_masks[fitted] = dense
    return fitted
