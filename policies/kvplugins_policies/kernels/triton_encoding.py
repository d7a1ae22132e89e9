"""What the Triton encoders have in common. Import it only where triton is installed.

Triton compiles a kernel anew when an integer is 1 or a multiple of 16, or an address is aligned. The encoders turn that
off for all that a caller can vary, so a kernel that was checked on a small tensor is the one that runs on a large one.
"""
# mypy: allow-untyped-decorators

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROUNDER = tl.constexpr(1.5 * 2**23)  # a float32 of this size has no fraction
_NAN_BITS = tl.constexpr(0x7FC00000)


class Launch(NamedTuple):
    """One call of a kernel, whose first argument is a tensor."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    warps: int

    @property
    def options(self) -> dict[str, Any]:
        """Fused products would round otherwise than the references do."""
        return {"num_warps": self.warps, "enable_fp_fusion": False}

    @property
    def variant(self) -> tuple[Any, ...]:
        """Launches that agree in this run the same compiled code."""
        dtypes = tuple(x.dtype for x in self.arguments if isinstance(x, Tensor))
        return self.kernel.__name__, self.arguments[0].device, dtypes, tuple(self.constants.values()), self.warps

    def run(self) -> None:
        device = self.arguments[0].device
        if self.programs:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                self.kernel[(self.programs,)](*self.arguments, **self.constants, **self.options)


@triton.jit
def offset_of(block: tl.tensor, heads: tl.tensor, blocks: tl.tensor, strides: tl.tuple) -> tl.tensor:
    """Where a block starts in `[batch, heads, blocks, ...]`, given its int64 number among all of them."""
    return block // blocks // heads * strides[0] + block // blocks % heads * strides[1] + block % blocks * strides[2]


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """To the nearest whole number, and a tie to the even one, as torch does. For numbers under 2**22."""
    return x + _ROUNDER - _ROUNDER


@triton.jit
def nearest_up_to(x: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """The nearest whole number from 0 to `highest`. A NaN gives 0."""
    return rounded(tl.where(x > 0, tl.minimum(x, highest), 0.0))


@triton.jit
def to_bfloat16(x: tl.tensor, DOWN: tl.constexpr = False) -> tl.tensor:
    """The nearest bfloat16, or the next one down, as a float32."""
    bits = tl.where(x != x, _NAN_BITS, x.to(tl.int32, bitcast=True))
    if DOWN:
        bits += tl.where(x < 0, 0xFFFF, 0)
    else:
        bits += 0x7FFF + (bits >> 16 & 1)
    return (bits >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def upper_half(x: tl.tensor) -> tl.tensor:
    """The int16 that stores a result of `to_bfloat16`."""
    return (x.to(tl.int32, bitcast=True) >> 16).to(tl.int16)
