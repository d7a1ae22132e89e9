"""What the command says on stderr."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class UsageError(Exception):
    """A mistake on the command line. It is shown as a `KVPluginsError` is, which cannot be imported without torch."""


def harmless(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def tell(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)
