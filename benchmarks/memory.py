"""Bytes of the cache, memory of the process, and the cache on disk. Reads /proc, so it needs Linux."""

import ctypes
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from common import DYNAMIC, filled, load, maker, random_ids, run, step_ms
from kvplugins._tools import measure
from kvplugins.hf.forward import feed
from kvplugins.hf.stock import cache_bytes

MIB = 2**20
_MS_SYNC, _MADV_PAGEOUT = 4, 21


def allocated(options):
    """bfloat16, spare room included"""
    model = load(torch.bfloat16)
    for tokens in (8000, 80000):
        sizes = {
            name: cache_bytes(filled(model, name, tokens)) for name in (DYNAMIC, "auto", "kivi", "kivi(bits=2)", "nf4")
        }
        for name, size in sizes.items():
            print(f"{tokens:6} {name:14} {size / MIB:7.1f} MiB  {sizes[DYNAMIC] / size:.2f}x fewer")


def anonymous():
    """The bytes of this process that no file backs."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) * 1024


def _peak(name, tokens, real, threads):
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    model = load(torch.float32)
    feed(model, maker(model, name)(8), random_ids(model, 8), None, 8)
    ctypes.CDLL(None).malloc_trim(0)  # or the cache would hide in memory that loading has freed
    start, done = anonymous(), threading.Event()
    samples = [start]

    def sample():
        while not done.wait(0.002):
            samples.append(anonymous())

    threading.Thread(target=sample, daemon=True).start()
    cache = filled(model, name, tokens - real) if real < tokens else maker(model, name)(tokens)
    for end in range(tokens - real + 500, tokens + 1, 500):
        feed(model, cache, random_ids(model, end), None, 500)
    measure.step_seconds(model, {name: cache}, 1, 8)
    done.set()
    return (max(samples) - start) / MIB


def growth(options, name, tokens, real):
    """Peak growth of a new process's anonymous memory, in MiB. The last `real` tokens are computed."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, name, tokens, real, options.threads).result()


def peak(options):
    """process memory over a prefill in chunks of 500 and 8 steps, float32; at 80,000, only the last chunk is real"""
    for tokens, real in ((8000, 8000), (80000, 500)):
        for name in (DYNAMIC, "auto", "kivi"):
            print(f"{tokens:6} {name:14} peak +{growth(options, name, tokens, real):.0f} MiB", flush=True)


def page_out(cache):
    """Write the cache's pages to their files, and drop them from memory."""
    libc = ctypes.CDLL(None)
    for _, part in cache.named_parts():
        for x in part.allocations(on_disk=True):
            span = ctypes.c_void_p(x.untyped_storage().data_ptr()), ctypes.c_size_t(x.untyped_storage().nbytes())
            if libc.msync(*span, _MS_SYNC) or libc.madvise(*span, _MADV_PAGEOUT):
                raise OSError("cannot page the cache out")


def disk(options):
    """32,000 tokens, float32, on disk against in memory"""
    model = load(torch.float32)
    caches = {name: filled(model, name, 32000) for name in ("auto", "offloaded")}
    ms, size = step_ms(model, caches, steps=20), caches["offloaded"].disk_nbytes / MIB
    print(f"warm step {ms['offloaded']:.1f} ms, in memory {ms['auto']:.1f} ms: {ms['offloaded'] / ms['auto']:.2f}x")
    page_out(caches["offloaded"])
    cold = 1e3 * measure.step_seconds(model, {"cold": caches["offloaded"]}, 1, 1)["cold"][0]
    print(f"cold step {cold:.0f} ms: {cold / ms['auto']:.1f}x")
    for real, work in ((0, "filling and decoding"), (500, "that, with a real last chunk of 500 tokens")):
        highest = growth(options, "offloaded", 32000, real)
        print(
            f"{size:.0f} MiB on disk; anonymous memory peaks at +{highest:.0f} MiB ({highest / size:.1%}) over {work}"
        )


if __name__ == "__main__":
    run(__doc__, [allocated, peak, disk])
