"""Attention over the blocks of `kivi`, in a Triton program. `layout` describes them.

A code becomes `code * scale + offset` with one rounding to the model's dtype, as it does when it is decoded. Folding
the scales into the query instead would round them, and bfloat16 has too few digits for that.

Regular blocks are read as 32-bit words of four lanes. One shift and one mask then give two 16-bit numbers, those of
lanes 0 and 2 or of lanes 1 and 3. Sorting them would cost as much again, so a tile stays *shuffled*: of any four tokens
or value channels, the middle two have changed places.
"""

import triton
import triton.language as tl

from .triton_memory import IS_INTERPRETED, Entries, Place, Run, dtype_of, entries_in, size_of, span_of
from .triton_softmax import Rows, Running, is_shown, mask_of, product, weigh, with_values


@triton.constexpr_function
def shrinkage(products: str) -> float:
    """Tokens are unpacked times this. An offset, or the highest code, can lie a little beyond float16's range."""
    return 0.5 if products == "fp16" else 1.0


@triton.constexpr_function
def _pieces(size: int, piece: int) -> int:
    return -(-size // piece)


@triton.constexpr_function
def _power(products: str, bits: int) -> int:
    """The 16 bits of the power of two whose last digit counts 1, or 0 where codes must go through float32.

    Converting integers is slow. Instead, a code is written into that power's last digits, and the power is subtracted.
    8 bits do not fit there in bfloat16, and their scales can be too small for float16.
    """
    return 0 if bits == 8 or products == "fp32" else 0x4300 if products == "bf16" else 0x6400


@triton.jit
def shuffled(index: tl.tensor) -> tl.tensor:
    """0, 2, 1, 3, 4, 6, 5, 7 and so on."""
    return index & -4 | (index & 1) << 1 | index >> 1 & 1


@triton.jit
def _numbers(
    codes: tl.tensor, scale: tl.tensor, offset: tl.tensor, BITS: tl.constexpr, PRODUCTS: tl.constexpr
) -> tl.tensor:
    """What 16-bit codes stand for, times `shrinkage`. They come with their `_power`."""
    if _power(PRODUCTS, BITS) and PRODUCTS == "bf16":
        one, power = tl.full([], 1, tl.bfloat16), tl.full([], -128, tl.bfloat16)
        levels = tl.fma(codes.to(tl.bfloat16, bitcast=True), one, power)  # Ampere has no other bfloat16 arithmetic
        numbers = tl.fma(levels, scale, offset)
    else:
        scale, offset = scale.to(tl.float32) * shrinkage(PRODUCTS), offset.to(tl.float32) * shrinkage(PRODUCTS)
        if _power(PRODUCTS, BITS):
            numbers = tl.fma(codes.to(tl.float16, bitcast=True) - 1024, scale.to(tl.float16), offset.to(tl.float16))
        else:
            levels = (codes.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608  # 2**23
            numbers = tl.fma(levels, scale, offset).to(dtype_of(PRODUCTS))
    return numbers


@triton.jit
def _halves(words: tl.tensor, MASK: tl.constexpr, POWERS: tl.constexpr) -> tl.tuple:
    """The low and the high 16 bits of `words & MASK | POWERS`. Left to itself, the compiler treats each half apart."""
    if IS_INTERPRETED:
        words = words & MASK | POWERS
        low, high = words.to(tl.uint16), (words >> 16).to(tl.uint16)
    else:
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 both; lop3.b32 both, $2, $3, $4, (0xF0 & 0xCC) | 0xAA; mov.b32 {$0, $1}, both; }",
            "=h,=h,r,r,r", [words, tl.full([], MASK, tl.int32), tl.full([], POWERS, tl.int32)],
            (tl.uint16, tl.uint16), is_pure=True, pack=1,
        )  # fmt: skip
    return low, high


@triton.jit
def _unpacked(
    words: tl.tensor, has_words: tl.tensor, scales: tl.tensor, has_scales: tl.tensor, OFFSETS: tl.constexpr,
    BITS: tl.constexpr, PRODUCTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[x, y, codes in a byte, shuffled lanes]`, from pointers `[x, y, lanes / 4]` and `[x, y]`.

    `scales` points to the scale of a byte's first code. The offsets lie `OFFSETS` after the scales.
    """
    X: tl.constexpr = words.shape[0]
    Y: tl.constexpr = words.shape[1]
    LANES: tl.constexpr = 4 * words.shape[2]
    pairs = tl.load(words, has_words, other=0)
    pairs = tl.join(pairs, pairs >> 8)
    if BITS <= 2:
        pairs = tl.join(pairs, pairs >> 4)
    if BITS <= 4:
        pairs = tl.join(pairs, pairs >> BITS)
    pairs = tl.permute(tl.reshape(pairs, [X, Y, LANES // 2, 8 // BITS]), 0, 1, 3, 2)
    low, high = _halves(pairs, ((1 << BITS) - 1) * 0x10001, _power(PRODUCTS, BITS) * 0x10001)
    codes = tl.reshape(tl.join(low, high), [X, Y, 8 // BITS, LANES])
    scales = scales[:, :, None] + tl.arange(0, 8 // BITS)[None, None, :]
    scale = tl.load(scales, has_scales[:, :, None], other=0.0)[:, :, :, None]
    offset = tl.load(scales + OFFSETS, has_scales[:, :, None], other=0.0)[:, :, :, None]
    return _numbers(codes, scale, offset, BITS, PRODUCTS)


@triton.jit
def _regular_keys(
    codes: Entries, scales: Entries, start: tl.tensor, high: tl.tensor, KIND: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """`[shuffled tokens, channels]`. A tile is some whole blocks, or a part of one."""
    PER_BYTE: tl.constexpr = 8 // KIND.key_bits
    LANES: tl.constexpr = min(KIND.group, TILING.sealed_tokens)
    block, byte = tl.arange(0, TILING.sealed_tokens // LANES), tl.arange(0, TILING.key_width // PER_BYTE)
    is_stored = (start + block * LANES < high)[:, None] & (byte < KIND.key_dim // PER_BYTE)[None, :]
    first_block, first_word = start // KIND.group, start % KIND.group // LANES * (LANES // 4)
    word = block[:, None] * codes.stride + byte[None, :] * (KIND.group // 4)
    word = word[:, :, None] + tl.arange(0, LANES // 4)[None, None, :]
    scale = block[:, None] * scales.stride + byte[None, :] * PER_BYTE
    keys = _unpacked(
        codes.pointer + (first_block * codes.stride + first_word) + word, is_stored[:, :, None],
        scales.pointer + first_block * scales.stride + scale, is_stored, KIND.key_dim, KIND.key_bits, TILING.products,
    )  # fmt: skip
    return tl.trans(tl.reshape(tl.permute(keys, 1, 2, 0, 3), [TILING.key_width, TILING.sealed_tokens]))


@triton.jit
def _regular_values(
    codes: Entries, scales: Entries, start: tl.tensor, high: tl.tensor, KIND: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """`[shuffled channels, shuffled tokens]`."""
    PER_BYTE: tl.constexpr = 8 // KIND.value_bits
    LANES: tl.constexpr = min(KIND.group, TILING.value_width)
    DEPTH: tl.constexpr = min(KIND.group, TILING.sealed_tokens)
    GROUPS: tl.constexpr = _pieces(KIND.value_dim, KIND.group)
    WORDS: tl.constexpr = KIND.value_dim // 4
    token, group = tl.arange(0, TILING.sealed_tokens // PER_BYTE) * PER_BYTE, tl.arange(0, TILING.value_width // LANES)
    across = group[:, None] * (LANES // 4) + tl.arange(0, LANES // 4)[None, :]
    is_stored, block, depth = start + token < high, token // DEPTH, token % DEPTH
    first_block, first_depth = start // KIND.group, start % KIND.group // DEPTH * DEPTH
    word = (block * codes.stride + depth // PER_BYTE * WORDS)[:, None, None] + across[None, :, :]
    scale = (block * scales.stride + depth // PER_BYTE * PER_BYTE)[:, None] + group[None, :] * KIND.group
    values = _unpacked(
        codes.pointer + (first_block * codes.stride + first_depth // PER_BYTE * WORDS) + word,
        is_stored[:, None, None] & (across < WORDS)[None, :, :],
        scales.pointer + (first_block * scales.stride + first_depth) + scale,
        is_stored[:, None] & (group < GROUPS)[None, :], GROUPS * KIND.group, KIND.value_bits, TILING.products,
    )  # fmt: skip
    values = tl.reshape(tl.permute(values, 0, 2, 1, 3), [TILING.sealed_tokens // 4, 2, 2, TILING.value_width])
    return tl.trans(tl.reshape(tl.permute(values, 0, 2, 1, 3), [TILING.sealed_tokens, TILING.value_width]))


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
    code = packed.to(tl.int32) >> depth * BITS % 8 & (1 << BITS) - 1
    return _numbers((code | _power(PRODUCTS, BITS)).to(tl.uint16), scale, offset, BITS, PRODUCTS)


@triton.jit
def attend_packed(
    running: Running, rows: Rows, query: tl.tensor, run: Run, place: Place, low: tl.tensor, high: tl.tensor,
    first_column: tl.tensor, KIND: tl.constexpr, TILING: tl.constexpr,
) -> Running:  # fmt: skip
    """Add the run's tokens `low` to `high`. Its token 0 is in `first_column`.

    The output is times `shrinkage`, and its channels are shuffled if the blocks are regular.
    """
    GROUP: tl.constexpr = KIND.group
    CODES: tl.constexpr = "int32" if TILING.is_regular else "uint8"
    KEY_BYTES: tl.constexpr = _pieces(KIND.key_dim * KIND.key_bits, 8) * GROUP
    VALUE_BYTES: tl.constexpr = _pieces(GROUP * KIND.value_bits, 8) * KIND.value_dim
    key_codes = entries_in(span_of(run, 0), place, CODES, KEY_BYTES // size_of(CODES))
    value_codes = entries_in(span_of(run, 1), place, CODES, VALUE_BYTES // size_of(CODES))
    key_scales = entries_in(span_of(run, 2), place, "bf16", 2 * KIND.key_dim)
    value_scales = entries_in(span_of(run, 3), place, "bf16", 2 * _pieces(KIND.value_dim, GROUP) * GROUP)
    order = tl.arange(0, TILING.sealed_tokens)
    if TILING.is_regular:
        order = shuffled(order)
    for start in tl.range(low, high, TILING.sealed_tokens, num_stages=TILING.sealed_stages):
        token = start + order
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
