"""Where a model lets a sequence be split into forward passes without changing its results."""

from collections.abc import Iterator

from torch import Tensor

from .._architecture import Architecture, is_recurrent, long_from
from .._errors import KVPluginsError

CHUNK_TOKENS = 2048  # bounds the activations of a long prefill


class Splits:
    """The rules for one call, whose padding `mask` gives."""

    def __init__(self, architecture: Architecture, mask: Tensor) -> None:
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

    @property
    def can_share(self) -> bool:
        """Whether a prefix that all rows have may get a pass of its own."""
        return not self._restarts

    def can_start_at(self, start: int, held_is_long: bool) -> bool:
        """Whether `start` held tokens can be continued."""
        if self._restarts and self._never_alone[start:].any():
            return False
        return start >= self.long_from if self.long_from else not held_is_long

    def whole_chunks(self, start: int) -> int:
        """How far full chunks reach before the final pass."""
        return start + (self.last - start) // CHUNK_TOKENS * CHUNK_TOKENS

    def stops(self, start: int, end: int) -> Iterator[int]:
        """The end of each pass from `start` towards `end`. What is left must go with the tokens that follow."""
        while start < end:
            stop = min(start + CHUNK_TOKENS, end)
            if self._restarts:
                stop = start + 1 if start else end
            stop = max(stop, self.long_from or 0)  # every pass must see that the sequence is a long one
            if stop > end or (stop == start + 1 and self._never_alone[start]):
                return
            yield (start := stop)
