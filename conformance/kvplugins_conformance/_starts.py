"""The check of a codec that says it understands `Segment.starts`."""

from unittest import SkipTest

from ._driver import run
from ._fused import calls_of_attend, understood
from ._subject import LONGEST, Subject, score_of

_UNEVEN = "knorm(keep=0.6, per_head='adaptive')"


def _attention_starts(subject: Subject) -> None:
    """A codec that understands `starts` attends right where heads and rows keep different numbers of tokens."""
    subject.kinds()
    codecs = [layer.codec for layer in subject.layers("full") if "starts" in understood(layer)]
    if not codecs:
        raise SkipTest('no codec understands "starts"')
    if not any(map(score_of, subject.layers("full"))):
        subject = Subject(f"{subject.spec}+{_UNEVEN}", str(subject.device))
    prompt = min(max(2 * subject.long, 300), LONGEST)
    rest = [("pad", 0, prompt // 3), ("update", prompt), ("steps", 2), ("update", 3), ("select", 1, 0, 1), ("steps", 1)]
    with calls_of_attend(codecs[0]) as calls:
        for dtype in ("float32", "bfloat16") if "full" in subject.plans else ():
            run(subject, "full", [("reset", 2, dtype, dtype), *rest])
    uneven = [call for call in calls if any(segment.starts is not None for segment in call.attention.segments)]
    if not any(call.is_answered for call in uneven):
        raise SkipTest("no codec attends to uneven heads under this spec")


CHECKS = {"attention.starts": _attention_starts}
