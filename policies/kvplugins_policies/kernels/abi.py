"""The structs of `abi.h`, which explains their fields, and the way that a tensor gets into one.

The C kernel sees a tensor `[rows, heads, entries, ...]` as a *span*: its address, and the first three strides in bytes.
An address does not keep its tensor, so each one is added to a list, `alive`, which the caller holds during the call.
"""

import struct
from ctypes import Structure, c_char_p, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

import kvplugins

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
MASK_FORMATS = {**FORMATS, torch.bool: 3}
_SPAN = struct.Struct("4q")  # the address, and the bytes to the next row, head and entry
_SpanPointer = c_char_p  # to what `span` returns


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Pool(Structure):
    _fields_ = _fields(c_int64, "threads parallel")


class Segment(Structure):
    _fields_ = (
        *_fields(c_int64, "entries"),
        *_fields(c_void_p, "rows"),
        *_fields(_SpanPointer, "keys values key_scales value_scales"),
        *_fields(c_void_p, "starts"),
        *_fields(c_int64, "stored"),
        *_fields(_SpanPointer, "runs"),
        *_fields(c_int64, "run_count"),
    )


class Region(Structure):
    _fields_ = (*_fields(c_char_p, "segments"), *_fields(c_int64, "entries"))


class Side(Structure):
    _fields_ = _fields(c_int64, "dim bits format")


class Coder(Structure):
    _fields_ = _fields(c_void_p, "basis mean bytes")


class Transform(Structure):
    _fields_ = (
        *_fields(Coder, "keys values"),
        *_fields(c_int64, "most_bytes pairs fast_pairs"),
        *_fields(c_void_p, "channels rates within_block"),
    )


class Call(Structure):
    _fields_ = (
        *_fields(Pool, "pool"),
        *_fields(c_int64, "batch heads repeats queries length group skip"),
        *_fields(c_float, "scale softcap"),
        *_fields(Side, "keys values"),
        *_fields(Region, "first sealed exact"),
        *_fields(_SpanPointer, "query mask sinks first_columns"),
        *_fields(c_int64, "query_format mask_format sink_format"),
        *_fields(c_void_p, "output transform"),
    )


class Quantization(Structure):
    _fields_ = (*_fields(Pool, "pool"), *_fields(c_int64, "blocks depth lanes bits group rounds input codes scales"))


class Fitting(Structure):
    _fields_ = (
        *_fields(Pool, "pool"),
        *_fields(c_int64, "blocks blocks_per_head heads dim bytes"),
        *_fields(c_void_p, "input mean usable head_bytes"),
        *_fields(c_float * 8, "errors reach follows_largest"),
        *_fields(c_void_p, "headers codes"),
    )


def span(x: Tensor, alive: list[Any]) -> bytes:
    """A `struct span` for `x`, or for a copy if its later axes are not dense. `alive` gets the one that it names."""
    if not x.is_cpu:
        raise kvplugins.KVPluginsError(f"The C kernel got a tensor on {x.device}.")
    strides = x.stride()
    has_dense_rows = len(strides) == 4 and strides[3] == 1  # the usual case, which is quicker to see
    if not (has_dense_rows or x.is_contiguous() or _is_dense_after_three_axes(x, strides)):
        x = x.contiguous()
        strides = x.stride()
    alive.append(x)
    size = x.itemsize
    return _SPAN.pack(x.data_ptr(), strides[0] * size, strides[1] * size, strides[2] * size)


def repeating_span(x: Tensor, alive: list[Any]) -> bytes:
    """For `[rows or 1, heads or 1, entries]`, which then serves any row or head, as if it were expanded."""
    address, row, head, step = _SPAN.unpack(span(x, alive))
    rows, heads, _ = x.shape
    return _SPAN.pack(address, row if rows > 1 else 0, head if heads > 1 else 0, step)


def _is_dense_after_three_axes(x: Tensor, strides: tuple[int, ...]) -> bool:
    shape = x.shape
    dense_stride = 1
    for axis in range(len(shape) - 1, 2, -1):
        if strides[axis] != dense_stride and shape[axis] > 1:
            return False
        dense_stride *= shape[axis]
    return True
