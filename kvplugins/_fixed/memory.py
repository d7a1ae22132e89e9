"""Tensors that stay at their addresses, as a graph needs.

Where autograd forbids a write in place, these functions give a new tensor instead. So always keep what they return.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._storage.entries import movable


def zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Zeros that can be written both in and out of inference mode, and that the compiler knows to stay in place."""
    if torch.compiler.is_compiling():
        return like.new_zeros(shape, dtype=dtype)
    with torch.inference_mode(False):
        x = torch.zeros(tuple(shape), dtype=dtype or like.dtype, device=like.device)
    torch._dynamo.mark_static_address(x, guard=False)  # torch 2.9 would compile anew for each cache
    return x


def tracked(*tensors: Tensor) -> bool:
    """Whether autograd tracks any of these, so that nothing may be done in place."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def assigned(held: Tensor, new: Tensor) -> Tensor:
    """The numbers of `new`, at the address of `held` if they fit there."""
    if tracked(held, new):
        return new.clone()
    if held.requires_grad or held.shape != new.shape:
        held = zeros(new, new.shape)
    return held.copy_(new.detach())


def written(held: Tensor, slots: Tensor, new: Tensor) -> Tensor:
    """`held` with `new` in these places of axis 2."""
    if tracked(held, new):
        return held.index_copy(2, slots, new)
    if held.requires_grad:  # a backward pass may still need it
        held = assigned(held, held)
    movable(held).index_copy_(2, slots, movable(new))
    return held
