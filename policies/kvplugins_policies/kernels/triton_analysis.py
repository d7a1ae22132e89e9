"""`analysis.analyse` as two Triton kernels: one finds the runs, and one the coordinates.

The second reads the tokens where they lie. It passes over a block with no usable token, whose coordinates are then
whatever the memory held; no fitter looks at those. Import it only where triton is installed.
"""
# mypy: allow-untyped-decorators

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import turning
from .analysis import Analysed, source_of_runs
from .transform import Coder
from .triton_encoding import Launch, offset_of

_BLOCK = tl.constexpr(turning.BLOCK)
_BLOCK_BITS = tl.constexpr(turning.BLOCK.bit_length() - 1)
_RADIANS_PER_PHASE = tl.constexpr(2 * math.pi / turning.TURN)
_CHANNELS = tl.constexpr(16)  # multiplied at once: the fewest that tl.dot takes
_MOST_ROWS = 64  # coordinates in a program
_SIZES = ["heads", "blocks", "by_row", "by_head", "by_block"]


@triton.jit
def _later(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["positions", *_SIZES])
def find_runs(
    positions: tl.tensor,
    runs: tl.tensor,
    overflow: tl.tensor,
    heads: tl.int64,
    blocks: tl.int64,
    by_row: tl.int64,
    by_head: tl.int64,
    by_block: tl.int64,
    RUNS: tl.constexpr,
) -> None:
    block, token = tl.program_id(0).to(tl.int64), tl.arange(0, _BLOCK)
    positions += offset_of(block, heads, blocks, (by_row, by_head, by_block))
    position = tl.load(positions + token)
    follows_known = tl.load(positions + token - 1, token > 0, other=-1) >= 0
    earlier = tl.associative_scan(tl.where(follows_known, token - 1, -1), 0, _later)  # the last known token before it
    goes_on = position - token == tl.load(positions + earlier, earlier >= 0, other=0) - earlier
    starts_run = (token == 0) | ((position >= 0) & (earlier >= 0) & ~goes_on)

    first_known = tl.min(tl.where(position >= 0, token, _BLOCK)) % _BLOCK
    offset = tl.where(token == 0, tl.load(positions + first_known) - first_known, position - token)
    run, number = (offset * _BLOCK + token).to(tl.int32), tl.cumsum(starts_run.to(tl.int32)) - 1
    last = tl.max(number)
    last_run = tl.sum(tl.where(starts_run & (number == last), run, 0))
    tl.store(runs + block * RUNS + number, run, starts_run & (number < RUNS))
    tl.store(runs + block * RUNS + token, last_run, (token > last) & (token < RUNS))
    tl.store(overflow, 1, last >= RUNS)


@triton.jit
def _cos_and_sin(phase: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """By Taylor's series around the nearest quarter turn. `tl.cos` serves any angle, and so spills registers."""
    quarters = (phase + (1 << 29)) >> 30
    x = (phase - (quarters << 30)).to(tl.float32) * _RADIANS_PER_PHASE
    square = x * x
    cos = 1 + square * (-1 / 2 + square * (1 / 24 + square * (-1 / 720 + square * (1 / 40320))))
    sin = x + x * square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * (1 / 362880))))
    is_odd, sign = (quarters & 1) != 0, tl.where((quarters & 2) != 0, -1.0, 1.0)
    return sign * tl.where(is_odd, -sin, cos), sign * tl.where(is_odd, cos, sin)


@triton.jit
def _positions_of(runs: tl.tensor, RUNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """As `transform.positions_of`."""
    token = tl.arange(0, _BLOCK)
    positions = token
    for number in range(RUNS):
        run = tl.load(runs + number)
        positions = tl.where(token >= (run & (_BLOCK - 1)), token + (run >> _BLOCK_BITS), positions)
    first, last = tl.load(runs), tl.load(runs + RUNS - 1)
    return positions, tl.where(first == last, _BLOCK // 2 + (first >> _BLOCK_BITS), positions)


@triton.jit(
    do_not_specialize=[
        "x",
        "positions",
        *_SIZES,
        "by_token",
        "positions_by_row",
        "positions_by_head",
        "positions_by_block",
    ]
)
def find_coordinates(
    x: tl.tensor,
    positions: tl.tensor,
    analysis: tl.tensor,
    runs: tl.tensor,
    turns: tl.tensor,
    coordinates: tl.tensor,
    heads: tl.int64,
    blocks: tl.int64,
    by_row: tl.int64,
    by_head: tl.int64,
    by_block: tl.int64,
    by_token: tl.int64,
    positions_by_row: tl.int64,
    positions_by_head: tl.int64,
    positions_by_block: tl.int64,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
    TURNED: tl.constexpr,
) -> None:
    """A program finds `ROWS` coordinates of one block. `turns` is `Turning.by_channel`, of `TURNED` channels."""
    TILES: tl.constexpr = (DIM + ROWS - 1) // ROWS
    block, token = (tl.program_id(0) // TILES).to(tl.int64), tl.arange(0, _BLOCK)
    positions += offset_of(block, heads, blocks, (positions_by_row, positions_by_head, positions_by_block))
    if tl.max(tl.load(positions + token)) < 0:
        return

    row = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)[None, :]
    tokens = x + offset_of(block, heads, blocks, (by_row, by_head, by_block)) + token[:, None].to(tl.int64) * by_token
    analysis += block // blocks % heads * DIM * DIM
    if TURNED:
        fast_positions, slow_positions = _positions_of(runs + block * RUNS, RUNS)
    found = tl.zeros([_BLOCK, ROWS], tl.float32)
    for start in tl.range(0, DIM, _CHANNELS, num_stages=1):
        channels = start + tl.arange(0, _CHANNELS)
        channel = channels[None, :]
        own = tl.load(tokens + channel, channel < DIM, other=0.0).to(tl.float32)
        if TURNED:
            partner = tl.load(turns + channel, channel < TURNED, other=0)
            sign = tl.load(turns + TURNED + channel, channel < TURNED, other=0)
            rate = tl.load(turns + 2 * TURNED + channel, channel < TURNED, other=0)
            is_fast = tl.load(turns + 3 * TURNED + channel, channel < TURNED, other=0) != 0
            phase = -tl.where(is_fast, fast_positions[:, None], slow_positions[:, None]) * rate
            cos, sin = _cos_and_sin(phase)
            other = tl.load(tokens + partner, sign != 0, other=0.0).to(tl.float32)
            own = own * cos + other * sign.to(tl.float32) * sin
        weights = tl.load(analysis + row * DIM + channels[:, None], (row < DIM) & (channels[:, None] < DIM), other=0.0)
        found = tl.dot(own, weights, found, input_precision="ieee")
    tl.store(coordinates + (block * DIM + row) * _BLOCK + token[:, None], found, row < DIM)


def prepare(
    x: Tensor, positions: Tensor, coder: Coder, scattered: bool, overflow: Tensor
) -> tuple[Analysed, list[Launch]]:
    """Empty results for the arguments of `analysis.analyse`, and the launches that fill them."""
    batch, heads, blocks, tokens, dim = x.shape
    coder.check_blocks(heads, dim, tokens)
    if dim > 1 and x.stride(4) != 1:
        x = x.contiguous()
    positions = positions.long().expand(batch, heads, blocks, tokens)
    if positions.stride(3) != 1:
        positions = positions.contiguous()
    coordinates = x.new_empty((batch, heads, blocks, dim, tokens), dtype=torch.float32)

    launches, runs, turns, count = [], None, None, 0
    if coder.turning:
        numbered, count = source_of_runs(positions, scattered)
        runs, turns = x.new_empty((batch, heads, blocks, count), dtype=torch.int32), coder.turning.by_channel
        arguments = (numbered, runs, overflow, heads, blocks, *numbered.expand_as(positions).stride()[:3])
        launches.append(Launch(find_runs, batch * heads * blocks, arguments, {"RUNS": count}, warps=1))

    rows = min(max(triton.next_power_of_2(dim), _CHANNELS.value), _MOST_ROWS)
    sizes = (heads, blocks, *x.stride()[:4], *positions.stride()[:3])
    launches.append(
        Launch(
            kernel=find_coordinates,
            programs=batch * heads * blocks * triton.cdiv(dim, rows),
            arguments=(x, positions, coder.analysis, runs, turns, coordinates, *sizes),
            constants={"DIM": dim, "ROWS": rows, "RUNS": count, "TURNED": 0 if turns is None else turns.shape[1]},
            warps=8,
        )
    )
    return Analysed(coordinates, runs), launches
