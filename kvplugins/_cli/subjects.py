"""What `compare`, `diff` and `eval` measure: a decoder, its policies, and the tokens of a text."""

from typing import Any

import torch
from torch import Tensor

from .._errors import KVPluginsError
from ..hf import build
from .loading import load_config

_MAX_CHARS_PER_TOKEN = 64  # so that a huge file need not be tokenized whole


def all_specs(policy: list[str] | None, more: list[str] | None) -> list[str]:
    """Each spec of `--policy a b --policy c`, once. The parser gives `b` as an argument, in `more`."""
    return list(dict.fromkeys([*(policy or []), *(more or [])]))


def decoder_config(model: str, specs: list[str]) -> Any:
    """The config, after checking the specs against it, so that a mistake costs no loading of weights."""
    config = load_config(model)
    for spec in specs:
        architecture = build.plan(config, spec).architecture
        if architecture.encoder_decoder or not architecture.takes_cache:
            raise KVPluginsError(
                f"This command needs a decoder-only model that takes a cache, and {model!r} is not one."
            )
    return config


def first_tokens(tokenizer: Any, text: str, most: int) -> Tensor:
    ids = tokenizer(text[: most * _MAX_CHARS_PER_TOKEN], verbose=False).input_ids
    return torch.tensor(ids[:most], dtype=torch.long)
