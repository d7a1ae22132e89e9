"""The checks of what a lossy policy loses."""

from ._counts import overrides, scores_of
from ._register import Checks, Programs
from ._subject import Subject, attends, has_plain_retention

CHECKS = Checks()


@CHECKS.add_writer("error.tolerance", needs_blocks=True)
def _error_tolerance(subject: Subject, kind: str) -> Programs:
    """Errors stay within the declared tolerance. New, first and latest tokens are exact; all are, with no tolerance."""
    prompt = max(subject.long + 100, subject.sealing_prompt)
    yield [("reset", 2, "float32", "float32", 64, 64), ("update", prompt), ("steps", 2)]


@CHECKS.add_writer(
    "error.range",
    skip="the tokens that a retention rule keeps cannot be told apart if they are equal",
    needs_blocks=True,
)
def _error_range(subject: Subject, kind: str) -> Programs:
    """Constant, zero, small and suddenly larger tokens stay finite and within the tolerance, in float16 too."""
    layers = list(subject.layers(kind))
    if any(map(has_plain_retention, layers)):
        return
    prompt = subject.long if any(map(attends, layers)) else subject.sealed
    rest = [("update", prompt), ("steps", 1)]
    yield [("gain", 0.0), *rest]
    yield [("gain", None), *rest]
    yield [*rest, ("gain", 10.0), *rest, *rest]
    for gain in (0.0, 0.05, 80.0):
        yield [("reset", 1, "float16", "float16"), ("gain", gain), *rest]


@CHECKS.add_writer("error.drift", skip="the policy declares no loss, or its score rewrites tokens", needs_blocks=True)
def _error_drift(subject: Subject, kind: str) -> Programs:
    """A sealed token is never encoded again."""
    rewrites = any(overrides(score, "rewrite") for score in scores_of(subject.layers()))
    if any(layer.tolerance for layer in subject.layers(kind)) and not rewrites:
        chunks = [("update", subject.sealed // 3 + 1)] * 4
        yield [("mode", "watch"), ("update", subject.sealed), ("steps", 6), *chunks]
