"""`kvplugins compare`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from .._calibration.passages import own_passages, passage_length
from .._calibration.runner import Runner
from .._errors import KVPluginsError
from .._session.arguments import checked_tokens
from .._tools import measure
from .._tools.plot import check_can_plot, plot_results
from .._tools.text import read_text
from ..hf import build
from ..hf.layers import position_limit
from ..hf.stock import stock_caches
from .loading import AsJson, Device, Dtype, Model, check_length, load_model, load_tokenizer, token_count
from .subjects import MoreSpecs, Specs, all_specs, decoder_config, first_tokens
from .terminal import harmless, progress, show, show_json, show_table, size, tell

_PROMPT_TOKENS, _SCORED_TOKENS, _LEAST_TOKENS = 1000, 160, 64
_WRITING_SEED = 1  # not a calibration's, or `calibrated` would be measured on the very text that it was fitted to


def compare(
    model: Model,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A text file in Unicode or Windows-1252. Else the model writes its own."),
    ] = None,
    policy: Specs = None,
    more: MoreSpecs = None,
    tokens: Annotated[int | None, token_count("--tokens", "Tokens in a prompt. By default 1000, or what fits.")] = None,
    scored: Annotated[int | None, token_count("--scored", "Tokens scored after a prompt. By default 160.")] = None,
    passages: Annotated[
        int, typer.Option(min=1, max=1000, help="How many passages to average, if the text has them.")
    ] = 2,
    stock: Annotated[bool, typer.Option(help="Measure transformers' static and quantized caches too.")] = True,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw memory against quality and speed.")] = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Measure what policies cost on a model: bytes, speed, and quality and recall against the exact cache."""
    specs = all_specs(policy, more)
    if plot:
        check_can_plot(plot)
    content = read_text(text, tell) if text else None
    config = decoder_config(model, specs or ["auto"])
    if not specs:
        has_keys = any(layer.retention for layer in build.plan(config).layers)
        specs = ["auto", "kivi", "kivi(bits=2)"] if has_keys else ["auto"]
    tokenizer = load_tokenizer(model)
    wanted = passages * ((tokens or _PROMPT_TOKENS) + (scored or _SCORED_TOKENS) + 1)
    ids = None if content is None else first_tokens(tokenizer, content, wanted)
    tokens, scored = _lengths(config, text, wanted if ids is None else len(ids), tokens, scored)

    loaded = load_model(model, config, dtype, device)
    with progress() as stage:
        if ids is None:
            ids = _written(loaded, tokenizer, passages * (tokens + scored + 1), stage)
        chosen, _ = checked_tokens(loaded, measure.passages_of(ids, tokens + scored + 1, passages), None)
        results, skipped = _measured(loaded, chosen, tokens, specs, stock, stage)

    precision, repeated = str(loaded.dtype).removeprefix("torch."), measure.repeated_tokens(tokens, scored)
    method = f"{len(chosen)} x ({tokens:,} prompt tokens + {scored} scored), {precision}, {device}"
    title = f"{model}: {method}, on {repr(str(text)) if text else 'text that the model wrote'}"
    notes = [
        f"{result.name} lost nothing: the passages may be too short for it to take effect."
        for result in results
        if result.name in specs and result.kl + result.recall < 2e-6 and not build.plan(config, result.name).exact
    ]
    if as_json:
        sizes = {"passages": len(chosen), "prompt_tokens": tokens, "scored_tokens": scored, "recall_tokens": repeated}
        source = {"text": text and str(text), "text_source": "file" if text else "model"}
        findings = {"results": list(map(asdict, results)), "skipped": skipped, "notes": notes}
        show_json({"model": model, **source, **sizes, **findings})
    else:
        show(f"{title}\n")
        headers = ("cache", "memory", "disk", "tokens/s", "prefill", "KL", "recall", "perplexity", "top-1")
        show_table(headers, (_row(result, len(chosen)) for result in results), numeric=range(1, len(headers)))
        show(f"\nrecall is the KL while the model repeats {repeated} tokens from the middle of its prompt.")
        show("In brackets: the best passage and the worst." if len(chosen) > 1 else "One passage gives no spread.")
        for line in [*(f"{name} cannot run: {reason}" for name, reason in skipped.items()), *notes]:
            show(line)
    if plot:
        plot_results(results, harmless(title), plot)


def _lengths(config: Any, text: Path | None, available: int, tokens: int | None, scored: int | None) -> tuple[int, int]:
    """The tokens of a prompt, and those scored after it. What the user left open shrinks to fit text and model."""
    room = min(available, (position_limit(config) or 2**40) - measure.TIMED_STEPS) - 1
    scored = scored or max(min(_SCORED_TOKENS, room // 4 if tokens is None else room - tokens), 1)
    needed = tokens + scored + 1 if tokens else max(_LEAST_TOKENS, scored + 2)
    if available < needed:
        raise KVPluginsError(
            f"{str(text)!r} is too short: it has {available:,} tokens, and this needs {needed:,}. Use a longer text."
        )
    tokens = tokens or max(min(_PROMPT_TOKENS, room - scored), 1)
    check_length(config, tokens + scored + measure.TIMED_STEPS, "Lower --tokens or --scored.")
    return tokens, scored


def _written(model: Any, tokenizer: Any, tokens: int, stage: Callable[[str], None]) -> Tensor:
    """So many tokens of the model's own text: snippets of many kinds, end to end."""
    writer, length = Runner(model, "auto", _WRITING_SEED), passage_length(position_limit(model.config))
    pieces: list[Tensor] = []
    while True:
        for piece in own_passages(writer, tokenizer, length, stage):
            pieces.append(piece)
            if sum(map(len, pieces)) >= tokens:
                return torch.cat(pieces)[:tokens]


def _measured(
    model: Any, passages: Tensor, prompt_tokens: int, specs: list[str], stock: bool, stage: Callable[[str], None]
) -> tuple[list[measure.Result], dict[str, str]]:
    """The results, and why any stock cache could not run."""
    peers, skipped = stock_caches(model.config), {}
    makers = {spec: measure.plugin_cache(model, spec) for spec in specs}
    makers |= peers if stock else {measure.EXACT: peers[measure.EXACT]}
    stage("Running the exact cache")
    trial = measure.Trial(model, passages, prompt_tokens, peers[measure.EXACT])
    for number, (name, make) in enumerate(makers.items(), 1):
        stage(f"Measuring {name} ({number} of {len(makers)})")
        try:
            trial.add(name, make)
        except Exception as error:
            if name in specs:
                raise
            skipped[name] = " ".join(str(error).split())[:300]
    stage("Timing decode steps")
    return trial.results(), skipped


def _row(result: measure.Result, passages: int) -> tuple[str, ...]:
    def with_spread(mean: float, spread: tuple[float, float]) -> str:
        return f"{mean:.4f}" if passages == 1 else f"{mean:.4f} ({spread[0]:.4f}-{spread[1]:.4f})"

    return (
        result.name,
        size(result.nbytes),
        size(result.disk_nbytes) if result.disk_nbytes else "-",
        f"{result.decode_tokens_per_second:.1f}",
        f"{result.prefill_seconds:.2f} s",
        with_spread(result.kl, result.kl_spread),
        with_spread(result.recall, result.recall_spread),
        f"{result.perplexity:.2f}",
        f"{result.top1_agreement:.1%}",
    )
