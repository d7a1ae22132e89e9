"""When a layer's tokens are scored.

With `every=4` and a prompt that comes in chunks of 6 and 4 tokens, a scoring is due at the lengths 6, 10, 14, 18 and so
on. Under `keep`, the one at 10 is the last, and the only one that evicts.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .._policy import Score

_SAVED_FIELDS = ("prompt_end", "checked", "settled")


def interval(score: Score) -> int:
    """The tokens between two scorings under a budget: by default a sixteenth of it, but more of a small one."""
    if score.every:
        return score.every
    budget = score.budget or 0
    return max(min(budget // 16, 256), min(budget // 4, 16), 1)


@dataclass
class Schedule:
    """A scoring is due after each chunk of the prompt, and under a budget at `every` tokens from its end.

    Counting from there, and not from a row's first token, makes all rows of a batch due together.
    """

    every: int | None
    """None under `keep`."""
    prompt_end: int = 0
    """0 until the prompt is in."""
    checked: int = 0
    """The length up to which all that was due is done."""
    settled: int = 0
    """The length at the last eviction or `observe`. A crop cannot go back past it."""
    defers: bool = False
    """Whether a budget waits for the end of the prompt. Each update says so anew, so files need not."""

    @property
    def is_over(self) -> bool:
        """Whether nothing will ever be due again."""
        return self.every is None and 0 < self.prompt_end <= self.checked

    @property
    def awaits_prompt_end(self) -> bool:
        if self.every is None:
            return not self.is_over
        return self.defers and not self.prompt_end

    @property
    def may_evict(self) -> bool:
        return self.prompt_end > 0 or not self.awaits_prompt_end

    def appended(self, seen: int, announced: int, defers: bool) -> None:
        """`announced` is where the caller's prompt ends. If it is 0, this update is the prompt."""
        self.defers = defers
        if self.prompt_end:
            return
        if not announced:
            self.prompt_end = seen
        elif seen >= announced:
            self.prompt_end = announced

    def is_due(self, seen: int) -> bool:
        if seen == self.checked or self.is_over:
            return False
        has_scored_prompt = 0 < self.prompt_end <= self.checked
        if self.every is None or not has_scored_prompt:
            return True
        return (seen - self.prompt_end) // self.every > (self.checked - self.prompt_end) // self.every

    def cropped(self, seen: int, was_recorded: bool) -> None:
        """After a crop into the prompt, its end is unknown again.

        But speculative decoding feeds its first drafts with the prompt. A crop of those shows where that really ends.
        """
        if seen < self.prompt_end:
            took_back_drafts = was_recorded and self.checked < seen
            self.prompt_end = seen if took_back_drafts else 0
        self.checked = min(self.checked, seen)

    def to_tensors(self) -> dict[str, Tensor]:
        return {name: torch.tensor(getattr(self, name)) for name in _SAVED_FIELDS}

    def restore(self, tensors: Mapping[str, Tensor], seen: int) -> None:
        for name in _SAVED_FIELDS:
            length = int(tensors[name])
            if not 0 <= length <= seen:
                raise ValueError(f"{name} is {length}, which does not lie within a length of {seen}")
            setattr(self, name, length)
