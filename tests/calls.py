"""Random calls of the attention kernels."""

import random
from dataclasses import fields, is_dataclass, replace
from itertools import pairwise

import torch

import kvplugins
from kvplugins_policies.kernels import Packing, reference

LAYER = kvplugins.Layer(index=0, count=1, kind="full_attention", parts=("kv",))
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def random_call(seed, device="cpu", small=False):
    """A call and its packing. Small ones always have blocks, and suit the slow Triton interpreter."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, heads = rng.choice([1, 2] if small else [1, 2, 3]), rng.choice([1, 2] if small else [1, 2, 3])
    repeats, queries = rng.choice([1, 2, 3, 4, 7]), rng.choice([1, 1, 1, 2, 5, 8])
    dims = [rng.choice([1, 5, 16, 33, 64, 80, 96, 128]) for _ in range(2)]
    size = rng.choice([1, 2, 3, 16, 32, 32, 40, 64] + ([] if small else [200]))
    packing = Packing(rng.choice([2, 4, 8]), rng.choice([2, 4, 8]), size)
    blocks = rng.choice([1, 2, 5] if small else [0, 0, 1, 3, 17])
    tail = rng.choice([0, 1, 37] if small else [0, 1, 7, 128, 129, 700]) or int(not blocks)
    skip = rng.randrange(size) if blocks and rng.random() < 0.5 else 0
    length, first = blocks * size + tail - skip, rng.choice([0, 1, 4] + ([] if small else [140]))
    dtypes = [rng.choice(DTYPES)] * 3 if rng.random() < 0.8 else rng.choices(DTYPES, k=3)

    def roomy(x):
        """The same numbers, as a view into a larger buffer."""
        return torch.cat([x, x[:, :, :1]], 2)[:, :, : x.shape[2]].to(device) if rng.random() < 0.5 else x.to(device)

    sides = []
    for role, dim, bits, dtype in zip(("keys", "values"), dims, packing, dtypes):
        sealed = torch.randn(rows, heads, blocks, *((dim, size) if role == "keys" else (size, dim))) + 0.5
        parts = reference.quantize(sealed, bits, size) if blocks else {}
        sides.append(
            kvplugins.Stored(
                site=kvplugins.Site(role=role, layer=LAYER, width=dim, dtype=dtype),
                blocks={name: roomy(part) for name, part in parts.items()},
                tail=roomy(torch.randn(rows, heads, tail, dim).to(dtype)),
                first=torch.randn(rows, heads, first, dim).to(device, dtype) if first else None,
            )
        )
    columns = None
    if first:
        shape = (rng.choice([1, rows]), rng.choice([1, heads]))
        columns = (torch.rand(*shape, length + first + 4).argsort(-1)[..., :first] - 2).to(device)
    mask, kind = None, rng.choice(["none", "padding", "boolean", "additive"])
    if kind == "padding":  # may hide a whole row
        mask = torch.arange(length) >= torch.randint(length + 1, (rows, 1, 1, 1))
    elif kind != "none":
        mask = torch.rand(rows, rng.choice([1, heads * repeats]), queries, length) < 0.7
        if kind == "additive":
            mask = torch.randn(mask.shape).masked_fill(~mask, -torch.inf).to(dtypes[2])
    call = kvplugins.Attention(
        query=torch.randn(rows, queries, heads * repeats, dims[0]).to(device, dtypes[2]).transpose(1, 2),
        keys=sides[0],
        values=sides[1],
        mask=None if mask is None else mask.to(device),
        scale=dims[0] ** -0.5,
        length=length,
        skip=skip,
        first_columns=columns,
    )
    return call, packing


def random_cpu_call(seed):
    """A call that may also have the optional fields."""
    call, packing = random_call(seed)
    return with_random_options(call, seed), packing


def with_random_options(call, seed):
    """Any of segments, a softcap, sinks and eager's mask."""
    rng = random.Random(f"cpu {seed}")
    if rng.random() < 0.75:
        call = cut(call, seed)
        call.segments = [with_random_rows(part, rng) if rng.random() < 0.5 else part for part in call.segments]
    call.softcap = rng.choice([None, None, 0.5, 50.0])
    if rng.random() < 0.5:
        rows, heads, queries, _ = call.query.shape
        sinks = 3 * torch.randn(rng.choice([(), (heads, 1), (1, heads, 1), (rows, heads, queries)]))
        sinks = sinks.masked_fill(torch.rand(sinks.shape) < 0.2, -torch.inf)
        call.sink_logits = torch.nn.Parameter(sinks.to(rng.choice([*DTYPES, torch.float64])))
    if call.mask is not None and call.mask.dtype == torch.bool and rng.random() < 0.5:
        call.mask = eager_mask(call.mask, call.query.dtype)
    return call


def moved(x, device):
    """A call or a packing, or any part of one, on another device."""
    if isinstance(x, torch.Tensor):
        return x.detach().to(device)
    if isinstance(x, dict):
        return {name: moved(part, device) for name, part in x.items()}
    if isinstance(x, list):
        return [moved(part, device) for part in x]
    if is_dataclass(x) and not isinstance(x, kvplugins.Site):
        return replace(x, **{field.name: moved(getattr(x, field.name), device) for field in fields(x)})
    return x


def eager_mask(visible, dtype):
    return torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)


def cut(call, seed):
    """The same tokens, cut at random into segments and a tail. Each segment has allocations of its own."""
    rng = random.Random(f"cut {seed}")

    def piece(x, start, end):
        x = x[:, :, start:end]
        layout = rng.choice(["dense", "dense", "strided", "transposed"])
        if layout == "strided":  # ends where its allocation does
            return torch.cat([x[:, :, :1], x], 2)[:, :, 1:]
        if layout == "transposed":
            return x.mT.clone(memory_format=torch.contiguous_format).mT
        return x.clone(memory_format=torch.contiguous_format)

    def segments(keys, values, entries, sealed):
        ends = rng.sample(range(entries), min(entries, rng.choice([0, 1, 3, 17])))
        return [
            kvplugins.Segment(
                keys={name: piece(x, start, end) for name, x in keys.items()},
                values={name: piece(x, start, end) for name, x in values.items()},
                sealed=sealed,
            )
            for start, end in pairwise(sorted({0, *ends, entries}))
        ]

    keys, values = call.keys, call.values
    blocks, tokens = next(iter(keys.blocks.values())).shape[2] if keys.blocks else 0, keys.tail.shape[2]
    tail_start = rng.choice([tokens, rng.randint(0, tokens)])
    return replace(
        call,
        segments=segments(keys.blocks, values.blocks, blocks, sealed=True)
        + segments({"tokens": keys.tail}, {"tokens": values.tail}, tail_start, sealed=False),
        keys=replace(keys, blocks={}, tail=piece(keys.tail, tail_start, tokens)),
        values=replace(values, blocks={}, tail=piece(values.tail, tail_start, tokens)),
    )


def with_random_rows(segment, rng):
    """A segment of fewer or more stored rows, from which each row of the batch reads any."""
    batch = len(next(iter(segment.keys.values())))
    stored = rng.choices(range(batch), k=rng.choice([1, 2, 4]))
    return replace(
        segment,
        keys={name: x[stored] for name, x in segment.keys.items()},
        values={name: x[stored] for name, x in segment.values.items()},
        rows=tuple(rng.choices(range(len(stored)), k=batch)),
    )


def joined(call):
    """The same tokens without segments: every row has its own blocks and tail."""

    def join(stored):
        blocks, exact = {name: [x] for name, x in stored.blocks.items()}, []
        for segment in call.segments:
            rows = slice(None) if segment.rows is None else list(segment.rows)
            for name, x in getattr(segment, stored.site.role).items():
                runs = blocks.setdefault(name, []) if segment.sealed else exact
                runs.append(x[rows])
        blocks = {name: torch.cat(runs, 2) for name, runs in blocks.items()}
        return replace(stored, blocks=blocks, tail=torch.cat([*exact, stored.tail], 2))

    return replace(call, keys=join(call.keys), values=join(call.values), segments=())


def exact_call(query, keys, values, **others):
    """A call on plain tensors, with a scale of 1."""
    keys, values = (
        kvplugins.Stored(
            site=kvplugins.Site(role=role, layer=LAYER, width=x.shape[3], dtype=x.dtype), blocks={}, tail=x
        )
        for role, x in (("keys", keys), ("values", values))
    )
    defaults = {"mask": None, "scale": 1.0, "length": keys.tail.shape[2], "skip": 0, "first_columns": None}
    return kvplugins.Attention(query=query, keys=keys, values=values, **defaults | others)


def assert_matches_reference(found, call, packing):
    assert found.dtype == call.query.dtype
    tolerance = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}[found.dtype]
    torch.testing.assert_close(found.float(), reference.attend(call, packing), atol=tolerance, rtol=tolerance)
