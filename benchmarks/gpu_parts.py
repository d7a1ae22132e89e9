"""The benchmarks of `gpu.py`. Each yields its lines of the report. The targets are for an H100."""

import gc
import platform
import warnings
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import kvplugins
from common import DYNAMIC, STATIC, Stepper, filled, maker, median_seconds
from kvplugins._tools import measure
from kvplugins.hf.stock import cache_bytes


class Setup(NamedTuple):
    device: str
    sizes: dict
    rows: int
    tokens: int
    most_tokens: int
    short_tokens: int
    rounds: int
    compiling: dict
    folder: str = ""

    def __hash__(self):
        return hash(self.device)


LLAMA_8B = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
TINY = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
REAL = Setup("cuda", LLAMA_8B, 16, 8192, 32000, 512, 7, {"mode": "reduce-overhead"})
REHEARSAL = Setup("cpu", TINY, 2, 256, 512, 160, 1, {"backend": "eager"})
REHEARSAL_MEMORY = 2**19
STEPS = 8  # in a round


def run(name, options):
    setup = (REHEARSAL if options.tiny else REAL)._replace(folder=options.folder)
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        lines = list(globals()[name](setup))
    free_memory(setup)
    ours = {str(warning.message)[:300] for warning in caught if "kvplugins" in Path(warning.filename).parent.as_posix()}
    return lines + [f"warning: {message}" for message in sorted(ours)]


def free_memory(setup):
    """The bytes that are left."""
    gc.collect()
    if setup.device == "cpu":
        return REHEARSAL_MEMORY
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


@cache
def model_of(setup):
    config = transformers.LlamaConfig(**setup.sizes, max_position_embeddings=2**16)
    torch.manual_seed(0)
    with torch.device(setup.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def verdict(ratio, target, is_upper_bound=False):
    is_met = ratio <= target if is_upper_bound else ratio >= target
    return f"{ratio:.2f}x (target {target}: {'met' if is_met else 'MISSED'})"


def machine(setup):
    if setup.device == "cpu":
        yield "a rehearsal on the CPU, whose figures mean nothing"
    elif not torch.cuda.is_available():
        yield "FAILED: torch finds no CUDA device. --tiny rehearses the report on the CPU."
    else:
        gpu = torch.cuda.get_device_properties()
        yield f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    packages = ["kvplugins", "torch", "transformers"] + (["triton"] if find_spec("triton") else [])
    yield ", ".join([f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in packages)])
    yield kvplugins.installed_policies()["kivi"].status()


def bandwidth(setup):
    """Attention alone, on so many rows that the host's time does not show, against a copy of as many bytes."""
    config, rows = transformers.LlamaConfig(**setup.sizes | {"num_hidden_layers": 1}), 4 * setup.rows
    like = {"dtype": torch.bfloat16, "device": setup.device}
    keys = torch.randn(rows, config.num_key_value_heads, setup.tokens, config.head_dim, **like)
    query = torch.randn(rows, config.num_attention_heads, 1, config.head_dim, **like)
    for spec in ("kivi", "kivi(bits=2)", "auto"):
        held = kvplugins.make_cache(config, spec)
        held.update(keys, keys, 0)
        handles = held.update(keys[:, :, :1], keys[:, :, :1], 0)
        nbytes = sum(x.nbytes for x in held.state().values())
        source, target = torch.empty(2, nbytes // 2, dtype=torch.uint8, device=setup.device)
        attend = partial(torch.nn.functional.scaled_dot_product_attention, query, *handles, enable_gqa=True)
        works = {"attend": attend, "copy": partial(target.copy_, source)}
        seconds = median_seconds(keys.device, works, setup.rounds, STEPS)
        share = seconds["copy"] / seconds["attend"]
        yield f"{spec:13} reads {nbytes / seconds['attend'] / 1e9:6.0f} GB/s; over a copy's, {verdict(share, 0.7)}"


def short(setup):
    model, names = model_of(setup), (DYNAMIC, "auto", "kivi")
    steppers = {name: Stepper(model, filled(model, name, setup.short_tokens)) for name in names}
    timed = {f"a step at 1 x {setup.short_tokens}": (median_seconds(model.device, steppers, setup.rounds, STEPS), 1.05)}
    for tokens in (setup.short_tokens, setup.tokens):
        ids = torch.ones(1, tokens, dtype=torch.long, device=model.device)
        prefills = {name: partial(prefill, model, maker(model, name), ids) for name in names}
        timed[f"a prefill of {tokens}"] = median_seconds(model.device, prefills, min(setup.rounds, 3), 1), 1.1
    for what, (seconds, target) in timed.items():
        ours = (f"{name} {verdict(seconds[name] / seconds[DYNAMIC], target, True)}" for name in names[1:])
        yield f"{what}: {DYNAMIC} {1e3 * seconds[DYNAMIC]:.1f} ms, {', '.join(ours)}"


def prefill(model, make, ids):
    model(ids, cache=make(ids.shape[1]), logits_to_keep=1)


def throughput(setup, forward, stock, ours, target):
    model, room = model_of(setup), (setup.rounds + 2) * STEPS
    caches = {name: filled(model, name, setup.tokens, setup.rows, room) for name in (stock, ours)}
    steppers = {name: Stepper(forward, held, setup.rows, model.device) for name, held in caches.items()}
    seconds = median_seconds(model.device, steppers, setup.rounds, STEPS)
    rates = ", ".join(f"{name} {setup.rows / seconds[name]:.0f}" for name in seconds)
    yield f"tokens/s at {setup.rows} x {setup.tokens}: {rates}; {verdict(seconds[stock] / seconds[ours], target)}"


def long(setup):
    yield from throughput(setup, model_of(setup), DYNAMIC, "kivi", 1.5)


def compiled(setup):
    forward = torch.compile(model_of(setup).__call__, fullgraph=True, dynamic=False, **setup.compiling)
    yield from throughput(setup, forward, STATIC, "kivi+static", 1.3)
    if skips := torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        yield f"FAILED: {skips} graphs were not run as CUDA graphs. TORCH_LOGS=perf_hints says why."


def largest_batch(setup):
    """It starts from what a row's bytes allow, and goes down until a step really runs."""
    model, calibration = model_of(setup), Path(setup.folder, "calibration.safetensors")
    text = torch.randint(1000, (256,), generator=torch.Generator().manual_seed(0))
    kvplugins.calibrate(model, text=text, output=calibration, progress=False)
    makers = {
        DYNAMIC: partial(transformers.DynamicCache, config=model.config),
        "kivi": partial(kvplugins.make_cache, model, "kivi"),
        "calibrated(bits=2)": partial(kvplugins.make_cache, model, "calibrated(bits=2)", calibration=calibration),
    }
    most = {}
    for name, make in makers.items():
        row = filled(model, make(), setup.most_tokens)
        row_bytes = cache_bytes(row)
        state = {key: x.cpu() for key, x in row.state().items()} if name != DYNAMIC else None
        del row
        rows = free_memory(setup) // row_bytes
        while rows and not fits(setup, make(), state, rows):
            rows -= max(rows // 30, 1)
        most[name] = rows
    yield f"rows of {setup.most_tokens} tokens that fit: {DYNAMIC} {most[DYNAMIC]}"
    for name, target in (("kivi", 2.8), ("calibrated(bits=2)", 6)):
        yield f"{name} {most[name]}, {verdict(most[name] / max(most[DYNAMIC], 1), target)}"


def fits(setup, empty, state, rows):
    """Ours get copies of one row's `state`, which spares the time to encode them all."""
    model = model_of(setup)
    free_memory(setup)
    try:
        if state is None:
            filled(model, empty, setup.most_tokens, rows)
        else:
            by_row = {name: x.to(model.device) for name, x in state.items() if x.ndim}
            empty.load_state(state | {name: x.expand(rows, *x.shape[1:]) for name, x in by_row.items()})
        measure.seconds(model.device, Stepper(model, empty, rows))
    except (torch.OutOfMemoryError, kvplugins.KVPluginsError) as error:
        if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
            raise
        return False
    return True
