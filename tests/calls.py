"""Random calls of the attention kernels."""

import random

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


def assert_matches_reference(found, call, packing):
    assert found.dtype == call.query.dtype
    tolerance = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}[found.dtype]
    torch.testing.assert_close(found.float(), reference.attend(call, packing), atol=tolerance, rtol=tolerance)
