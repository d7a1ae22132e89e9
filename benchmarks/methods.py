"""What the published methods cost and save, beside `auto` in the same run. float32 unless a section says otherwise."""

from pathlib import Path
from statistics import mean, median

import torch

from common import DYNAMIC, filled, load, maker, random_ids, run, step_ms
from kvplugins._tools import measure
from kvplugins.hf.forward import feed
from quality import tokens_of

QUARTER = ["snapkv(keep=0.25)", "snapkv(keep=0.25, per_head='adaptive')"]
SCORES = ["snapkv", "tova", "h2o", "keydiff", "knorm", "expected_attention"]


def prefilled(model, name, ids):
    """A cache that holds `ids`, and the seconds that this took."""
    cache = maker(model, name)(ids.shape[1])
    return cache, measure.seconds(model.device, feed, model, cache, ids, None, ids.shape[1])


def prefill(options):
    """4,000 tokens of text: time, as the median of 3 rounds in rotated order; bytes; and the decode step after them"""
    model, ids = load(torch.float32, options.device), tokens_of(options.text)[None, :4000].to(options.device)
    names, caches = ["auto", *QUARTER, "h2o(keep=0.25)"], {}
    times = {name: [] for name in names}
    for start in range(3):
        for name in names[start:] + names[:start]:
            caches[name], seconds = prefilled(model, name, ids)
            times[name].append(seconds)
    sizes = {name: cache.nbytes for name, cache in caches.items()}
    ms = step_ms(model, caches, steps=100)
    for name in names:
        ratio = median(ours / exact for ours, exact in zip(times[name], times["auto"]))
        print(
            f"{name:42} prefill {median(times[name]):.1f} s {ratio:.3f}x  bytes {sizes[name] / sizes['auto']:.3f}x  "
            f"step {ms[name]:.1f} ms, {ms[name] / ms[QUARTER[0]]:.3f}x of uniform heads"
        )


def budget(options):
    """the mean of 256 steps under budget=2048, which score twice, beside auto from 1,920 to 2,176 tokens"""
    model = load(torch.float32, options.device)
    names = [f"{score}(budget=2048)" for score in SCORES]
    caches = {name: prefilled(model, name, random_ids(model, 2100))[0] for name in names}
    times = measure.step_seconds(model, {"auto": filled(model, "auto", 1920), **caches}, 1, 256)
    for name, seconds in times.items():
        ratio = mean(seconds) / mean(times["auto"])
        print(f"{name:36} {1e3 * mean(seconds):.1f} ms  {ratio:.3f}x  slowest {1e3 * max(seconds):.0f} ms")


def peak(options):
    """the most bytes that a layer has, before it evicts, over a prefill of 16,000 tokens in chunks of 512"""
    model = load(torch.float32, options.device)
    cache, peaks = maker(model, "snapkv(budget=1024)")(16000), {}
    update = cache.update

    def noting_update(keys, values, index):
        result = update(keys, values, index)
        peaks[index] = max(peaks.get(index, 0), cache.layers[index].kv.nbytes)
        peaks["cache"] = max(peaks.get("cache", 0), cache.nbytes)
        return result

    cache.update = noting_update
    model.generate(random_ids(model, 16000), cache=cache, prefill_chunk_size=512, max_new_tokens=1)
    layer = cache.plan.layers[0].layer
    token = layer.heads * (layer.key_dim + layer.value_dim) * layer.dtype.itemsize
    whole = peaks.pop("cache") / layer.count / token
    print(f"the whole cache: the bytes of {whole:.0f} tokens; one layer: {max(peaks.values()) / token:.0f}")


def selection(options):
    """the time that 64,000 tokens add to a step, over that of the same cache at 64"""
    model, names = load(torch.float32, options.device), ["auto", "quest", "kivi", "quest+kivi"]
    ms = step_ms(model, {(name, n): filled(model, name, n) for name in names for n in (64, 64064)}, steps=32)
    added = {name: ms[name, 64064] - ms[name, 64] for name in names}
    for name in names:
        print(f"{name:12} {ms[name, 64]:5.1f} ms {added[name]:+7.1f} ms  {added[name] / added['auto']:.3f}x")


def kl(options):
    """KL from the exact cache over 96 tokens after a prompt of 4,000, on 2 passages"""
    model = load(torch.float32, options.device)
    trial = measure.Trial(model, measure.passages_of(tokens_of(options.text), 4097, 2), 4000, maker(model, DYNAMIC))
    for name in ["quest(budget=1024)", QUARTER[1], *(f"{score}(keep=0.25)" for score in SCORES)]:
        trial.add(name, maker(model, name))
    for result in trial.results():
        print(f"{result.name:42} KL {result.kl:.4f}  top-1 {result.top1_agreement:.1%}")


def reposition(options):
    """perplexity on the 1,000 tokens before each length, fed in chunks of 250; the trained length is 8,192"""
    model, ids = load(torch.float32, options.device), tokens_of(options.text)[None, :30001].to(options.device)
    for name in ["sliding(window=1024, sinks=4)", "sliding(window=1024, sinks=4, reposition=True)"]:
        cache, losses = maker(model, name)(ids.shape[1]), {4000: [], 12000: [], 30000: []}
        for end in range(250, ids.shape[1], 250):
            scored = next((found for length, found in losses.items() if length - 1000 < end <= length), None)
            logits = feed(model, cache, ids[:, :end], None, 250, 1 if scored is None else 250)[0]
            if scored is not None:
                scored.append(float(torch.nn.functional.cross_entropy(logits, ids[0, end - 249 : end + 1])))
        figures = [f"at {length:,}: {torch.tensor(mean(found)).exp():.2f}" for length, found in losses.items()]
        print(f"{name:48} {'  '.join(figures)}", flush=True)


def configure(parser):
    parser.add_argument("--text", type=Path, required=True, help="the docs use the test split of WikiText-2")


if __name__ == "__main__":
    run(__doc__, [prefill, budget, peak, selection, kl, reposition], configure)
