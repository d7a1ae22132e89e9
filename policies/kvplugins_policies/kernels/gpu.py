"""Decides whether the Triton kernel may run on a device, by checking it against the reference on first use."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

import kvplugins

from . import reference
from .abi import FORMATS
from .layout import Packing
from .transform import Transform

MAX_DIM = 256
MAX_GROUP_SIZE = 128


def attend(call: kvplugins.Attention, packing: Packing | Transform | None) -> Tensor | None:
    """Fused attention, or None if the kernel does not cover this call or failed its check."""
    if not (isinstance(packing, Packing) and call.keys.blocks):
        return None
    if call.segments or call.softcap is not None or call.sink_logits is not None:
        return None
    query, keys, values = call.query, call.keys, call.values
    dims, dtypes = (keys.site.width, values.site.width), (query.dtype, keys.tail.dtype, values.tail.dtype)
    if max(dims) > MAX_DIM or packing.group_size > MAX_GROUP_SIZE or not FORMATS.keys() >= set(dtypes):
        return None
    if not is_trusted(query.device, packing, dims, query.dtype):
        return None
    return import_module(".triton_kernel", __package__).attend(call, packing)


def understands(layer: kvplugins.Layer, has_blocks: bool) -> tuple[str, ...]:
    return ()


def obstacle(layer: kvplugins.Layer, packing: Packing) -> str | None:
    """Why the kernel will not serve a layer."""
    if not find_spec("triton"):
        return "no fused kernel: triton is not installed"
    if max(layer.key_dim, layer.value_dim) > MAX_DIM:
        return f"no fused kernel on cuda for head sizes over {MAX_DIM}"
    if packing.group_size > MAX_GROUP_SIZE:
        return f"no fused kernel on cuda for groups over {MAX_GROUP_SIZE}"
    return None


@cache
def is_trusted(device: torch.device, packing: Packing, dims: tuple[int, int], dtype: torch.dtype) -> bool:
    """Whether the kernel compiles for this format and agrees with the reference. Only this waits for the device."""
    try:
        call = _trial(device, packing, dims, dtype)
        found = import_module(".triton_kernel", __package__).attend(call, packing)
        tolerance = 1e-3 if dtype == torch.float32 else 3e-2
        torch.testing.assert_close(found.float(), reference.attend(call, packing), rtol=tolerance, atol=tolerance)
    except Exception as error:
        warnings.warn(
            f"The Triton kernel failed its check on {device}, so attention takes the slower torch path: {error!r}",
            stacklevel=1,
        )
        return False
    return True


def _trial(device: torch.device, packing: Packing, dims: tuple[int, int], dtype: torch.dtype) -> kvplugins.Attention:
    """A call with blocks, a tail, first tokens, a mask and shared heads. It leaves the global random state alone."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    size, blocks, tail = packing.group_size, 3, 5
    layer = kvplugins.Layer(index=0, count=1, kind="full_attention", parts=("kv",))
    keys, values = (
        kvplugins.Stored(
            site=kvplugins.Site(role="values" if side else "keys", layer=layer, width=dim, dtype=dtype),
            blocks=reference.quantize(
                random(2, 2, blocks, *((size, dim) if side else (dim, size))), packing[side], size
            ),
            tail=random(2, 2, tail, dim),
            first=random(2, 2, 2, dim),
        )
        for side, dim in enumerate(dims)
    )
    length = blocks * size + tail
    return kvplugins.Attention(
        query=random(2, 6, 1, dims[0]),
        keys=keys,
        values=values,
        mask=torch.arange(length, device=device) >= torch.arange(2, device=device).view(2, 1, 1, 1),
        scale=dims[0] ** -0.5,
        length=length,
        skip=0,
        first_columns=torch.tensor([[[0, 1]], [[1, 2]]], device=device),
    )
