"""The stock cache and kivi side by side on a long prompt. Usage: python demo.py [MODEL [TOKENS]]"""

import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

import kvplugins

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
length = int(sys.argv[2]) if len(sys.argv) > 2 else 6000
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

cargo = ["timber", "salt", "wool", "copper", "grain", "tea", "glass"]
log = "".join(f"Day {day}: the ship carried {day * 7 % 90 + 10} tons of {cargo[day % 7]}.\n" for day in range(1, 2000))
ids = tokenizer(log, return_tensors="pt", verbose=False).input_ids[:, :length]


class Clock:
    """A streamer that notes when each token comes. The first call brings the prompt."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def bytes_of(cache):
    if hasattr(cache, "nbytes"):  # a stock cache has none
        return cache.nbytes
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


print(f"{name}, a prompt of {ids.shape[1]:,} tokens; {kvplugins.installed_policies()['kivi'].status()}\n")
print(f"{'cache':12} {'MiB':>7} {'prefill':>9} {'tokens/s':>9}  continuation")
for implementation in ("dynamic", "plugin:kivi"):
    clock = Clock()
    output = model.generate(
        ids,
        attention_mask=ids.new_ones(ids.shape),
        cache_implementation=implementation,
        min_new_tokens=32,
        max_new_tokens=32,
        streamer=clock,
        return_dict_in_generate=True,
    )
    start, first, *later = clock.times
    nbytes = bytes_of(output.cache)
    text = tokenizer.decode(output.sequences[0, ids.shape[1] :])
    rate = len(later) / (later[-1] - first)
    print(f"{implementation:12} {nbytes / 2**20:7.1f} {first - start:7.1f} s {rate:9.1f}  {text!r}")
