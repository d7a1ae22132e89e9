"""Pairs specs with checks, and runs them."""

from dataclasses import dataclass
from typing import Literal
from unittest import SkipTest

import kvplugins

from . import _checks, _generation, _random, _score_checks, _selection_checks, _starts
from ._subject import Failure, Subject, explain

CHECKS = _checks.CHECKS | _starts.CHECKS | _score_checks.CHECKS | _selection_checks.CHECKS
CHECKS |= _random.CHECKS | _generation.CHECKS


@dataclass(frozen=True)
class Result:
    spec: str
    check: str
    status: Literal["passed", "failed", "skipped"]
    message: str = ""


@dataclass(frozen=True)
class Case:
    """One check of one spec."""

    spec: str
    check: str
    device: str = "cpu"

    def __str__(self) -> str:
        return f"{self.spec}:{self.check}"

    def run(self) -> None:
        """Raise an `AssertionError` if the check fails. A skip is a `unittest.SkipTest`, which pytest knows."""
        try:
            CHECKS[self.check](Subject(self.spec, self.device))
        except (Failure, SkipTest):
            raise
        except Exception as error:
            cause, where = explain(error)
            raise Failure(
                f"{cause}\n{where}To reproduce:\n    from kvplugins_conformance import cases\n"
                f"    {{case.check: case for case in cases({self.spec!r}, device={self.device!r}) "
                f"if case.spec == {self.spec!r}}}[{self.check!r}].run()"
            ) from error

    def result(self) -> Result:
        """Run the check, and return its outcome instead of raising."""
        try:
            self.run()
        except SkipTest as reason:
            return Result(self.spec, self.check, "skipped", str(reason))
        except Failure as failure:
            return Result(self.spec, self.check, "failed", str(failure))
        return Result(self.spec, self.check, "passed")


def _with_examples(spec: str) -> list[str]:
    """`spec` once for each example of the policies that it names without options."""
    if not isinstance(spec, str):
        raise kvplugins.KVPluginsError(f"cases takes specs, such as the name of an installed policy, not {spec!r}.")
    policies = kvplugins.installed_policies()
    choices = []
    for term in spec.removeprefix("plugin:").split("+"):
        examples = policies[term.strip()].examples if term.strip() in policies else ()
        options = [", ".join(f"{name}={value!r}" for name, value in example.items()) for example in examples]
        choices.append([f"{term.strip()}({text})" if text else term for text in options] or [term])
    return ["+".join(terms[index % len(terms)] for terms in choices) for index in range(max(map(len, choices)))]


def cases(*specs: str, device: str = "cpu") -> list[Case]:
    """Every check for each spec, or with none, for every installed policy. A bare name stands for its examples.

    A spec that cannot work at all raises a `KVPluginsError`. Among all installed policies, it fails its checks
    instead, or skips them if it only lacks an optional package.
    """
    found = []
    for spec in (full for name in specs or kvplugins.installed_policies() for full in _with_examples(name)):
        if specs:
            Subject(spec, device).check_usable()
        found += [Case(spec, check, device) for check in CHECKS]
    return found
