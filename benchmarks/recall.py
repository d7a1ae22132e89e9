"""KL from the exact cache on the 96 tokens after a prompt ("next"), and on a repeat of 96 from its middle ("recall").

They are fed 16 at a time, in float32. Run `kvplugins calibrate` on the model first.
"""

import copy
import json
import tempfile
from functools import partial
from pathlib import Path

import torch

import kvplugins
from common import DYNAMIC, MODEL, run
from kvplugins._cli.loading import load_config, load_model, load_tokenizer
from kvplugins._tools import forcing, measure
from kvplugins._tools.text import read_text
from kvplugins.hf.forward import feed
from kvplugins.hf.stock import cache_bytes, stock_caches

SCORED = 96
CALIBRATED = [f"calibrated(bits={bits})" for bits in (4, 3, 2, 1.5, 1)]
CODECS = ["kivi(bits=8)", "kivi", "kivi(key_bits=4, value_bits=2)", "kivi(bits=2)", "nf4"]
SCORES = [f"{name}(keep=0.25)" for name in ("snapkv", "h2o", "tova", "keydiff", "knorm", "expected_attention")]
OTHERS = [*SCORES, "sliding(window=400, sinks=4)", "quest(budget=400)"]


class Passage:
    """A prompt, its two continuations, and what the exact cache predicts on them."""

    def __init__(self, model, ids):
        self.model, length = model, len(ids) - SCORED
        self.prompt = ids[None, :length].to(model.device)
        self.sequences = ids[None].to(model.device), measure.with_repeat(self.prompt, SCORED)
        self.exact = self.prefilled(partial(kvplugins.make_cache, model))
        self.expected = [self.predictions(copy.deepcopy(self.exact), ids, 16) for ids in self.sequences]

    def prefilled(self, make):
        feed(self.model, cache := make(), self.prompt, None, self.prompt.shape[1])
        return cache

    def encoded(self, make, dtype=torch.float32):
        """What a prefill gives under a codec, since that attends to exact tokens."""
        cache = make()
        for index, layer in enumerate(self.exact.layers):
            cache.update(*(x.to(dtype) for x in layer.kv.read()), index)
        return cache

    def predictions(self, cache, ids, step):
        return forcing.predictions(self.model, cache, ids, self.prompt.shape[1], step)

    def kl(self, caches, step=16):
        """`[2, SCORED]`, given a filled cache for each continuation."""
        found = [self.predictions(cache, ids, step) for cache, ids in zip(caches, self.sequences)]
        return torch.stack([measure.divergence(a, b) for a, b in zip(self.expected, found)])

    def codec_kl(self, make):
        return self.kl([self.encoded(make), self.encoded(make)])


def loaded(options):
    return load_model(options.model, load_config(options.model), "float32", options.device), load_tokenizer(
        options.model
    )


def tokens_of(tokenizer, path):
    """A file that has `chat` in its name has a turn on each line."""
    text = read_text(path)
    if "chat" in path.name:
        turns = [{"role": ("user", "assistant")[at % 2], "content": line} for at, line in enumerate(text.splitlines())]
        plain = "".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in turns)
        takes_text = tokenizer.chat_template and "'type'" not in tokenizer.chat_template
        text = tokenizer.apply_chat_template(turns, tokenize=False) if takes_text else plain
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return ids[: len(ids) * 2 // 5] if "wikitext" in path.name else ids  # the rest is for tuning and calibrating


def passages(model, tokenizer, path, options):
    for ids in measure.passages_of(tokens_of(tokenizer, path), options.tokens + SCORED, options.passages):
        yield Passage(model, ids)


def report(name, kls):
    """`kls` has a `[2, SCORED]` for each passage."""
    kls = torch.stack(kls)
    means, worst = kls.mean(2), kls.amax((0, 2))
    cells = [
        f"{kind} {means[:, at].mean():.4f} ({means[:, at].min():.4f}-{means[:, at].max():.4f}; worst {worst[at]:.2f})"
        for at, kind in enumerate(("next", "recall"))
    ]
    print(f"{name:44} {'  '.join(cells)}", flush=True)
    return means.mean(0).tolist()


def texts(options):
    """the mean, the range over passages and the worst token, on each text"""
    model, tokenizer = loaded(options)
    for path in options.text:
        found = {spec: [] for spec in options.policy or ["calibrated(bits=2)", "kivi(bits=2)"]}
        for passage in passages(model, tokenizer, path, options):
            for spec, kls in found.items():
                kls.append(passage.codec_kl(partial(kvplugins.make_cache, model, spec)))
        for spec, kls in found.items():
            report(f"{path.stem[:12]} {spec}", kls)


def policies(options):
    """all lossy policies on the first text, and `calibrated` fitted to its last fifth; --results keeps the points"""
    model, tokenizer = loaded(options)
    text, ours = read_text(options.text[0]), partial(kvplugins.make_cache, model)
    codecs = {spec: partial(ours, spec) for spec in CALIBRATED + CODECS}
    for bits in (4, 2):
        codecs |= {name: partial(make, 0) for name, make in stock_caches(model.config, bits).items() if "-bit" in name}
    with tempfile.TemporaryDirectory() as folder:
        fitted = kvplugins.calibrate(model, tokenizer, text=text[len(text) * 4 // 5 :], output=folder, progress=False)
        codecs |= {f"{spec}, fitted": partial(ours, spec, calibration=fitted) for spec in CALIBRATED[1:]}
        found, shares = {name: [] for name in [*codecs, *OTHERS]}, {}
        for number, passage in enumerate(passages(model, tokenizer, options.text[0], options)):
            whole = cache_bytes(passage.encoded(partial(stock_caches(model.config)[DYNAMIC], 0)))
            for name, make in codecs.items():
                try:
                    found[name].append(passage.codec_kl(make))
                except ImportError:
                    continue
                if name not in shares:
                    shares[name] = cache_bytes(passage.encoded(make, torch.bfloat16)) / (whole / 2)
            for spec in OTHERS if number % 2 == 0 else ():  # each needs a prefill of its own
                cache = passage.prefilled(partial(ours, spec))
                shares[spec] = cache.nbytes / whole
                found[spec].append(passage.kl([copy.deepcopy(cache), cache], 1 if "quest" in spec else 16))
    points = {name: [shares[name], *report(f"{name} {shares[name]:.3f}", kls)] for name, kls in found.items() if kls}
    if options.results:
        options.results.write_text(json.dumps(points))


def plot(options):
    """the points in --results, drawn into the file that --plot names"""
    if not (options.plot and options.results):
        print("skipped: pass --results FILE --plot FILE")
        return
    from matplotlib.figure import Figure

    points = json.loads(options.results.read_text())
    curves = {"calibrated, 4 to 1 bits": CALIBRATED, "kivi, 8 to 2 bits": CODECS[:4]}
    curves |= {f"stock {name}, 4 and 2 bits": [f"stock {name} {n}-bit" for n in (4, 2)] for name in ("quanto", "HQQ")}
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    titles = ("the text that follows", "a repeat of the prompt's middle")
    for column, (axes, title) in enumerate(zip(figure.subplots(1, 2, sharey=True), titles), 1):
        for label, names in curves.items():
            shown = [points[name] for name in names if name in points]
            style = {"linestyle": "--", "marker": "s"} if "stock" in label else {"linewidth": 2.5, "marker": "o"}
            axes.plot([x[0] for x in shown], [x[column] for x in shown], label=label, markersize=5, **style)
        for name, marker in zip(["nf4", *OTHERS], "Dv^<>Pp*X"):
            axes.plot(points[name][0], points[name][column], marker, color="0.35", markerfacecolor="none", label=name)
        axes.set(title=title, xscale="log", yscale="log", xlabel="bytes, as a share of the exact bfloat16 cache")
        axes.set_xticks([1 / 8, 1 / 4, 1 / 2, 1], ["1/8", "1/4", "1/2", "1"])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("KL from the exact cache (lower is better)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(options.plot, dpi=110)
    print(f"wrote {options.plot}")


def configure(parser):
    parser.add_argument("--text", type=Path, action="append", required=True, help="repeatable")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--policy", action="append", help="a codec for the section texts; repeatable")
    parser.add_argument("--tokens", type=int, default=1600)
    parser.add_argument("--passages", type=int, default=6)
    parser.add_argument("--results", type=Path, metavar="FILE")
    parser.add_argument("--plot", metavar="FILE")


if __name__ == "__main__":
    run(__doc__, [texts, policies, plot], configure)
