"""The arguments and options that several commands share."""

import re
from fractions import Fraction
from typing import Annotated, Any, Literal

import typer

from .messages import UsageError

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model's id on the Hugging Face Hub, or its folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, typer.Option(metavar="DEVICE", help="Where to compute, such as cpu or cuda.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    typer.Option(help="The model's precision. auto is the one that it was saved in."),
]
MoreSpecs = Annotated[list[str] | None, typer.Argument(metavar="SPEC", hidden=True)]
"""Catches `b` and `c` in `--policy a b c`."""

_MAX_TOKENS = 2**40
_COUNT = re.compile(
    r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?|[0-9]{1,3}(?:[,_][0-9]{3}){1,6})\s*([km]?)\s*", re.IGNORECASE | re.ASCII
)
_FACTORS = {"": 1, "k": 1024, "m": 1024**2}


def policy_option(help: str) -> Any:
    return typer.Option("--policy", "-p", metavar="SPEC", help=help)


def token_count(flag: str, help: str, least: int = 1) -> Any:
    """An option that takes a number of tokens, such as 8000 or 32k."""
    return typer.Option(flag, parser=lambda text: parse_count(text, flag, _MAX_TOKENS, least), metavar="N", help=help)


def parse_count(count: object, name: str, most: int, least: int = 1) -> int:
    """`32k` is 32 * 1024, as in the context lengths of models, and `32,000` is what it says.

    `32.000` is refused, since it is 32 in some countries and 32,000 in others.
    """
    if match := _COUNT.fullmatch(str(count)):
        digits, suffix = match.groups()
        number = Fraction(re.sub("[,_]", "", digits)) * _FACTORS[suffix.lower()]
        is_ambiguous = "." in digits and not suffix
        if least <= number <= most and not is_ambiguous:
            return int(number)
    raise UsageError(f"{name} must be a whole number from {least} to {most:,}, such as 8000 or 32k, not {count!r:.80}.")
