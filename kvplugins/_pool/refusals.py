"""The calls that a pool runs without reuse, beside those that `_session/arguments.py` finds.

Each check raises `Unservable` with the cause, under which `PoolStats.unserved` counts the call.
"""

from typing import Any

from .._errors import Unservable
from .._plan import exact_token_bytes
from .._policy import Score
from .._session.arguments import Request
from .._session.prompt import Prompt
from ..hf import peft, prompt_learning
from .realm import Maker


def check_prompt(model: Any, maker: Maker, prompt: Prompt, room: int) -> None:
    """`room` is the most bytes that could be kept."""
    if maker.identity.is_random:
        raise Unservable("a model in training mode, with dropout")
    if peft.mixes_adapters(model):
        raise Unservable("adapter_names")
    if prompt_learning.virtual_tokens(model) or prompt_learning.replaces_cache(model):
        raise Unservable("PEFT's virtual tokens")
    scored = [plan.layer for plan in maker.plan.layers if isinstance(plan.retention, Score)]
    # The pool would keep it whole in every layer. Without the pool, only one layer at a time holds all of it.
    if len(prompt) * sum(map(exact_token_bytes, scored)) > room:
        raise Unservable("a prompt that is larger than the budget until its score has seen it")


def check_options(maker: Maker, request: Request) -> None:
    config = request.config
    for name in ("output_attentions", "output_hidden_states"):
        if config.return_dict_in_generate and getattr(config, name):  # the first step's cover the whole prompt
            raise Unservable(name)
    if maker.is_scored and config.prefill_chunk_size:
        raise Unservable("prefill_chunk_size, under a score")
