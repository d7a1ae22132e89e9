"""How a module names its checks.

A check is a function of the `Subject`. It raises an `AssertionError` to fail, and `SkipTest` if it has nothing to test.
Most checks are only a *writer*: a function that yields programs for one kind of model. It asserts nothing itself,
since the driver compares the cache with the oracle after every operation.
"""

from collections.abc import Callable, Iterator
from unittest import SkipTest

from ._coverage import Coverage, skip_unless_sealed
from ._programs import Program, run
from ._subject import Subject

Check = Callable[[Subject], None]
Programs = Iterator[Program]
Writer = Callable[[Subject, str], Programs]


class Checks(dict[str, Check]):
    """A module's checks by name, in the order in which they run."""

    def add(self, name: str) -> Callable[[Check], Check]:
        def register(check: Check) -> Check:
            self[name] = check
            return check

        return register

    def add_writer(self, name: str, skip: str = "", needs_blocks: bool = False) -> Callable[[Writer], Writer]:
        """`skip` is the reason to give if it writes no program.

        With `needs_blocks`, the check says nothing about a codec unless that has sealed some, and is skipped otherwise.
        """

        def register(writer: Writer) -> Writer:
            def check(subject: Subject) -> None:
                coverages = run_all(subject, writer)
                if not coverages:
                    raise SkipTest(skip)
                if needs_blocks:
                    skip_unless_sealed(subject, max(coverage.longest for coverage in coverages))

            self[name] = check
            return writer

        return register


def run_all(subject: Subject, writer: Writer) -> list[Coverage]:
    """Run the writer's programs on each of the main kinds of model."""
    return [run(subject, kind, program) for kind in subject.main_kinds() for program in writer(subject, kind)]
