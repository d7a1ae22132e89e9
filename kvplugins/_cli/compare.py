"""`kvplugins compare`: chooses passages of a text, has `_tools/measure.py` try each cache on them, and reports."""

from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvplugins_cli.commands import CompareOptions
from kvplugins_cli.messages import harmless, tell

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
from .loading import check_length, load_model, load_tokenizer, one_line
from .progress import Progress, counting_tokens, showing_progress
from .subjects import all_specs, decoder_config, first_tokens
from .terminal import dtype_name, show, show_json, show_table, size

_PROMPT_TOKENS = 1000
_SCORED_TOKENS = 160
_LEAST_TOKENS = 64
_NO_LOSS = 2e-6  # a KL below this is rounding
_WRITING_SEED = 1  # not a calibration's, or `calibrated` would be measured on the very text that it was fitted to


class _Lengths(NamedTuple):
    """Of one passage, in tokens."""

    prompt: int
    scored: int

    @property
    def passage(self) -> int:
        """The last token is only predicted, and never fed."""
        return self.prompt + self.scored + 1

    @property
    def repeated(self) -> int:
        return measure.repeated_tokens(self.prompt, self.scored)

    @property
    def fed(self) -> int:
        """What the model reads to score one cache: the prompt and the text after it, then the prompt and a repeat."""
        return 2 * self.prompt + self.scored + self.repeated


def run(options: CompareOptions) -> None:
    specs = all_specs(options.policy, options.more)
    if options.plot:
        check_can_plot(options.plot)
    text = read_text(options.text, tell) if options.text else None
    config = decoder_config(options.model, specs or ["auto"])
    if not specs:
        specs = _default_specs(config)
    tokenizer = load_tokenizer(options.model)
    longest = _Lengths(options.tokens or _PROMPT_TOKENS, options.scored or _SCORED_TOKENS)
    wanted = options.passages * longest.passage
    ids = None if text is None else first_tokens(tokenizer, text, wanted)
    lengths = _fitted_lengths(options, config, available=wanted if ids is None else len(ids))

    model = load_model(options.model, config, options.dtype, options.device)
    with showing_progress() as progress:
        if ids is None:
            ids = _written_text(model, tokenizer, options.passages * lengths.passage, progress)
        passages, _ = checked_tokens(model, measure.passages_of(ids, lengths.passage, options.passages), None)
        results, skipped = _measured(model, passages, lengths, specs, options.stock, progress)

    notes = _notes_on_no_loss(config, specs, results)
    source = repr(str(options.text)) if options.text else "text that the model wrote"
    title = (
        f"{options.model}: {len(passages)} x ({lengths.prompt:,} prompt tokens + {lengths.scored} scored), "
        f"{dtype_name(model)}, {options.device}, on {source}"
    )
    if options.as_json:
        report = {
            "model": options.model,
            "text": options.text,
            "text_source": "file" if options.text else "model",
            "passages": len(passages),
            "prompt_tokens": lengths.prompt,
            "scored_tokens": lengths.scored,
            "recall_tokens": lengths.repeated,
            "results": [asdict(result) for result in results],
            "skipped": skipped,
            "notes": notes,
        }
        show_json(report)
    else:
        show(f"{title}\n")
        _show_results(results, len(passages), lengths)
        for name, reason in skipped.items():
            show(f"{name} cannot run: {reason}")
        for note in notes:
            show(note)
    if options.plot:
        plot_results(results, harmless(title), options.plot)


def _default_specs(config: Any) -> list[str]:
    has_keys = any(layer.retention for layer in build.plan(config).layers)
    return ["auto", "kivi", "kivi(bits=2)"] if has_keys else ["auto"]


def _fitted_lengths(options: CompareOptions, config: Any, available: int) -> _Lengths:
    """What the user left open shrinks to fit the model, and a text of `available` tokens."""
    room = available - 1  # for the prompt and the scored tokens
    if limit := position_limit(config):
        room = min(room, limit - measure.TIMED_STEPS - 1)

    scored = options.scored
    if scored is None:
        room_to_score = room // 4 if options.tokens is None else room - options.tokens
        scored = max(min(_SCORED_TOKENS, room_to_score), 1)
    prompt = options.tokens
    if prompt is None:
        prompt = max(min(_PROMPT_TOKENS, room - scored), 1)
        needed = max(_LEAST_TOKENS, scored + 2)
    else:
        needed = prompt + scored + 1

    if available < needed:
        raise KVPluginsError(
            f"{str(options.text)!r} is too short: it has {available:,} tokens, and this needs {needed:,}. "
            "Use a longer text."
        )
    check_length(config, prompt + scored + measure.TIMED_STEPS, "Lower --tokens or --scored.")
    return _Lengths(prompt, scored)


def _written_text(model: Any, tokenizer: Any, tokens: int, progress: Progress) -> Tensor:
    """So many tokens of the model's own text: snippets of many kinds, end to end."""
    writer = Runner(model, "auto", _WRITING_SEED)
    length = passage_length(position_limit(model.config))
    pieces: list[Tensor] = []
    with counting_tokens(model, progress):
        while True:
            for piece in own_passages(writer, tokenizer, length, progress.stage):
                pieces.append(piece)
                if sum(map(len, pieces)) >= tokens:
                    return torch.cat(pieces)[:tokens]


def _measured(
    model: Any, passages: Tensor, lengths: _Lengths, specs: list[str], with_stock: bool, progress: Progress
) -> tuple[list[measure.Result], dict[str, str]]:
    """The results, and why any of transformers' own caches could not run."""
    stock = stock_caches(model.config)
    makers = {spec: measure.plugin_cache(model, spec) for spec in specs}
    if with_stock:
        makers |= stock
    else:
        makers[measure.EXACT] = stock[measure.EXACT]
    tokens_per_cache = len(passages) * lengths.fed

    progress.stage("Running the exact cache")
    with counting_tokens(model, progress, tokens_per_cache):
        trial = measure.Trial(model, passages, lengths.prompt, stock[measure.EXACT])
    skipped = {}
    for number, (name, make) in enumerate(makers.items(), 1):
        progress.stage(f"Measuring {name} ({number} of {len(makers)})")
        try:
            with counting_tokens(model, progress, tokens_per_cache):
                trial.add(name, make)
        except Exception as error:
            if name in specs:
                raise
            skipped[name] = one_line(error)
    progress.stage("Timing decode steps")  # no count here, whose hooks would be timed too
    return trial.results(), skipped


def _notes_on_no_loss(config: Any, specs: list[str], results: list[measure.Result]) -> list[str]:
    notes = []
    for result in results:
        lost_nothing = result.kl + result.recall < _NO_LOSS
        if result.name in specs and lost_nothing and not build.plan(config, result.name).exact:
            notes.append(f"{result.name} lost nothing: the passages may be too short for it to take effect.")
    return notes


def _show_results(results: list[measure.Result], passages: int, lengths: _Lengths) -> None:
    headers = ("cache", "memory", "disk", "tokens/s", "prefill", "KL", "recall", "perplexity", "top-1")
    show_table(headers, [_row(result, passages) for result in results], numeric=range(1, len(headers)))
    show(f"\nrecall is the KL while the model repeats {lengths.repeated} tokens from the middle of its prompt.")
    show("In brackets: the best passage and the worst." if passages > 1 else "One passage gives no spread.")


def _row(result: measure.Result, passages: int) -> tuple[str, ...]:
    def with_spread(mean: float, spread: tuple[float, float]) -> str:
        best, worst = spread
        return f"{mean:.4f}" if passages == 1 else f"{mean:.4f} ({best:.4f}-{worst:.4f})"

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
