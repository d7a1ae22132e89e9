"""Numbers of bytes, as people type them."""

import re
from fractions import Fraction

from ._errors import KVPluginsError

_DECIMAL = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"  # 1.5
_FLAGS = re.IGNORECASE | re.ASCII
_SIZE = re.compile(rf"\s*(?P<number>{_DECIMAL})\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?(?P<byte>b?)\s*", _FLAGS)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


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
