"""Numbers of bytes and of tokens, as people type them."""

import re
from fractions import Fraction

from ._errors import KVPluginsError

_DECIMAL = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"  # 1.5
_GROUPED = r"[0-9]{1,3}(?:[,_][0-9]{3}){1,6}"  # 32,000
_FLAGS = re.IGNORECASE | re.ASCII
_COUNT = re.compile(rf"\s*(?P<number>{_DECIMAL}|{_GROUPED})\s*(?P<prefix>[km]?)\s*", _FLAGS)
_SIZE = re.compile(rf"\s*(?P<number>{_DECIMAL})\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?(?P<byte>b?)\s*", _FLAGS)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_count(count: object, name: str, most: int, least: int = 1) -> int:
    """`32k` is 32 * 1024, as in the context lengths of models, and `32,000` is what it says.

    `32.000` is refused, since it is 32 in some countries and 32,000 in others.
    """
    if match := _COUNT.fullmatch(str(count)):
        digits, prefix = match["number"], match["prefix"].lower()
        number = Fraction(re.sub("[,_]", "", digits)) * 1024 ** _POWERS[prefix]
        is_ambiguous = "." in digits and not prefix
        if least <= number <= most and not is_ambiguous:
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
        digits, prefix, binary, byte = match.groups(default="")
        base = 1000 if byte and not binary else 1024
        count = Fraction(digits) * base ** _POWERS[prefix.lower()]
        may_group_thousands = len(digits.partition(".")[2]) == 3  # as in 32.000
        if prefix or (count.denominator == 1 and not may_group_thousands):
            return int(count)
    raise KVPluginsError(f"{name} must be a number of bytes, or a size such as '512MiB' or '2GB', not {size!r:.80}.")
