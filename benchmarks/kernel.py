"""The C kernel's attention over the blocks of `kivi`, beside another build of it.

python benchmarks/kernel.py --against PATH_TO_SO --threads 1
"""

import math
import time
from typing import NamedTuple

import torch

import kvplugins
from common import run
from kvplugins_policies.kernels import Packing, cpu

LAYER = kvplugins.Layer(index=0, count=1, kind="full_attention", parts=("kv",))
EXACT_TOKENS = 128


class Shape(NamedTuple):
    """The defaults are those of SmolLM2-135M under `kivi`."""

    heads: int = 3
    repeats: int = 3
    dim: int = 64
    bits: int = 4
    group_size: int = 32
    is_masked: bool = False


def random_side(role, shape, blocks):
    block = (shape.dim, shape.group_size) if role == "keys" else (shape.group_size, shape.dim)
    parts = cpu.quantize(torch.randn(1, shape.heads, 16, *block), shape.bits, shape.group_size)
    chosen = torch.randint(16, (blocks,))
    return kvplugins.Stored(
        site=kvplugins.Site(role=role, layer=LAYER, width=shape.dim, dtype=torch.float32),
        blocks={name: part.index_select(2, chosen) for name, part in parts.items()},
        tail=torch.randn(1, shape.heads, EXACT_TOKENS, shape.dim),
    )


def random_call(shape, tokens):
    blocks = tokens // shape.group_size
    length = blocks * shape.group_size + EXACT_TOKENS
    return kvplugins.Attention(
        query=torch.randn(1, shape.heads * shape.repeats, 1, shape.dim),
        keys=random_side("keys", shape, blocks),
        values=random_side("values", shape, blocks),
        mask=torch.ones(1, 1, 1, length, dtype=torch.bool) if shape.is_masked else None,
        scale=shape.dim**-0.5,
        length=length,
        skip=0,
        first_columns=None,
    )


def compare(shape, options):
    """Print each build's best time for a layer. They take turns, over more layers than the processor's cache holds."""
    calls = [random_call(shape, options.tokens)]
    size = sum(part.nbytes for side in (calls[0].keys, calls[0].values) for part in side.blocks.values())
    calls += [random_call(shape, options.tokens) for _ in range(int(options.megabytes * 1e6 / size))]
    packing = Packing(shape.bits, shape.bits, shape.group_size)
    clock = time.thread_time if options.threads == 1 else time.perf_counter

    installed = cpu.library
    builds = {"installed": installed(), "other": cpu.load(options.against)}
    best, outputs = dict.fromkeys(builds, math.inf), {}
    for _ in range(options.rounds):
        for name, build in builds.items():
            cpu.library = lambda build=build: build
            start = clock()
            outputs[name] = [cpu.attend(call, packing) for call in calls]
            best[name] = min(best[name], (clock() - start) / len(calls))
    cpu.library = installed

    ours, theirs = torch.cat(outputs["installed"]), torch.cat(outputs["other"])
    print(
        f"{shape.heads} heads of {shape.dim:3} x {shape.repeats} queries, {shape.bits} bits, "
        f"groups of {shape.group_size:3}, {'a mask ' if shape.is_masked else 'no mask'}  "
        f"other {1e3 * best['other']:6.3f} ms  installed {1e3 * best['installed']:6.3f} ms  "
        f"{best['other'] / best['installed']:.2f}x  {size / best['installed'] / 1e9:4.1f} GB/s  "
        f"outputs differ by {(ours - theirs).norm() / theirs.norm():.0e}",
        flush=True,
    )


def smollm(options):
    """One layer of SmolLM2-135M, also under a mask that shows everything, as `static` has."""
    for shape in (Shape(), Shape(is_masked=True)):
        compare(shape, options)


def shapes(options):
    """Other bits, heads and groups. The last two are ragged."""
    for shape in (
        Shape(bits=2),
        Shape(bits=8),
        Shape(repeats=1),
        Shape(repeats=2),
        Shape(heads=2, repeats=4, dim=128),
        Shape(heads=2, repeats=1, dim=128),
        Shape(heads=2, repeats=7),
        Shape(heads=2, repeats=4, dim=128, group_size=128),
        Shape(dim=80),
        Shape(group_size=16),
    ):
        compare(shape, options)


def configure(parser):
    parser.add_argument("--against", required=True, metavar="PATH_TO_SO", help="another build of native.c")
    parser.add_argument("--tokens", type=int, default=80_000)
    parser.add_argument("--megabytes", type=float, default=150, help="of all the layers together")
    parser.add_argument("--rounds", type=int, default=9)


if __name__ == "__main__":
    run(__doc__, [smollm, shapes], configure)
