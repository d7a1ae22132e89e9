"""The check of a codec that says it understands `Segment.starts`."""

from typing import Any
from unittest import SkipTest, mock

import kvplugins

from ._driver import run
from ._subject import LONGEST, Subject, score_of

_UNEVEN = "knorm(keep=0.6, per_head='adaptive')"


def _owner_of_attend(codec: kvplugins.Codec) -> Any:
    return next(cls for cls in type(codec).__mro__ if "attend" in vars(cls))


def _attention_starts(subject: Subject) -> None:
    """A codec that understands `starts` attends right where heads and rows keep different numbers of tokens."""
    subject.kinds()
    codecs = [layer.codec for layer in subject.layers("full") if layer.codec and _claims_starts(layer)]
    if not codecs:
        raise SkipTest('no codec understands "starts"')
    if not any(map(score_of, subject.layers("full"))):
        subject = Subject(f"{subject.spec}+{_UNEVEN}", str(subject.device))
    owner, answered = _owner_of_attend(codecs[0]), []
    attend = owner.attend

    def noting(codec: kvplugins.Codec, attention: kvplugins.Attention) -> Any:
        has_starts = any(segment.starts is not None for segment in attention.segments)
        output = attend(codec, attention)
        answered.append(has_starts and output is not None)
        return output

    prompt = min(max(2 * subject.long, 300), LONGEST)
    rest = [("pad", 0, prompt // 3), ("update", prompt), ("steps", 2), ("update", 3), ("select", 1, 0, 1), ("steps", 1)]
    with mock.patch.object(owner, "attend", noting):
        for dtype in ("float32", "bfloat16") if "full" in subject.plans else ():
            run(subject, "full", [("reset", 2, dtype, dtype), *rest])
    if not any(answered):
        raise SkipTest("no codec attends to uneven heads under this spec")


def _claims_starts(layer: Any) -> bool:
    return "starts" in layer.codec.understands(layer.layer)


CHECKS = {"attention.starts": _attention_starts}
