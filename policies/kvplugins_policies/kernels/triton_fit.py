"""`fitting.fit` as one Triton kernel. The steps are explained there. Import this only where triton is installed.

A program takes one block. If that has no usable token, it writes a block that decodes to zeros, and reads nothing more.
"""
# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import fitting, transform
from .transform import Coder
from .triton_encoding import Launch, offset_of, rounded, to_bfloat16, upper_half
from .triton_trellis import BLOCK, backward, centred, forward

_MAX_WIDTH = tl.constexpr(transform.MAX_WIDTH)
_LOWEST_NOTCH = tl.constexpr(transform.LOWEST_NOTCH)
_PER_OCTAVE = tl.constexpr(transform.NOTCHES_PER_OCTAVE)
_GAUSSIAN_LARGEST = tl.constexpr(fitting.GAUSSIAN_LARGEST)
_MUST_NOT_CLIP = tl.constexpr(fitting.MUST_NOT_CLIP)
_TINY = tl.constexpr(fitting.TINY)
_NOTES = tl.constexpr(4)  # of each coordinate: its width, its mean, its scale and its match
_TILE = 2048  # numbers that a program sums up at once


@triton.jit
def _notches(octaves: tl.tensor) -> tl.tensor:
    """Of a magnitude, given its base 2 logarithm. A NaN gives the lowest."""
    notches = -_PER_OCTAVE * octaves
    return tl.where(notches < _LOWEST_NOTCH, tl.maximum(notches, 0.0), _LOWEST_NOTCH * 1.0)


@triton.jit
def _magnitude(notches: tl.tensor) -> tl.tensor:
    return tl.exp2(notches * (-1 / _PER_OCTAVE))


@triton.jit
def _tile(
    coordinates: tl.tensor,
    is_usable: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Some tokens, with zeros for those that are not usable; and which are."""
    token = start + tl.arange(0, TOKENS)[None, :]
    usable = (row[:, None] < DIM) & (tl.load(is_usable + token) != 0)
    return tl.where(usable, tl.load(coordinates + row[:, None] * BLOCK + token, row[:, None] < DIM), 0.0), usable


@triton.jit
def _widths(energies: tl.tensor, is_row: tl.tensor, bits: tl.tensor, gain_table: tl.tensor) -> tl.tensor:
    """Spend `bits` on the largest gains, and among equals on the first. Gains sort as their bit patterns do."""
    width = tl.arange(0, _MAX_WIDTH + 1)[None, :]
    gains = energies[:, None] * tl.load(gain_table + width, width < _MAX_WIDTH, other=0.0)
    gains = tl.where(is_row[:, None] & (width < _MAX_WIDTH), gains.to(tl.int32, bitcast=True), -1)
    least = tl.zeros([], tl.int32)  # of those that get a bit, found one binary digit at a time
    for digit in range(31):
        tried = least | 0x40000000 >> digit
        least = tl.where(tl.sum((gains >= tried).to(tl.int32)) >= bits, tried, least)
    above, equal = tl.sum((gains > least).to(tl.int32), 1), tl.sum((gains == least).to(tl.int32), 1)
    left = bits - tl.sum(above) - (tl.cumsum(equal) - equal)
    return above + tl.minimum(tl.maximum(left, 0), equal)


@triton.jit
def _scale_notches(deviations: tl.tensor, largest: tl.tensor, reach: tl.tensor, follows: tl.tensor) -> tl.tensor:
    """Before rounding. The powers are products of logarithms here."""
    deviations, largest = tl.maximum(deviations, _TINY), tl.maximum(largest, _TINY)
    spread = (1 - follows) * tl.log2(deviations) + follows * tl.log2(largest / _GAUSSIAN_LARGEST)
    return _notches(tl.minimum(tl.log2(reach) + spread, tl.log2(largest)))


@triton.jit
def _write_header(
    header: tl.tensor, row: tl.tensor, fields: tl.tensor, share: tl.tensor, top: tl.tensor, DIM: tl.constexpr
) -> None:
    tl.store(header + row, fields.to(tl.int16), row < DIM)
    tl.store(header + DIM, upper_half(share))
    tl.store(header + DIM + 1, upper_half(top))


@triton.jit
def _clear(codes: tl.tensor, start: tl.tensor, end: tl.tensor) -> None:
    """Zero these bytes of all tokens."""
    while start < end:
        tl.store(codes + start * BLOCK + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.uint8))
        start += 1


@triton.jit(
    do_not_specialize=["is_usable", "usual_means", "heads", "blocks", "by_row", "by_head", "by_block", "byte_count"]
)
def fit_blocks(
    coordinates: tl.tensor,
    is_usable: tl.tensor,
    usual_means: tl.tensor,
    head_bits: tl.tensor,
    gain_table: tl.tensor,
    reach_table: tl.tensor,
    follows_table: tl.tensor,
    header: tl.tensor,
    codes: tl.tensor,
    notes: tl.tensor,
    trail: tl.tensor,
    heads: tl.int64,
    blocks: tl.int64,
    by_row: tl.int64,
    by_head: tl.int64,
    by_block: tl.int64,
    byte_count: tl.int32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The strides are those of `is_usable`. `notes` and `trail` are scratch memory."""
    block = tl.program_id(0).to(tl.int64)
    head, row = block // blocks % heads, tl.arange(0, ROWS)
    coordinates += block * DIM * BLOCK
    is_usable += offset_of(block, heads, blocks, (by_row, by_head, by_block))
    header += block * (DIM + 2)
    codes += block * byte_count * BLOCK
    notes += block * _NOTES * DIM
    trail += block * DIM * BLOCK

    usable = tl.load(is_usable + tl.arange(0, BLOCK)) != 0
    count = tl.sum(usable.to(tl.float32))
    bits = tl.minimum(tl.load(head_bits + head).to(tl.int32), _MAX_WIDTH * DIM)
    if count == 0:
        in_order = tl.minimum(tl.maximum(bits - _MAX_WIDTH * row, 0), _MAX_WIDTH)
        _write_header(header, row, in_order | _LOWEST_NOTCH << 3 | _LOWEST_NOTCH << 9, count, count + _TINY, DIM)
        _clear(codes, tl.zeros_like(bits), byte_count)
        return

    sums, largest = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, BLOCK, TOKENS):
        x, _ = _tile(coordinates, is_usable, row, start, DIM, TOKENS)
        sums += tl.sum(x, 1)
        largest = tl.maximum(largest, tl.max(tl.abs(x), 1))
    means, usual = sums / count, tl.load(usual_means + head * DIM + row, row < DIM, other=0.0)
    share = to_bfloat16(tl.sum(means * usual) / tl.maximum(tl.sum(usual * usual), _TINY))
    expected = share * usual
    top = to_bfloat16(tl.where(share != share, share, tl.maximum(2 * tl.max(largest + tl.abs(expected)), _TINY)))
    own = (means - expected) / top
    mean_notches = rounded(_notches(tl.log2(tl.abs(own))))
    magnitudes = tl.where(mean_notches == _LOWEST_NOTCH, 0.0, _magnitude(mean_notches))
    means = expected + tl.where(own < 0, -magnitudes, magnitudes) * top

    energies, largest = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, BLOCK, TOKENS):
        x, in_tile = _tile(coordinates, is_usable, row, start, DIM, TOKENS)
        x = centred(x, means[:, None], top, in_tile)
        energies += tl.sum(x * x, 1)
        largest = tl.maximum(largest, tl.max(tl.abs(x), 1))
    widths = _widths(energies, row < DIM, bits, gain_table)
    reach, follows = tl.load(reach_table + widths), tl.load(follows_table + widths)
    notches = _scale_notches(tl.sqrt(energies / count), largest, reach, follows)
    notches = tl.where(widths >= _MUST_NOT_CLIP, tl.floor(notches), rounded(notches))

    # So far each thread had some coordinates. In the search each has a token, so their results go through memory.
    rows, matches = (notes, notes + DIM, notes + 2 * DIM), notes + 3 * DIM
    tl.store(rows[0] + row, widths.to(tl.float32), row < DIM)
    tl.store(rows[1] + row, means, row < DIM)
    tl.store(rows[2] + row, _magnitude(notches), row < DIM)
    tl.debug_barrier()
    state = forward(coordinates, usable, top, rows, trail, DIM)
    tl.debug_barrier()
    backward(coordinates, usable, top, rows, trail, state, bits, codes, matches, DIM)
    _clear(codes, (bits + 7) // 8, byte_count)
    tl.debug_barrier()

    matched = tl.load(matches + row, widths > 0, other=0.0)
    notches = tl.where(matched > 0, rounded(_notches(tl.log2(energies / matched))), notches)
    fields = widths | notches.to(tl.int32) << 3 | mean_notches.to(tl.int32) << 9 | (own < 0).to(tl.int32) << 15
    _write_header(header, row, fields, share, top, DIM)


def prepare(coordinates: Tensor, is_usable: Tensor, coder: Coder) -> tuple[tuple[Tensor, Tensor], list[Launch]]:
    """An empty header and empty codes for the arguments of `fitting.fit`, and the launch that fills them."""
    batch, heads, blocks, dim, tokens = coordinates.shape
    coder.check_blocks(heads, dim, tokens)
    x = coordinates.float().contiguous()
    if x.data_ptr() % 16:  # the kernel's loads are wide
        x = x.clone()
    usable = is_usable.bool().expand(batch, heads, blocks, tokens)
    if usable.stride(3) != 1:
        usable = usable.contiguous()
    byte_count, rows = max(coder.head_bytes), triton.next_power_of_2(dim)
    header = x.new_empty((batch, heads, blocks, transform.header_length(dim)), dtype=torch.int16)
    codes = x.new_empty((batch, heads, blocks, byte_count, tokens), dtype=torch.uint8)
    notes = x.new_empty((batch, heads, blocks, _NOTES.value, dim))
    trail = torch.empty_like(x, dtype=torch.uint8)
    inputs = (x, usable.view(torch.uint8), coder.mean.float().contiguous(), coder.head_bits)
    sizes = (heads, blocks, *usable.stride()[:3], byte_count)
    launch = Launch(
        kernel=fit_blocks,
        programs=batch * heads * blocks,
        arguments=(*inputs, *fitting.tables_on(x.device, x.dtype), header, codes, notes, trail, *sizes),
        constants={"DIM": dim, "ROWS": rows, "TOKENS": min(max(_TILE // rows, 1), tokens)},
        warps=4,
    )
    return (header, codes), [launch]
