"""Perplexity past the trained length, in float32. recall.py measures the KL of each policy."""

from pathlib import Path

import torch
import transformers

from common import MODEL, load, maker, run
from kvplugins._tools.text import read_text
from kvplugins.hf.forward import feed


def tokens_of(path):
    return transformers.AutoTokenizer.from_pretrained(MODEL)(
        read_text(path), return_tensors="pt", verbose=False
    ).input_ids[0]


def beyond(options):
    """perplexity on 256 tokens inside and past the trained length of 8,192, with and without a forced window"""
    model, ids = load(torch.float32, options.device), tokens_of(options.text)[None, :12000].to(options.device)
    for name in ["auto", "sliding(window=1024, sinks=4)", "sliding(window=1024)"]:
        cache, found = maker(model, name)(ids.shape[1]), []
        for end in range(256, ids.shape[1], 256):
            logits = feed(model, cache, ids[:, :end], None, 256, 256 if end in (4096, 11776) else 1)[0]
            if len(logits) > 1:
                found.append(
                    f"at {end}: {torch.nn.functional.cross_entropy(logits, ids[0, end - 255 : end + 1]).exp():.1f}"
                )
        print(f"{name:32} {'  '.join(found)}", flush=True)


def configure(parser):
    parser.add_argument("--text", type=Path, required=True, help="the docs use the test split of WikiText-2")


if __name__ == "__main__":
    run(__doc__, [beyond], configure)
