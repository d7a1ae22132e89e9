"""Makes a policy from one term of a spec, such as `kivi(bits=2)`, and checks its options against its dataclass."""

import dataclasses
import math
import os
import types
import typing
from typing import Any, Literal

from ._errors import KVPluginsError, unknown
from ._policy import Policy
from ._spec import Term

MAX_INT = 2**31 - 1


def fields_of(policy: type[Policy]) -> dict[str, dataclasses.Field[Any]]:
    """The options of a policy class, by name."""
    if not dataclasses.is_dataclass(policy):
        return {}
    return {field.name: field for field in dataclasses.fields(policy) if field.init}


def default_of(field: dataclasses.Field[Any]) -> Any:
    """An option's default, or `dataclasses.MISSING` if it is required."""
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def as_spec_value(value: Any) -> Any:
    """An option given in Python or JSON, as a spec would give it: a path becomes a string, and a list a tuple."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return tuple(as_spec_value(item) for item in value)
    return value


def instantiate(policy: type[Policy], term: Term) -> Policy:
    """Make `policy` with the options of `term`, or say what is wrong with them."""
    _check_given_options(policy, term)
    _check_required_options(policy, term)
    try:
        return policy(**term.options)
    except (ValueError, TypeError) as error:
        raise KVPluginsError(f"{term.name}: {error}") from error


def _check_given_options(policy: type[Policy], term: Term) -> None:
    fields = fields_of(policy)
    try:
        hints = typing.get_type_hints(policy)
    except NameError:  # an annotation has a name that is imported for type checkers only
        hints = {}
    for name, value in term.options.items():
        if name not in fields:
            is_annotated = name in hints and name not in dir(Policy)
            has_decorator = "__dataclass_fields__" in vars(policy)  # is_dataclass would count a base's too
            if is_annotated and not has_decorator:
                raise KVPluginsError(
                    f"{name} is no option of {term.name}: {policy.__name__} needs @dataclass(frozen=True)."
                )
            raise KVPluginsError(unknown(f"{term.name} option", name, fields, "Its options"))
        if isinstance(value, int | float) and not (abs(value) <= MAX_INT and math.isfinite(value)):
            raise KVPluginsError(f"{term.name}: {name} is out of range. Numbers in a spec are at most {MAX_INT}.")
        hint = hints.get(name, Any)
        if not _fits(value, hint):
            raise KVPluginsError(f"{term.name}: {name} must be {_describe(hint)}, not {value!r:.80}.")


def _check_required_options(policy: type[Policy], term: Term) -> None:
    for name, field in fields_of(policy).items():
        if name not in term.options and default_of(field) is dataclasses.MISSING:
            if policy.examples:
                example = str(Term(term.name, dict(policy.examples[0])))
            else:
                example = f"{term.name}({name}=...)"
            raise KVPluginsError(f"{term.name} needs the option {name}, as in {example}.")


def _fits(value: Any, hint: Any) -> bool:
    """Whether `value` has the type that the annotation `hint` asks for."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, argument) for argument in arguments)
    if origin is Literal:
        return any(type(value) is type(choice) and value == choice for choice in arguments)  # as True == 1
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        if ... in arguments:  # as in tuple[int, ...]
            return all(_fits(item, arguments[0]) for item in value)
        return True
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)  # an int will do for a float
    if hint in (str, bool, tuple, type(None)):
        return isinstance(value, hint)
    return True  # the policy checks any other type itself


def _describe(hint: Any) -> str:
    """The annotation `hint` in words, for an error."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return f"one of {', '.join(map(repr, arguments))}"
    names = {int: "an integer", float: "a number", str: "a string", bool: "True or False", type(None): "None"}
    return names.get(hint, str(hint))
