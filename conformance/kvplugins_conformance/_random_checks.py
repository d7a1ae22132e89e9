"""Seeded random programs, shrunk to a minimal failure."""

from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st

from ._programs import run
from ._register import Checks
from ._subject import Subject, attends

CHECKS = Checks()

_PROGRAMS = 30
_PROGRAMS_WITH_ATTENTION = 12
_OPERATIONS = 16


def _operations(subject: Subject) -> st.SearchStrategy[tuple[Any, ...]]:
    small = st.integers(1, 6)
    row = st.integers(0, 2)
    update = st.tuples(st.just("update"), small | st.integers(1, subject.long))
    return st.one_of(
        update,
        st.tuples(st.just("steps"), small),
        st.tuples(st.just("crop"), st.integers(0, 6) | st.integers(0, subject.long)),
        st.lists(row, min_size=1, max_size=3).map(lambda rows: ("select", *rows)),
        st.tuples(st.just("reset"), st.integers(1, 3)),
        st.tuples(st.just("pad"), st.just(0), small, st.integers(0, subject.long)),
        st.sampled_from([("record",), ("stop",), ("copy",), ("reload",), ("checkpoint",), ("rewind",)]),
    )


@CHECKS.add("programs.random")
def _programs_random(subject: Subject) -> None:
    """Random programs of all the operations agree with a plain list of tokens."""
    starts = [[], [("reset", 2), ("update", subject.long)], [("reset", 3), ("pad", 0, 2, 5), ("update", subject.long)]]
    # Of a fixed length, since hypothesis favours short lists. Operations shrink to None instead.
    programs = st.lists(st.none() | _operations(subject), min_size=_OPERATIONS, max_size=_OPERATIONS)

    @seed(0)
    @settings(
        max_examples=_PROGRAMS_WITH_ATTENTION if any(map(attends, subject.layers())) else _PROGRAMS,
        database=None,
        deadline=None,
        phases=(Phase.generate, Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @given(st.sampled_from(subject.kinds()), st.sampled_from(starts), programs)
    def agrees(kind: str, start: list[Any], program: list[Any]) -> None:
        run(subject, kind, [*start, *filter(None, program), ("steps", 1)])

    agrees()
