"""KL from the exact cache on a text: 1,000-token prompts, then 160 tokens fed 16 at a time, float32."""

from pathlib import Path

import torch
import transformers

from common import DYNAMIC, MODEL, load, maker, run
from kvplugins._tools import measure
from kvplugins._tools.text import read_text
from kvplugins.hf.forward import feed
from kvplugins.hf.stock import stock_caches

SPECS = ["kivi(bits=8)", "kivi", "kivi(key_bits=4, value_bits=2)", "kivi(bits=2)", "nf4"]
WINDOWS = ["sliding(window=256, sinks=4)", "sliding(window=256)"]


def tokens_of(path):
    return transformers.AutoTokenizer.from_pretrained(MODEL)(
        read_text(path), return_tensors="pt", verbose=False
    ).input_ids[0]


def kl(options):
    """each policy, and the stock quantized caches that are installed"""
    model = load(torch.float32, options.device)
    trial = measure.Trial(
        model, measure.passages_of(tokens_of(options.text), 1161, options.passages), 1000, maker(model, DYNAMIC)
    )
    makers = {name: maker(model, name) for name in [DYNAMIC, *SPECS, *WINDOWS]}
    makers |= {
        name: make for bits in (4, 2) for name, make in stock_caches(model.config, bits).items() if "-bit" in name
    }
    for name, make in makers.items():
        try:
            trial.add(name, make)
        except ImportError:
            print(f"{name:32} is not installed")
    for r in trial.results():
        print(f"{r.name:32} KL {r.kl:.4f}  perplexity {r.perplexity:7.2f}  top-1 {r.top1_agreement:.1%}")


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
    parser.add_argument("--passages", type=int, default=6)


if __name__ == "__main__":
    run(__doc__, [kl, beyond], configure)
