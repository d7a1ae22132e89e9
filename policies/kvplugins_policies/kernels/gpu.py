"""Decides whether the Triton kernels take a call. Each compiled variant is checked against the reference first."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import kvplugins

from . import triton_trial
from .abi import FORMATS
from .layout import Packing, has_blocks
from .transform import Transform
from .triton_variant import Kind, kind_of

MAX_DIM = 512
# The next four are estimates, and not measurements.
MAX_ROWS = 256
"""The most query rows per stored head. Beyond them, unpacking once for torch's attention is faster."""
MAX_PLAIN_ROWS = 64
"""The same for exact tokens that torch can attend to where they lie."""
MIN_PLAIN_BYTES = 64 << 20
"""A GPU reads a smaller layer in less time than the host takes to launch our two kernels instead of torch's one."""
MIN_SEGMENTED_BYTES = 4 << 20
"""The same for a layer in segments. Declining makes the host join those, so forks and beams would stop sharing."""

_verdicts: dict[tuple[Kind, torch.device], bool] = {}


def attend(call: kvplugins.Attention, packing: Packing | Transform | None) -> Tensor | None:
    """Fused attention, or None if torch is the better choice, or the kernel cannot serve."""
    if not (is_covered(call) and is_faster(call)):
        return None
    kind = kind_of(call, packing)
    if not is_trusted(kind, call.query.device):
        return None
    output = _launcher().attend(call, packing, kind)
    if output is None:
        _warn_of_capture()
    return output


def is_covered(call: kvplugins.Attention) -> bool:
    """Whether the kernel can compute this call at all."""
    query, keys, values = call.query, call.keys.tail, call.values.tail
    if not (query.dtype in FORMATS and keys.dtype in FORMATS and values.dtype in FORMATS):
        return False
    if call.sink_logits is not None and call.sink_logits.requires_grad and torch.is_grad_enabled():
        return False  # no gradient passes through the kernel
    return query.numel() > 0 and query.shape[3] <= MAX_DIM and 0 < values.shape[3] <= MAX_DIM


def is_faster(call: kvplugins.Attention) -> bool:
    """Whether the kernel should take a call that it covers."""
    batch, query_heads, queries, key_dim = call.query.shape
    _, heads, _, value_dim = call.values.tail.shape
    rows = query_heads * queries // heads
    needs_eager = call.softcap is not None or call.sink_logits is not None  # torch has no fused kernel for these
    is_uneven = bool(call.segments) and call.segments[0].starts is not None
    if has_blocks(call) or call.first_columns is not None or call.filled is not None or needs_eager or is_uneven:
        return rows <= MAX_ROWS
    size = batch * heads * call.length * (key_dim + value_dim) * call.values.tail.element_size()
    if call.segments:
        return rows <= MAX_ROWS and size >= MIN_SEGMENTED_BYTES
    return rows <= MAX_PLAIN_ROWS and size >= MIN_PLAIN_BYTES


def obstacle(layer: kvplugins.Layer) -> str | None:
    """Why the kernel will not serve a layer."""
    if not find_spec("triton"):
        return "no fused kernel: triton is not installed"
    if max(layer.key_dim, layer.value_dim) > MAX_DIM:
        return f"no fused kernel on cuda for head sizes over {MAX_DIM}"
    return None


def is_trusted(kind: Kind, device: torch.device) -> bool:
    """Whether this variant compiles and agrees with the reference. Only finding that out waits for the device."""
    verdict = _verdicts.get((kind, device))
    if verdict is None:
        if _is_capturing(device):
            _warn_of_capture()
            return False
        verdict = _verdicts[kind, device] = _passes_check(kind, device)
    return verdict


def _passes_check(kind: Kind, device: torch.device) -> bool:
    if not find_spec("triton"):
        _warn("Triton is not installed, so attention takes the slower torch path.")
        return False
    try:
        triton_trial.check(kind, device, _launcher().attend)
    except torch.OutOfMemoryError:
        raise  # that says nothing about the kernel, and a smaller batch should still get it
    except Exception as error:
        _warn(f"The Triton kernel failed its check on {device}, so torch's slower path serves {kind}: {error!r}")
        return False
    return True


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _warn_of_capture() -> None:
    _warn(
        "The Triton kernel cannot be set up while a CUDA graph is captured, so this graph takes the slower torch path. "
        "Run the same step once before capturing it."
    )


@cache
def _warn(text: str) -> None:
    """Once for each text."""
    warnings.warn(text, stacklevel=1)


@cache
def _launcher() -> Any:
    """The module `triton_launch`. It imports triton, which may be missing and is slow to load, so it comes late."""
    return import_module(".triton_launch", __package__)
