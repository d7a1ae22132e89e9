"""Tensors that stand for stored keys and values, so that attention can read them where they lie.

The model's call of `scaled_dot_product_attention` reaches the codec's `attend`. The steps that repeat heads for
grouped-query attention stay lazy. Anything else decodes first, so every model stays right.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._policy import Attention, Codec, Stored
from .track import decode

_SDPA = torch.nn.functional.scaled_dot_product_attention
_ALL = slice(None)


@dataclass(slots=True)
class Snapshot:
    """What one update returns, still encoded. `stored` holds the keys and the values."""

    codec: Codec | None
    stored: tuple[Stored, Stored]
    length: int
    skip: int
    first_columns: Tensor | None
    fused: bool = False
    """Whether attention goes to the codec."""
    _decoded: dict[int, Tensor] = field(default_factory=dict)

    def plain(self, side: int) -> Tensor:
        if side not in self._decoded:
            self._decoded[side] = decode(self.codec, self.stored[side], self.skip, self.first_columns)
        return self._decoded[side]

    def lazy(self, side: int) -> Tensor:
        rows, heads, _, width = self.stored[side].tail.shape
        return Lazy(self, side, (rows, heads, self.length, width))

    def attend(self, query: Tensor, mask: Tensor | None, scale: float | None) -> Tensor | None:
        assert self.codec is not None
        return self.codec.attend(
            Attention(
                query=query,
                keys=self.stored[0],
                values=self.stored[1],
                mask=mask,
                scale=query.shape[-1] ** -0.5 if scale is None else scale,
                length=self.length,
                skip=self.skip,
                first_columns=self.first_columns,
            )
        )


class Lazy(Tensor):
    """One side of a snapshot: `[batch, heads * repeats, tokens, dim]`, or `[batch, heads, repeats, tokens, dim]`."""

    _snapshot: Snapshot
    _side: int
    _size: torch.Size

    @staticmethod
    def __new__(cls: Any, snapshot: Snapshot, side: int, size: tuple[int, ...]) -> "Lazy":
        tail = snapshot.stored[side].tail
        self: Any = Tensor._make_wrapper_subclass(cls, size, dtype=tail.dtype, device=tail.device)
        self._snapshot, self._side, self._size = snapshot, side, torch.Size(size)
        return self

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._size

    def _plain(self) -> Tensor:
        plain = self._snapshot.plain(self._side)
        if plain.shape == self._size:
            return plain
        if len(self._size) == 5:
            return plain.unsqueeze(2).expand(self._size)
        return plain.repeat_interleave(self._size[1] // plain.shape[1], 1)

    def _resized(self, func: Callable[..., Any], args: tuple[Any, ...]) -> tuple[int, ...] | None:
        """The size after `func`, if all that it does is repeat heads."""
        size = self._size
        if func is Tensor.__getitem__:
            index = args[0]
            is_basic = isinstance(index, tuple) and all(item is None or isinstance(item, slice) for item in index)
            if is_basic and index == (_ALL, _ALL, None, _ALL, _ALL) and size[1] == self._heads and len(size) == 4:
                return (*size[:2], 1, *size[2:])
        elif len(size) == 5 and all(type(item) is int for item in args):
            if func is Tensor.expand and size[2] == 1 and (*args[:2], *args[3:]) == (*size[:2], *size[3:]):
                return args if args[2] > 0 else None
            if func is Tensor.reshape and args == (size[0], size[1] * size[2], *size[3:]):
                return args
        return None

    @property
    def _heads(self) -> int:
        return self._snapshot.stored[self._side].tail.shape[1]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            if (output := _attend(*args, **kwargs)) is not None:
                return output
        elif args and isinstance(self := args[0], Lazy):
            if func in _METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if not kwargs:
                tail = self._snapshot.stored[self._side].tail
                is_move = func is Tensor.to and len(args) == 2 and isinstance(args[1], torch.device | torch.dtype)
                if is_move and args[1] in (tail.device, tail.dtype):
                    return self
                if size := self._resized(func, args[1:]):
                    return Lazy(self._snapshot, self._side, size)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Lazy, Lazy._plain, (args, kwargs or {}))
        return func(*args, **kwargs)


_METADATA = {
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "ndim", "requires_grad", "is_cuda")),
}


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The fused result of this SDPA call, or None if it needs plain tensors."""
    if dropout_p or is_causal or not (type(key) is type(value) is Lazy) or type(query) is not Tensor:
        return None
    assert isinstance(key, Lazy) and isinstance(value, Lazy)
    size, shape = key._size, query.shape
    if key._snapshot is not value._snapshot or (key._side, value._side) != (0, 1) or size[:-1] != value._size[:-1]:
        return None
    if len(size) != 4 or len(shape) != 4 or shape[0] != size[0] or shape[3] != size[3] or shape[1] % size[1]:
        return None
    if shape[1] != size[1] and size[1] != 1 and not enable_gqa:
        return None
    if query.requires_grad or (attn_mask is not None and attn_mask.requires_grad):
        return None
    snapshot = key._snapshot
    output = snapshot.attend(query, attn_mask, scale) if snapshot.fused else None
    if output is None and query.is_cpu and size[1] != key._heads:
        # torch's CPU kernel can share heads even under a mask, which spares a copy of the layer for each query head.
        return _SDPA(query, snapshot.plain(0), snapshot.plain(1), attn_mask, scale=scale, enable_gqa=True)
    return output
