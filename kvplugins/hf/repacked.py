"""Gradients through the 4-bit layers that bitsandbytes has repacked.

On a CPU with AVX512-BF16, a layer's first pass without gradients rearranges its weight, for good, for a kernel that has
no backward pass. torch then takes that gradient to be zero, and only warns.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Inside it, gradients pass through repacked layers to their inputs. The weights stay as they are."""
    bitsandbytes = sys.modules.get("bitsandbytes")  # a model that has its layers has imported it
    with ExitStack() as hooks:
        for module in model.modules():
            if bitsandbytes is not None and isinstance(module, bitsandbytes.nn.Linear4bit):
                hooks.enter_context(module.register_forward_hook(_with_gradient, prepend=True))
        yield


def _with_gradient(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Any:
    if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
        return _Product.apply(inputs[0], output.detach(), layer)  # type: ignore[no-untyped-call]
    return output


class _Product(torch.autograd.Function):
    """The layer's own output. The backward pass dequantizes its weight, so only one at a time takes memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, output: Tensor, layer: Any) -> Tensor:
        ctx.layer = layer
        return output.clone()  # an adapter may add to it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ _dequantized(ctx.layer.weight).to(gradient.dtype), None, None


def _dequantized(weight: Any) -> Tensor:
    """`[outputs, inputs]`, from a repacked weight."""
    functional = sys.modules["bitsandbytes"].functional
    # bitsandbytes' own way back restores the codes, but writes to the state, and leaves the scales transposed or
    # quantizes them again. So it gets a copy, and the scales come from the original.
    state = copy.copy(weight.quant_state)
    state.original_nested = False
    codes, state = functional._convert_weight_packed_for_cpu_inverse(weight.data, state)
    state.absmax = weight.quant_state.absmax.T.flatten().float()
    numbers: Tensor = functional.dequantize_4bit(codes, state)
    return numbers
