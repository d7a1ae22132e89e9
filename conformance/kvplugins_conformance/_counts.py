"""When a score is asked, and how many tokens stay, as the docs say it."""

from dataclasses import dataclass

import kvplugins

GUARANTEED_SHARE = 5  # under an adaptive budget, each layer or head keeps its best fifth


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
    mean = score.budget or (score.keep or 0) * tokens
    count = int(mean)
    if score.per_layer == "pyramid":
        first, last = 2 * mean - mean / 20, mean / 20
        if first >= tokens - score.window:
            first = tokens - score.window
            last = 2 * mean - first
        is_sloped = layers > 1 and first >= last >= score.window
        count = round(first - depth * ((first - last) / (layers - 1)) if is_sloped else mean)
    return max(count, least_count(score))


@dataclass
class Schedule:
    """For direct calls, where the prompt is the first update. All numbers are lengths, padding included."""

    every: int
    """0 under `keep`."""
    prompt: int = 0
    scored: int = 0
    """The length at the last scoring."""

    def grow_to(self, length: int) -> None:
        self.prompt = self.prompt or length

    def crop_to(self, length: int) -> None:
        if length < self.prompt:  # drafts that came with it were none of it; otherwise the next update ends it
            self.prompt = length if self.scored < length else 0
        self.scored = min(self.scored, length)

    def is_due(self, length: int) -> bool:
        if not self.prompt:
            return False
        if self.scored < self.prompt:
            return True
        return self.every > 0 and (length - self.prompt) // self.every > (self.scored - self.prompt) // self.every
