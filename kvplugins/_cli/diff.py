"""`kvplugins diff`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from .._errors import KVPluginsError
from .._tools import diff as diffing
from .._tools.text import read_text
from .loading import AsJson, Device, Dtype, Model, Spec, check_length, load_model, load_tokenizer, token_count
from .subjects import decoder_config, first_tokens
from .terminal import progress, show, show_json, tell

Text = Annotated[Path, typer.Option("--text", metavar="FILE", help="A text file in Unicode or Windows-1252.")]
_MAX_ROWS = 256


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
    tokens: Annotated[int, token_count("--tokens", "Each prompt is cut to so many tokens.")] = 256,
    steps: Annotated[int, typer.Option(min=0, help="Decode steps after the prompt.")] = 8,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative error that counts as a divergence.")
    ] = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Find the first step, layer, part, row and position where two runs differ. Exits with 1 if they do."""
    content, config = read_text(text, tell), decoder_config(model, [policy, against or policy])
    prompts = [line for line in content.split("\n") if line.strip()] if mode == "batch" else [content]
    if mode == "batch" and not 2 <= len(prompts) <= _MAX_ROWS:
        amount = "too short" if len(prompts) < 2 else "too long"
        raise KVPluginsError(f"{str(text)!r} is {amount}: --mode batch takes 2 to {_MAX_ROWS} prompts, one per line.")
    tokenizer = load_tokenizer(model)
    rows = [first_tokens(tokenizer, prompt, tokens + 1) for prompt in prompts]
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
