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


def mark_static(x: Tensor) -> Tensor:
    """Tell the compiler that `x` stays at its address."""
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(x, guard=False)  # torch 2.9 would compile anew for each cache
    return x


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd tracks any of these, so that nothing may be done in place."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def assign(held: Tensor | None, new: Tensor) -> Tensor:
    """A copy of `new`. It is written into `held` where possible, so that a compiled graph finds it at that address."""
    if needs_gradient(held, new):
        return new.clone()
    if held is not None and _can_overwrite(held, new):
        return held.copy_(new)
    return zeros(new, new.shape).copy_(new.detach())


def _can_overwrite(held: Tensor, new: Tensor) -> bool:
    if held.requires_grad:  # a backward pass may still need it
        return False
    return held.shape == new.shape and held.dtype == new.dtype and held.device == new.device


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    """These rows of `x`, written into `x` where possible."""
    return assign(x, x.index_select(0, rows.to(x.device)))


def check_alike(held: Tensor, new: Tensor, token_axis: int, what: str) -> None:
    """Refuse `new` unless it can continue `held`."""

    def traits(x: Tensor) -> tuple[object, ...]:
        other_sizes = list(x.shape)
        del other_sizes[token_axis]
        return other_sizes, x.dtype, x.device

    if traits(held) != traits(new):
        raise kvplugins.KVPluginsError(
            f"The cache holds {what} of {traits(held)}, but got {traits(new)}. "
            "Call cache.reset() first, or make a new cache."
        )
