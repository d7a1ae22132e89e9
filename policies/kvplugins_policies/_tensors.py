"""Tensor helpers for the policies that bring whole parts."""

from collections.abc import Sequence

import torch
from torch import Tensor

import kvplugins


def zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros that can be written in place both in and out of inference mode."""
    if torch.compiler.is_compiling():
        return like.new_zeros(shape)
    with torch.inference_mode(False):
        return torch.zeros(tuple(shape), dtype=like.dtype, device=like.device)


def own(x: Tensor) -> Tensor:
    """A copy of `x` that can be written in place both in and out of inference mode."""
    return zeros(x, x.shape).copy_(x.detach())


def pin(x: Tensor) -> Tensor:
    """Tell the compiler that `x` stays at its address."""
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(x)
    return x


def in_graph(*tensors: Tensor | None) -> bool:
    """Whether autograd tracks any of these, so that nothing may be done in place."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def assign(held: Tensor | None, new: Tensor) -> Tensor:
    """Hold `new`, at the address of `held` if it fits."""
    if in_graph(held, new):
        return new.clone()
    if (
        held is None
        or held.requires_grad
        or (held.shape, held.dtype, held.device) != (new.shape, new.dtype, new.device)
    ):
        return own(new)
    return held.copy_(new)


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    return assign(x, x.index_select(0, rows.to(x.device)))


def check_alike(held: Tensor, new: Tensor, token_axis: int, what: str) -> None:
    """Refuse `new` unless it can continue `held`."""

    def traits(x: Tensor) -> tuple[object, ...]:
        return [size for axis, size in enumerate(x.shape) if axis != token_axis % x.ndim], x.dtype, x.device

    if traits(held) != traits(new):
        raise kvplugins.KVPluginsError(
            f"The cache holds {what} of {traits(held)}, but got {traits(new)}. "
            "Call cache.reset() first, or make a new cache."
        )
