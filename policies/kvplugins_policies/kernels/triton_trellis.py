"""`trellis.search` on one block, inside a Triton kernel, with a thread for each token.

Import it only where triton is installed.
"""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from . import trellis, turning
from .triton_encoding import nearest_up_to

BLOCK = tl.constexpr(turning.BLOCK)
_NEWTON_ROUNDS = tl.constexpr(trellis.NEWTON_ROUNDS)


@triton.jit
def centred(x: tl.tensor, mean: tl.tensor, top: tl.tensor, usable: tl.tensor) -> tl.tensor:
    """In units of the top. It is 0 for tokens that are not usable, and for numbers that are not finite."""
    x = (x - mean) / top
    return tl.where(usable & (tl.abs(x) < float("inf")), x, 0.0)


@triton.jit
def _level(t: tl.tensor) -> tl.tensor:
    return t * (4 / 7 + 3 / 7 * t * t)


@triton.jit
def _place(y: tl.tensor, middle: tl.tensor) -> tl.tensor:
    """The index, with a fraction, whose level is `y`."""
    y = tl.minimum(tl.maximum(y, -1.0), 1.0)
    t = 7 * y / (4 + 3 * tl.abs(y))
    for _ in tl.static_range(_NEWTON_ROUNDS):
        t -= (_level(t) - y) / (4 / 7 + 9 / 7 * t * t)
    return (t + 1) * middle


@triton.jit
def _nearest(place: tl.tensor, remainder: tl.tensor, middle: tl.tensor) -> tl.tensor:
    """The index that is nearest to `place` among those with this remainder of 4."""
    return nearest_up_to((place - remainder) * 0.25, (middle - 1.5) * 0.5) * 4 + remainder


@triton.jit
def _error(x: tl.tensor, place: tl.tensor, remainder: tl.tensor, middle: tl.tensor, scale: tl.tensor) -> tl.tensor:
    error = _level(_nearest(place, remainder, middle) / middle - 1) * scale - x
    return error * error


@triton.jit
def _cheaper(low: tl.tensor, high: tl.tensor, STATE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of the two ways into a state: the lesser cost, and the state's bit if that is the high one's."""
    return tl.minimum(low, high), tl.where(high < low, 1 << STATE, 0)


@triton.jit
def forward(
    coordinates: tl.tensor, usable: tl.tensor, top: tl.tensor, rows: tl.tuple, trail: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Note in `trail`, `[dim, tokens]`, the best way into each state. Return the state in which each token ends.

    `rows` points to the width, the mean and the scale of each coordinate.
    """
    widths, means, scales = rows
    token = tl.arange(0, BLOCK)
    cost0 = tl.zeros([BLOCK], tl.float32)
    cost1 = tl.full([BLOCK], float("inf"), tl.float32)
    cost2, cost3 = cost1, cost1
    for row in range(DIM):
        width = tl.load(widths + row).to(tl.int32)
        if width > 0:
            middle, scale = (1 << width).to(tl.float32) - 0.5, tl.load(scales + row)
            x = centred(tl.load(coordinates + row * BLOCK + token), tl.load(means + row), top, usable)
            place = _place(x / scale, middle)
            error0, error1 = _error(x, place, 0, middle, scale), _error(x, place, 1, middle, scale)
            error2, error3 = _error(x, place, 2, middle, scale), _error(x, place, 3, middle, scale)
            next0, way0 = _cheaper(cost0 + error0, cost2 + error2, 0)
            next1, way1 = _cheaper(cost0 + error2, cost2 + error0, 1)
            next2, way2 = _cheaper(cost1 + error1, cost3 + error3, 2)
            next3, way3 = _cheaper(cost1 + error3, cost3 + error1, 3)
            tl.store(trail + row * BLOCK + token, (way0 | way1 | way2 | way3).to(tl.uint8))
            cost0, cost1, cost2, cost3 = next0, next1, next2, next3
    ends_high = tl.minimum(cost2, cost3) < tl.minimum(cost0, cost1)
    return tl.where(ends_high, tl.where(cost3 < cost2, 3, 2), tl.where(cost1 < cost0, 1, 0))


@triton.jit
def backward(
    coordinates: tl.tensor,
    usable: tl.tensor,
    top: tl.tensor,
    rows: tl.tuple,
    trail: tl.tensor,
    state: tl.tensor,
    bits: tl.tensor,
    codes: tl.tensor,
    matches: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Follow `trail` back from `state`, and write the codes, which have so many `bits` a token, from their last byte.

    Each coordinate that has bits gets its entry of `matches`: the product of its numbers and its levels.
    """
    widths, means, scales = rows
    token = tl.arange(0, BLOCK)
    byte = (bits + 7) // 8
    waiting, waiting_bits = tl.zeros([BLOCK], tl.int32), byte * 8 - bits
    for passed in range(DIM):
        row = DIM - 1 - passed
        width = tl.load(widths + row).to(tl.int32)
        if width > 0:
            middle = (1 << width).to(tl.float32) - 0.5
            x = centred(tl.load(coordinates + row * BLOCK + token), tl.load(means + row), top, usable)
            high = tl.load(trail + row * BLOCK + token).to(tl.int32) >> state & 1
            remainder = ((state ^ high) & 1) << 1 | state >> 1
            index = _nearest(_place(x / tl.load(scales + row), middle), remainder.to(tl.float32), middle)
            tl.store(matches + row, tl.sum(_level(index / middle - 1) * x))
            state = state >> 1 | high << 1
            waiting = (waiting & 0xFF) << width | (index.to(tl.int32) >> 1 ^ high)
            waiting_bits += width
            if waiting_bits >= 8:
                byte -= 1
                waiting_bits -= 8
                tl.store(codes + byte * BLOCK + token, (waiting >> waiting_bits).to(tl.uint8))
