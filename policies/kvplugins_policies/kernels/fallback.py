"""Tells the user, once in a process, that torch attends to sealed blocks because no kernel is there."""

import warnings
from dataclasses import replace
from importlib.util import find_spec

import torch

import kvplugins

from . import cpu, gpu
from .switch import enabled

_has_warned = False


def warn_once(call: kvplugins.Attention) -> None:
    global _has_warned
    if torch.compiler.is_compiling():  # a warning would break the graph
        return
    if _has_warned or not enabled():
        return
    layer = replace(
        call.keys.site.layer,
        device=call.query.device.type,
        key_dim=call.keys.site.width,
        value_dim=call.values.site.width,
    )
    if advice := cause_and_fix(layer):
        _has_warned = True
        warnings.warn(
            f"Attention to the compressed cache runs in plain torch, which is slower than a fused kernel. {advice} "
            "KVPLUGINS_KERNELS=off turns all kernels off, and this warning with them.",
            stacklevel=1,
        )


def cause_and_fix(layer: kvplugins.Layer) -> str | None:
    """Why the layer has no kernel, and what to do about it.

    None if it has one. That has then left only this call to torch, or it has failed its check and warned of that.
    """
    if layer.device == "cpu":
        if cpu.library():
            return None
        return "The C kernel was not built, or cannot be loaded. Install GCC or Clang, then reinstall kvplugins."
    if layer.device != "cuda":
        return f"There is no kernel for {layer.device}. If speed matters more than memory, use the policy 'auto'."
    if not find_spec("triton"):
        return "The kernel for CUDA needs triton. Run: pip install triton."
    if obstacle := gpu.obstacle(layer):
        return f"There is {obstacle}. Stay within that limit, or use the policy 'auto'."
    return None
