"""Makes a policy from a term, checking its options against the fields of its dataclass."""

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
    declared: Any = policy
    fields = dataclasses.fields(declared) if dataclasses.is_dataclass(declared) else ()
    return {field.name: field for field in fields if field.init}


def default_of(field: dataclasses.Field[Any]) -> Any:
    """An option's default, or `dataclasses.MISSING` if it is required."""
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def plain(value: Any) -> Any:
    """An option given in Python or JSON, as a spec would give it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value


def instantiate(policy: type[Policy], term: Term) -> Policy:
    """Make `policy` with the options of `term`, or say what is wrong with them."""
    fields = fields_of(policy)
    try:
        hints = typing.get_type_hints(policy)
    except NameError:  # names imported for type checkers only
        hints = {}
    for name, value in term.options.items():
        if (
            name not in fields
            and name in hints
            and name not in dir(Policy)
            and "__dataclass_fields__" not in vars(policy)
        ):
            raise KVPluginsError(
                f"{name} is no option of {term.name}: {policy.__name__} needs @dataclass(frozen=True)."
            )
        if name not in fields:
            raise KVPluginsError(unknown(f"{term.name} option", name, fields, "Its options"))
        if isinstance(value, int | float) and not (abs(value) <= MAX_INT and math.isfinite(value)):
            raise KVPluginsError(f"{term.name}: {name} is out of range. Numbers in a spec are at most {MAX_INT}.")
        if not _fits(value, hint := hints.get(name, Any)):
            raise KVPluginsError(f"{term.name}: {name} must be {_describe(hint)}, not {value!r:.80}.")
    for name, field in fields.items():
        if name not in term.options and default_of(field) is dataclasses.MISSING:
            example = Term(term.name, dict(policy.examples[0])) if policy.examples else f"{term.name}({name}=...)"
            raise KVPluginsError(f"{term.name} needs the option {name}, as in {example}.")
    try:
        return policy(**term.options)
    except (ValueError, TypeError) as error:
        raise KVPluginsError(f"{term.name}: {error}") from error


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, argument) for argument in arguments)
    if origin is Literal:
        return any(type(value) is type(choice) and value == choice for choice in arguments)
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    if origin is tuple:
        return isinstance(value, tuple) and (... not in arguments or all(_fits(item, arguments[0]) for item in value))
    return isinstance(value, hint) if hint in (str, bool, tuple, type(None)) else True


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return f"one of {', '.join(map(repr, arguments))}"
    names = {int: "an integer", float: "a number", str: "a string", bool: "True or False", type(None): "None"}
    return names.get(hint, str(hint))
