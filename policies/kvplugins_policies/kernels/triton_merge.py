"""Decode attention in Triton: the second of its two kernels, which joins the splits of a query row by log-sum-exp."""

import triton
import triton.language as tl

from .triton_bases import Bases
from .triton_kernel import Call, Region
from .triton_memory import address_in, dtype_of, pointer_to
from .triton_softmax import LOWEST

_AT_ONCE = tl.constexpr(16)


@triton.jit
def _sum_of(
    results: tl.tensor, low: tl.tensor, high: tl.tensor, peak: tl.tensor, channel: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Some channels of the values that the splits `low` to `high` have summed, relative to `peak`."""
    total = tl.zeros([_AT_ONCE, channel.shape[0]], tl.float32)
    for start in range(low, high, _AT_ONCE):
        split = (start + tl.arange(0, _AT_ONCE))[:, None]
        result = results + split * (DIM + 2)
        share = tl.exp(tl.load(result + DIM, split < high, other=float("-inf")) - peak)
        total += share * tl.load(result + channel[None, :], (split < high) & (channel[None, :] < DIM), other=0.0)
    return tl.sum(total, 0)


@triton.jit
def merge_splits(
    call: Call, sealed: Region, exact: Region, sinks: tl.tuple, bases: Bases, output: tl.tensor,
    KIND: tl.constexpr, TILING: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one row of `output`, which is the address of `[batch, query heads, queries, value dim]`."""
    DIM: tl.constexpr = KIND.value_dim
    row, sealed_splits = tl.program_id(0).to(tl.int64), sealed.splits.to(tl.int32)
    splits = sealed_splits + exact.splits.to(tl.int32)
    query_heads = call.heads * call.repeats
    batch, query_head = row // call.queries // query_heads, row // call.queries % query_heads
    results = pointer_to(call.partial, "fp32") + row * splits * (DIM + 2)

    split = tl.arange(0, SPLITS)
    peaks = tl.load(results + split * (DIM + 2) + DIM, split < splits, other=LOWEST)
    weights = tl.load(results + split * (DIM + 2) + DIM + 1, split < splits, other=0.0)
    sink = float("-inf")  # it joins the sum of weights, and brings no value
    if KIND.sinks != "":
        sink = tl.load(pointer_to(address_in(sinks, batch, query_head, row % call.queries), KIND.sinks)).to(tl.float32)
    peak = tl.maximum(tl.max(peaks, 0), sink)
    weight = tl.sum(tl.exp(peaks - peak) * weights, 0) + tl.exp(sink - peak)

    channel = tl.arange(0, TILING.value_width)
    if KIND.blocks == "transformed":
        total = _sum_of(results, sealed_splits, splits, peak, channel, DIM)
        basis = pointer_to(bases.value_basis, "fp32") + query_head // call.repeats * (DIM * DIM)
        STEP: tl.constexpr = min(TILING.value_width, 8192 // TILING.value_width)
        for start in range(0, DIM, STEP):
            coordinate = start + tl.arange(0, STEP)
            is_inside = (coordinate < DIM)[:, None] & (channel < DIM)[None, :]
            vectors = tl.load(basis + coordinate[:, None] * DIM + channel[None, :], is_inside, other=0.0)
            total += tl.sum(_sum_of(results, 0, sealed_splits, peak, coordinate, DIM)[:, None] * vectors, 0)
    else:
        total = _sum_of(results, 0, splits, peak, channel, DIM)
    total /= tl.where(weight == 0, 1.0, weight)  # a row that sees nothing gets zeros, as in torch
    if KIND.query_dtype == "fp16" and KIND.blocks != "":  # decoding keeps tokens finite too
        total = tl.where(tl.abs(total) > 65504, tl.where(total < 0, -65504.0, 65504.0), total)
    tl.store(
        pointer_to(output, KIND.query_dtype) + row * DIM + channel, total.to(dtype_of(KIND.query_dtype)), channel < DIM
    )
