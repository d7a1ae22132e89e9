"""Numbers of bytes and of tokens, as people type them."""

import re
from fractions import Fraction

from ._errors import KVPluginsError

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt])(i?))?(b?)\s*", re.IGNORECASE | re.ASCII)
_COUNT = re.compile(
    r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?|[0-9]{1,3}(?:[,_][0-9]{3}){1,6})\s*([km]?)\s*", re.IGNORECASE | re.ASCII
)


def parse_count(count: object, name: str, most: int, least: int = 1) -> int:
    """`32k` is 32 * 1024, as in the context lengths of models, and `32,000` is what it says.

    `32.000` is refused, since it is 32 in some countries and 32,000 in others.
    """
    if match := _COUNT.fullmatch(str(count)):
        number = Fraction(re.sub("[,_]", "", match[1])) * 1024 ** ["", "k", "m"].index(match[2].lower())
        if least <= number <= most and (match[2] or "." not in match[1]):
            return int(number)
    raise KVPluginsError(
        f"{name} must be a whole number from {least} to {most:,}, such as 8000 or 32k, not {count!r:.80}."
    )


def parse_size(size: object, name: str) -> int:
    """`2GiB` is 2 * 1024**3, and so is `2G`, as in `df`; `2GB` is 2 * 1000**3. `name` is the option, for the error."""
    if isinstance(size, int) and not isinstance(size, bool) and size >= 0:
        return size
    if isinstance(size, float) and size.is_integer() and size >= 0:
        return int(size)
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary, byte = match.groups()
        base = 1000 if byte and not binary else 1024
        count = Fraction(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
        groups_thousands = len(number.partition(".")[2]) == 3  # as 32.000 may
        if prefix or (count.denominator == 1 and not groups_thousands):
            return int(count)
    raise KVPluginsError(f"{name} must be a number of bytes, or a size such as '512MiB' or '2GB', not {size!r:.80}.")
