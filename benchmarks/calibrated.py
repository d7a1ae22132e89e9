"""Bytes and time of `calibrated`, beside the stock cache in the same run. recall.py measures its quality.

Run `kvplugins calibrate HuggingFaceTB/SmolLM2-135M-Instruct` first.
"""

from functools import partial

import torch

from common import DYNAMIC, load, maker, random_ids, report_added_ms, report_prefill, run
from kvplugins.hf.forward import feed
from kvplugins.hf.stock import cache_bytes

SPECS = [f"calibrated(bits={bits})" for bits in (3, 2, 1.5, 1)]


def real_tokens(model):
    """Each layer's keys, not rotated, and values. The kernel's work depends on how the bits fall, so noise won't do."""
    cache = maker(model, DYNAMIC)(512)
    feed(model, cache, random_ids(model, 512), None, 512)
    rotation = maker(model, "auto")(1).plan.layers[0].layer.rotation
    return rotation, [(rotation.shift(layer.keys, -torch.arange(512)), layer.values) for layer in cache.layers]


def filled(model, name, tokens, source):
    cache, (rotation, layers), positions = maker(model, name)(tokens + 64), source, torch.arange(tokens)
    for index, (keys, values) in enumerate(layers):
        cache.update(rotation.shift(keys[:, :, positions % 512], positions), values[:, :, positions % 512], index)
    return cache


def size(options):
    """bytes against bfloat16, with the tail and the spare room"""
    model = load(torch.bfloat16, options.device)
    source = real_tokens(model)
    exact_per_token = cache_bytes(filled(model, DYNAMIC, 100, source)) / 100
    for tokens, specs in ((8000, SPECS), (80000, SPECS[1:2])):
        for spec in specs:
            nbytes = filled(model, spec, tokens, source).nbytes
            print(f"{tokens:6} {spec:22} {nbytes / 2**20:6.1f} MiB  {tokens * exact_per_token / nbytes:.2f}x fewer")


def context(options):
    """the time that 8,000 tokens add to a step, over that of the same cache at 64"""
    for dtype in (torch.float32, torch.bfloat16):
        model, names = load(dtype, options.device), [DYNAMIC, "kivi", *SPECS[:2]]
        report_added_ms(model, names, partial(filled, model, source=real_tokens(model)), steps=30)


def prefill(options):
    """2,000 tokens, float32; the median of 8 rounds, in both orders"""
    report_prefill(load(torch.float32, options.device), [DYNAMIC, SPECS[1]], repeats=4)


if __name__ == "__main__":
    run(__doc__, [size, context, prefill])
