"""The checks of what a cache holds: it can be copied, read, saved and returned to, and its bytes add up."""

import pickle

from ._register import Checks, Programs
from ._subject import LONGEST, Subject, bound, score_of

CHECKS = Checks()


@CHECKS.add_writer("state.copy")
def _state_copy(subject: Subject, kind: str) -> Programs:
    """`copy.deepcopy` gives an equal and independent cache, also while recording."""
    start = [("reset", 2), ("pad", 0, 2), ("copy",), ("update", subject.long), ("copy",), ("steps", 2)]
    yield [*start, ("record",), ("update", 3), ("copy",), ("crop", 2), ("steps", 1)]


@CHECKS.add_writer("state.pickle", skip="the policy cannot be pickled")
def _state_pickle(subject: Subject, kind: str) -> Programs:
    """A cache that can be pickled comes back equal, and continues."""
    try:
        pickle.dumps(subject.cache(kind))
    except (pickle.PicklingError, AttributeError, TypeError):  # as for a local class, which fails aloud
        return
    yield [("reset", 2), ("pad", 0, 2), ("update", subject.long), ("pickle",), ("steps", 2)]


@CHECKS.add_writer("state.read")
def _state_read(subject: Subject, kind: str) -> Programs:
    """`read` gives the held tokens, as the next update returns them."""
    yield [("reset", 2), ("mode", "read"), ("update", 3), ("update", subject.long), ("steps", 2)]


@CHECKS.add_writer("state.round_trip")
def _state_round_trip(subject: Subject, kind: str) -> Programs:
    """A new cache that is given the state continues bit for bit as the old one would."""
    start = [("reset", 2), ("twin", "same"), ("pad", 0, 2), ("reload",), ("update", 3), ("reload",)]
    yield [*start, ("update", subject.long), ("reload",), ("steps", 2), ("update", subject.sealed), ("steps", 1)]


@CHECKS.add_writer("state.checkpoint")
def _state_checkpoint(subject: Subject, kind: str) -> Programs:
    """A checkpoint can be returned to, more than once, as sessions do."""
    for prefix in (2, subject.long):
        away = [("update", subject.long), ("steps", 1), ("rewind",), ("steps", 2)]
        yield [("update", prefix), ("checkpoint",), *away, *away]


@CHECKS.add_writer("memory.nbytes")
def _memory_nbytes(subject: Subject, kind: str) -> Programs:
    """`nbytes` and `disk_nbytes` add up to the storage that a part really keeps alive."""
    nbytes = ("nbytes",)
    growing = [nbytes, ("reset", 2), ("update", subject.long), nbytes, ("steps", 3), nbytes]
    yield [*growing, ("crop", 2), nbytes, ("reset",), nbytes]


@CHECKS.add_writer("memory.bounded", skip="every layer keeps all its tokens")
def _memory_bounded(subject: Subject, kind: str) -> Programs:
    """Bounded layers keep no view into a long prefill, and nothing once recording has ended."""
    layers = subject.layers(kind)
    if any(bound(layer) is not None or score_of(layer) or "state" in layer.layer.parts for layer in layers):
        long = ("update", min(6 * subject.long + 120, LONGEST))
        yield [long, ("bounded",), ("steps", 3), ("bounded",)]
        yield [("record",), ("update", 4), ("crop", 1), ("stop",), long, ("bounded",)]
