"""What a call of each of transformers' attention functions means: SDPA, eager, flash and flex.

They take the same arguments and read them differently, so each has a *dialect* here. It translates a call into a
`Request` for the codec, and cuts the model's mask for one layer. An ordinary mask broadcasts to `[batch, heads,
queries, columns]`, and is either boolean or added to the scores.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

from .._attention import masks
from .._eviction.queries import NewQueries
from .._storage.snapshot import Snapshot
from . import compat, eager

# Arguments that models pass on to attention, and that no attention function reads on a warm cache.
_UNREAD = frozenset({"position_ids", "use_cache", "logits_to_keep", "output_hidden_states", "output_router_logits"})
# These repeat what an ordinary mask already says. Only flash attention, which gets no such mask, reads them.
_IN_THE_MASK = frozenset({"sliding_window", "indices"})
# A codec can attend only while these are off.
_MUST_BE_OFF = frozenset({"dropout", "output_attentions"})


class AttentionCall(NamedTuple):
    """The model's attention function, and the arguments that the model gave it."""

    function: Callable[..., Any]
    module: torch.nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]


class Request(NamedTuple):
    """A call in the terms of `kvplugins.Attention`. The fields are the arguments of a step's `attend`, in order."""

    mask: Tensor | None
    scale: float | None
    softcap: float | None = None
    sink_logits: Tensor | None = None


class Dialect:
    """This base class is the dialect of a function that we do not know. That runs itself, on the layer's own mask."""

    known_options: ClassVar[frozenset[str]] = frozenset({"scaling"})
    """The keyword arguments that `_request` accounts for."""
    takes_masks_by_head: ClassVar[bool] = False
    """Whether the function heeds a mask that differs from head to head."""

    def mask_for_layer(self, mask: Any, snapshot: Snapshot, query: Tensor) -> Any:
        """The model's mask, in the same form, for just the tokens that the layer holds."""
        if isinstance(mask, BlockMask):
            return _block_mask_for_layer(mask, snapshot, query)
        if not isinstance(mask, Tensor):
            return mask
        if mask.ndim == 2:
            # Flash attention's mask of the padding. The padding that a layer holds is in its leftmost columns, as in
            # this slice, or else it is among the holes, which are hidden later.
            return None if snapshot.has_holes else mask[:, -snapshot.length :]
        return masks.for_layer(mask, snapshot, query.shape[1])

    def for_score(self, call: AttentionCall) -> NewQueries:
        """What a score needs to know of the call."""
        options = {name: value for name, value in call.options.items() if name in self.known_options}
        scale = options.get("scaling") or call.query.shape[3] ** -0.5
        softcap = options.get("softcap") or None
        return NewQueries(call.query, float(scale), softcap, eager.sink_logits(options))

    def read(self, call: AttentionCall) -> Request | None:
        """What the call asks for, or None if there is anything in it that we do not understand."""
        for name, value in call.options.items():
            if name in self.known_options or name in _UNREAD or value is None:
                continue
            if name not in _MUST_BE_OFF or value:
                return None
        return self._request(call)

    def _request(self, call: AttentionCall) -> Request | None:
        """`read`, for a call whose options are all known."""
        return None


class _Sdpa(Dialect):
    takes_masks_by_head = True
    known_options = _IN_THE_MASK | {"scaling", "is_causal", "position_bias"}

    def _request(self, call: AttentionCall) -> Request | None:
        if call.mask is None and call.query.shape[2] > 1:  # SDPA would make a causal mask that starts at column 0
            return None
        if not _is_ordinary_or_none(call.mask):
            return None
        return Request(_with_bias(call.mask, call.options.get("position_bias")), call.options.get("scaling"))


class _Eager(Dialect):
    takes_masks_by_head = True
    known_options = _IN_THE_MASK | {"scaling", "is_causal", "position_bias", "softcap", "s_aux", "sinks"}

    def _request(self, call: AttentionCall) -> Request | None:
        options = call.options
        if not _is_additive_or_none(call.mask):
            return None
        if not eager.can_inspect_modules() or eager.weights_are_wanted(call.module):
            return None
        if not eager.is_ordinary(call.function, call.module, call.query, call.key, call.value, options):
            return None
        mask = _with_bias(call.mask, options.get("position_bias"))
        return Request(mask, options.get("scaling"), options.get("softcap"), eager.sink_logits(options))


class _Flash(Dialect):
    """Its mask is only the padding. It applies causality and the window itself, to the real tokens."""

    known_options = frozenset({"scaling", "is_causal", "sliding_window", "softcap", "s_aux"})

    def _request(self, call: AttentionCall) -> Request | None:
        options, real = call.options, call.mask
        is_causal = options.get("is_causal")
        if is_causal is None:
            is_causal = call.module.is_causal
        window = options.get("sliding_window")
        if not is_causal or not isinstance(window, int | None):
            return None
        columns = call.key.shape[2]
        if real is not None and real.shape != (len(call.query), columns):
            return None
        mask = _flash_mask(real, call.query, columns, window)
        softcap = options.get("softcap") or None  # here 0 means none
        return Request(mask, options.get("scaling"), softcap, eager.sink_logits(options))


def _flash_mask(real: Tensor | None, query: Tensor, columns: int, window: int | None) -> Tensor | None:
    """What flash attention would see, as a boolean mask. `real` is `[batch, columns]`, with 0 for padding."""
    not_padding = None if real is None else real.bool()[:, None, None]
    queries = query.shape[2]
    reach = min(window, columns) if window else columns
    if queries == 1 and reach == columns:
        return not_padding
    if real is None:
        ranks = torch.arange(columns, device=query.device).unsqueeze(0)
    else:
        ranks = real.cumsum(1)  # padding does not count towards the window
    distances = (ranks[:, -queries:, None] - ranks[:, None, :]).unsqueeze(1)
    in_reach = (distances >= 0) & (distances < reach)
    return in_reach if not_padding is None else not_padding & in_reach


class _Flex(Dialect):
    known_options = _IN_THE_MASK | {"scaling", "is_causal", "position_bias", "softcap", "s_aux", "kernel_options"}

    def _request(self, call: AttentionCall) -> Request | None:
        mask, options = call.mask, call.options
        if isinstance(mask, BlockMask):
            mask = _dense(mask)
        elif mask is not None:  # flex adds it, and reads its first head only
            if not _is_additive_or_none(mask):
                return None
            mask = mask[:, :1, :, : call.key.shape[2]]
        mask = _with_bias(mask, options.get("position_bias"))
        return Request(mask, options.get("scaling"), options.get("softcap"), eager.sink_logits(options))


UNKNOWN = Dialect()
SDPA = _Sdpa()
_EAGER = _Eager()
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


def _is_ordinary_or_none(mask: object) -> bool:
    return mask is None or (type(mask) is Tensor and mask.ndim == 4)


def _is_additive_or_none(mask: Any) -> bool:
    return mask is None or (_is_ordinary_or_none(mask) and mask.dtype != torch.bool)


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if bias is None:
        return mask
    if mask is None:
        return bias
    if mask.dtype == torch.bool:
        return bias.masked_fill(~mask, -torch.inf)
    return bias + mask


_dense_masks: WeakKeyDictionary[BlockMask, Tensor] = WeakKeyDictionary()  # one serves all the layers of a step


def _dense(mask: BlockMask) -> Tensor:
    """Boolean `[batch or 1, heads or 1, queries, columns]`: what the mask's blocks and its function both allow."""
    if mask not in _dense_masks:
        rows, heads, queries, columns = mask.shape
        block_queries, block_columns = mask.BLOCK_SIZE
        blocks = mask.to_dense().bool()
        blocks = blocks.repeat_interleave(min(block_queries, queries), 2)[:, :, :queries]
        blocks = blocks.repeat_interleave(min(block_columns, columns), 3)[..., :columns]
        _dense_masks[mask] = blocks & create_mask(mask.mask_mod, rows, heads, queries, columns, blocks.device)
    return _dense_masks[mask]


def _block_mask_for_layer(mask: BlockMask, snapshot: Snapshot, query: Tensor) -> BlockMask:
    fits_already = mask.shape[-1] == snapshot.length and snapshot.length != snapshot.seen
    if fits_already:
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
