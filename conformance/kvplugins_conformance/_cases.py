"""Pairs specs with checks, and runs them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal
from unittest import SkipTest

import kvplugins

from . import (
    _batch_checks,
    _codec_checks,
    _declaration_checks,
    _direct_part_checks,
    _error_checks,
    _generation,
    _history_checks,
    _input_checks,
    _layer_checks,
    _lifetime_checks,
    _part_checks,
    _random_checks,
    _real_checks,
    _score_checks,
    _selection_checks,
    _size_checks,
    _state_checks,
)
from ._real import RealSubject
from ._subject import Failure, Subject, explain

CHECKS = {
    **_history_checks.CHECKS,
    **_size_checks.CHECKS,
    **_batch_checks.CHECKS,
    **_input_checks.CHECKS,
    **_error_checks.CHECKS,
    **_state_checks.CHECKS,
    **_layer_checks.CHECKS,
    **_codec_checks.CHECKS,
    **_part_checks.CHECKS,
    **_direct_part_checks.CHECKS,
    **_score_checks.CHECKS,
    **_selection_checks.CHECKS,
    **_lifetime_checks.CHECKS,
    **_random_checks.CHECKS,
    **_declaration_checks.CHECKS,
    **_generation.CHECKS,
}
MODEL_CHECKS = _real_checks.CHECKS
"""Those that need a loaded model."""


@dataclass
class _Subjects:
    """What the cases of one spec share. Planning takes longer than many a check."""

    spec: str
    device: str
    model: Any = None

    @cached_property
    def made_up(self) -> Subject:
        return Subject(self.spec, self.device)

    @cached_property
    def real(self) -> RealSubject:
        return RealSubject(self.spec, self.model)

    def run(self, check: str) -> None:
        if check in MODEL_CHECKS:
            MODEL_CHECKS[check](self.real)
        elif self.model is not None and not self.made_up.plans:
            raise SkipTest("the spec serves none of the suite's own models")
        elif self.model is not None and check == "plan.real":
            self.real.check_usable()
        else:
            CHECKS[check](self.made_up)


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
    _subjects: _Subjects | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.spec}:{self.check}"

    def run(self) -> None:
        """Raise an `AssertionError` if the check fails. A skip is a `unittest.SkipTest`, which pytest knows."""
        subjects = _Subjects(self.spec, self.device) if self._subjects is None else self._subjects
        try:
            subjects.run(self.check)
        except (Failure, SkipTest):
            raise
        except Exception as error:
            cause, where = explain(error)
            target = "model=model" if self.check in MODEL_CHECKS else f"device={self.device!r}"
            raise Failure(
                f"{cause}\n{where}To reproduce:\n    from kvplugins_conformance import cases\n"
                f"    {{case.check: case for case in cases({self.spec!r}, {target}) "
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
    by_term = [_examples_of(term) for term in spec.removeprefix("plugin:").split("+")]
    # Not every combination: the first examples of all terms go together, then the second. Shorter lists start again.
    count = max(map(len, by_term))
    return ["+".join(examples[index % len(examples)] for examples in by_term) for index in range(count)]


def _examples_of(term: str) -> list[str]:
    """For a policy's bare name, a term for each of its examples. Any other term stands for itself."""
    name = term.strip()
    policy = kvplugins.installed_policies().get(name)
    if policy is None or not policy.examples:
        return [term]
    terms = []
    for example in policy.examples:
        options = ", ".join(f"{option}={value!r}" for option, value in example.items())
        terms.append(f"{name}({options})" if options else term)
    return terms


def cases(*specs: str, device: str = "cpu", model: Any = None) -> list[Case]:
    """Every check for each spec, or with none, for every installed policy. A bare name stands for its examples.

    A loaded `model` adds checks on its shapes, depth and activations, with its calibration, on its own device.

    A spec that cannot work at all, or not on `model`, raises a `KVPluginsError`. Among all installed policies, it
    fails its checks instead, or skips them if it only lacks an optional package or does not serve `model`.
    """
    if model is not None and not hasattr(model, "generate"):
        raise kvplugins.KVPluginsError(
            f"model must be a loaded model that generates, not {type(model).__name__}. Use from_pretrained."
        )
    checks = [*CHECKS] if model is None else [*CHECKS, *MODEL_CHECKS]
    names = specs if specs else kvplugins.installed_policies()
    found = []
    for name in names:
        for spec in _with_examples(name):
            subjects = _Subjects(spec, device, model)
            if specs:
                subject = subjects.made_up if model is None else subjects.real
                subject.check_usable()
            found += [Case(spec, check, device, subjects) for check in checks]
    return found
