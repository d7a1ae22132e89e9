"""Turns a call into the two launches of the Triton kernels. Every size comes from shapes, so the host never waits.

The kernels are compiled from an explicit signature, and get addresses in place of tensors. Triton's own launcher would
look at each argument on every call, and compile anew whenever a length or a stride became 1 or a multiple of 16.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

import kvplugins

from . import triton_runs
from .layout import Form, Packing, broadcast, check_length, checked_entries, checked_form
from .transform import Transform
from .triton_bases import NO_BASES, bases_of
from .triton_kernel import Call, Region, attend_split
from .triton_memory import IS_INTERPRETED
from .triton_merge import merge_splits
from .triton_runs import NO_SPAN, check_device, span
from .triton_variant import NAMES, THIRD_OF_REGISTERS, WARPS, Kind, is_light, tiling_of

MAX_SPLITS = 128
"""Of the sealed tokens, and of the exact ones."""
PROGRAMS_PER_PROCESSOR = 6
"""Two or three run at once on a multiprocessor, so this is a whole number of rounds for either."""
MIN_TOKENS_PER_SPLIT = 256
_PROCESSORS_WITHOUT_GPU = 2
_OPTIONS = {"num_warps": WARPS, "num_stages": 1, "enable_fp_fusion": True}  # each loop names its own stages


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    constants: tuple[Any, ...]


class Prepared(NamedTuple):
    output: Tensor
    launches: tuple[Launch, Launch]
    alive: list[Any]
    """What the arguments point to. Once they are queued it may go, since torch reuses memory in the stream's order."""


def attend(call: kvplugins.Attention, packing: Packing | Transform | None, kind: Kind) -> Tensor | None:
    """Fused attention. None only while a CUDA graph is captured, if a transform's tables were not made before."""
    device, stream = call.query.device, 0
    if device.type == "cuda":
        if device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return attend(call, packing, kind)
        stream = triton.runtime.driver.active.get_current_stream(device.index)
    if (prepared := prepare(call, packing, kind, stream)) is None:
        return None
    for launch in prepared.launches:
        start(launch, device, stream)
    return prepared.output


_compiled: dict[tuple[str, Kind, int], Any] = {}


def start(launch: Launch, device: torch.device, stream: int) -> None:
    kernel, grid, arguments, constants = launch
    if IS_INTERPRETED:
        kernel[grid](*arguments, *constants)
        return
    key = kernel.__name__, constants[0], device.index
    if (compiled := _compiled.get(key)) is None:
        compiled = _compiled[key] = compile_for(launch, triton.runtime.driver.active.get_current_target())
    compiled[grid](*arguments, *constants, stream=stream)


def compile_for(launch: Launch, target: Any) -> Any:
    """The code depends only on the constants and on how the arguments nest, so it serves all launches of a `Kind`."""
    names = launch.kernel.arg_names
    constants = dict(zip(names[len(launch.arguments) :], launch.constants))
    signature = dict(zip(names, map(_type_of, launch.arguments))) | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(launch.kernel, signature, constants)
    kind, tiling = launch.constants[:2]
    options = _OPTIONS | ({"maxnreg": THIRD_OF_REGISTERS} if target.arch == 90 and is_light(kind, tiling) else {})
    return triton.compile(source, target=target, options=options)


def _type_of(argument: Any) -> Any:
    if not isinstance(argument, tuple):
        return "fp32" if isinstance(argument, float) else "i64"
    return getattr(argument, "_make", tuple)(map(_type_of, argument))


def prepare(call: kvplugins.Attention, packing: Packing | Transform | None, kind: Kind, stream: int) -> Prepared | None:
    """Check the call, and allocate what its launches write."""
    form, tiling, query, keys, values = checked_form(call, packing), tiling_of(kind), call.query, call.keys, call.values
    device, (batch, query_heads, queries, _) = query.device, query.shape
    check_device(device, keys.tail, values.tail, call.mask, call.sink_logits, call.filled)
    if call.softcap is not None and not 0 < call.softcap < math.inf:
        raise kvplugins.KVPluginsError(f"softcap must be positive and finite, not {call.softcap}.")
    bases = NO_BASES
    if kind.blocks and isinstance(packing, Transform):
        check_device(device, packing.keys.basis, packing.values.basis, packing.values.mean)
        if (made := bases_of(packing, tiling.products == "fp32", stream)) is None:
            return None
        bases = made

    alive: list[Any] = []
    stored = _stored(call, form, kind, stream, alive)
    repeats = query_heads // form.heads
    programs = batch * form.heads * -(-repeats * queries // kind.rows)
    sealed_splits, exact_splits = _splits(stored, max(_processors(device) * PROGRAMS_PER_PROCESSOR // programs, 1))
    sealed = Region(stored.sealed_tokens, stored.sealed_segments, sealed_splits)
    exact = Region(stored.exact_tokens, len(call.segments) - stored.sealed_segments, exact_splits)
    rows, splits = batch * query_heads * queries, sealed_splits + exact_splits
    alive.append(partial := query.new_empty(rows * splits * (form.value_dim + 2), dtype=torch.float32))
    output = query.new_empty(batch, query_heads, queries, form.value_dim)

    mask = sinks = first_columns = NO_SPAN
    first = NO_SPAN, NO_SPAN
    if call.mask is not None:
        mask = _rows(call.mask, (batch, query_heads, queries, call.length), "a mask", alive)
    if call.sink_logits is not None:
        sinks = _rows(call.sink_logits.unsqueeze(-1), (batch, query_heads, queries, 1), "sink logits", alive)
    if call.first_columns is not None and keys.first is not None and values.first is not None:
        check_device(device, call.first_columns, keys.first, values.first)
        alive.append(columns := call.first_columns.contiguous())
        (column_rows, column_heads, _), size = columns.shape, kind.first * columns.element_size()
        first_columns = columns.data_ptr(), (column_rows > 1) * column_heads * size, (column_heads > 1) * size, 0
        first = span(keys.first, alive), span(values.first, alive)

    filled = _filled(call, alive)
    sizes = Call(
        form.heads,
        repeats,
        queries,
        call.length,
        call.skip,
        stored.table,
        len(call.segments),
        filled,
        partial.data_ptr(),
    )
    attending = (
        sizes, sealed, exact, stored.blocks, stored.tail, span(query, alive), mask, first_columns, first, bases,
        float(call.scale), float(call.softcap or 1),
    )  # fmt: skip
    merging = sizes, sealed, exact, sinks, bases, output.data_ptr()
    launches = (
        Launch(attend_split, (programs, splits, 1), attending, (kind, tiling)),
        Launch(merge_splits, (rows, 1, 1), merging, (kind, tiling, 2 * MAX_SPLITS)),
    )
    return Prepared(output, launches, alive)


class _Stored(NamedTuple):
    """A call's stored tokens: the address of the table of segments, and the runs of joined blocks and of the tail."""

    table: int
    sealed_segments: int
    sealed_tokens: int
    exact_tokens: int
    blocks: tuple[int, ...]
    tail: tuple[int, ...]


def _stored(call: kvplugins.Attention, form: Form, kind: Kind, stream: int, alive: list[Any]) -> _Stored:
    keys, values, device = call.keys, call.values, call.query.device
    address = sealed_segments = sealed_tokens = exact_tokens = 0
    blocks = (0,) * triton_runs.length_of_blocks(kind.code_heads) if kind.blocks else (0,)
    if keys.blocks or values.blocks:
        if call.segments:
            raise kvplugins.KVPluginsError("The attention kernel got both segments and joined blocks.")
        checked_entries(kvplugins.Segment(keys=keys.blocks, values=values.blocks, sealed=True), form)
        check_device(device, *keys.blocks.values(), *values.blocks.values())
        blocks = triton_runs.of_blocks(0, keys.blocks, values.blocks, form, alive)
        sealed_tokens = blocks[triton_runs.TOKENS]
    elif call.segments:
        alive.append(table := triton_runs.table_of(call.segments, form, device, stream))
        address, sealed_segments = table.address, table.sealed
        sealed_tokens, exact_tokens = table.sealed_tokens, table.exact_tokens
    tail = triton_runs.of_tokens(exact_tokens, keys.tail, values.tail, alive)
    exact_tokens += tail[triton_runs.TOKENS]
    check_length(call, form, sealed_tokens // kind.group, exact_tokens)
    return _Stored(address, sealed_segments, sealed_tokens, exact_tokens, blocks, tail)


def _splits(stored: _Stored, wanted: int) -> tuple[int, int]:
    """How many splits the sealed tokens get, and the exact ones: about `wanted` in all, and the exact at least one."""
    sealed, exact = stored.sealed_tokens, stored.exact_tokens
    tokens = max((sealed + exact) // wanted, MIN_TOKENS_PER_SPLIT)
    exact_splits = min(max(exact // tokens, 1), MAX_SPLITS)
    return min(-(-sealed // tokens), wanted, MAX_SPLITS), exact_splits


@cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _PROCESSORS_WITHOUT_GPU
    return torch.cuda.get_device_properties(device).multi_processor_count


def _rows(x: Tensor, shape: tuple[int, ...], what: str, alive: list[Any]) -> tuple[int, int, int, int]:
    """The span of `x` when it is broadcast to `shape`. Its rows are dense, but need no alignment."""
    x = x if x.dtype in NAMES else x.float()
    whole = broadcast(x, shape, what)
    if whole.stride(3) != 1 and shape[3] > 1:
        whole = x.expand(*x.shape[:-1], shape[3]).contiguous().expand(shape)
    alive.append(whole)
    strides, size = whole.stride(), whole.element_size()
    return whole.data_ptr(), strides[0] * size, strides[1] * size, strides[2] * size


def _filled(call: kvplugins.Attention, alive: list[Any]) -> int:
    """The address of `call.filled`, or 0 without it."""
    if call.filled is None:
        return 0
    if call.filled.shape != (2,) or call.filled.dtype != torch.int64 or call.segments:
        raise kvplugins.KVPluginsError("The attention kernel takes `filled` as int64 [2], and only without segments.")
    alive.append(filled := call.filled.contiguous())
    return filled.data_ptr()
