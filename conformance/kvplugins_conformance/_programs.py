"""Runs a *program*: a list of operations, such as `[("update", 11), ("crop", 3), ("steps", 2)]`.

That one feeds 11 tokens at once, takes back 3, and feeds 2 singly. `Driver` has all the operations. A program is plain
data, so that a failure can print it and hypothesis can shrink it.
"""

from collections.abc import Sequence
from typing import Any

from ._coverage import Coverage
from ._driver import Driver
from ._real import RealSubject
from ._subject import Failure, Subject, explain

Program = Sequence[tuple[Any, ...]]


def run(subject: Subject, kind: str, program: Program) -> Coverage:
    """Run a program on a model of `kind`, or raise a `Failure` that says how to run it again."""
    driver = Driver(subject, kind)
    for step, (operation, *arguments) in enumerate(program):
        try:
            getattr(driver, operation)(*arguments)
            driver.check_lengths()
        except Exception as error:
            cause, where = explain(error)
            raise Failure(
                f"{cause}\nat step {step + 1}, {program[step]}, on a {kind} model\n{where}To reproduce:\n"
                + subject.reproduction(kind, list(program[: step + 1]))
            ) from error
    return driver.coverage


def replay(spec: str, kind: str, program: Program, device: str = "cpu", model: Any = None) -> None:
    """Run the program that a failure printed. One that failed on a real `model` needs that again."""
    subject = Subject(spec, device) if model is None else RealSubject(spec, model)
    run(subject, kind, program)
