"""What the benchmarks share. The measuring itself is that of `kvplugins compare`."""

import argparse
import platform
from itertools import permutations
from pathlib import Path
from statistics import median

import torch
import transformers

import kvplugins
from kvplugins._tools import measure
from kvplugins.hf.forward import feed
from kvplugins.hf.stock import stock_caches
from kvplugins_policies.kernels import cpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DYNAMIC, STATIC, QUANTO, HQQ = "stock dynamic", "stock static", "stock quanto 4-bit", "stock HQQ 4-bit"


def run(description, sections, configure=lambda parser: None):
    """Run the sections that the command line names, or all. Each is a function of the parsed arguments."""
    parser = argparse.ArgumentParser(description=description)
    names = {section.__name__: section for section in sections}
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of: {', '.join(names)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--avx2", action="store_true", help="keep the C kernel from using AVX-512")
    configure(parser)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(names):
        parser.error(f"no section {min(unknown)}")
    if options.avx2:
        allowed = cpu.instruction_sets()[:2]
        cpu.instruction_sets = lambda: allowed
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    hardware = torch.cuda.get_device_name(options.device) if options.device.startswith("cuda") else processor()
    print(f"{hardware}, {options.threads} threads, torch {torch.__version__}, transformers {transformers.__version__}")
    print(kvplugins.installed_policies()["kivi"].status())
    for name in options.sections or names:
        print(f"\n## {name}: {names[name].__doc__}", flush=True)
        names[name](options)


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())


def load(dtype, device="cpu"):
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device).eval()


def maker(model, name):
    return stock_caches(model.config).get(name) or measure.plugin_cache(model, name)


def filled(model, name, tokens, rows=1, room=64):
    """A cache that holds random keys and values. Decoding takes the same time on them, and they need no prefill.

    `name` is a spec, the name of a stock cache, or an empty cache.
    """
    cache = maker(model, name)(tokens + room) if isinstance(name, str) else name
    layer = kvplugins.plan(model).layers[0].layer
    x = torch.randn(rows, layer.heads, tokens, layer.key_dim, dtype=model.dtype, device=model.device)
    for index in range(layer.count):
        cache.update(x, x, index)
    return cache


class Stepper:
    """Calling it decodes one more token in each row. It gives the model no mask and never reads the device."""

    def __init__(self, forward, cache, rows=1, device=None):
        self._forward, self._cache = forward, cache
        self._ids = torch.ones(rows, 1, dtype=torch.long, device=device or forward.device)
        self._positions = self._ids * int(cache.get_seq_length())

    def __call__(self):
        self._forward(input_ids=self._ids, position_ids=self._positions, cache=self._cache)
        self._positions = self._positions + 1


def median_seconds(device, works, rounds, repeats):
    """Of one call of each of `works`. They take turns of `repeats` calls, after a turn to warm up."""

    def turn(work):
        for _ in range(repeats):
            work()

    times = [{name: measure.seconds(device, turn, work) for name, work in works.items()} for _ in range(rounds + 1)]
    return {name: median(each[name] for each in times[1:]) / repeats for name in works}


def available(model, names):
    """Those of `names` that can run here."""
    for name in names:
        try:
            measure.step_seconds(model, {name: filled(model, name, 64)}, 1, 1)
        except Exception as error:
            print(f"({name} cannot run: {str(error)[:100]})")
        else:
            yield name


def step_ms(model, caches, rows=1, steps=40):
    """The median decode step of each cache, interleaved, after a warm-up."""
    return {
        name: 1e3 * median(times[3:]) for name, times in measure.step_seconds(model, caches, rows, steps + 3).items()
    }


def random_ids(model, tokens):
    return torch.randint(10, 1000, (1, tokens), generator=torch.Generator().manual_seed(0)).to(model.device)


def report_added_ms(model, names, fill, steps=40):
    """What 8,000 tokens add to a step of each cache, over the stock cache's. `fill` takes a name and a length."""
    ms = step_ms(model, {(name, n): fill(name, n) for name in names for n in (64, 8064)}, steps=steps)
    added = {name: ms[name, 8064] - ms[name, 64] for name in names}
    for name in names:
        ratio = added[name] / added[DYNAMIC]
        print(f"{model.dtype} {name:20} {ms[name, 64]:5.1f} ms {added[name]:+7.1f} ms  {ratio:.3f}x")


def report_prefill(model, names, repeats, tokens=2000):
    """The median prefill of each cache, over rounds that take every order so many times."""
    ids, times = random_ids(model, tokens), {name: [] for name in names}
    for order in repeats * list(permutations(names)):
        for name in order:
            cache = maker(model, name)(tokens)
            times[name].append(measure.seconds(model.device, feed, model, cache, ids, None, tokens))
    for name in names:
        ratio = median(ours / stock for ours, stock in zip(times[name], times[DYNAMIC]))
        print(f"{name:20} {median(times[name]):.2f} s  {ratio:.3f}x")
