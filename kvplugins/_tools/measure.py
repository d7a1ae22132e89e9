"""Measures what a cache costs: bytes, time and quality. `kvplugins compare` and the benchmarks share this code."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from .._planner import make_plan
from ..hf.build import build_cache, describe
from ..hf.cache import decoder_cache
from ..hf.forward import feed
from ..hf.stock import CacheMaker, cache_bytes

SCORED_AT_ONCE = 16
TIMED_STEPS = 24
EXACT = "stock dynamic"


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


@dataclass(frozen=True)
class Result:
    """What one cache costs. Quality is the mean over the scored tokens of all passages."""

    name: str
    nbytes: int
    disk_nbytes: int
    prefill_seconds: float
    decode_tokens_per_second: float
    kl: float
    perplexity: float
    top1_agreement: float


class Trial:
    """Passages `[count, prompt + scored + 1]`, and what the exact cache predicts on them.

    Each prompt is one prefill, whose logits read no cache and are not scored. The scored tokens follow in chunks.
    """

    def __init__(self, model: Any, passages: Tensor, prompt_tokens: int, exact: CacheMaker) -> None:
        self._model, self._passages, self._prompt = model, passages.to(model.device), prompt_tokens
        self._room = passages.shape[1] + TIMED_STEPS
        # A recurrent scan that restarts can only be continued token by token.
        restarts = any(layer.scan != "resumes" for layer in describe(model).layers)
        self._chunk = 1 if restarts else SCORED_AT_ONCE
        self._caches: dict[str, Any] = {}
        self._untimed: dict[str, Callable[..., Result]] = {}
        self._expected = []
        for passage in self._passages.split(1):
            cache = exact(self._room)
            self._prefill(cache, passage)
            self._expected.append(list(self._predictions(cache, passage)))

    def _prefill(self, cache: Any, passage: Tensor) -> float:
        prompt = passage[:, : self._prompt]
        return seconds(self._model.device, feed, self._model, cache, prompt, None, self._prompt)

    def _predictions(self, cache: Any, passage: Tensor) -> Iterator[Tensor]:
        """Log-probabilities `[chunk, vocab]` after the tokens that follow the prompt."""
        last, ours = passage.shape[1] - 1, decoder_cache(cache)
        selects = ours is not None and any(layer.selection for layer in ours.plan.layers)  # only for single tokens
        for start in range(self._prompt, last, self._chunk):
            count = min(self._chunk, last - start)
            step = 1 if selects else count
            ends = range(start + step, start + count + 1, step)
            logits = [feed(self._model, cache, passage[:, :end], None, step, step)[0] for end in ends]
            yield torch.cat(logits).float().log_softmax(-1)

    def add(self, name: str, make: CacheMaker) -> None:
        """Score a cache, and keep it for `results` to time."""
        kl, losses, agreements, prefills = [], [], [], []
        for passage, expected_chunks in zip(self._passages.split(1), self._expected):
            cache = make(self._room)
            prefills.append(self._prefill(cache, passage))
            targets = passage[0, self._prompt + 1 :].split(self._chunk)
            for found, expected, target in zip(self._predictions(cache, passage), expected_chunks, targets):
                kl.append(
                    (expected.exp() * (expected - found)).nan_to_num(0.0).sum(1).where(~found.isnan().any(1), torch.nan)
                )
                losses.append(-found.gather(1, target.unsqueeze(1)))
                agreements.append(found.argmax(1) == expected.argmax(1))
        result = partial(
            Result,
            name=name,
            nbytes=cache_bytes(cache),
            disk_nbytes=getattr(cache, "disk_nbytes", 0),
            prefill_seconds=min(prefills),
            kl=max(float(torch.cat(kl).mean()), 0.0),
            perplexity=float(torch.cat(losses).mean().exp()),
            top1_agreement=float(torch.cat(agreements).float().mean()),
        )
        step_seconds(self._model, {name: cache}, 1, 1)  # a warm-up, in which a cache that cannot decode fails alone
        self._caches[name], self._untimed[name] = cache, result

    def results(self) -> list[Result]:
        """Time the decoding of all the caches, in turns."""
        times = step_seconds(self._model, self._caches, 1, TIMED_STEPS - 1)
        return [result(decode_tokens_per_second=1 / median(times[name])) for name, result in self._untimed.items()]


def passages_of(ids: Tensor, length: int, most: int) -> Tensor:
    """Up to `most` passages of `length` tokens, evenly spread over `ids` and not overlapping."""
    count = min(most, len(ids) // length)
    return torch.stack(
        [ids[start : start + length] for start in range(0, len(ids) // count * count, len(ids) // count)]
    )
