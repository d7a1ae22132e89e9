"""Calls with so many sealed tokens that the C kernel multiplies their faint blocks in 8-bit integers."""

import random
from dataclasses import replace

import torch

from calls import eager_mask, exact_call
from kvplugins_policies.kernels import Packing, cpu, reference


def packed_call(query, keys, values, packing, **fields):
    """A call in which all of `keys` and `values`, `[batch, heads, tokens, dim]`, are sealed."""
    size = packing.group_size
    key_blocks = cpu.quantize(keys.unflatten(2, (-1, size)).mT, packing.key_bits, size)
    value_blocks = cpu.quantize(values.unflatten(2, (-1, size)), packing.value_bits, size)
    defaults = {"scale": query.shape[3] ** -0.5, "length": keys.shape[2]}
    call = exact_call(query, keys[:, :, :0], values[:, :, :0], **defaults | fields)
    return replace(call, keys=replace(call.keys, blocks=key_blocks), values=replace(call.values, blocks=value_blocks))


def random_long_call(seed):
    """A call and its packing. Some key channels are outliers, and the values have means."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    heads, repeats, queries = rng.choice([1, 2]), rng.choice([1, 2, 3, 4, 7]), rng.choice([1, 1, 2])
    key_dim, value_dim = rng.choices([32, 64, 64, 80, 96, 128, 160], k=2)
    packing = Packing(*rng.choices([2, 2, 4, 4, 4, 8], k=2), rng.choice([32, 32, 32, 64, 96, 160]))
    tokens = (rng.randrange(3000, 5000) // packing.group_size) * packing.group_size
    skip = rng.choice([0, 5])

    query = torch.randn(1, heads * repeats, queries, key_dim) * rng.choice([0.1, 1, 2])
    keys = torch.randn(1, heads, tokens, key_dim)
    keys[..., :2] = 4 * keys[..., :2] + 20
    values = torch.randn(1, heads, tokens, value_dim) + torch.randn(value_dim)
    visible = torch.rand(1, 1, queries, tokens - skip) < 0.7
    mask = rng.choice([None, visible, torch.ones_like(visible), eager_mask(visible, torch.float32)])
    fields = {"mask": mask, "skip": skip, "length": tokens - skip, "softcap": rng.choice([None, None, 50.0])}
    return packed_call(query, keys, values, packing, **fields), packing


def assert_near_reference(found, call, packing):
    """For values that deviate by 1, each of which 4 bits move by about 0.08."""
    errors = found - reference.attend(call, packing)
    assert errors.abs().max() < 0.02 and errors.square().mean().sqrt() < 0.004
