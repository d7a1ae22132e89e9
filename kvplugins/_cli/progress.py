"""What long work is doing and how far it is, on stderr: beside a spinner on a terminal, and in lines elsewhere."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.status import Status
from rich.text import Text
from transformers.modeling_layers import GradientCheckpointingLayer

from kvplugins_cli.messages import harmless, tell

_SECONDS_BETWEEN_LINES = 5


class Progress:
    def __init__(self, spinner: Status | None) -> None:
        self._spinner = spinner
        self._stage = ""
        self._last_shown_at = 0.0

    def stage(self, text: str) -> None:
        """Say what begins now."""
        self._stage = text
        self._show(text)

    def detail(self, text: str) -> None:
        """Say how far the stage is. Call it as often as you like: a log gets a line only every few seconds."""
        if self._spinner is not None or time.monotonic() - self._last_shown_at >= _SECONDS_BETWEEN_LINES:
            self._show(f"{self._stage}: {text}")

    def _show(self, text: str) -> None:
        self._last_shown_at = time.monotonic()
        if self._spinner is None:
            tell(text)
        else:
            self._spinner.update(Text(harmless(text)))


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Show no result inside this block: while a spinner turns, stdout is diverted to stderr."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("") as spinner:
            yield Progress(spinner)
    else:
        yield Progress(None)


@contextmanager
def counting_tokens(model: Any, progress: Progress, total: int | None = None) -> Iterator[None]:
    """Give as the stage's detail how many tokens the model has read in this block, or what share of `total`.

    A long prompt is a single forward pass, so the count moves with each layer. Of an encoder-decoder it is the encoder
    that reads a prompt.
    """
    reader = model.get_encoder() if model.config.is_encoder_decoder else model
    stack = reader if model.config.is_encoder_decoder else model.get_decoder()
    layers = [
        module for module in stack.modules() if isinstance(module, GradientCheckpointingLayer)
    ]  # their base class
    counter = _TokenCounter(progress, len(layers), total)
    with ExitStack() as hooks:
        hooks.enter_context(reader.register_forward_pre_hook(counter.before_pass, with_kwargs=True))
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(counter.after_layer))
        yield


class _TokenCounter:
    """Its hooks do nothing under torch.compile, which could not trace them."""

    def __init__(self, progress: Progress, layers: int, total: int | None) -> None:
        self._progress = progress
        self._layers = layers
        self._total = total
        self._earlier_tokens = 0
        self._tokens_in_pass = 0
        self._layers_done = 0

    def before_pass(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        ids = kwargs.get("input_ids")
        self._earlier_tokens += self._tokens_in_pass
        self._tokens_in_pass = 0 if ids is None else ids.numel()
        self._layers_done = 0
        self._report(self._earlier_tokens)

    def after_layer(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._layers_done = min(self._layers_done + 1, self._layers)  # some models run a layer more than once
        self._report(self._earlier_tokens + self._tokens_in_pass * self._layers_done // self._layers)

    def _report(self, tokens: int) -> None:
        if self._total is None:
            self._progress.detail(f"{tokens:,} tokens so far")
        else:
            self._progress.detail(f"{min(100 * tokens // self._total, 100)}%")
