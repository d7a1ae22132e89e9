"""How likely a model finds given tokens when it reads all earlier ones from a policy's cache."""

import copy
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._plan import Plan
from .._policy import Score
from ..hf.forward import feed
from .forcing import logits_after, step_tokens
from .measure import plugin_cache


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """Whether each token was the model's first choice."""


class Scorer:
    """Scores token ids under one spec. A bad spec raises at once."""

    def __init__(self, model: Any, spec: str, softmax_dtype: torch.dtype | None = None) -> None:
        self._model = model
        self._softmax_dtype = softmax_dtype
        self._make_cache = plugin_cache(model, spec)

    def choices(self, context: Sequence[int], continuations: Sequence[Sequence[int]]) -> list[Likelihood]:
        """Each continuation of one context, which is computed once.

        The context's last token is a decode step and no part of the prefill. Otherwise a continuation's first token,
        which is all of many answers, would be predicted from exact keys and values under any policy.
        """
        model = self._model
        length = len(context) + max(map(len, continuations)) - 1
        cache = self._make_cache(length)
        prompt = self._row(context)
        prefilled = len(context) - 1
        _check_one_rotation(cache.plan, prefilled, length)
        if prefilled:
            feed(model, cache, prompt[:, :-1], None, prefilled)
        first = feed(model, cache, prompt, None, 1)[0]
        step = step_tokens(model, cache) if cache.plan.exact else 1
        found = []
        for continuation in continuations:
            later: Iterable[Tensor] = ()
            if len(continuation) > 1:
                ids = self._row([*context, *continuation[:-1]])
                later = logits_after(model, copy.deepcopy(cache), ids, len(context), step)
            found.append(self._likelihood(chain([first], later), continuation))
        return found

    def running_text(self, context: Sequence[int], text: Sequence[int]) -> Likelihood:
        """A long text that has no prompt. `context` is what little comes before it, and is fed like the rest."""
        ids = self._row([*context, *text[:-1]])
        cache = self._make_cache(ids.shape[1])
        if any(isinstance(layer.retention, Score) and layer.retention.keep for layer in cache.plan.layers):
            raise KVPluginsError(
                f"{cache.plan.spec} evicts once, when a prompt ends. A rolling log-likelihood has no prompt, so it "
                "would score as the exact model. Give the policy budget= in place of keep=, or drop this task."
            )
        _check_one_rotation(cache.plan, 0, ids.shape[1])
        step = step_tokens(self._model, cache)
        for logits in logits_after(self._model, cache, ids[:, : len(context)], 0, step):
            first = logits[-1:]  # the context's last logits predict the text's first token
        later = logits_after(self._model, cache, ids, len(context), step)
        return self._likelihood(chain([first], later), text)

    def _row(self, tokens: Sequence[int]) -> Tensor:
        return torch.tensor([tokens], device=self._model.device)

    def _likelihood(self, chunks: Iterable[Tensor], tokens: Sequence[int]) -> Likelihood:
        """`chunks` are logits `[some tokens, vocab]`. Those of a long text would not fit in memory together."""
        targets = self._row(tokens)[0]
        picked = []
        is_greedy = True
        for logits in chunks:
            expected = targets[: len(logits)].to(logits.device)
            targets = targets[len(logits) :]
            log_probabilities = logits.log_softmax(1, dtype=self._softmax_dtype)
            picked.append(log_probabilities.gather(1, expected.unsqueeze(1)))
            is_greedy &= bool((log_probabilities.argmax(1) == expected).all())
        return Likelihood(float(torch.cat(picked).sum()), is_greedy)


def _check_one_rotation(plan: Plan, prefilled: int, length: int) -> None:
    """A single forward rotates all keys for the whole length, so a cache that began with another rotation differs."""
    switch = plan.architecture.rope_switch
    if switch and length > switch and (prefilled <= switch or plan.architecture.rope_drifts):
        raise KVPluginsError(
            f"This model rotates all its keys anew past {switch:,} tokens, and a request of {length:,} would do so "
            f"while it is scored through the cache. Set max_length (--max-length) to {switch}."
        )
