"""Python's time in a decode step, which is what bounds a small batch on a GPU. It needs no model."""

import time
from unittest.mock import patch

import torch
from transformers import DynamicCache, LlamaConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention

import kvplugins
from common import DYNAMIC, run
from kvplugins_policies.kernels import cpu

NAMES = (DYNAMIC, "auto", "kivi")
LAYERS, HISTORY, DIM = 8, 512, 8  # with one head this small, copying and arithmetic take little
STEPS = 64  # `kivi` seals twice in so many, and that is counted
CONFIG = LlamaConfig(
    num_hidden_layers=LAYERS, num_attention_heads=1, num_key_value_heads=1, hidden_size=DIM, attn_implementation="sdpa"
)


def filled(name, device):
    cache = DynamicCache(config=CONFIG) if name == DYNAMIC else kvplugins.make_cache(CONFIG, name)
    x = torch.randn(1, 1, HISTORY, DIM, device=device)
    for index in range(LAYERS):
        cache.update(x, x, index)
    return cache


def microseconds(name, step, device):
    """Of this thread's processor time, per layer and step."""
    cache, x = filled(name, device), torch.randn(1, 1, 1, DIM, device=device)
    start = time.thread_time()
    for _ in range(STEPS):
        for index in range(LAYERS):
            step(cache, x, index)
    return 1e6 * (time.thread_time() - start) / (STEPS * LAYERS)


def report(step, options):
    """The best round of each cache. They take turns."""
    torch.set_num_threads(1)
    rounds = [{name: microseconds(name, step, options.device) for name in NAMES} for _ in range(options.rounds)]
    best = {name: min(times[name] for times in rounds) for name in NAMES}
    for name in NAMES:
        print(f"{name:20} {best[name]:6.1f} µs  {best[name] / best[DYNAMIC]:.2f}x")


def update(options):
    """cache.update alone, per layer and step, after 512 tokens"""
    report(lambda cache, x, index: cache.update(x, x, index), options)


def attention(options):
    """the same, and the call through transformers' attention interface, with its kernel"""
    module = LlamaAttention(CONFIG, 0)

    def step(cache, x, index):
        keys, values = cache.update(x, x, index)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface("sdpa", None)
        attend(module, x, keys, values, None, dropout=0.0, scaling=module.scaling)

    report(step, options)


def arguments(options):
    """the same, up to the call of the C kernel or of torch's SDPA, which do nothing here"""
    with (
        patch.object(cpu.library(), "kv_attend", lambda call, level: 0),
        patch("torch.nn.functional.scaled_dot_product_attention", lambda query, *args, **kwargs: query),
    ):
        attention(options)


if __name__ == "__main__":
    run(__doc__, [update, attention, arguments], lambda parser: parser.add_argument("--rounds", type=int, default=20))
