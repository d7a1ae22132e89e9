"""The error types, and help with wording errors."""

from collections.abc import Iterable
from difflib import get_close_matches


class KVPluginsError(Exception):
    """Base of every error that kvplugins raises on purpose. The message names the cause and the fix."""


class UnfinishedError(KVPluginsError):
    """An error that came after a part had begun to change. Any other `KVPluginsError` leaves the cache as it was."""


class Unservable(KVPluginsError):
    """A valid call that cannot reuse a prefix. A session refuses it; a pool runs it without reuse.

    `cause` names what stands in the way, such as an argument of the call.
    """

    def __init__(self, cause: str, message: str | None = None) -> None:
        if not message:
            message = (
                f"A session cannot take {cause}. It recognizes its prefix by token ids, mask and images alone, and "
                "manages the cache itself; with other inputs, equal ids do not mean equal content. Call model.generate."
            )
        super().__init__(message)
        self.cause = cause

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        """By default, a copy or a pickle would take the message for the cause."""
        return type(self), (self.cause, str(self))


def unknown(what: str, name: str, choices: Iterable[str], listed_as: str) -> str:
    """Say that `name` is not among `choices`, suggest the nearest, and list them."""
    names = sorted(choices)
    nearest = get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = ", ".join(names) if names else "none"
    return f"Unknown {what} {name[:80]!r}.{hint} {listed_as}: {listing}."
