"""Feeds known tokens through a cache as if the model were writing them, so that its predictions show the policy.

A prefill attends to exact tokens whatever the policy, so only what is fed after it can tell policies apart.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._plan import LayerPlan
from .._policy import Score, Window
from ..hf.build import describe
from ..hf.cache import decoder_cache
from ..hf.forward import feed

_AT_ONCE = 16


def step_tokens(model: Any, cache: Any) -> int:
    """How many tokens a forward may take: several where that is almost like decoding them, and otherwise one."""
    ours = decoder_cache(cache)
    architecture = describe(model) if ours is None else ours.plan.architecture
    if any(layer.scan != "resumes" for layer in architecture.layers):  # such a scan cannot continue with several
        return 1
    if ours is not None and any(_acts_between_tokens(layer) for layer in ours.plan.layers):
        return 1
    return _AT_ONCE


def _acts_between_tokens(layer: LayerPlan) -> bool:
    """Whether a forward of several tokens would escape the policy, or show it tokens before their time."""
    if layer.selection:  # it chooses only for a single query
        return True
    if isinstance(layer.retention, Window):  # only the model's own window applies within a forward
        return layer.retention not in (Window(), Window(layer.layer.window))
    if isinstance(layer.retention, Score):
        return layer.retention.keep is None  # under `keep`, all is decided when the prompt ends
    return layer.retention is not None


def logits_after(model: Any, cache: Any, ids: Tensor, start: int, step: int) -> Iterator[Tensor]:
    """Feed `ids[:, start:]` to a cache that has the tokens before them. Yield `[step, vocab]` for each forward."""
    for first in range(start, ids.shape[1], step):
        count = min(step, ids.shape[1] - first)
        yield feed(model, cache, ids[:, : first + count], None, new=count, scored=count)[0]


def predictions(model: Any, cache: Any, ids: Tensor, start: int, step: int) -> Tensor:
    """The log-probabilities `[tokens, vocab]` that follow each token of `ids[:, start:]`."""
    return torch.cat(list(logits_after(model, cache, ids, start, step))).float().log_softmax(1)
