"""Calls the C kernel. It takes plain addresses, so everything about the tensors is checked here first."""

import ctypes
import logging
import math
import sys
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kvplugins

from . import abi, coders, fitting, regions
from .abi import FORMATS, MASK_FORMATS
from .layout import Form, Packing, block_shapes, broadcast, checked_form, has_blocks
from .reference import REFIT_ROUNDS
from .transform import Coder, Transform, header_length
from .turning import BLOCK

_LIBRARY = Path(__file__).with_name("_native.dll" if sys.platform == "win32" else "_native.so")  # setup.py builds it
_INSTRUCTION_SETS = ("portable", "AVX2", "AVX-512")
_NO_BLOCKS = Packing(key_bits=8, value_bits=8, group_size=1)
_TRANSFORMED = _NO_BLOCKS._replace(group_size=BLOCK)
# The most query rows per stored head that the kernel takes. Beyond them, torch's matrix product is faster.
MAX_PACKED_ROWS = 256
MAX_EXACT_ROWS = 128
MAX_PORTABLE_EXACT_ROWS = 8


def load(path: str) -> Any:
    """Open a build of `native.c`."""
    native = ctypes.CDLL(path)
    size = ctypes.sizeof(abi.Call) + ctypes.sizeof(abi.Segment)
    if not hasattr(native, "kv_call_size") or native.kv_call_size() != size:
        raise OSError(f"{path} was built from another version. Reinstall kvplugins.")
    native.kv_attend.argtypes = [ctypes.POINTER(abi.Call), ctypes.c_int]
    native.kv_quantize.argtypes = [ctypes.POINTER(abi.Quantization), ctypes.c_int]
    native.kv_fit.argtypes = [ctypes.POINTER(abi.Fitting), ctypes.c_int]
    return native


@cache
def library() -> Any:
    """The C kernel, or None if it was not built."""
    try:
        return load(str(_LIBRARY)) if _LIBRARY.exists() else None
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
    if sys.platform == "win32":
        library_name, function_name = "libiomp5md.dll", "__kmpc_fork_call"  # a bare name finds the one that is loaded
    else:
        library_name, function_name = torch._C.__file__, "GOMP_parallel"  # the search takes in its dependencies
    try:
        function = getattr(ctypes.CDLL(library_name), function_name)
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _pool() -> tuple[int, int]:
    """The fields of an `abi.Pool`."""
    parallel = torch_parallel()
    return torch.get_num_threads() if parallel else 1, parallel


def is_faster(call: kvplugins.Attention) -> bool:
    """Whether the C kernel can take this call, and should."""
    query = call.query
    if not (
        library() and query.dtype in FORMATS and call.keys.tail.dtype in FORMATS and call.values.tail.dtype in FORMATS
    ):
        return False
    if call.sink_logits is not None and call.sink_logits.requires_grad and torch.is_grad_enabled():
        return False  # no gradient passes through the kernel
    rows = query.shape[1] * query.shape[2] // call.keys.tail.shape[1]
    is_packed = has_blocks(call) or call.first_columns is not None
    needs_eager = call.softcap is not None or call.sink_logits is not None  # torch has no fused kernel for these
    if is_packed or needs_eager:
        return rows <= MAX_PACKED_ROWS
    # Segments must not matter here, or the same tokens would give other bits when they are cut differently.
    if len(instruction_sets()) > 1:
        return rows <= MAX_EXACT_ROWS
    # The portable build wins only by sharing a head among rows, or by widening 16-bit storage as it reads.
    return rows <= MAX_PORTABLE_EXACT_ROWS and (rows > 1 or query.dtype != torch.float32)


def attend(call: kvplugins.Attention, packing: Packing | Transform | None, level: int | None = None) -> Tensor:
    """Fused attention. `level` picks one of `instruction_sets()`."""
    form, query = checked_form(call, packing), call.query
    batch, query_heads, queries, _ = query.shape
    output = query.new_empty(batch, query_heads, queries, form.value_dim, dtype=torch.float32)
    alive: list[Any] = []  # all that the kernel gets an address of
    sizes = form._replace(packing=_TRANSFORMED) if isinstance(packing, Transform) else form
    arguments = abi.Call.from_buffer_copy(_template(sizes, query_heads, queries, query.dtype, _pool()))
    arguments.length, arguments.skip, arguments.scale = call.length, call.skip, call.scale
    arguments.query, arguments.output = abi.span(query, alive), output.data_ptr()
    regions.fill(arguments, call, form, alive)
    if isinstance(packing, Transform):
        arguments.transform = coders.address_of(packing)
    if call.first_columns is not None:
        arguments.first_columns = abi.repeating_span(call.first_columns, alive)
    if call.mask is not None:
        mask = call.mask if call.mask.dtype in MASK_FORMATS else call.mask.float()
        arguments.mask = abi.span(broadcast(mask, (batch, query_heads, queries, call.length), "a mask"), alive)
        arguments.mask_format = MASK_FORMATS[mask.dtype]
    if call.sink_logits is not None:
        sinks = call.sink_logits if call.sink_logits.dtype in FORMATS else call.sink_logits.float()
        arguments.sinks = abi.span(broadcast(sinks, (batch, query_heads, queries), "sink logits"), alive)
        arguments.sink_format = FORMATS[sinks.dtype]
    if call.softcap is not None:
        arguments.softcap = call.softcap
        if not 0 < arguments.softcap < math.inf:  # as a float32
            raise kvplugins.KVPluginsError(f"softcap must be positive and finite, not {call.softcap}.")
    if library().kv_attend(arguments, _level(level)):
        raise MemoryError("The attention kernel could not allocate its scratch memory.")
    return output if query.dtype == torch.float32 else output.to(dtype=query.dtype)


@lru_cache(maxsize=256)
def _template(form: Form, query_heads: int, queries: int, query_dtype: torch.dtype, pool: tuple[int, int]) -> bytes:
    """A call with only the fields that stay the same from step to step. None of them is a tensor's address."""
    assert not isinstance(form.packing, Transform)
    key_bits, value_bits, group_size = form.packing or _NO_BLOCKS
    call = abi.Call(
        pool=pool,
        batch=form.batch,
        heads=form.heads,
        repeats=query_heads // form.heads,
        queries=queries,
        group=group_size,
        keys=abi.Side(form.key_dim, key_bits, FORMATS[form.key_dtype]),
        values=abi.Side(form.value_dim, value_bits, FORMATS[form.value_dtype]),
        query_format=FORMATS[query_dtype],
    )
    return bytes(call)


def quantize(x: Tensor, bits: int, group_size: int, level: int | None = None) -> dict[str, Tensor]:
    """`reference.quantize`, up to the order of float sums."""
    *outer, depth, lanes = x.shape
    code_shape, scale_shape = block_shapes(depth, lanes, bits, group_size)
    x = x.mT.float().contiguous()  # the kernel works on a vector of depths at a time
    codes = x.new_zeros((*outer, *code_shape), dtype=torch.uint8)
    scales = x.new_empty((*outer, *scale_shape), dtype=torch.bfloat16)
    arguments = abi.Quantization(
        pool=_pool(),
        blocks=x.numel() // max(depth * lanes, 1),
        depth=depth,
        lanes=lanes,
        bits=bits,
        group=group_size,
        rounds=REFIT_ROUNDS,
        input=x.data_ptr(),
        codes=codes.data_ptr(),
        scales=scales.data_ptr(),
    )
    library().kv_quantize(arguments, _level(level))
    return {"codes": codes, "scales": scales}


def fit(coordinates: Tensor, is_usable: Tensor, coder: Coder, level: int | None = None) -> tuple[Tensor, Tensor]:
    """`fitting.fit`, but for near ties."""
    batch, heads, blocks, dim, tokens = coordinates.shape
    if (heads, dim, tokens) != (*coder.mean.shape, BLOCK) or len(coder.head_bytes) != heads:
        raise kvplugins.KVPluginsError(f"The kernel cannot encode {tuple(coordinates.shape)} by this calibration.")
    x, mean = coordinates.float().contiguous(), coder.mean.float().contiguous()
    usable = is_usable.bool().expand(batch, heads, blocks, BLOCK).contiguous()
    head_bytes = torch.tensor(coder.head_bytes, dtype=torch.int64, device="cpu")
    headers = x.new_empty((batch, heads, blocks, header_length(dim)), dtype=torch.int16)
    codes = x.new_empty((batch, heads, blocks, max(coder.head_bytes), BLOCK), dtype=torch.uint8)
    arguments = abi.Fitting(
        pool=_pool(),
        blocks=batch * heads * blocks,
        blocks_per_head=blocks,
        heads=heads,
        dim=dim,
        bytes=codes.shape[3],
        input=x.data_ptr(),
        mean=mean.data_ptr(),
        usable=usable.data_ptr(),
        head_bytes=head_bytes.data_ptr(),
        errors=fitting.ERRORS,
        reach=fitting.REACH,
        follows_largest=fitting.FOLLOWS_LARGEST,
        headers=headers.data_ptr(),
        codes=codes.data_ptr(),
    )
    if library().kv_fit(arguments, _level(level)):
        raise MemoryError("The encoding kernel could not allocate its scratch memory.")
    return headers, codes


def _level(level: int | None) -> int:
    best = len(instruction_sets()) - 1
    return best if level is None else min(level, best)
