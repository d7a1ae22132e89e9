"""When a score is asked, and how many tokens stay. It is written from the docs, and shares no code with the host."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import kvplugins

GUARANTEED_SHARE = 5  # under an adaptive budget, each layer or head keeps its best fifth


def scores_of(layers: Iterable[Any]) -> list[kvplugins.Score]:
    """The scores of those planned layers that have one."""
    return [layer.retention for layer in layers if isinstance(layer.retention, kvplugins.Score)]


def overrides(score: kvplugins.Score, method: str) -> bool:
    return getattr(type(score), method) is not getattr(kvplugins.Score, method)


def observes(score: kvplugins.Score) -> bool:
    return overrides(score, "observe") or "summed_attention" in score.needs


def sees_queries(score: kvplugins.Score) -> bool:
    return "queries" in score.needs or "summed_attention" in score.needs


def interval(score: kvplugins.Score) -> int:
    """The tokens between two scorings, or 0 under `keep`."""
    if score.budget is None:
        return 0
    if score.every:
        return score.every
    if score.budget < 64:
        return max(score.budget // 4, 1)
    return min(max(score.budget // 16, 16), 256)


def least_count(score: kvplugins.Score) -> int:
    return max(score.window + score.sinks, 1)


def layer_count(score: kvplugins.Score, depth: int, layers: int, tokens: int) -> int:
    """What a head keeps of a row's real `tokens` on one of the `layers` served, before any adaptive budget."""
    mean: float
    if score.budget:
        mean = score.budget
    else:
        assert score.keep is not None, "the host refuses a score with neither"
        mean = score.keep * tokens
    count = _pyramid_count(score, depth, layers, tokens, mean) if score.per_layer == "pyramid" else int(mean)
    return max(count, least_count(score))


def _pyramid_count(score: kvplugins.Score, depth: int, layers: int, tokens: int, mean: float) -> int:
    """The counts fall in a line from the first layer to the last, which gets a twentieth of the mean."""
    last = mean / 20
    first = 2 * mean - last
    if first >= tokens - score.window:
        first = tokens - score.window
        last = 2 * mean - first
    if layers > 1 and first >= last >= score.window:
        return round(first - depth * ((first - last) / (layers - 1)))
    return round(mean)


@dataclass
class Schedule:
    """For direct calls, where the prompt is the first update. All numbers are lengths, padding included."""

    every: int
    """0 under `keep`."""
    prompt: int = 0
    """Where it ends, or 0 while that is still open."""
    scored: int = 0
    """The length at the last scoring."""

    def grow_to(self, length: int) -> None:
        if not self.prompt:
            self.prompt = length

    def crop_to(self, length: int) -> None:
        if self.scored < length < self.prompt:  # the cropped tokens were drafts that came with the prompt
            self.prompt = length
        elif length < self.prompt:  # the next update ends a new prompt
            self.prompt = 0
        self.scored = min(self.scored, length)

    def is_due(self, length: int) -> bool:
        if not self.prompt:
            return False
        if self.scored < self.prompt:
            return True
        if not self.every:
            return False
        return (length - self.prompt) // self.every > (self.scored - self.prompt) // self.every
