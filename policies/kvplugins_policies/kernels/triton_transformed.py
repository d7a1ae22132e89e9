"""Attention over the blocks of `calibrated`, in a Triton program. `transform` and `trellis` describe them.

Keys are rebuilt on tensor cores, turned and multiplied by the query. Values are summed as coordinates, and only the sum
meets the basis, in `triton_merge`. Coordinates are relative to their block's `top`, so float16 holds them in any model.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import transform, triton_bases, turning
from .triton_bases import Bases
from .triton_memory import IS_INTERPRETED, Entries, Place, Run, dtype_of, entries_in, pointer_to, span_of, span_of_head
from .triton_packed import shrinkage
from .triton_softmax import Rows, Running, is_shown, mask_of, product, query_of, weigh

_BLOCK = tl.constexpr(turning.BLOCK)
_LOWEST_NOTCH = tl.constexpr(transform.LOWEST_NOTCH)
_OCTAVES_PER_NOTCH = tl.constexpr(1 / transform.NOTCHES_PER_OCTAVE)
_HEADROOM = tl.constexpr(triton_bases.HEADROOM)
_RADIANS_PER_PHASE = tl.constexpr(2 * math.pi / 2**32)
_EACH_BYTE = tl.constexpr(0x01010101)


class Coordinates(NamedTuple):
    """A coordinate is `share * the calibration's mean + unit * relative`."""

    relative: Any
    """`[coordinates, tokens]`."""
    unit: Any
    share: Any


@triton.constexpr_function
def _relative_dtype(products: str) -> str:
    return "fp32" if products == "fp32" else "fp16"


@triton.jit
def _latest_widths(earlier: tl.tensor, later: tl.tensor) -> tl.tensor:
    """The step of a scan. Each argument has the last three nonzero widths of some coordinates, as octal digits.

    The result has those of all these coordinates together.
    """
    shift = tl.where(later == 0, 0, tl.where(later < 8, 3, tl.where(later < 64, 6, 9)))
    return (earlier << shift | later) & 0o777


@triton.jit
def _words(words: tl.tensor, bit: tl.tensor, is_wanted: tl.tensor, byte_count: tl.tensor) -> tl.tensor:
    """`[coordinates, tokens / 4]`: the byte that has each coordinate's `bit`, for four tokens in a word."""
    byte = bit >> 3
    return tl.load(words[None, :] + byte[:, None] * (_BLOCK // 4), (is_wanted & (byte < byte_count))[:, None], other=0)


@triton.jit
def _indices(words: tl.tensor, widths: tl.tensor, byte_count: tl.tensor) -> tl.tensor:
    """The trellis's indices, `[coordinates, tokens]`. One fits a byte, so each operation serves four tokens."""
    latest = tl.associative_scan(widths, 0, _latest_widths)
    last_width, width_before = latest >> 3 & 7, latest >> 6
    bit = tl.cumsum(widths, 0) - widths
    last_bit = bit - last_width
    bit_before = last_bit - width_before

    shift, ones = bit & 7, (1 << widths) - 1
    in_low_byte = ones & 255 >> shift
    low = _words(words, bit, widths > 0, byte_count) >> shift[:, None]
    high = _words(words, bit + 8, shift + widths > 8, byte_count) << (8 - shift)[:, None]
    code = low & (in_low_byte * _EACH_BYTE)[:, None] | high & ((ones - in_low_byte) * _EACH_BYTE)[:, None]
    last = _words(words, last_bit, last_width > 0, byte_count) >> (last_bit & 7)[:, None] & _EACH_BYTE
    before = _words(words, bit_before, width_before > 0, byte_count) >> (bit_before & 7)[:, None] & _EACH_BYTE
    index = (code ^ before) << 1 | last
    index = tl.join(tl.join(index, index >> 16), tl.join(index >> 8, index >> 24)) & 255
    return tl.reshape(index, [widths.shape[0], 4 * words.shape[0]])


@triton.jit
def _coordinates(
    headers: Entries, codes: Entries, byte_count: tl.tensor, start: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr,
    KIND: tl.constexpr, TILING: tl.constexpr,
) -> Coordinates:  # fmt: skip
    """Decode the coordinates of the tile from token `start` on, which lies in one block."""
    block, coordinate = start // KIND.group, tl.arange(0, WIDTH)
    header = headers.pointer + block * headers.stride
    fields = tl.load(header + coordinate, coordinate < DIM, other=_LOWEST_NOTCH << 9).to(tl.int32)
    share = tl.load(header + DIM).to(tl.bfloat16, bitcast=True).to(tl.float32)
    top = tl.load(header + DIM + 1).to(tl.bfloat16, bitcast=True).to(tl.float32)
    widths, scale_notch, mean_notch = fields & 7, fields >> 3 & _LOWEST_NOTCH, fields >> 9 & _LOWEST_NOTCH
    scale = tl.where(widths == 0, 0.0, _HEADROOM * tl.exp2(scale_notch * -_OCTAVES_PER_NOTCH))[:, None]
    mean = tl.where(mean_notch == _LOWEST_NOTCH, 0.0, _HEADROOM * tl.exp2(mean_notch * -_OCTAVES_PER_NOTCH))
    mean = tl.where(fields < 0, -mean, mean)[:, None]

    first_word = start % KIND.group // TILING.sealed_tokens * (TILING.sealed_tokens // 4)
    words = codes.pointer + block * codes.stride + first_word + tl.arange(0, TILING.sealed_tokens // 4)
    index = (_indices(words, widths, byte_count) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608  # 2**23 + index
    t = index * (1 / ((1 << widths) - 0.5))[:, None] - 1
    relative = t * (scale * (4 / 7) + scale * (3 / 7) * (t * t)) + mean
    return Coordinates(relative.to(dtype_of(_relative_dtype(TILING.products))), top * (1 / _HEADROOM), share)


@triton.jit
def _positions(runs: Entries, start: tl.tensor, KIND: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """`transform.positions_of`, for a tile."""
    listed = runs.pointer + start // KIND.group * runs.stride
    token = start % KIND.group + tl.arange(0, TILING.sealed_tokens)
    index = tl.arange(0, triton.next_power_of_2(KIND.runs))
    firsts = tl.load(listed + index, index < KIND.runs, other=0) & _BLOCK - 1
    begun = tl.sum(((firsts[None, :] <= token[:, None]) & (index < KIND.runs)[None, :]).to(tl.int32), 1)
    positions = token + (tl.load(listed + tl.maximum(begun - 1, 0)) >> 7)
    first_run = tl.load(listed)
    return positions, tl.where(first_run == tl.load(listed + KIND.runs - 1), _BLOCK // 2 + (first_run >> 7), positions)


@triton.jit
def _cos_and_sin(phase: tl.tensor) -> tl.tuple:
    """The angle is within half a turn of 0, where the hardware's approximations are good to 1e-6."""
    angle = phase.to(tl.float32) * _RADIANS_PER_PHASE
    if IS_INTERPRETED:
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:
        cos = tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
        sin = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
    return cos, sin


@triton.jit
def _channels(keys: Coordinates, bases: Bases, index: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """float32 `[tokens, channels]`, not turned yet, times `shrinkage`. `index` counts through `[heads, 2, pairs]`."""
    basis = tl.multiple_of(pointer_to(bases.key_basis, _relative_dtype(TILING.products)), 16)
    basis = tl.load(basis + index[None, :] * TILING.key_width + tl.arange(0, TILING.key_width)[:, None])
    gain = tl.load(pointer_to(bases.key_gains, "fp32") + index) * (keys.unit * shrinkage(TILING.products))
    mean = tl.load(pointer_to(bases.key_mean, "fp32") + index) * (keys.share * shrinkage(TILING.products))
    return product(tl.trans(keys.relative), basis) * gain[None, :] + mean[None, :]


@triton.jit
def _products(
    keys: Coordinates, runs: Entries, start: tl.tensor, rows: Rows, bases: Bases, head: tl.tensor, KIND: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The products of a tile's keys and the query, `[tokens, rows]`."""
    PAIRS: tl.constexpr = max(TILING.key_width // 2, TILING.pairs)
    DTYPE: tl.constexpr = dtype_of(TILING.products)
    if KIND.runs:
        positions, slow_positions = _positions(runs, start, KIND, TILING)
    products = tl.zeros([TILING.sealed_tokens, KIND.rows], tl.float32)
    for first_pair in tl.range(0, PAIRS, TILING.pairs, num_stages=1):
        pair = first_pair + tl.arange(0, TILING.pairs)
        first = _channels(keys, bases, 2 * head * PAIRS + pair, TILING)
        second = _channels(keys, bases, (2 * head + 1) * PAIRS + pair, TILING)
        if KIND.runs:
            own = tl.where(pair[None, :] < bases.fast_pairs, positions[:, None], slow_positions[:, None])
            cos, sin = _cos_and_sin(own * tl.load(pointer_to(bases.rates, "int32") + pair)[None, :])
            first, second = first * cos - second * sin, second * cos + first * sin
        channels = pointer_to(bases.channels, "int32") + pair
        products = product(first.to(DTYPE), query_of(rows, tl.load(channels), KIND, TILING), products)
        products = product(second.to(DTYPE), query_of(rows, tl.load(channels + PAIRS), KIND, TILING), products)
    return products * (1 / shrinkage(TILING.products))


@triton.jit
def attend_transformed(
    running: Running, rows: Rows, bases: Bases, run: Run, place: Place, low: tl.tensor, high: tl.tensor,
    first_column: tl.tensor, KIND: tl.constexpr, TILING: tl.constexpr,
) -> Running:  # fmt: skip
    """Add the run's tokens `low` to `high`, with their values as coordinates. Its token 0 is in `first_column`."""
    head = place.head
    key_headers = entries_in(span_of(run, 0), place, "int16", KIND.key_dim + 2)
    value_headers = entries_in(span_of(run, 1), place, "int16", KIND.value_dim + 2)
    runs = entries_in(span_of(run, 2), place, "int32", max(KIND.runs, 1))
    key_codes = entries_in(span_of_head(run, head, 3, KIND.code_heads), place, "int32", _BLOCK // 4)
    value_codes = entries_in(span_of_head(run, head, 4, KIND.code_heads), place, "int32", _BLOCK // 4)
    head_bytes = pointer_to(bases.head_bytes, "int32") + head
    key_bytes, value_bytes = tl.load(head_bytes), tl.load(head_bytes + KIND.code_heads)
    coordinate = tl.arange(0, TILING.value_width)
    value_mean = pointer_to(bases.value_mean, "fp32") + head * KIND.value_dim + coordinate
    value_mean = tl.load(value_mean, coordinate < KIND.value_dim, other=0.0)

    for start in tl.range(low, high, TILING.sealed_tokens, num_stages=1):
        token = start + tl.arange(0, TILING.sealed_tokens)
        shown = is_shown(rows, first_column + token, token < high, KIND)
        mask = mask_of(rows, first_column + token, shown, KIND)
        keys = _coordinates(key_headers, key_codes, key_bytes, start, KIND.key_dim, TILING.key_width, KIND, TILING)
        products = _products(keys, runs, start, rows, bases, head, KIND, TILING)
        weights, running = weigh(running, products, rows, mask, shown, KIND)
        values = _coordinates(
            value_headers, value_codes, value_bytes, start, KIND.value_dim, TILING.value_width, KIND, TILING
        )
        output = running.output + values.unit * product(values.relative, weights.to(values.relative.dtype))
        output += value_mean[:, None] * (values.share * tl.sum(weights, 0))[None, :]
        running = Running(running.peak, running.weights, output)
    return running
