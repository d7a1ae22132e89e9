"""`kvplugins diff`: makes a batch of a text file, and calls `kvplugins.diff` on it."""

from dataclasses import asdict

import torch
import typer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvplugins_cli.commands import DiffOptions
from kvplugins_cli.messages import tell

from .._errors import KVPluginsError
from .._tools.diff import diff
from .._tools.text import read_text
from .loading import check_length, load_model, load_tokenizer
from .progress import counting_tokens, showing_progress
from .subjects import decoder_config, first_tokens
from .terminal import show, show_json

_MAX_ROWS = 256


def run(options: DiffOptions) -> None:
    text = read_text(options.text, tell)
    config = decoder_config(options.model, [options.policy, options.against or options.policy])
    prompts = _prompts(text, options)
    tokenizer = load_tokenizer(options.model)
    rows = [first_tokens(tokenizer, prompt, options.tokens + 1) for prompt in prompts]  # one more, to notice a cut
    cut_rows = sum(len(row) > options.tokens for row in rows)
    rows = [row[: options.tokens] for row in rows]
    _check_long_enough(rows, options)
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    check_length(config, ids.shape[1] + options.steps, "Lower --tokens or --steps.")

    model = load_model(options.model, config, options.dtype, options.device)
    stage = f"Running both sides on {len(rows)} x {ids.shape[1]} tokens"
    if cut_rows:
        stage += f" ({cut_rows} cut to --tokens)"
    # One side reads the padded batch, and the other its real tokens. Then each takes the steps.
    total = ids.numel() + int(mask.sum()) + 2 * len(rows) * options.steps
    with showing_progress() as progress, counting_tokens(model, progress, total):
        progress.stage(stage)
        report = diff(
            model,
            ids,
            options.policy,
            against=options.against,
            mode=options.mode,
            attention_mask=mask,
            steps=options.steps,
            tolerance=options.tolerance,
        )
    if options.as_json:
        show_json(asdict(report))
    else:
        show(str(report))
    if report.divergence:
        raise typer.Exit(1)


def _prompts(text: str, options: DiffOptions) -> list[str]:
    if options.mode != "batch":
        return [text]
    lines = [line for line in text.split("\n") if line.strip()]
    if not 2 <= len(lines) <= _MAX_ROWS:
        fault = "too short" if len(lines) < 2 else "too long"
        raise KVPluginsError(
            f"{str(options.text)!r} is {fault}: --mode batch takes 2 to {_MAX_ROWS} prompts, one per line."
        )
    return lines


def _check_long_enough(rows: list[Tensor], options: DiffOptions) -> None:
    shortest = min(len(row) for row in rows)
    needed = 1 if options.mode == "batch" else min(options.tokens, 2)
    if shortest < needed:
        raise KVPluginsError(f"{str(options.text)!r} is too short: a prompt has {shortest} tokens. Use a longer text.")
