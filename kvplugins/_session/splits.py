"""Where a model lets a sequence be split into forward passes without changing its results."""

from collections.abc import Iterator

from .._architecture import Architecture, is_recurrent, long_from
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
        self.long_from = long_from(architecture, mask)
        self.last = mask.shape[1] - 1
        """The latest point at which the final pass may start."""
        if self._never_alone[-1]:
            if not self.last:
                raise KVPluginsError("A recurrent model cannot mask a sequence of one token. Drop the padded rows.")
            self.last = 0 if self._restarts else self.last - 1
        if self.long_from and architecture.rope_drifts:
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
        return next((picture.start for picture in self._pictures if column in picture), column)

    def can_start_at(self, start: int, held_is_long: bool) -> bool:
        """Whether `start` held tokens can be continued."""
        if start != self.at_or_before(start) or (self._restarts and self._never_alone[start:].any()):
            return False
        return start >= self.long_from if self.long_from else not held_is_long

    def whole_chunks(self, start: int) -> int:
        """How far full chunks reach before the final pass."""
        end = start + (self.last - start) // CHUNK_TOKENS * CHUNK_TOKENS
        return self._images.stop if end in self._images[1:] else end

    def stops(self, start: int, end: int) -> Iterator[int]:
        """The end of each pass from `start` towards `end`. What is left must go with the tokens that follow."""
        while start < end:
            stop = min(start + CHUNK_TOKENS, end)
            if self._restarts:
                stop = start + 1 if start else end
            stop = max(stop, self.long_from or 0)  # every pass must see that the sequence is a long one
            stop = next((picture.stop for picture in self._pictures if stop in picture[1:]), stop)
            if stop > end or (stop == start + 1 and self._never_alone[start]):
                return
            yield (start := stop)
