"""What a cache and all its layers know together: their rows, and whether they are *whole*, that is, fit to go on.

`steps.py` sets the marks of a forward pass, and reads them after an exception to decide what can be taken back.
"""

from dataclasses import dataclass

from .._errors import KVPluginsError, UnfinishedError


@dataclass
class Status:
    rows: int = -1
    """The batch size, or -1 before the first update."""
    torn: bool = False
    """An exception left a part half changed."""
    interrupted: bool = False
    """A forward pass has begun and not ended, so some layers may be a step ahead of the others."""
    is_stepping: bool = False
    """That pass is still running."""
    is_touched: bool = False
    """That pass has changed something, or was given something to change."""
    only_appended: bool = True
    """That pass has done nothing that a crop would not undo. A hook may have edited a layer, for one."""
    half_assigned: int = 0
    """How many layers have new keys and wait for values to match, or the reverse."""

    def changing(self) -> "_Change":
        """The context for each change. It marks the cache as torn if an exception cuts the change short."""
        self.is_touched = True
        return _Change(self)

    def note_cut_short(self, kind: type[BaseException]) -> None:
        """An exception of this kind has ended a change."""
        is_refusal = issubclass(kind, KVPluginsError) and not issubclass(kind, UnfinishedError)
        if not is_refusal:  # refusals come before anything changes
            self.torn = True

    def check_whole(self) -> None:
        if self.torn or (self.interrupted and not self.is_stepping):
            raise KVPluginsError(
                "An exception or Ctrl-C left this cache in the middle of a step. Call cache.reset(), or use "
                "kvplugins.Session, which recovers by itself."
            )
        if self.half_assigned:
            raise KVPluginsError(
                "A layer's keys were assigned without values of the same batch, heads, tokens and device, or the "
                "reverse. Assign both layer.keys and layer.values."
            )


class _Change:
    """A class of its own, since torch.compile can only enter a context that was made inside its graph."""

    def __init__(self, status: Status) -> None:
        self._status = status

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        if kind is not None:
            self._status.note_cut_short(kind)
