"""`kvplugins compare` and `kvplugins diff`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from .._errors import KVPluginsError
from .._session.arguments import checked_tokens
from .._tools import diff as diffing
from .._tools import measure
from .._tools.plot import check_can_plot, plot_results
from .._tools.text import read_text
from ..hf import build
from ..hf.layers import position_limit
from ..hf.stock import stock_caches
from .loading import (
    AsJson,
    Device,
    Dtype,
    Model,
    Spec,
    check_length,
    load_config,
    load_model,
    load_tokenizer,
)
from .terminal import harmless, progress, show, show_json, show_table, size, tell

Text = Annotated[Path, typer.Option("--text", metavar="FILE", help="A text file in Unicode or Windows-1252.")]
_PROMPT_TOKENS, _SCORED_TOKENS, _LEAST_TOKENS = 1000, 160, 64
_MAX_ROWS = 256
_MAX_CHARS_PER_TOKEN = 64  # so that a huge file need not be tokenized whole


def _decoder_config(model: str, specs: list[str]) -> Any:
    """The config, after checking the specs against it, so that a mistake costs no loading of weights."""
    config = load_config(model)
    for spec in specs:
        architecture = build.plan(config, spec).architecture
        if architecture.encoder_decoder or not architecture.takes_cache:
            raise KVPluginsError(
                f"This command needs a decoder-only model that takes a cache, and {model!r} is not one."
            )
    return config


def _tokens(tokenizer: Any, text: str, most: int) -> Tensor:
    return torch.tensor(
        tokenizer(text[: most * _MAX_CHARS_PER_TOKEN], verbose=False).input_ids[:most], dtype=torch.long
    )


def compare(
    model: Model,
    text: Text,
    policy: Annotated[
        list[str] | None, typer.Option("--policy", "-p", metavar="SPEC", help="Repeat it, or list specs after it.")
    ] = None,
    more: Annotated[list[str] | None, typer.Argument(metavar="[SPEC]...", hidden=True)] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, help="Tokens in a prompt. By default 1000, or what fits.")
    ] = None,
    scored: Annotated[int | None, typer.Option(min=1, help="Tokens scored after a prompt. By default 160.")] = None,
    passages: Annotated[
        int, typer.Option(min=1, max=1000, help="How many passages to average, if the text has them.")
    ] = 2,
    stock: Annotated[bool, typer.Option(help="Measure transformers' static and quantized caches too.")] = True,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw memory against quality and speed.")] = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Measure what policies cost on a model: bytes, speed, and quality against the exact cache."""
    specs = list(dict.fromkeys([*(policy or []), *(more or [])]))
    if plot:
        check_can_plot(plot)
    content, config = read_text(text, tell), _decoder_config(model, specs or ["auto"])
    if not specs:
        has_keys = any(layer.retention for layer in build.plan(config).layers)
        specs = ["auto", "kivi", "kivi(bits=2)"] if has_keys else ["auto"]
    ids = _tokens(
        load_tokenizer(model), content, passages * ((tokens or _PROMPT_TOKENS) + (scored or _SCORED_TOKENS) + 1)
    )
    room = min(len(ids), (position_limit(config) or 2**40) - measure.TIMED_STEPS) - 1
    scored = scored or max(min(_SCORED_TOKENS, room // 4 if tokens is None else room - tokens), 1)
    needed = tokens + scored + 1 if tokens else max(_LEAST_TOKENS, scored + 2)
    if len(ids) < needed:
        raise KVPluginsError(
            f"{str(text)!r} is too short: it has {len(ids):,} tokens, and this needs {needed:,}. Use a longer text."
        )
    tokens = tokens or max(min(_PROMPT_TOKENS, room - scored), 1)
    check_length(config, tokens + scored + measure.TIMED_STEPS, "Lower --tokens or --scored.")
    chosen = measure.passages_of(ids, tokens + scored + 1, passages)

    loaded = load_model(model, config, dtype, device)
    chosen, _ = checked_tokens(loaded, chosen, None)
    peers = stock_caches(loaded.config)
    skipped = {}
    with progress() as stage:
        stage("Running the exact cache")
        trial = measure.Trial(loaded, chosen, tokens, peers[measure.EXACT])
        makers = {spec: measure.plugin_cache(loaded, spec) for spec in specs}
        makers |= peers if stock else {measure.EXACT: peers[measure.EXACT]}
        for number, (name, make) in enumerate(makers.items(), 1):
            stage(f"Measuring {name} ({number} of {len(makers)})")
            try:
                trial.add(name, make)
            except Exception as error:
                if name in specs:
                    raise
                skipped[name] = " ".join(str(error).split())[:300]
        stage("Timing decode steps")
        results = trial.results()

    precision = str(loaded.dtype).removeprefix("torch.")
    method = f"{len(chosen)} x ({tokens:,} prompt tokens + {scored} scored), {precision}, {device}"
    unused = [r.name for r in results if r.name in specs and r.kl < 1e-6 and not build.plan(config, r.name).exact]
    notes = [f"{name} lost nothing: the passages may be too short for it to take effect." for name in unused]
    if as_json:
        sizes = {"passages": len(chosen), "prompt_tokens": tokens, "scored_tokens": scored}
        show_json({"model": model, **sizes, "results": list(map(asdict, results)), "skipped": skipped, "notes": notes})
    else:
        show(f"{model}: {method}\n")
        headers = ("cache", "memory", "disk", "tokens/s", "prefill", "KL", "perplexity", "top-1")
        show_table(headers, map(_row, results), numeric=range(1, len(headers)))
        for line in [*(f"{name} cannot run: {reason}" for name, reason in skipped.items()), *notes]:
            show(line)
    if plot:
        plot_results(results, harmless(f"{model}: {method}"), plot)


def _row(result: measure.Result) -> tuple[str, ...]:
    return (
        *(result.name, size(result.nbytes), size(result.disk_nbytes) if result.disk_nbytes else "-"),
        *(f"{result.decode_tokens_per_second:.1f}", f"{result.prefill_seconds:.2f} s"),
        *(f"{result.kl:.4f}", f"{result.perplexity:.2f}", f"{result.top1_agreement:.1%}"),
    )


def diff(
    model: Model,
    text: Text,
    policy: Spec = "auto",
    against: Annotated[
        str | None,
        typer.Option(metavar="SPEC", help="The reference's spec. By default auto, or --policy in other modes."),
    ] = None,
    mode: Annotated[
        diffing.Mode,
        typer.Option(
            help="policy: against the exact cache. batch: one prompt per line, together against each alone. "
            "steps: token by token against one prefill."
        ),
    ] = "policy",
    tokens: Annotated[int, typer.Option(min=1, help="Each prompt is cut to so many tokens.")] = 256,
    steps: Annotated[int, typer.Option(min=0, help="Decode steps after the prompt.")] = 8,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative error that counts as a divergence.")
    ] = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Find the first step, layer, part, row and position where two runs differ. Exits with 1 if they do."""
    content, config = read_text(text, tell), _decoder_config(model, [policy, against or policy])
    prompts = [line for line in content.split("\n") if line.strip()] if mode == "batch" else [content]
    if mode == "batch" and not 2 <= len(prompts) <= _MAX_ROWS:
        amount = "too short" if len(prompts) < 2 else "too long"
        raise KVPluginsError(f"{str(text)!r} is {amount}: --mode batch takes 2 to {_MAX_ROWS} prompts, one per line.")
    tokenizer = load_tokenizer(model)
    rows = [_tokens(tokenizer, prompt, tokens + 1) for prompt in prompts]
    cut, rows = sum(len(row) > tokens for row in rows), [row[:tokens] for row in rows]
    if min(map(len, rows)) < (1 if mode == "batch" else min(tokens, 2)):
        raise KVPluginsError(
            f"{str(text)!r} is too short: a prompt has {min(map(len, rows))} tokens. Use a longer text."
        )
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad(rows, batch_first=True, padding_side="left")
    mask = pad([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    check_length(config, ids.shape[1] + steps, "Lower --tokens or --steps.")
    loaded = load_model(model, config, dtype, device)
    with progress() as stage:
        stage(
            f"Running both sides on {len(rows)} x {ids.shape[1]} tokens" + (f" ({cut} cut to --tokens)" if cut else "")
        )
        options: dict[str, Any] = {"against": against, "mode": mode, "steps": steps, "tolerance": tolerance}
        report = diffing.diff(loaded, ids, policy, attention_mask=mask, **options)
    show_json(asdict(report)) if as_json else show(str(report))
    if report.divergence:
        raise typer.Exit(1)
