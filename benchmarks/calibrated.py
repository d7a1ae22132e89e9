"""Bytes and time of `calibrated`, beside the stock cache in the same run. recall.py measures its quality.

Run `kvplugins calibrate HuggingFaceTB/SmolLM2-135M-Instruct` first.
"""

from statistics import median

import torch

from common import DYNAMIC, load, maker, random_ids, run, step_ms
from kvplugins._tools import measure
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
        source = real_tokens(model)
        ms = step_ms(model, {(name, n): filled(model, name, n, source) for name in names for n in (64, 8064)}, steps=30)
        added = {name: ms[name, 8064] - ms[name, 64] for name in names}
        for name in names:
            ratio = added[name] / added[DYNAMIC]
            print(f"{dtype} {name:20} {ms[name, 64]:5.1f} ms {added[name]:+7.1f} ms  {ratio:.3f}x")


def prefill(options):
    """2,000 tokens, float32; the median of 8 rounds, in both orders"""
    model = load(torch.float32, options.device)
    ids, times = random_ids(model, 2000), {name: [] for name in (DYNAMIC, SPECS[1])}
    for order in 4 * [list(times), list(reversed(times))]:
        for name in order:
            times[name].append(measure.seconds(model.device, feed, model, maker(model, name)(2000), ids, None, 2000))
    for name in times:
        ratio = median(ours / stock for ours, stock in zip(times[name], times[DYNAMIC]))
        print(f"{name:20} {median(times[name]):.2f} s  {ratio:.3f}x")


if __name__ == "__main__":
    run(__doc__, [size, context, prefill])
