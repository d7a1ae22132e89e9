"""The `kvplugins` command: what it accepts, and its help. The work of each command is in `kvplugins/_cli/`.

This is a package of its own because importing any part of `kvplugins` imports torch and transformers, which takes
seconds. Help, the version and mistakes in usage need neither.
"""

import sys

from .commands import app
from .messages import UsageError, tell

__all__ = ["app", "main"]


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 for success, 1 for a failed check or a divergence, and 2 for a mistake in the input."""
    try:
        app(arguments, prog_name="kvplugins")
    except Exception as error:
        if not _is_mistake_in_input(error):
            raise
        tell(f"Error: {error}")
        sys.exit(2)


def _is_mistake_in_input(error: Exception) -> bool:
    if isinstance(error, UsageError | OSError):
        return True
    errors = sys.modules.get("kvplugins._errors")  # if it was never imported, none of its errors was raised
    return errors is not None and isinstance(error, errors.KVPluginsError)
