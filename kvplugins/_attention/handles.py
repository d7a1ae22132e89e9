"""Tensors that stand for a step's keys and values, so that attention can read them where they lie.

They are how the host's attention finds the step. In a model that goes round transformers' attention interface, the
lazy ones catch `scaled_dot_product_attention` themselves, and stay lazy through the steps that repeat heads for
grouped-query attention. Anything else decodes them first, so every model stays right.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._storage.entries import KEYS, VALUES, Entries, Role
from .step import Step

if TYPE_CHECKING:
    from .._fixed.step import FixedStep

_SDPA = torch.nn.functional.scaled_dot_product_attention
_ALL = slice(None)
_without_data = Tensor._make_wrapper_subclass


class Handle(Tensor):
    """The keys or the values of a step."""

    __slots__ = ("_role", "_step")
    _step: "Step | FixedStep"
    _role: Role

    def plain(self) -> Tensor:
        """The numbers that it stands for."""
        return self._step.decoded(self._role)

    @property
    def step(self) -> "Step | FixedStep":
        return self._step

    def on(self, step: Step) -> "Handle":
        """The same role in another step, with the heads repeated as here."""
        return Decoded.of(step, self._role)


class Decoded(Handle):
    """A handle that has its numbers, for autograd, which cannot see through a lazy one. What it gives is plain."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, step: Step, role: Role) -> "Decoded":
        self = step.decoded(role).as_subclass(cls)
        self._step, self._role = step, role
        return self


class Lazy(Handle):
    """A handle with no data: `[batch, heads * repeats, tokens, dim]`, or `[batch, heads, repeats, tokens, dim]`."""

    __slots__ = ("_like", "_size")
    _size: tuple[int, ...]
    _like: Tensor
    """Any number of tokens of the same role, which have the heads, the dtype and the device."""

    @staticmethod
    def __new__(cls: Any, step: "Step | FixedStep", role: Role, like: Tensor, size: tuple[int, ...]) -> "Lazy":
        self: Any = _without_data(cls, size, dtype=like.dtype, device=like.device)
        self._step, self._role, self._like, self._size = step, role, like, size
        return self

    @classmethod
    def pair(cls, step: Step, like: Entries) -> tuple["Lazy", "Lazy"]:
        """The keys and the values of a step, whose tokens are as those of `like`."""
        keys, values = like[KEYS], like[VALUES]
        length = step.snapshot.length
        rows, heads, _, key_dim = keys.shape
        return (
            cls(step, "keys", keys, (rows, heads, length, key_dim)),
            cls(step, "values", values, (rows, heads, length, values.shape[3])),
        )

    def on(self, step: Step) -> "Lazy":
        return Lazy(step, self._role, self._like, (*self._size[:2], step.snapshot.length, self._size[3]))

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._size)

    def plain(self) -> Tensor:
        plain = super().plain()
        if plain.shape == self._size:
            return plain
        if len(self._size) == 5:
            return plain.unsqueeze(2).expand(self._size)
        return plain.repeat_interleave(self._size[1] // plain.shape[1], 1)

    def _size_after(self, func: Callable[..., Any], args: tuple[Any, ...]) -> tuple[int, ...] | None:
        """The size after `func`, if it is one of the three calls of transformers' `repeat_kv`. Otherwise None.

        Those are `x[:, :, None, :, :]`, `expand` along the new axis, and `reshape` to merge that with the heads.
        """
        size = self._size
        if func is Tensor.__getitem__:
            index = args[0]
            is_basic = isinstance(index, tuple) and all(item is None or isinstance(item, slice) for item in index)
            is_unrepeated = len(size) == 4 and size[1] == self._like.shape[1]
            if is_basic and is_unrepeated and index == (_ALL, _ALL, None, _ALL, _ALL):
                return (*size[:2], 1, *size[2:])
        elif len(size) == 5 and all(type(item) is int for item in args):
            if func is Tensor.expand and size[2] == 1 and (*args[:2], *args[3:]) == (*size[:2], *size[3:]):
                return args if args[2] > 0 else None
            if func is Tensor.reshape and args == (size[0], size[1] * size[2], *size[3:]):
                return args
        return None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            output = _attend(*args, **kwargs)
            if output is not None:
                return output
        elif args and isinstance(args[0], Lazy):
            self = args[0]
            if func in _METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if not kwargs:
                is_move = func is Tensor.to and len(args) == 2 and isinstance(args[1], torch.device | torch.dtype)
                if is_move and args[1] in (self._like.device, self._like.dtype):  # to where it is already
                    return self
                if size := self._size_after(func, args[1:]):
                    return Lazy(self._step, self._role, self._like, size)
        return cls.__torch_dispatch__(func, types, args, kwargs)  # which decodes

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Lazy, Lazy.plain, (args, kwargs or {}))
        return func(*args, **kwargs)


_METADATA = {
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "ndim", "requires_grad", "is_cuda")),
}


def step_behind(query: Any, key: Any, value: Any) -> "Step | FixedStep | None":
    """The step whose keys and values these are, if they are handles and the query fits them."""
    if not (isinstance(key, Handle) and isinstance(value, Handle)):
        return None
    if key._step is not value._step or key._role != "keys" or value._role != "values":
        return None
    query_shape, key_shape, value_shape = query.shape, key.shape, value.shape
    if not len(query_shape) == len(key_shape) == len(value_shape) == 4:
        return None
    rows, heads, tokens, dim = key_shape
    values_fit = value_shape[0] == rows and value_shape[1] == heads and value_shape[2] == tokens
    if values_fit and query_shape[0] == rows and query_shape[3] == dim and query_shape[1] % heads == 0:
        return key._step
    return None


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
    """The result of this SDPA call, or None if it needs plain tensors."""
    if dropout_p or is_causal:
        return None
    step = step_behind(query, key, value)
    if step is None:
        return None
    heads = key.shape[1]
    if query.shape[1] != heads and heads != 1 and not enable_gqa:
        return None
    output = step.attend(query, attn_mask, scale)
    if output is not None:
        return output
    keys, values = step.decoded("keys"), step.decoded("values")
    if query.is_cpu and heads != keys.shape[1]:
        # torch's CPU kernel can share heads even under a mask, which spares a copy of the layer for each query head.
        return _SDPA(query, keys, values, attn_mask, scale=scale, enable_gqa=True)
    return None
