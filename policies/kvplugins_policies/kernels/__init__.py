"""Chooses between the C kernel, the Triton kernel and the torch reference."""

from collections.abc import Collection
from importlib.util import find_spec

import torch
from torch import Tensor

import kvplugins

from . import abi, cpu, fitting, gpu, gpu_encoding, reference, tiled
from .layout import Packing
from .reference import dequantize
from .switch import SWITCH, enabled
from .transform import Coder, Transform

__all__ = ["Packing", "attend", "dequantize", "enabled", "fit", "obstacle", "quantize", "status", "understands"]


def attend(attention: kvplugins.Attention, packing: Packing | Transform | None) -> Tensor | None:
    """Fused attention, or None where torch should do it. `packing` describes the sealed blocks, if there can be any."""
    if attention.query.is_cpu and enabled() and cpu.is_faster(attention):
        return cpu.attend(attention, packing)
    if attention.query.is_cuda and enabled() and (output := gpu.attend(attention, packing)) is not None:
        return output
    return tiled.attend(attention, packing) if tiled.serves(attention, packing) else None


def understands(layer: kvplugins.Layer, has_blocks: bool) -> Collection[str]:
    """The optional fields of a call that `attend` reads on this layer, for a codec with sealed blocks or without."""
    if layer.dtype not in abi.FORMATS:
        return ()
    if enabled() and layer.device == "cpu" and cpu.library():
        return ("segments", "starts", "softcap", "sink_logits")
    if enabled() and layer.device == "cuda" and (fields := gpu.understands(layer, has_blocks)):
        return fields
    return tiled.UNDERSTANDS if has_blocks else ()


def quantize(x: Tensor, bits: int, group_size: int) -> dict[str, Tensor]:
    """Quantize `[..., depth, lanes]` in groups of lanes. See `layout`."""
    if x.is_cpu and cpu.library() and enabled():
        return cpu.quantize(x, bits, group_size)
    if x.is_cuda and enabled() and (parts := gpu_encoding.quantize(x, bits, group_size)):
        return parts
    return reference.quantize(x, bits, group_size)


def fit(coordinates: Tensor, is_usable: Tensor, coder: Coder) -> tuple[Tensor, Tensor]:
    """See `fitting.fit`."""
    if coordinates.is_cpu and cpu.library() and enabled():
        return cpu.fit(coordinates, is_usable, coder)
    if coordinates.is_cuda and enabled() and (fitted := gpu_encoding.fit(coordinates, is_usable, coder)):
        return fitted
    return fitting.fit(coordinates, is_usable, coder)


def obstacle(layer: kvplugins.Layer, packing: Packing | None) -> str | None:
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
        text += "" if cpu.torch_parallel() else ", on one thread (this build of torch has no OpenMP)"
    return text + ("; Triton on CUDA" if torch.cuda.is_available() and find_spec("triton") else "")
