"""The checks of a batch: rows move, nothing depends on other rows or on padding, and the mask sizes are right."""

import kvplugins

from ._register import Checks, Programs
from ._subject import LONGEST, Subject, max_length, sealing

CHECKS = Checks()


@CHECKS.add_writer("rows.select")
def _rows_select(subject: Subject, kind: str) -> Programs:
    """Rows can be swapped, dropped and repeated, and every part moves."""
    moves = [("select", 2, 0, 1), ("steps", 2), ("select", 1, 1), ("steps", 2), ("select", 0, 0, 1, 1), ("steps", 2)]
    yield [("reset", 3), ("pad", 0, 1, 4), ("update", subject.long + 4), *moves]
    yield [("update", subject.long), ("select", 0, 0, 0), ("steps", 2), ("select", 0, 0, 2), ("steps", 1)]


@CHECKS.add_writer("rows.recorded")
def _rows_recorded(subject: Subject, kind: str) -> Programs:
    """The recorded past moves with its row."""
    start = [("reset", 2), ("update", subject.long)]
    yield [*start, ("record",), ("update", 5), ("select", 1, 0), ("crop", 3), ("steps", 3)]


@CHECKS.add_writer("independence.rows")
def _independence_rows(subject: Subject, kind: str) -> Programs:
    """A row gives exactly the same beside a row that is 50 times larger."""
    yield [("reset", 2), ("twin", "rows"), ("update", subject.long), ("steps", 3)]


@CHECKS.add_writer("independence.padding")
def _independence_padding(subject: Subject, kind: str) -> Programs:
    """What padding holds changes nothing: it enters no scale, and is no sink."""
    start = [("reset", 3), ("twin", "padding"), ("pad", 0, 3, subject.long - 1)]
    yield [*start, ("update", subject.long), ("steps", 2), ("update", subject.long), ("steps", 2)]
    yield [*start, ("update", 2), ("update", subject.long), ("steps", 2)]


@CHECKS.add_writer("independence.caches")
def _independence_caches(subject: Subject, kind: str) -> Programs:
    """What a layer returns is right after later layers, and another cache or a copy, have been fed other tokens."""
    yield [("bystander",), ("update", subject.long), ("steps", 2), ("update", 3)]
    yield [("update", subject.long), ("steps", 1), ("bystander",), ("steps", 3)]


@CHECKS.add_writer("independence.alone", skip="no layer chooses among exact tokens by a score or a selection")
def _independence_alone(subject: Subject, kind: str) -> Programs:
    """A score keeps, and a selection reads, the same tokens of a padded row as of that row alone."""
    layers = list(subject.layers(kind))
    chooses = any(isinstance(layer.retention, kvplugins.Retention) or layer.selection for layer in layers)
    if chooses and not any(map(sealing, layers)):
        long = ("update", 2 * subject.long + 9)
        for padding in (subject.long, subject.long + 1):  # no period divides both
            yield [("reset", 2), ("twin", "alone"), ("pad", 0, padding), long, ("steps", 3), long, ("steps", 1)]


@CHECKS.add_writer("mask.sizes")
def _mask_sizes(subject: Subject, kind: str) -> Programs:
    """The mask sizes announce the length and the first position of what an update returns, for any number of tokens."""
    yield [("reset", 2), ("pad", 0, 2), *(("update", count) for count in (3, 1, subject.long, 1, 9, 2))]


@CHECKS.add_writer("mask.overflow", skip="the policy has no fixed length")
def _mask_overflow(subject: Subject, kind: str) -> Programs:
    """Tokens past a fixed length are refused, and nothing changes."""
    limit = max_length(subject.cache(kind))
    if limit is not None and 2 < limit <= LONGEST:
        yield [("update", limit + 2), ("update", limit - 2), ("update", 3), ("steps", 3)]
