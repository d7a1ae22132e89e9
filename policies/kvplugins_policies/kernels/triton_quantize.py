"""`reference.quantize` as one Triton kernel. The steps are explained there. Import this only where triton is installed.

A program takes one group of lanes, at some depths of one block. It reads the input where it lies.
"""
# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from .layout import block_shapes
from .reference import REFIT_ROUNDS
from .triton_encoding import Launch, nearest_up_to, offset_of, to_bfloat16, upper_half

_LARGEST = tl.constexpr(torch.finfo(torch.bfloat16).max)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_ROUNDS = tl.constexpr(REFIT_ROUNDS)
_TILE = 1024  # numbers in a program, unless one byte of each lane of a group is more
_NUMBERS_PER_WARP = 512
_WIDE_LOAD = tl.constexpr(16)  # bytes


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    """Clamp to the range of bfloat16. A NaN stays, and so reaches the scales of its group."""
    return tl.where(x > _LARGEST, _LARGEST, tl.where(x < -_LARGEST, -_LARGEST, x))


@triton.jit
def _total(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _fit(halves: tl.tensor, in_group: tl.tensor, levels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the offset of each row of `[depths, lanes]`. Only the lanes that are `in_group` count."""
    count = _total(in_group.to(tl.float32))
    low = tl.min(tl.where(in_group, halves, _LARGEST), 1, keep_dims=True)
    span = tl.max(tl.where(in_group, halves, -_LARGEST), 1, keep_dims=True) - low
    unit = tl.where(in_group, tl.div_rn(halves - low, tl.maximum(span, tl.full([], _TINY, tl.float32))), 0.0)
    mean = tl.div_rn(_total(unit), count)
    base = tl.zeros_like(low)
    step = tl.div_rn(base + 1, levels)
    for _ in range(_ROUNDS):
        codes = tl.where(in_group, nearest_up_to(tl.div_rn(unit - base, step), levels), 0.0)
        code_mean = tl.div_rn(_total(codes), count)
        centered = tl.where(in_group, codes - code_mean, 0.0)
        variance = _total(centered * centered)
        step = tl.where(variance > 0, tl.div_rn(_total(centered * unit), variance), step)
        base = mean - step * code_mean
    bottom = _finite(2 * (low + base * span))
    offset = to_bfloat16(bottom, DOWN=True)
    return to_bfloat16(_finite(2 * (step * span + tl.div_rn(bottom * 0.5 - offset * 0.5, levels)))), offset


@triton.jit(do_not_specialize=["x", "heads", "blocks", "by_row", "by_head", "by_block", "by_depth", "by_lane"])
def quantize_groups(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    heads: tl.int64,
    blocks: tl.int64,
    by_row: tl.int64,
    by_head: tl.int64,
    by_block: tl.int64,
    by_depth: tl.int64,
    by_lane: tl.int64,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    DENSE_AXIS: tl.constexpr,
    UNIT: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    TILE_LANES: tl.constexpr,
) -> None:
    """The strides of `x` count `UNIT` elements each. A `UNIT` above 1 tells the compiler that loads can be wide."""
    GROUPS: tl.constexpr = (LANES + GROUP - 1) // GROUP
    TILES: tl.constexpr = (DEPTH + TILE_DEPTH - 1) // TILE_DEPTH
    PER_BYTE: tl.constexpr = 8 // BITS
    BYTES: tl.constexpr = (DEPTH + PER_BYTE - 1) // PER_BYTE
    program = tl.program_id(0)
    block, tile, group = (program // (TILES * GROUPS)).to(tl.int64), program // GROUPS % TILES, program % GROUPS
    depth = tile * TILE_DEPTH + tl.arange(0, TILE_DEPTH)[:, None]
    place = tl.arange(0, TILE_LANES)[None, :]
    lane = group * GROUP + place
    in_group = (place < GROUP) & (lane < LANES)

    start = x + offset_of(block, heads, blocks, (by_row, by_head, by_block)) * UNIT
    if UNIT > 1:
        start = tl.multiple_of(start, _WIDE_LOAD)
    depth_offset = depth if DENSE_AXIS == "depth" else depth.to(tl.int64) * by_depth * UNIT
    lane_offset = lane if DENSE_AXIS == "lanes" else lane.to(tl.int64) * by_lane * UNIT
    numbers = tl.load(start + depth_offset + lane_offset, (depth < DEPTH) & in_group, other=0.0)
    halves = _finite(numbers.to(tl.float32)) * 0.5

    levels = tl.full([], (1 << BITS) - 1, tl.float32)
    scale, offset = _fit(halves, in_group, levels)
    own_scales = scales + (block * 2 * GROUPS + group) * DEPTH + depth
    tl.store(own_scales, upper_half(scale), depth < DEPTH)
    tl.store(own_scales + GROUPS * DEPTH, upper_half(offset), depth < DEPTH)

    found = nearest_up_to(tl.div_rn(halves - offset * 0.5, scale * 0.5), levels).to(tl.int32)
    shifted = tl.where(depth < DEPTH, found << (depth % PER_BYTE * BITS), 0)
    packed = tl.sum(tl.reshape(shifted, (TILE_DEPTH // PER_BYTE, PER_BYTE, TILE_LANES)), 1)
    byte = tile * (TILE_DEPTH // PER_BYTE) + tl.arange(0, TILE_DEPTH // PER_BYTE)[:, None]
    tl.store(codes + (block * BYTES + byte) * LANES + lane, packed.to(tl.uint8), (byte < BYTES) & in_group)


def prepare(x: Tensor, bits: int, group_size: int) -> tuple[dict[str, Tensor], list[Launch]]:
    """Empty codes and scales for `[batch, heads, blocks, depth, lanes]`, and the launch that fills them."""
    batch, heads, blocks, depth, lanes = x.shape
    code_shape, scale_shape = block_shapes(depth, lanes, bits, group_size)
    codes = x.new_empty((batch, heads, blocks, *code_shape), dtype=torch.uint8)
    scales = x.new_empty((batch, heads, blocks, *scale_shape), dtype=torch.bfloat16)

    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride())]
    dense_axis = None
    if strides[4] == 1:
        dense_axis, strides[4] = "lanes", 0
    elif strides[3] == 1:
        dense_axis, strides[3] = "depth", 0
    unit = _WIDE_LOAD.value // x.element_size()
    if x.data_ptr() % _WIDE_LOAD.value or any(stride % unit for stride in strides):
        unit = 1

    tile_lanes = triton.next_power_of_2(min(group_size, lanes))
    tile_depth = max(min(_TILE // tile_lanes, triton.next_power_of_2(depth)), 8 // bits)
    launch = Launch(
        kernel=quantize_groups,
        programs=batch * heads * blocks * triton.cdiv(depth, tile_depth) * triton.cdiv(lanes, group_size),
        arguments=(x, codes, scales.view(torch.int16), heads, blocks, *(stride // unit for stride in strides)),
        constants={
            "DEPTH": depth,
            "LANES": lanes,
            "BITS": bits,
            "GROUP": group_size,
            "DENSE_AXIS": dense_axis,
            "UNIT": unit,
            "TILE_DEPTH": tile_depth,
            "TILE_LANES": tile_lanes,
        },
        warps=max(tile_depth * tile_lanes // _NUMBERS_PER_WARP, 1),
    )
    return {"codes": codes, "scales": scales}, [launch]
