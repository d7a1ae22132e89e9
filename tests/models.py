"""Tiny random models, and ways to run them."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig

CONFIGS = json.loads((Path(__file__).parent / "data" / "tiny_configs.json").read_text())
SMALL_KIVI = "kivi(bits=8, residual=2, group_size=2)"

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


def build(name, attention=None, seed=0, **changes):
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
    """Greedy unless told otherwise. Returns generate's output with its logits stacked as [batch, step, vocab]."""
    if spec:
        options["cache_implementation"] = f"plugin:{spec}"
    if ids is not None:
        options |= {"input_ids": ids, "attention_mask": torch.ones_like(ids) if mask is None else mask}
    options = {"do_sample": False, "max_new_tokens": new, "eos_token_id": None, "pad_token_id": 0} | options
    torch.manual_seed(1)
    output = model.generate(return_dict_in_generate=True, output_logits=True, **options)
    output.logits = torch.stack(output.logits, 1)
    return output


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
