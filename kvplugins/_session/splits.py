"""Where a model lets a sequence be split into forward passes without changing its results.

A point is a number of columns: a pass from `start` to `stop` feeds `ids[:, start:stop]`. The *final pass* is the one
that reaches the end of the prompt, which `generate` runs itself. Three things rule points out:

- An image must go through the model in one piece.
- A recurrent layer ignores the mask of a single token. One whose scan `restarts` takes only single tokens on a warm
  cache.
- Some models rotate all keys differently once a sequence is *long*, which is past `Architecture.rope_switch`.
"""

from collections.abc import Iterator

from .._architecture import Architecture, is_recurrent, rope_switch_length
from .._errors import KVPluginsError
from .prompt import Prompt

CHUNK_TOKENS = 2048  # bounds the activations of a long prefill


class Splits:
    """The rules for one prompt."""

    def __init__(self, architecture: Architecture, prompt: Prompt) -> None:
        mask, images = prompt.mask, prompt.images
        self._pictures = [picture.columns for picture in images.pictures] if images else []
        # generate can take all the images or none, so the final pass must not start among them.
        self._images = images.columns if images else range(0)
        self._restarts = any(layer.scan == "restarts" for layer in architecture.layers)
        recurrent = is_recurrent(architecture) or architecture.carrier is not None
        # Recurrent layers ignore the mask of a single token, so these columns must go with others.
        self._never_alone = (mask == 0).any(0).cpu() & recurrent
        self.rope_switch_length = rope_switch_length(architecture, mask)
        """The point from which this prompt is long, or None if it never is."""
        self.last = mask.shape[1] - 1
        """The latest point at which the final pass may start."""
        if self._never_alone[-1]:
            if not self.last:
                raise KVPluginsError("A recurrent model cannot mask a sequence of one token. Drop the padded rows.")
            self.last = 0 if self._restarts else self.last - 1
        if self.rope_switch_length and architecture.rope_drifts:
            self.last = 0
        if self.last in self._images:
            self.last = self._images.start

    @property
    def can_share(self) -> bool:
        """Whether a prefix that all rows have may get a pass of its own."""
        return not self._restarts

    def at_or_before(self, column: int) -> int:
        """The nearest point that lies within no picture, and leaves something for the final pass."""
        column = min(column, self.last)
        for picture in self._pictures:
            if column in picture:
                return picture.start
        return column

    def can_start_at(self, start: int, held_is_long: bool) -> bool:
        """Whether `start` held tokens can be continued. `held_is_long` says which rotation their keys have."""
        if start != self.at_or_before(start):
            return False
        if self._restarts and self._never_alone[start:].any():
            return False
        if self.rope_switch_length:
            return start >= self.rope_switch_length
        return not held_is_long

    def whole_chunks(self, start: int) -> int:
        """How far full chunks reach before the final pass."""
        end = start + (self.last - start) // CHUNK_TOKENS * CHUNK_TOKENS
        if self._images.start < end < self._images.stop:
            return self._images.stop
        return end

    def stops(self, start: int, end: int) -> Iterator[int]:
        """The end of each pass from `start` towards `end`. What is left must go with the tokens that follow."""
        while start < end:
            stop = self._next_stop(start, end)
            if stop > end or (stop == start + 1 and self._never_alone[start]):
                return
            yield stop
            start = stop

    def _next_stop(self, start: int, end: int) -> int:
        """It may lie past `end`."""
        if not self._restarts:
            stop = min(start + CHUNK_TOKENS, end)
        elif start == 0:
            stop = end
        else:
            stop = start + 1
        if self.rope_switch_length:  # every pass must see that the sequence is a long one
            stop = max(stop, self.rope_switch_length)
        for picture in self._pictures:
            if picture.start < stop < picture.stop:
                return picture.stop
        return stop
