"""The checks of going back: by a reset, or by a crop."""

from typing import Any

from ._register import Checks, Programs
from ._subject import Subject, sealing

CHECKS = Checks()


@CHECKS.add_writer("reset.empty")
def _reset_empty(subject: Subject, kind: str) -> Programs:
    """After a reset the length is 0, and the state is that of a new cache."""
    yield [("update", 6), ("reset",), ("fresh",), ("update", 3)]
    yield [("update", subject.long), ("reset",), ("fresh",)]


@CHECKS.add_writer("reset.stale")
def _reset_stale(subject: Subject, kind: str) -> Programs:
    """After a reset, new tokens give exactly what they give in a new cache: no old codes, streams or state."""
    before = [("reset", 2), ("pad", 0, 3), ("gain", 9.0), ("update", subject.long), ("steps", 2)]
    yield [*before, ("reset", 2), ("twin", "same"), ("update", 2), ("update", subject.long), ("steps", 2)]


@CHECKS.add_writer("reset.new_shape")
def _reset_new_shape(subject: Subject, kind: str) -> Programs:
    """After a reset, another batch size, dtype and width may follow."""
    long = ("update", subject.long)
    yield [("reset", 2), long, ("reset", 3, "bfloat16", "bfloat16", 24, 24), long, ("steps", 1)]


@CHECKS.add_writer("reset.recording")
def _reset_recording(subject: Subject, kind: str) -> Programs:
    """A reset ends recording."""
    long = ("update", 3 * subject.long + 100)
    yield [("record",), ("update", 3), ("reset",), ("twin", "same"), long, ("steps", 1), ("bounded",)]


@CHECKS.add_writer("crop.latest")
def _crop_latest(subject: Subject, kind: str) -> Programs:
    """Cropped tokens are gone, and the next update continues from there."""
    yield [("update", 11), ("crop", 3), ("update", 1), ("crop", 0), ("update", 2)]
    yield [("update", 3), ("crop", 1), ("steps", 2), ("crop", 4), ("update", 2)]


@CHECKS.add_writer("crop.sealed", skip="the policy declares no loss, so it seals nothing", needs_blocks=True)
def _crop_sealed(subject: Subject, kind: str) -> Programs:
    """A crop may reach into sealed blocks, and end on or beside their edges."""
    lossy = [layer for layer in subject.layers(kind) if sealing(layer) or layer.tolerance]
    if not lossy:
        return
    size = max(map(_block_tokens, lossy))
    start = [("reset", 2), ("pad", 0, 2), ("update", subject.sealed)]
    lengths_left = {min(max(length, 1), subject.sealed - 1) for length in (1, size - 1, size, size + 1)}
    for left in lengths_left:
        yield [*start, ("crop", subject.sealed - left), ("steps", 1), ("update", subject.sealed), ("steps", 1)]


def _block_tokens(layer: Any) -> int:
    codec = sealing(layer)
    return codec.block_tokens if codec else 4  # a lossy whole part does not say where its blocks end


@CHECKS.add_writer("crop.recorded")
def _crop_recorded(subject: Subject, kind: str) -> Programs:
    """While the past is recorded, any of the latest tokens can be taken back, as speculation does."""
    for prefix in (2, subject.long):
        rounds = []
        for depth in (3, 0, 1, 4):
            rounds += [("update", 4), ("crop", depth)]
        yield [("update", prefix), ("record",), *rounds, ("steps", 3), ("crop", 2), ("stop",), ("steps", 2)]
    yield [("reset", 2), ("pad", 0, 2), ("record",), ("update", subject.long + 3), ("crop", 3), ("steps", 3)]


@CHECKS.add_writer("crop.refused")
def _crop_refused(subject: Subject, kind: str) -> Programs:
    """A crop that goes too deep is refused and changes nothing, or else it is right."""
    yield [("update", 3), ("crop", 5), ("steps", 1)]
    yield [("update", subject.long), ("steps", 2), ("crop", 2), ("steps", 2)]
    yield [("update", subject.long), ("record",), ("update", 2), ("crop", 4), ("steps", 2)]
