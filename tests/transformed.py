"""Random blocks of `calibrated`, and a reader of them in plain Python, written from the layout's description."""

import math
import random
import struct
from dataclasses import replace

import torch

import kvplugins
from calls import cut, random_cpu_call, with_random_rows
from calls import joined as joined_call
from kvplugins_policies.calibrated import encoding
from kvplugins_policies.kernels.transform import Coder, Transform
from kvplugins_policies.kernels.turning import turning_of

CPU = torch.device("cpu")


def random_rotation(rng, dim):
    pairs = rng.choice([0, dim // 2, dim // 2, rng.randint(0, dim // 2)])
    base = rng.choice([3, 1e4, 1e9])
    frequencies = [rng.choice([1, 1, 1, -1]) * rng.choice([1, 1, 1e-3]) * base ** (-at / pairs) for at in range(pairs)]
    start = rng.randint(0, dim - 2 * pairs)
    return kvplugins.Rotation(frequencies=tuple(frequencies), start=start, interleaved=rng.random() < 0.5)


def random_coder(rng, heads, dim, rotation=None):
    basis = torch.linalg.qr(torch.randn(heads, dim, dim)).Q.contiguous() * (0.5 + torch.rand(heads, dim, 1))
    head_bytes = tuple(rng.randint(1, max(7 * dim // 8, 1)) for _ in range(heads))
    return Coder(basis=basis, mean=torch.randn(heads, dim), head_bytes=head_bytes, turning=turning_of(rotation, CPU))


def random_positions(rng, rows, heads, blocks, scattered):
    steps = torch.randint(1, 9, (rows, heads, blocks * 128)) if scattered else torch.ones(rows, 1, blocks * 128).long()
    for _ in range(rng.choice([0, 0, 3])):
        steps[rng.randrange(rows), :, rng.randrange(blocks * 128)] = rng.randint(2, 500)
    positions = steps.cumsum(2) + rng.choice([0, 1000, 10**7])
    positions[0, :, : rng.choice([0, 4])] = -1
    return positions.expand(rows, heads, -1).unflatten(2, (blocks, 128))


def random_transformed_call(seed):
    """A call of `calls`, with its exact tokens and its options, but on transformed blocks."""
    call, _ = random_cpu_call(seed)
    call, rng = joined_call(call), random.Random(f"transformed {seed}")
    rows, heads, tail, _ = call.keys.tail.shape
    tail, blocks, scattered = min(tail, 140), rng.choice([1, 1, 2, 3]), rng.random() < 0.25
    positions = random_positions(rng, rows, heads, blocks, scattered)
    sides, coders = [], []
    for stored in (call.keys, call.values):
        dim = stored.site.width
        coders.append(random_coder(rng, heads, dim, random_rotation(rng, dim) if stored is call.keys else None))
        x = torch.randn(rows, heads, blocks, 128, dim) * torch.rand(dim) + 0.5
        parts = encoding.encode(x, replace(stored.site, positions=positions, scattered=scattered), coders[-1])
        sides.append(replace(stored, blocks=parts, tail=stored.tail[:, :, :tail]))
    skip = rng.choice([0, rng.randrange(128)])
    length = blocks * 128 + tail - skip
    mask = None if call.mask is None else call.mask[..., torch.arange(length) % call.length]
    call = replace(call, keys=sides[0], values=sides[1], mask=mask, length=length, skip=skip)
    if rng.random() < 0.7:
        call = cut(call, seed)
        call.segments = [with_random_rows(part, rng) if rng.random() < 0.5 else part for part in call.segments]
    return call, Transform(*coders)


def bfloat16(bits):
    return struct.unpack("<f", struct.pack("<HH", 0, bits & 0xFFFF))[0]


def plain_token(header, rows, runs, coder, head, rotation, token):
    """One token of one block, from plain lists."""
    stream, bits = sum(row[token] << 8 * at for at, row in enumerate(rows)), [0, 0]
    share, top = map(bfloat16, header[-2:])
    coordinates = []
    for field, usual in zip(header[:-2], coder.mean[head].tolist()):
        width, scale, mean = field & 7, 2 ** -((field >> 3 & 63) / 4), field >> 9 & 63
        mean, level = 0 if mean == 63 else math.copysign(2 ** -(mean / 4), field), 0
        if width:
            stream, code = divmod(stream, 2**width)
            t = (2 * (code ^ bits[-2]) + bits[-1]) / (2**width - 0.5) - 1
            level = t * (4 + 3 * t * t) / 7
            bits.append(code & 1)
        coordinates.append(share * usual + top * (mean + scale * level))
    x = (torch.tensor(coordinates, dtype=torch.float64) @ coder.basis[head].double()).tolist()
    if runs is None:
        return x
    position = token + [run // 128 for run in runs if run % 128 <= token][-1]
    pairs = len(rotation.frequencies)
    by_speed = sorted(range(pairs), key=lambda pair: -abs(rotation.frequencies[pair]))
    fast = sum(abs(frequency) > 1 / 128 for frequency in rotation.frequencies)
    for rank, pair in enumerate(by_speed):
        is_slow = rank >= fast + fast % 2 and len(set(runs)) == 1
        phase = round(rotation.frequencies[pair] / math.tau * 2**32) * (runs[0] // 128 + 64 if is_slow else position)
        angle = phase % 2**32 / 2**32 * math.tau
        a, b = (
            rotation.start + at for at in ((2 * pair, 2 * pair + 1) if rotation.interleaved else (pair, pairs + pair))
        )
        x[a], x[b] = x[a] * math.cos(angle) - x[b] * math.sin(angle), x[b] * math.cos(angle) + x[a] * math.sin(angle)
    return x


def assert_close_to(found, expected):
    """The C kernel multiplies 16-bit integers."""
    tolerance = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}[found.dtype]
    torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=tolerance)
