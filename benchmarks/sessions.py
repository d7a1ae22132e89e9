"""What a session saves."""

import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

import kvplugins
from common import load, random_ids, run
from kvplugins._tools.measure import seconds
from memory import MIB, anonymous


def reuse(options):
    """the first token after 4,000 + 32 tokens, and loading the 4,000, against computing from scratch; float32"""
    model = load(torch.float32, options.device)
    ids = random_ids(model, 4032)
    for spec in ("auto", "kivi"):
        scratch = seconds(
            model.device, partial(model.generate, ids, max_new_tokens=1, cache_implementation=f"plugin:{spec}")
        )
        session = kvplugins.Session(model, spec)
        computing = seconds(model.device, session.logits, ids[:, :4000])
        first = min(seconds(model.device, partial(session.fork().generate, ids, max_new_tokens=1)) for _ in range(3))
        with tempfile.TemporaryDirectory() as folder:
            session.save(path := Path(folder, "session"))
            loading = min(seconds(model.device, kvplugins.Session.load, path, model) for _ in range(3))
            size = path.stat().st_size / MIB
        print(f"{spec}: first token {first:.3f} s against {scratch:.1f} s, {scratch / first:.0f}x sooner")
        print(
            f"{spec}: loading {size:.0f} MiB {loading:.3f} s against {computing:.1f} s, "
            f"{computing / loading:.0f}x faster"
        )


def turns(options):
    """memory over 1,000 turns of 6 appended and 2 generated tokens, on small random models"""
    sizes = {"vocab_size": 1000, "hidden_size": 128, "num_hidden_layers": 4, "eos_token_id": None}
    for model_type, changes in {
        "mistral": {"sliding_window": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2},
        "mamba2": {"num_heads": 4, "head_dim": 64, "state_size": 32, "n_groups": 1, "chunk_size": 8},
    }.items():
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(model_type, **sizes, **changes)
        )
        session, ids = kvplugins.Session(model.eval()), random_ids(model, 64)
        for turn in range(1, 1001):
            ids = torch.cat([ids, random_ids(model, 6)], 1)
            ids = session.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2)
            if turn in (100, 1000):
                print(
                    f"{model_type} turn {turn:4}: session {session.nbytes / 1024:.0f} KiB, "
                    f"process {anonymous() / MIB:.1f} MiB"
                )


if __name__ == "__main__":
    run(__doc__, [reuse, turns])
