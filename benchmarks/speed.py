"""Decode and prefill time beside the stock caches, interleaved in one run. docs/performance.md has the figures."""

from functools import partial
from statistics import mean, median

import torch
import transformers

from common import (
    DYNAMIC,
    HQQ,
    QUANTO,
    STATIC,
    available,
    filled,
    load,
    maker,
    random_ids,
    report_added_ms,
    report_prefill,
    run,
    step_ms,
)
from kvplugins._tools import measure
from kvplugins.hf.forward import feed

OURS = ["auto", "kivi", "kivi(bits=2)"]


def context(options):
    """the time that 8,000 tokens add to a step, over that of the same cache at 64"""
    for dtype in (torch.float32, torch.bfloat16):
        model = load(dtype, options.device)
        names = list(available(model, [DYNAMIC, *OURS] + ([STATIC, QUANTO, HQQ] if options.peers else [])))
        report_added_ms(model, names, partial(filled, model))


def short(options):
    """a step at 64 tokens of context"""
    for dtype in (torch.float32, torch.bfloat16):
        model = load(dtype, options.device)
        rounds = [
            step_ms(model, {name: filled(model, name, 56) for name in [DYNAMIC, *OURS]}, steps=13) for _ in range(12)
        ]
        for name in rounds[0]:
            ratio = median(ms[name] / ms[DYNAMIC] for ms in rounds)
            print(f"{dtype} {name:20} {median(ms[name] for ms in rounds):5.1f} ms  {ratio:.3f}x")


def prefill(options):
    """2,000 tokens, float32; the median of 12 rounds, which take every order twice"""
    report_prefill(load(torch.float32, options.device), [DYNAMIC, "auto", "kivi"], repeats=2)


def batch(options):
    """a whole step at batch 8 x 2,048 tokens, float32"""
    model = load(torch.float32, options.device)
    names = available(model, [DYNAMIC, STATIC, *OURS] + ([QUANTO] if options.peers else []))
    ms = step_ms(model, {name: filled(model, name, 2048, rows=8) for name in names}, rows=8, steps=15)
    for name in ms:
        print(f"{name:20} {ms[name]:6.1f} ms  {ms[name] / ms[STATIC]:.2f}x static")


def append(model, cache, tokens=1):
    """The cache's own share of a step."""
    x = torch.ones(1, model.config.num_key_value_heads, tokens, model.config.head_dim, device=model.device)
    for index in range(len(cache)):
        cache.update(x, x, index)


def growth(options):
    """steps at 8,000 and 80,000 tokens, float32, and the slowest of those that allocate, merge or seal"""
    model = load(torch.float32, options.device)
    for tokens in (8000, 80000):
        caches = {name: filled(model, name, tokens) for name in (DYNAMIC, "auto", "kivi")}
        # A cache that grew in small steps has as many segments as it may, so each new one makes it merge two.
        caches["auto, grown"] = filled(model, "auto", 200)
        for _ in range((tokens - 200) // 8):
            append(model, caches["auto, grown"], 8)
        ms = step_ms(model, caches, steps=10)
        print(f"{tokens:6} {DYNAMIC:14} {ms[DYNAMIC]:7.1f} ms")
        del caches[DYNAMIC]
        for name, cache in caches.items():
            nbytes = cache.nbytes
            # Every layer runs out of room within 7% more tokens.
            times = [1e3 * measure.seconds(model.device, append, model, cache) for _ in range(tokens * 7 // 100)]
            slowest, average = (ms[name] + extra - median(times) for extra in (max(times), mean(times)))
            print(
                f"{tokens:6} {name:14} {ms[name]:7.1f} ms  mean {average:.1f}  "
                f"slowest {slowest:.1f}, {slowest / ms[name]:.2f}x  {nbytes / 2**20:.0f} MiB"
            )


def bandwidth(options):
    """attention alone over all layers at 80,000 tokens, against the speed of torch.sum on as many bytes"""
    for dtype, name in ((torch.float32, "auto"), (torch.bfloat16, "auto"), (torch.float32, "kivi")):
        model = load(dtype, options.device)
        config, cache = model.config, filled(model, name, 80000)
        query = torch.randn(1, config.num_attention_heads, 1, config.head_dim, dtype=dtype, device=model.device)
        token = query[:, : config.num_key_value_heads]
        layers = [cache.update(token, token, index) for index in range(len(cache))]
        nbytes = sum(x.nbytes for x in cache.state().values())
        peer = torch.ones(nbytes // 4, device=model.device)

        def attend(layers=layers, query=query):
            for keys, values in layers:
                torch.nn.functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)

        rounds = [[measure.seconds(model.device, work) for work in (attend, peer.sum)] for _ in range(7)]
        ours, theirs = (nbytes / min(times) / 1e9 for times in zip(*rounds))
        print(f"{dtype} {name:6} {ours:5.1f} GB/s of {theirs:5.1f}  {ours / theirs:.0%}")


def layers(options):
    """steps on mid-sized random sliding and hybrid models, float32"""
    sizes = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 12, "head_dim": 64}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4}
    mamba = {"mamba_d_ssm": 512, "mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 32, "mamba_chunk_size": 32}
    for model_type, changes in {
        "mistral": {"sliding_window": 512},
        "gemma3_text": {"sliding_window": 512},
        "qwen3_5_text": {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
        "falcon_h1": mamba,
    }.items():
        config = transformers.AutoConfig.for_model(model_type, **sizes, **changes)
        model = transformers.AutoModelForCausalLM.from_config(config).to(options.device).eval()
        for tokens in (64, 1024):
            caches = {name: maker(model, name)(tokens) for name in (DYNAMIC, "auto", "kivi")}
            for cache in caches.values():
                feed(model, cache, random_ids(model, tokens), None, tokens)
            ms = step_ms(model, caches, steps=60)
            ratios = "  ".join(f"{name} {ms[name] / ms[DYNAMIC]:.2f}x" for name in ("auto", "kivi"))
            print(f"{model_type:13} {tokens:5} tokens  stock {ms[DYNAMIC]:5.1f} ms  {ratios}")


def eager(options):
    """the time that 8,000 tokens add to a step on random models with eager attention, at batch 4, float32"""
    sizes = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 8, "head_dim": 64}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072}
    for model_type, changes in {"gemma2": {}, "gpt_oss": {"num_local_experts": 4}, "llama": {}}.items():
        config = transformers.AutoConfig.for_model(model_type, **sizes, **changes)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        model, names = model.to(options.device).eval(), (DYNAMIC, "auto", "kivi")
        ms = step_ms(model, {(name, n): filled(model, name, n, rows=4) for name in names for n in (64, 8064)}, 4, 20)
        added = {name: ms[name, 8064] - ms[name, 64] for name in names}
        ratios = "  ".join(f"{name} {added[name]:+.1f} ms, {added[name] / added[DYNAMIC]:.3f}x" for name in names[1:])
        print(f"{model_type:8} stock {added[DYNAMIC]:+6.1f} ms  {ratios}")


def plot(options):
    """step time against context, drawn into the file that --plot names"""
    if not options.plot:
        print("skipped: pass --plot FILE")
        return
    from matplotlib.figure import Figure

    figure, lengths = Figure(figsize=(10, 4.2), layout="constrained"), (64, 1000, 2000, 4000, 8000, 16000)
    for axes, dtype in zip(figure.subplots(1, 2), (torch.float32, torch.bfloat16)):
        model = load(dtype, options.device)
        names = list(available(model, ["auto", "kivi", DYNAMIC, STATIC, QUANTO, HQQ]))
        # All lengths take turns too, so that a slow minute does not bend the lines.
        ms = step_ms(model, {(name, n): filled(model, name, n) for name in names for n in lengths}, steps=11)
        for name in names:
            style = {"linestyle": "--", "linewidth": 1.2} if name.startswith("stock") else {"linewidth": 2.5}
            label = name if name.startswith("stock") else f"plugin:{name}"
            axes.plot(lengths, [ms[name, n] for n in lengths], marker="o", markersize=3, label=label, **style)
        axes.set(title=f"SmolLM2-135M, {str(dtype).removeprefix('torch.')}", xlabel="tokens of context", ylim=0)
        axes.set_ylabel("decode step (ms)")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(options.plot, dpi=110)
    print(f"wrote {options.plot}")


def configure(parser):
    parser.add_argument("--peers", action="store_true", help="time quanto and HQQ too, if they are installed")
    parser.add_argument("--plot", metavar="FILE")


if __name__ == "__main__":
    run(__doc__, [context, short, prefill, batch, growth, bandwidth, layers, eager, plot], configure)
