"""The checks of dtypes, of the lengths at which a policy changes its behaviour, and of unusual sizes."""

from collections.abc import Iterable
from typing import Any

from ._counts import scores_of, sees_queries
from ._register import Checks, Programs
from ._subject import LONGEST, REAL_LENGTH, Subject, attends, bound, has_plain_retention, sealing

CHECKS = Checks()


@CHECKS.add_writer("dtype.kept")
def _dtype_kept(subject: Subject, kind: str) -> Programs:
    """float32, bfloat16 and float16 come back as they came, and are not narrowed on the way."""
    for dtype in ("float32", "bfloat16", "float16"):
        yield [("reset", 1, dtype, dtype), ("update", subject.long), ("steps", 2)]


@CHECKS.add_writer("dtype.mixed", skip="the score needs queries, and attention takes keys and values of one dtype")
def _dtype_mixed(subject: Subject, kind: str) -> Programs:
    """Keys and values may differ in dtype."""
    if any(map(sees_queries, scores_of(subject.layers()))):
        return
    for dtypes in (("float32", "bfloat16"), ("float16", "float32")):
        yield [("reset", 1, *dtypes), ("update", subject.long), ("steps", 2)]


@CHECKS.add_writer("boundary.window", skip=f"no layer has a window or budget of up to {REAL_LENGTH} tokens")
def _boundary_window(subject: Subject, kind: str) -> Programs:
    """Lengths W-1, W, W+1 and 2W, reached by single steps and by chunks."""
    layers = list(subject.layers(kind))
    for window in sorted(_windows_and_budgets(layers)):
        if window <= LONGEST // 2:
            yield from _around(window)
            yield from _around(2 * window)
        elif window <= REAL_LENGTH and not _chooses(layers):
            yield [("update", window - 2), ("steps", 4)]


def _windows_and_budgets(layers: list[Any]) -> set[int]:
    """The lengths at which these layers begin to drop tokens, or to pass over some."""
    lengths = set()
    for layer in layers:
        if (held := bound(layer)) is not None:
            lengths.add(held + 1)
        if layer.selection:
            lengths.add(layer.selection.budget)
        if layer.layer.window:
            lengths.add(layer.layer.window)
    return lengths


def _around(length: int) -> Programs:
    """Cross `length` by single steps, and land on each side of it in one chunk and in two."""
    if length > 16:
        yield [("update", length - 4), ("steps", 7)]
    else:
        yield [("steps", length + 3)]
    for end in range(max(length - 1, 1), length + 2):
        yield [("update", end), ("steps", 2)]
        yield [("update", 2), ("update", max(end - 2, 1)), ("update", 2)]


def _chooses(layers: Iterable[Any]) -> bool:
    """Whether any layer chooses among its tokens. To follow that takes time that is quadratic in their number."""
    return any(attends(layer) or has_plain_retention(layer) for layer in layers)


@CHECKS.add_writer("boundary.block", skip="no codec seals blocks at the lengths tried")
def _boundary_block(subject: Subject, kind: str) -> Programs:
    """Likewise around the block size, the residual, and the lengths where the first two blocks are sealed."""
    lengths = set()
    for layer in subject.layers(kind):
        if codec := sealing(layer):
            size, residual = codec.block_tokens, codec.residual
            lengths |= {size, residual, residual + size, residual + 2 * size}
    for length in sorted(lengths):
        if 0 < length <= LONGEST:
            yield from _around(length)


@CHECKS.add_writer("boundary.long")
def _boundary_long(subject: Subject, kind: str) -> Programs:
    """Lengths past 2,048, where counts in 16-bit floats and tables of a fixed size end."""
    yield [("update", 2047), ("update", 53), ("steps", 1)]


@CHECKS.add_writer("sizes.length", skip="a choice among so many tokens takes too long to follow")
def _sizes_length(subject: Subject, kind: str) -> Programs:
    """Lengths past 65,536, where 16-bit integers and the range of float16 end."""
    if not _chooses(subject.layers(kind)) and _brings_something_new(subject, kind):
        yield [("reset", 1, "float32", "float32", 16, 8, 1, 1), ("update", REAL_LENGTH), ("steps", 1)]


def _brings_something_new(subject: Subject, kind: str) -> bool:
    """Whether this is the first kind of model, or the first with a whole part of the spec's. Large sizes are slow."""

    def own_parts(kinds: list[str]) -> set[type]:
        layers = [layer for kind in kinds for layer in subject.layers(kind)]
        return {type(part) for layer in layers for part in layer.parts} - subject.choices_of_auto

    kinds = subject.main_kinds()
    earlier = kinds[: kinds.index(kind)]
    return not earlier or not own_parts([kind]) <= own_parts(earlier)


@CHECKS.add_writer("sizes.heads")
def _sizes_heads(subject: Subject, kind: str) -> Programs:
    """One head as wide as latent attention's, odd numbers of heads, and many; each with its own share of queries."""
    if _brings_something_new(subject, kind):
        for key_dim, value_dim, heads, query_heads in ((576, 512, 1, 8), (80, 80, 3, 21), (16, 16, 40, 40)):
            start = ("reset", 1, "float32", "float32", key_dim, value_dim, heads, query_heads)
            yield [start, ("update", subject.long), ("mode", "attend"), ("steps", 1)]


@CHECKS.add_writer("sizes.rows")
def _sizes_rows(subject: Subject, kind: str) -> Programs:
    """A batch of many rows, which a select then reverses."""
    if _brings_something_new(subject, kind):
        start = [("reset", 33), ("pad", 0, 1, 2), ("update", subject.long), ("steps", 1)]
        yield [*start, ("select", *range(32, -1, -1)), ("steps", 1)]


@CHECKS.add_writer("sizes.magnitudes", needs_blocks=True)
def _sizes_magnitudes(subject: Subject, kind: str) -> Programs:
    """Tokens of a thousandth, of thousands, and in bfloat16 past the range of float16 stay within the tolerance."""
    if _brings_something_new(subject, kind):
        for dtype, gain in (("float32", 1e-3), ("float32", 3e3), ("bfloat16", 1e5), ("float16", 1e3)):
            yield [("reset", 1, dtype, dtype), ("gain", gain), ("update", subject.long), ("steps", 1)]
