"""Parses a spec such as `kivi(bits=2)+offloaded` into its terms, here `kivi(bits=2)` and `offloaded`.

A spec may come from a downloaded file, so it is never evaluated: only names and literals are taken from its syntax.
"""

import ast
from dataclasses import dataclass
from typing import Any

from ._errors import KVPluginsError

PREFIX = "plugin:"
MAX_SPEC_CHARS = 2000
MAX_TERMS = 8


@dataclass(frozen=True)
class Term:
    """One policy of a spec: its name and its options, not yet checked."""

    name: str
    options: dict[str, Any]

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"{self.name}({options})" if options else self.name


def parse(spec: object) -> list[Term]:
    """Split a spec, with or without its `plugin:` prefix, into terms."""
    if not isinstance(spec, str):
        raise KVPluginsError(f"A cache spec is a string such as 'kivi(bits=2)', not {type(spec).__name__}.")
    if len(spec) > MAX_SPEC_CHARS:
        raise KVPluginsError(f"The cache spec is too long: {len(spec)} characters, and the limit is {MAX_SPEC_CHARS}.")
    try:
        tree = ast.parse(spec.strip().removeprefix(PREFIX).strip(), mode="eval")
        nodes = _split_at_plus(tree.body)
        if len(nodes) > MAX_TERMS:
            raise ValueError(f"it joins more than {MAX_TERMS} policies")
        return [_term(node) for node in nodes]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise KVPluginsError(
            f"Malformed cache spec {spec[:120]!r}: {_reason(error)}. Write name or name(option=value, ...), "
            "joined by '+', such as \"kivi(bits=2)+offloaded(to='disk')\"."
        ) from None


def _reason(error: Exception) -> str:
    if isinstance(error, SyntaxError):
        return error.msg
    if str(error):
        return str(error)
    return "it is nested too deeply"  # Python's parser then raises a MemoryError without a message


def _split_at_plus(node: ast.expr) -> list[ast.expr]:
    """The operands of `a + b + c`, which Python parses as `(a + b) + c`."""
    last_first = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        last_first.append(node.right)
        node = node.left
    return [node, *reversed(last_first)]


def _term(node: ast.expr) -> Term:
    if isinstance(node, ast.Name):
        return Term(node.id, {})
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        raise ValueError("expected the name of a policy")
    if node.args:
        raise ValueError("every option needs its name")
    options = {}
    for keyword in node.keywords:
        if keyword.arg is None or keyword.arg in options:
            raise ValueError("every option must be named exactly once")
        options[keyword.arg] = _literal(keyword.value, keyword.arg)
    return Term(node.func.id, options)


def _literal(node: ast.expr, option: str) -> Any:
    match node:
        case ast.Constant(value=None | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(_literal(item, option) for item in items)
    raise ValueError(f"{option} must be a number, a quoted string, True, False, None or a tuple of those")
