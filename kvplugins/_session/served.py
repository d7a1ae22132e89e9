"""Which models a session can serve."""

from typing import Any

from .._architecture import Architecture
from .._errors import KVPluginsError
from ..hf import peft, survey


def check_architecture(model: Any, architecture: Architecture) -> None:
    obstacle = architecture.session_obstacle
    if architecture.encoder_decoder:
        obstacle = "it is an encoder-decoder, where equal decoder tokens do not mean equal content"
    elif not (architecture.takes_cache or architecture.carrier):
        obstacle = "it takes no cache, and no adapter knows how to carry its state"
    _refuse(model, obstacle)


def check_adapters(model: Any) -> None:
    _refuse(model, peft.obstacle(model))


def check_mode(model: Any) -> None:
    if survey.drops_the_cache(model):
        raise KVPluginsError(
            "In training mode with gradient checkpointing, a model ignores its cache. Call model.eval() first."
        )


def _refuse(model: Any, obstacle: str | None) -> None:
    if obstacle:
        raise KVPluginsError(f"A session cannot serve {type(model).__name__}: {obstacle}. Call model.generate.")
