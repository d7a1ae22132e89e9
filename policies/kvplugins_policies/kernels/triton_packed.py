"""Attention over the blocks of `kivi`, in a Triton program. `layout` describes them.

A code becomes `code * scale + offset` with one rounding to the model's dtype, as it does when it is decoded. Folding
the scales into the query instead would round them, and bfloat16 has too few digits for that.
"""

import triton
import triton.language as tl

from .triton_memory import Entries, Place, Run, dtype_of, entries_in, span_of
from .triton_softmax import Rows, Running, is_shown, mask_of, product, weigh, with_values


@triton.constexpr_function
def shrinkage(products: str) -> float:
    """Tokens are unpacked times this. An offset, or the highest code, can lie a little beyond float16's range."""
    return 0.5 if products == "fp16" else 1.0


@triton.constexpr_function
def _pieces(size: int, piece: int) -> int:
    return -(-size // piece)


@triton.jit
def _numbers(
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, BITS: tl.constexpr, PRODUCTS: tl.constexpr
) -> tl.tensor:
    """What codes stand for, times `shrinkage`.

    Converting integers is slow. Instead, a code is written into the last digits of a power of two whose last digit
    counts 1, and that power is subtracted.
    """
    if PRODUCTS == "bf16" and BITS < 8:
        levels = (codes.to(tl.uint16) | 0x4300).to(tl.bfloat16, bitcast=True)
        one, power = tl.full([], 1, tl.bfloat16), tl.full([], -128, tl.bfloat16)
        numbers = tl.fma(tl.fma(levels, one, power), scale, offset)  # Ampere has no other bfloat16 arithmetic
    else:
        scale, offset = scale.to(tl.float32) * shrinkage(PRODUCTS), offset.to(tl.float32) * shrinkage(PRODUCTS)
        if PRODUCTS == "fp16" and BITS < 8:  # the scales of 8 bits can be too small for float16
            levels = (codes.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True) - 1024
            numbers = tl.fma(levels, scale.to(tl.float16), offset.to(tl.float16))
        else:
            levels = (codes.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608
            numbers = tl.fma(levels, scale, offset).to(dtype_of(PRODUCTS))
    return numbers


@triton.jit
def _unpacked(
    codes: tl.tensor, has_codes: tl.tensor, scales: tl.tensor, has_scales: tl.tensor, OFFSETS: tl.constexpr,
    BITS: tl.constexpr, PRODUCTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[x, y, lanes, codes in a byte]`, from pointers to bytes `[x, y, lanes]` and to their first scales `[x, y]`.

    The offsets lie `OFFSETS` after the scales.
    """
    packed = tl.load(codes, has_codes, other=0)
    if BITS == 8:
        split = packed[:, :, :, None]
    elif BITS == 4:
        split = tl.join(packed & 15, packed >> 4)
    else:
        split = tl.join(tl.join(packed & 3, packed >> 4 & 3), tl.join(packed >> 2 & 3, packed >> 6))
        split = tl.reshape(split, [packed.shape[0], packed.shape[1], packed.shape[2], 4])
    scales = scales[:, :, None] + tl.arange(0, 8 // BITS)[None, None, :]
    scale = tl.load(scales, has_scales[:, :, None], other=0.0)[:, :, None, :]
    offset = tl.load(scales + OFFSETS, has_scales[:, :, None], other=0.0)[:, :, None, :]
    return _numbers(split, scale, offset, BITS, PRODUCTS)


@triton.jit
def _regular_keys(
    codes: Entries, scales: Entries, start: tl.tensor, high: tl.tensor, KIND: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """`[tokens, channels]`. A tile is some whole blocks, or a part of one."""
    PER_BYTE: tl.constexpr = 8 // KIND.key_bits
    LANES: tl.constexpr = min(KIND.group, TILING.sealed_tokens)
    block, byte = tl.arange(0, TILING.sealed_tokens // LANES), tl.arange(0, TILING.key_width // PER_BYTE)
    is_stored = (start + block * LANES < high)[:, None] & (byte < KIND.key_dim // PER_BYTE)[None, :]
    first_block, first_lane = start // KIND.group, start % KIND.group // LANES * LANES
    code = (block[:, None] * codes.stride + byte[None, :] * KIND.group)[:, :, None] + tl.arange(0, LANES)[None, None, :]
    scale = block[:, None] * scales.stride + byte[None, :] * PER_BYTE
    keys = _unpacked(
        codes.pointer + (first_block * codes.stride + first_lane) + code, is_stored[:, :, None],
        scales.pointer + first_block * scales.stride + scale, is_stored, KIND.key_dim, KIND.key_bits, TILING.products,
    )  # fmt: skip
    return tl.reshape(tl.permute(keys, 0, 2, 1, 3), [TILING.sealed_tokens, TILING.key_width])


@triton.jit
def _regular_values(
    codes: Entries, scales: Entries, start: tl.tensor, high: tl.tensor, KIND: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """`[channels, tokens]`."""
    PER_BYTE: tl.constexpr = 8 // KIND.value_bits
    LANES: tl.constexpr = min(KIND.group, TILING.value_width)
    DEPTH: tl.constexpr = min(KIND.group, TILING.sealed_tokens)
    GROUPS: tl.constexpr = _pieces(KIND.value_dim, KIND.group)
    token, group = tl.arange(0, TILING.sealed_tokens // PER_BYTE) * PER_BYTE, tl.arange(0, TILING.value_width // LANES)
    channel = group[:, None] * LANES + tl.arange(0, LANES)[None, :]
    is_stored, block, depth = start + token < high, token // DEPTH, token % DEPTH
    first_block, first_depth = start // KIND.group, start % KIND.group // DEPTH * DEPTH
    code = (block * codes.stride + depth // PER_BYTE * KIND.value_dim)[:, None, None] + channel[None, :, :]
    scale = (block * scales.stride + depth // PER_BYTE * PER_BYTE)[:, None] + group[None, :] * KIND.group
    values = _unpacked(
        codes.pointer + (first_block * codes.stride + first_depth // PER_BYTE * KIND.value_dim) + code,
        is_stored[:, None, None] & (channel < KIND.value_dim)[None, :, :],
        scales.pointer + (first_block * scales.stride + first_depth) + scale,
        is_stored[:, None] & (group < GROUPS)[None, :], GROUPS * KIND.group, KIND.value_bits, TILING.products,
    )  # fmt: skip
    return tl.reshape(tl.permute(values, 1, 2, 0, 3), [TILING.value_width, TILING.sealed_tokens])


@triton.jit
def _gathered(
    codes: Entries, scales: Entries, block: tl.tensor, depth: tl.tensor, lane: tl.tensor, is_stored: tl.tensor,
    DEPTH: tl.constexpr, LANES: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr, PRODUCTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The numbers at `[block, depth, lane]`, for blocks of any shape."""
    packed = tl.load(codes.pointer + block * codes.stride + (depth * BITS // 8 * LANES + lane), is_stored, other=0)
    pointer = scales.pointer + block * scales.stride + (lane // GROUP * DEPTH + depth)
    scale = tl.load(pointer, is_stored, other=0.0)
    offset = tl.load(pointer + _pieces(LANES, GROUP) * DEPTH, is_stored, other=0.0)
    return _numbers(packed >> (depth * BITS % 8).to(tl.uint8) & (1 << BITS) - 1, scale, offset, BITS, PRODUCTS)


@triton.jit
def attend_packed(
    running: Running, rows: Rows, query: tl.tensor, run: Run, place: Place, low: tl.tensor, high: tl.tensor,
    first_column: tl.tensor, KIND: tl.constexpr, TILING: tl.constexpr,
) -> Running:  # fmt: skip
    """Add the run's tokens `low` to `high`, with their values times `shrinkage`. Its token 0 is in `first_column`."""
    GROUP: tl.constexpr = KIND.group
    key_codes = entries_in(span_of(run, 0), place, "uint8", _pieces(KIND.key_dim * KIND.key_bits, 8) * GROUP)
    value_codes = entries_in(span_of(run, 1), place, "uint8", _pieces(GROUP * KIND.value_bits, 8) * KIND.value_dim)
    key_scales = entries_in(span_of(run, 2), place, "bf16", 2 * KIND.key_dim)
    value_scales = entries_in(span_of(run, 3), place, "bf16", 2 * _pieces(KIND.value_dim, GROUP) * GROUP)
    for start in tl.range(low, high, TILING.sealed_tokens, num_stages=TILING.sealed_stages):
        token = start + tl.arange(0, TILING.sealed_tokens)
        shown = is_shown(rows, first_column + token, token < high, KIND)
        mask = mask_of(rows, first_column + token, shown, KIND)
        if TILING.is_regular:
            keys = _regular_keys(key_codes, key_scales, start, high, KIND, TILING)
        else:
            across, channel = token[:, None], tl.arange(0, TILING.key_width)[None, :]
            keys = _gathered(
                key_codes, key_scales, across // GROUP, channel, across % GROUP,
                (across < high) & (channel < KIND.key_dim), KIND.key_dim, GROUP, GROUP, KIND.key_bits, TILING.products,
            )  # fmt: skip
        products = product(keys, query) * (1 / shrinkage(TILING.products))
        weights, running = weigh(running, products, rows, mask, shown, KIND)
        if TILING.is_regular:
            values = _regular_values(value_codes, value_scales, start, high, KIND, TILING)
        else:
            along, lane = token[None, :], tl.arange(0, TILING.value_width)[:, None]
            values = _gathered(
                value_codes, value_scales, along // GROUP, along % GROUP, lane,
                (along < high) & (lane < KIND.value_dim), GROUP, KIND.value_dim, GROUP, KIND.value_bits,
                TILING.products,
            )  # fmt: skip
        running = with_values(running, values, weights)
    return running
