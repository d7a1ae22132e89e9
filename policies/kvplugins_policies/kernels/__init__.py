"""Attention and encoding for `auto`, `kivi` and `calibrated`. This file chooses between C, Triton and plain torch.

the stored tensors   layout (kivi); transform, trellis, turning (calibrated)
plain torch          reference, analysis, fitting: what the kernels are tested against
                     tiled, tiles, fallback: attention to blocks where there is no kernel
C, on the CPU        cpu, which calls native.c through abi, regions and coders
Triton, on CUDA      gpu, gpu_encoding, encoding_checks: whether a kernel may run
                     triton_*: the kernels, of which triton_kernel is the place to start
"""

from collections.abc import Collection
from importlib.util import find_spec

import torch
from torch import Tensor

import kvplugins

from . import abi, analysis, cpu, fitting, gpu, gpu_encoding, reference, tiled
from .analysis import Analysed
from .layout import Packing
from .reference import dequantize
from .switch import SWITCH, enabled
from .transform import Coder, Transform

__all__ = ["Packing", "analyse", "attend", "dequantize", "fit", "obstacle", "quantize", "status", "understands"]

_OPTIONAL_FIELDS = ("segments", "starts", "softcap", "sink_logits")


def attend(attention: kvplugins.Attention, packing: Packing | Transform | None) -> Tensor | None:
    """Fused attention, or None where torch should do it. `packing` describes the sealed blocks, if there can be any."""
    if attention.query.is_cpu and enabled() and cpu.is_faster(attention):
        return cpu.attend(attention, packing)
    if attention.query.is_cuda and enabled():
        output = gpu.attend(attention, packing)
        if output is not None:
            return output
    if tiled.serves(attention, packing):
        return tiled.attend(attention, packing)
    return None


def understands(layer: kvplugins.Layer, has_blocks: bool) -> Collection[str]:
    """The optional fields of a call that `attend` reads on this layer, for a codec with sealed blocks or without."""
    if layer.dtype not in abi.FORMATS:
        return ()
    # Without a kernel, `tiled` still attends to blocks. Where a kernel declines a step of exact tokens, those lose
    # nothing by this promise: the host then joins them and appends in place, as it does for torch.
    if _has_kernel(layer) or has_blocks:
        return _OPTIONAL_FIELDS
    return ()


def _has_kernel(layer: kvplugins.Layer) -> bool:
    if not enabled():
        return False
    if layer.device == "cpu":
        return cpu.library() is not None
    return layer.device == "cuda" and gpu.obstacle(layer) is None


def quantize(x: Tensor, bits: int, group_size: int) -> dict[str, Tensor]:
    """Quantize `[..., depth, lanes]` in groups of lanes. See `layout`."""
    if x.is_cpu and cpu.library() and enabled():
        return cpu.quantize(x, bits, group_size)
    if x.is_cuda and enabled() and (parts := gpu_encoding.quantize(x, bits, group_size)):
        return parts
    return reference.quantize(x, bits, group_size)


def analyse(x: Tensor, positions: Tensor, coder: Coder, scattered: bool, overflow: Tensor) -> Analysed:
    """See `analysis.analyse`. On the CPU it is mostly one matrix product, which torch does."""
    if x.is_cuda and enabled() and (analysed := gpu_encoding.analyse(x, positions, coder, scattered, overflow)):
        return analysed
    return analysis.analyse(x, positions, coder, scattered, overflow)


def fit(coordinates: Tensor, is_usable: Tensor, coder: Coder) -> tuple[Tensor, Tensor]:
    """See `fitting.fit`."""
    if coordinates.is_cpu and cpu.library() and enabled():
        return cpu.fit(coordinates, is_usable, coder)
    if coordinates.is_cuda and enabled() and (fitted := gpu_encoding.fit(coordinates, is_usable, coder)):
        return fitted
    return fitting.fit(coordinates, is_usable, coder)


def obstacle(layer: kvplugins.Layer) -> str | None:
    """Why a layer that could use a fused kernel will not."""
    if not layer.fusable:
        return None  # the host says so itself
    if not enabled():
        return f"no fused kernel: {SWITCH} is off"
    if layer.dtype not in abi.FORMATS:
        return f"no fused kernel for {layer.dtype}"
    if layer.device == "cpu":
        return None if cpu.library() else "no fused kernel: the C kernel was not built"
    if layer.device == "cuda":
        return gpu.obstacle(layer)
    return f"no fused kernel on {layer.device}"


def status() -> str:
    """Which kernels are in use."""
    if not enabled():
        return f"kernel: torch path ({SWITCH} is off)"
    if not cpu.library():
        text = "kernel: torch path (the C kernel was not built; install GCC or Clang, then reinstall kvplugins)"
    else:
        text = f"kernel: C, {cpu.instruction_sets()[-1]}"
        if not cpu.torch_parallel():
            text += ", on one thread (this build of torch has no OpenMP)"
    if torch.cuda.is_available() and find_spec("triton"):
        text += "; Triton on CUDA"
    return text
