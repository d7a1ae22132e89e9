"""Checks that a policy keeps the rules, through the public contract alone.

In a test file:

    @pytest.mark.parametrize("case", cases("my_policy"), ids=str)
    def test_conformance(case):
        case.run()

A *check* is a named property, and a *case* is one check of one spec. Most checks run short programs on a cache and on
an *oracle*, which is a plain list of tokens for each row, and expect the two to agree.

    the checks         _cases lists them; the modules *_checks and _generation have them; _register
    the spec           _subject; _real, on a loaded model; _calibration
    running a program  _programs, _driver, _model, _oracle, _coverage
    judging a step     _update, _verdicts, _twin, _fused, _attention, _selection, _reposition, _memory, _storages
    following a score  _eviction, _alone, _choices, _counts
"""

from ._cases import Case, Result, cases
from ._programs import replay

__all__ = ["Case", "Result", "cases", "replay"]
