"""Calls the C kernel. It takes plain addresses, so everything about the tensors is checked here first."""

import ctypes
import logging
from array import array
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import kvplugins

from .layout import Packing, block_shapes, broadcast_mask, checked_blocks
from .reference import REFIT_ROUNDS

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_INSTRUCTION_SETS = ("portable", "AVX2", "AVX-512")
_ABSENT = (0, 0, 0, 0)
MAX_PACKED_ROWS = 256
MAX_EXACT_ROWS = 128
MAX_PORTABLE_EXACT_ROWS = 8


def load(path: str) -> Any:
    """Open a build of `native.c`."""
    native = ctypes.CDLL(path)
    native.kv_attend.argtypes = [ctypes.c_void_p, ctypes.c_float, ctypes.c_int]
    native.kv_quantize.argtypes = [ctypes.c_void_p, ctypes.c_int]
    return native


@cache
def library() -> Any:
    """The C kernel, or None if it was not built."""
    spec = find_spec(f"{__package__}._native")
    try:
        return load(spec.origin) if spec and spec.origin else None
    except OSError as error:
        logging.getLogger("kvplugins").warning("The C kernel cannot be loaded, so torch takes its place: %s", error)
        return None


@cache
def instruction_sets() -> tuple[str, ...]:
    """The builds of the kernel that this processor can run, the best last."""
    return _INSTRUCTION_SETS[: library().kv_best_level() + 1]


@cache
def torch_parallel() -> int:
    """The address of the function that runs work on torch's OpenMP threads, or 0 if this build of torch has none."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)  # looks in its dependencies too
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


def _pool() -> tuple[int, int]:
    parallel = torch_parallel()
    return torch.get_num_threads() if parallel else 1, parallel


def is_faster(call: kvplugins.Attention) -> bool:
    """Whether the C kernel can take this call, and should."""
    query = call.query
    if not (
        library() and query.dtype in FORMATS and call.keys.tail.dtype in FORMATS and call.values.tail.dtype in FORMATS
    ):
        return False
    # With many query rows per stored head, attention is a matrix product, which is left to torch.
    rows = query.shape[1] * query.shape[2] // call.keys.tail.shape[1]
    if call.keys.blocks or call.first_columns is not None:
        return rows <= MAX_PACKED_ROWS
    if len(instruction_sets()) > 1:
        return rows <= MAX_EXACT_ROWS
    # The portable build wins only by sharing a head among rows, or by widening 16-bit storage as it reads.
    return rows <= MAX_PORTABLE_EXACT_ROWS and (rows > 1 or query.dtype != torch.float32)


def _span(x: Tensor, alive: list[Tensor]) -> tuple[int, ...]:
    """The address of `x` and its first three strides, in bytes. The later axes must be dense, and are made so."""
    if not x.is_cpu:
        raise kvplugins.KVPluginsError(f"The C kernel got a tensor on {x.device}.")
    strides, dense = x.stride(), 1
    for axis in range(len(strides) - 1, 2, -1):
        size = x.shape[axis]
        if strides[axis] != dense and size > 1:
            alive.append(x := x.contiguous())
            strides = x.stride()
            break
        dense *= size
    size = x.itemsize
    return x.data_ptr(), strides[0] * size, strides[1] * size, strides[2] * size


def attend(call: kvplugins.Attention, packing: Packing | None, level: int | None = None) -> Tensor:
    """Fused attention. `level` picks one of `instruction_sets()`."""
    blocks = checked_blocks(call, packing)
    query, columns, mask = call.query, call.first_columns, broadcast_mask(call)
    rows, query_heads, queries, key_dim = query.shape
    _, heads, tail, value_dim = call.values.tail.shape
    key_bits, value_bits, group_size = packing or (8, 8, 1)
    output = query.new_empty((rows, query_heads, queries, value_dim), dtype=torch.float32)
    alive: list[Tensor] = []  # copies whose addresses the kernel gets
    if columns is not None:
        alive.append(columns := columns.expand(rows, heads, -1))

    # The order is that of `struct call` in native.c.
    fields = [*_pool(), rows, heads, query_heads // heads, queries, blocks, group_size, call.skip, tail]
    fields += (0 if columns is None else columns.shape[2], FORMATS[query.dtype])
    fields += (mask is not None and mask.dtype == torch.bool, output.data_ptr(), *_span(query, alive))
    fields += _ABSENT if mask is None else _span(mask, alive)
    fields += _ABSENT if columns is None else _span(columns, alive)
    for stored, dim, bits in ((call.keys, key_dim, key_bits), (call.values, value_dim, value_bits)):
        fields += (dim, bits, FORMATS[stored.tail.dtype], *_span(stored.tail, alive))
        fields += _ABSENT if columns is None or stored.first is None else _span(stored.first, alive)
        fields += (
            _span(stored.blocks["codes"], alive) + _span(stored.blocks["scales"], alive) if blocks else _ABSENT * 2
        )
    arguments = array("q", fields)
    if library().kv_attend(arguments.buffer_info()[0], call.scale, _level(level)):
        raise MemoryError("The attention kernel could not allocate its scratch memory.")
    return output if query.dtype == torch.float32 else output.to(query.dtype)


def quantize(x: Tensor, bits: int, group_size: int, level: int | None = None) -> dict[str, Tensor]:
    """`reference.quantize`, up to the order of float sums."""
    *outer, depth, lanes = x.shape
    code_shape, scale_shape = block_shapes(depth, lanes, bits, group_size)
    x = x.mT.float().contiguous()  # the kernel works on a vector of depths at a time
    codes = x.new_zeros((*outer, *code_shape), dtype=torch.uint8)
    scales = x.new_empty((*outer, *scale_shape), dtype=torch.bfloat16)
    sizes = [x.numel() // max(depth * lanes, 1), depth, lanes, bits, group_size, REFIT_ROUNDS]
    arguments = array("q", [*_pool(), *sizes, x.data_ptr(), codes.data_ptr(), scales.data_ptr()])
    library().kv_quantize(arguments.buffer_info()[0], _level(level))
    return {"codes": codes, "scales": scales}


def _level(level: int | None) -> int:
    best = len(instruction_sets()) - 1
    return best if level is None else min(level, best)
