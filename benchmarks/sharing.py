"""What forks and beams cost."""

import random
from statistics import median

import torch

import kvplugins
from common import DYNAMIC, filled, load, random_ids, run
from kvplugins._parts import storage_bytes
from kvplugins._tools import measure
from kvplugins.hf.forward import feed

BEAMS = 4


def bytes_of(sessions):
    """Counting once what they share."""
    parts = [part for session in sessions for _, part in session._prefix.cache.named_parts()]
    return storage_bytes(x for part in parts for x in part.allocations())


def forks(options):
    """bytes of a 2,000-token session and 8 forks, each 4 tokens further, over one session's; float32"""
    model = load(torch.float32, options.device)
    ids = random_ids(model, 2000)
    for spec in ("auto", "kivi"):
        session = kvplugins.Session(model, spec)
        session.logits(ids)
        alone, branches = bytes_of([session]), [session.fork() for _ in range(8)]
        for number, branch in enumerate(branches):
            branch.logits(torch.cat([ids, ids.new_full((1, 4), 10 + number)], 1))
        print(f"{spec:6} {bytes_of([session, *branches]) / alone:.2f}x")


def beam_bytes(options):
    """bytes after generate with 4 beams, and with 4 samples, over one row's; 8,000 tokens and 40 new ones"""
    model = load(torch.float32, options.device)
    ids = random_ids(model, 8000)
    settings = {"max_new_tokens": 40, "min_new_tokens": 40, "return_dict_in_generate": True}
    for spec in ("auto", "kivi"):

        def nbytes(spec=spec, **branching):
            cache = filled(model, spec, 7999)
            return model.generate(
                ids, attention_mask=torch.ones_like(ids), cache=cache, **settings, **branching
            ).cache.nbytes

        one = nbytes()
        beams, samples = nbytes(num_beams=BEAMS), nbytes(do_sample=True, num_return_sequences=BEAMS)
        print(f"{spec:6} beams {beams / one:.2f}x  samples {samples / one:.2f}x")


def beam_steps(options):
    """the time that 8,000 tokens add to a step with 4 beams, reordered at random after each"""
    rng = random.Random(0)
    for dtype in (torch.float32, torch.bfloat16):
        model, names = load(dtype, options.device), (DYNAMIC, "auto", "kivi")
        caches = {(name, n): filled(model, name, n) for name in names for n in (64, 8064)}
        times = {key: [] for key in caches}

        def step(cache, parents, model=model):
            ids = torch.ones(BEAMS, cache.get_seq_length() + 1, dtype=torch.long, device=model.device)
            feed(model, cache, ids, None, 1)
            cache.reorder_cache(parents)

        for cache in caches.values():
            cache.batch_repeat_interleave(BEAMS)
        for _ in range(40):
            parents = torch.tensor(rng.choices(range(BEAMS), k=BEAMS), device=model.device)
            for key, cache in caches.items():
                times[key].append(1e3 * measure.seconds(model.device, step, cache, parents))
        added = {name: median(times[name, 8064]) - median(times[name, 64]) for name in names}
        for name in names:
            print(f"{dtype} {name:14} {added[name]:+7.1f} ms  {added[name] / added[DYNAMIC]:.3f}x")


if __name__ == "__main__":
    run(__doc__, [forks, beam_bytes, beam_steps])
