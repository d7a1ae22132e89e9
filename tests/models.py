"""Tiny random models, and ways to run them."""

import json
from functools import cache
from pathlib import Path
from unittest import SkipTest

import torch
import transformers
from transformers import AutoConfig

CONFIGS = json.loads((Path(__file__).parent / "data" / "tiny_configs.json").read_text())
SMALL_KIVI = "kivi(bits=8, residual=2, group_size=2)"

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
CACHE = "cache" if RELEASE >= (5, 24) else "past_key_values"
NEVER = 10**6  # an end token that no model writes; older releases cannot look up a prompt without one

# A model for each kind of layer.
KINDS = {
    "full": "llama",
    "sliding": "gemma3_text",
    "chunked": "llama4_text",
    "shared": "gemma4_text",
    "latent": "deepseek_v3",
    "indexed": "deepseek_v32",
    "compressed": "deepseek_v4",
    "mamba2": "bamba",
    "delta": "qwen3_5_text",
    "conv": "lfm2",
    "hybrid": "falcon_h1",
    "mamba1": "jamba",
}


def config(name, **changes):
    return AutoConfig.for_model(name, **(CONFIGS[name]["kwargs"] | changes))


def first_release(name):
    """The first release of transformers on which we serve this model, as docs/supported-models.md has it."""
    kinds = set(CONFIGS[name].get("layer_types") or ())
    if any("compressed" in kind for kind in kinds) or name == "qwen4_exp_text":
        return 5, 26
    if name in ("doge", "megatron-bert", "roformer"):
        return 5, 18
    is_plain = kinds <= {"full_attention", "sliding_attention", "chunked_attention", "dummy"}
    return (5, 5) if is_plain and name not in ("rwkv", "xlstm") else (5, 25)


def build(name, attention=None, seed=0, **changes):
    if name not in transformers.CONFIG_MAPPING or first_release(name) > RELEASE:
        raise SkipTest(f"{name} needs a later transformers than {transformers.__version__}")
    torch.manual_seed(seed)
    options = {"attn_implementation": attention} if attention else {}
    return getattr(transformers, CONFIGS[name]["auto"]).from_config(config(name, **changes), **options).eval()


tiny = cache(build)


def tokens(length, rows=1, seed=0):
    return torch.randint(4, 100, (rows, length), generator=torch.Generator().manual_seed(seed))


def left_padded(lengths, seed=0):
    width = max(lengths)
    mask = (torch.arange(width) >= width - torch.tensor(lengths).unsqueeze(1)).long()
    return tokens(width, len(lengths), seed) * mask, mask


def generate(model, ids, spec=None, new=6, mask=None, **options):
    """Greedy unless told otherwise. Returns generate's output with its logits stacked as [batch, step, vocab].

    The option and the output's field are `cache` on every release.
    """
    if options.get("prompt_lookup_num_tokens") and RELEASE < (5, 25):
        options.setdefault("eos_token_id", NEVER)
    if "cache" in options:
        options[CACHE] = options.pop("cache")
    if spec:
        options["cache_implementation"] = f"plugin:{spec}"
    if ids is not None:
        options |= {"input_ids": ids, "attention_mask": torch.ones_like(ids) if mask is None else mask}
    options = {"do_sample": False, "max_new_tokens": new, "eos_token_id": None, "pad_token_id": 0} | options
    torch.manual_seed(1)
    output = model.generate(return_dict_in_generate=True, output_logits=True, **options)
    output.logits = torch.stack(output.logits, 1)
    if CACHE != "cache":
        output.cache = output.get(CACHE)
    return output


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def uncached_logits(model, sequences, steps):
    """What a forward without a cache gives for the last `steps` tokens of `sequences`."""
    return model(sequences[:, :-1], use_cache=False).logits[:, -steps:]


def layers_config(*kinds, window=None):
    """A config for driving a cache by hand."""
    made = transformers.LlamaConfig(num_hidden_layers=len(kinds), hidden_size=32, num_attention_heads=2)
    made.layer_types, made.sliding_window = [f"{kind}_attention" for kind in kinds], window
    return made


def numbered(*rows):
    """Keys or values in which each token is its own number."""
    return torch.tensor(rows, dtype=torch.float32)[:, None, :, None]


def noise(length, rows=1, dim=16, seed=0):
    return torch.randn(rows, 2, length, dim, generator=torch.Generator().manual_seed(seed))


def assert_same_state(cache, expected):
    torch.testing.assert_close(cache.state(), expected, atol=0, rtol=0)


def state_of(cache):
    return {name: x.clone() for name, x in cache.state().items()}


@cache
def long_rope_model():
    """Phi-3, which rotates all its keys anew past 12 tokens."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
    sizes = {
        "vocab_size": 128,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    made = transformers.Phi3Config(
        **sizes,
        original_max_position_embeddings=12,
        max_position_embeddings=48,
        rope_parameters=rope,
        initializer_range=0.2,
        pad_token_id=0,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(made).eval()
