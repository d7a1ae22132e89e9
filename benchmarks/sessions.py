"""What a session saves."""

import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import peft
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


def identity(options):
    """the check that the model is unchanged, which each call makes, against a decode step after 1,000 tokens"""
    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16), ("LoRA", torch.float32)):
        model = load(dtype, options.device)
        if name == "LoRA":
            model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        session, ids = kvplugins.Session(model.eval()), random_ids(model, 1040)
        first = seconds(model.device, session._served.identify)
        session.logits(ids[:, :1000])
        steps, checks = [], []
        for length in range(1001, 1041):  # each check follows a step, so the processor's caches are cold
            steps.append(seconds(model.device, session.logits, ids[:, :length]))
            checks.append(seconds(model.device, session._served.identify))
        check = median(checks)
        step = median(steps) - check
        print(
            f"{name}: {1e3 * check:.2f} ms, {check / step:.1%} of {1e3 * step:.0f} ms; the first {1e3 * first:.0f} ms"
        )


def windows(options):
    """the most that a session takes over `plan`'s bytes, when all layers have a window of 512; a small random model"""
    sizes = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(sliding_window=512, eos_token_id=None, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    uses = {  # the tokens of the first prompt, of each later one and of each reply, and the turns
        "chat": (100, 40, 150, 12),
        "questions on a document": (9000, 20, 40, 12),
        "a document in each turn": (100, 600, 40, 8),
    }
    for spec, (use, (first, asked, replied, count)) in product(("auto", "kivi"), uses.items()):
        session, ids, ratios = kvplugins.Session(model, spec), random_ids(model, first), []
        for _ in range(count):
            ids = session.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=replied)
            ratios.append(session.nbytes / session.plan.nbytes(max(ids.shape[1], 512)))
            ids = torch.cat([ids, random_ids(model, asked)], 1)
        print(f"{spec}, {use}: {max(ratios):.1f}x")


if __name__ == "__main__":
    run(__doc__, [reuse, turns, identity, windows])
