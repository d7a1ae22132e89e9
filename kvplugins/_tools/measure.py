"""Measures what a cache costs: bytes, time and quality. `kvplugins compare` and the benchmarks share this code."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._planner import make_plan
from ..hf.build import build_cache, describe
from ..hf.forward import feed
from ..hf.stock import CacheMaker, cache_bytes
from .forcing import predictions, step_tokens

TIMED_STEPS = 24
EXACT = "stock dynamic"
"""The name, among `stock_caches`, of the cache that all others are compared with."""


def plugin_cache(model: Any, spec: str) -> CacheMaker:
    """A maker of our caches. A bad spec raises now."""
    make_plan(model, describe(model), spec, {})
    return lambda tokens: build_cache(make_plan(model, describe(model, tokens), spec, {}))


def seconds(device: torch.device, work: Callable[..., object], *args: Any) -> float:
    """How long `work` takes, including what it queues on an accelerator."""

    def synchronize() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    synchronize()
    start = time.perf_counter()
    work(*args)
    synchronize()
    return time.perf_counter() - start


def step_seconds(model: Any, caches: Mapping[Any, Any], rows: int, steps: int) -> dict[Any, list[float]]:
    """The times of decode steps on warm caches. They take turns, so that noise on the machine hits all alike."""
    times: dict[Any, list[float]] = {name: [] for name in caches}
    for _ in range(steps):
        for name, cache in caches.items():
            ids = torch.ones(rows, int(cache.get_seq_length()) + 1, dtype=torch.long, device=model.device)
            times[name].append(seconds(model.device, feed, model, cache, ids, None, 1))
    return times


def with_repeat(prompt: Tensor, tokens: int) -> Tensor:
    """`prompt`, `[1, length]`, and then so many of its tokens again, from its middle on.

    A model soon notices the repeat and copies it, which it can do only if the cache still has the passage.
    """
    middle = prompt.shape[1] // 2
    return torch.cat([prompt, prompt[:, middle : middle + tokens]], 1)


def repeated_tokens(prompt_tokens: int, scored_tokens: int) -> int:
    """A repeat stops short of the prompt's last quarter, which most policies keep."""
    return max(min(scored_tokens, prompt_tokens // 4), 1)


def divergence(expected: Tensor, found: Tensor) -> Tensor:
    """The KL at each token, given log-probabilities `[tokens, vocab]`."""
    terms = (expected.exp() * (expected - found)).nan_to_num(0.0)  # tokens that neither side allows
    return terms.sum(1).where(~found.isnan().any(1), torch.nan)


@dataclass(frozen=True)
class Result:
    """What one cache costs. Quality is the mean over the scored tokens of all passages."""

    name: str
    nbytes: int
    disk_nbytes: int
    prefill_seconds: float
    decode_tokens_per_second: float
    kl: float
    """On the text that follows the prompt, as are the perplexity and the agreement."""
    perplexity: float
    top1_agreement: float
    recall: float
    """The KL on a repeat of the prompt's middle."""
    kl_spread: tuple[float, float]
    """The means of the best passage and of the worst."""
    recall_spread: tuple[float, float]


class _Run(NamedTuple):
    """One passage on one cache."""

    cache: Any
    prefill_seconds: float
    predictions: Tensor


class Trial:
    """Passages `[count, prompt + scored + 1]`, and what the exact cache predicts on them.

    Each prompt is one prefill, whose logits read no cache and are not scored. It is continued in two ways, each on a
    cache of its own: by the passage's next tokens, and by a repeat of the prompt's middle.
    """

    def __init__(self, model: Any, passages: Tensor, prompt_tokens: int, exact: CacheMaker) -> None:
        self._model = model
        self._prompt_tokens = prompt_tokens
        self._max_tokens = passages.shape[1] + TIMED_STEPS
        self._passages = passages.to(model.device).split(1)
        repeated = repeated_tokens(prompt_tokens, passages.shape[1] - prompt_tokens - 1)
        self._repeats = [with_repeat(passage[:, :prompt_tokens], repeated) for passage in self._passages]
        self._expected_next = [self._run(exact, passage[:, :-1]).predictions for passage in self._passages]
        self._expected_repeats = [self._run(exact, ids).predictions for ids in self._repeats]
        self._caches: dict[str, Any] = {}
        self._untimed: dict[str, Result] = {}
        """Their speed of decoding is still unknown."""

    def _run(self, make: CacheMaker, ids: Tensor) -> _Run:
        """The prompt is a forward of its own, so that a score that reads queries sees none of the scored tokens."""
        model, length = self._model, self._prompt_tokens
        cache = make(self._max_tokens)
        prefill_seconds = seconds(model.device, feed, model, cache, ids[:, :length], None, length)
        return _Run(cache, prefill_seconds, predictions(model, cache, ids, length, step_tokens(model, cache)))

    def add(self, name: str, make: CacheMaker) -> None:
        """Score a cache, and keep it for `results` to time."""
        recalls = [
            divergence(expected, self._run(make, ids).predictions).mean()
            for ids, expected in zip(self._repeats, self._expected_repeats)
        ]
        kls, losses, agreements, prefills = [], [], [], []
        for passage, expected in zip(self._passages, self._expected_next):
            cache, prefill_seconds, found = self._run(make, passage[:, :-1])
            prefills.append(prefill_seconds)
            kls.append(divergence(expected, found).mean())
            losses.append(-found.gather(1, passage[0, self._prompt_tokens + 1 :, None]))
            agreements.append(found.argmax(1) == expected.argmax(1))
        kl, kl_spread = _mean_and_spread(kls)
        recall, recall_spread = _mean_and_spread(recalls)
        result = Result(
            name=name,
            nbytes=cache_bytes(cache),
            disk_nbytes=getattr(cache, "disk_nbytes", 0),
            prefill_seconds=min(prefills),
            decode_tokens_per_second=math.nan,
            kl=kl,
            perplexity=float(torch.cat(losses).mean().exp()),
            top1_agreement=float(torch.cat(agreements).float().mean()),
            recall=recall,
            kl_spread=kl_spread,
            recall_spread=recall_spread,
        )
        # A warm-up, in which a cache that cannot decode fails alone.
        step_seconds(self._model, {name: cache}, rows=1, steps=1)
        self._caches[name] = cache
        self._untimed[name] = result

    def results(self) -> list[Result]:
        """Time the decoding of all the caches, in turns."""
        times = step_seconds(self._model, self._caches, rows=1, steps=TIMED_STEPS - 1)
        return [
            replace(result, decode_tokens_per_second=1 / median(times[name])) for name, result in self._untimed.items()
        ]


def _mean_and_spread(kls: list[Tensor]) -> tuple[float, tuple[float, float]]:
    means = torch.stack(kls).clamp_min(0)  # rounding can leave a KL just below 0
    return float(means.mean()), (float(means.min()), float(means.max()))


def passages_of(ids: Tensor, length: int, most: int) -> Tensor:
    """Up to `most` passages of `length` tokens, evenly spread over `ids` and not overlapping."""
    count = min(most, len(ids) // length)
    stride = len(ids) // count
    return torch.stack([ids[start : start + length] for start in range(0, count * stride, stride)])
