"""The checks that need a special model or layer: a window that moves its sinks, and a very deep model."""

from unittest import SkipTest

from ._programs import run
from ._register import Checks, Programs
from ._reposition import repositions
from ._subject import Subject

CHECKS = Checks()


@CHECKS.add_writer("window.reposition", skip="no window moves its sinks")
def _window_reposition(subject: Subject, kind: str) -> Programs:
    """Queries see each row's sinks directly before the window, while the layer holds them as they came."""
    if any(map(repositions, subject.layers(kind))):
        long = ("update", subject.long)
        rest = [("steps", 3), ("update", 5), ("select", 2, 0), ("reload",), ("steps", 2)]
        yield [("reset", 3), ("pad", 0, 2, subject.long - 1), ("mode", "read", "attend"), long, *rest, long, *rest]
        yield [("reset", 1, "bfloat16", "bfloat16"), ("update", subject.long + 300), ("steps", 20)]


@CHECKS.add("layers.deep")
def _layers_deep(subject: Subject) -> None:
    """The layers of a model as deep as the deepest real ones are right too."""
    subject.kinds()
    if "deep" not in subject.plans:
        raise SkipTest("the policy serves no model of full-attention layers")
    run(subject, "deep", [("update", subject.long), ("steps", 1), ("crop", 1), ("steps", 1)])
    if not subject.is_calibrated:  # which takes too long; a real model brings its own depth and calibration
        run(subject, "deepest", [("update", subject.long), ("steps", 1)])
