"""A folder of files under one budget, which several processes may share. It knows only their names and sizes."""

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock

from .._errors import KVPluginsError
from .._format import paths
from .realm import NAME_CHARS

SUFFIX = ".safetensors"
_DIGEST = f"[0-9a-f]{{{NAME_CHARS}}}"
_OURS = re.compile(f"{_DIGEST}-{_DIGEST}-{_DIGEST}{re.escape(SUFFIX)}")  # a realm's name has two; then the tokens'
_LOCK_SECONDS = 30
_CLOCK_GRAIN_NS = 2 * 10**9  # a file system may give the same time to two changes that are so far apart


class Folder:
    """A file's time of change is that of its last use. Files with other names or owners are left alone."""

    def __init__(self, path: object, max_bytes: int) -> None:
        self.path = paths.checked(path).absolute()
        self.max_bytes = max_bytes
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if not os.access(self.path, os.R_OK | os.W_OK | os.X_OK):
                raise PermissionError("it is not writable")
        except OSError as error:
            raise KVPluginsError(
                f"Cannot spill to {os.fspath(self.path)!r}: {error}. Name a folder that you may write to."
            ) from error
        self._names: frozenset[str] = frozenset()
        self._listed_at: int | None = None
        """The folder's time of change when `_names` were read. None if a later change might leave it the same."""

    def names(self) -> frozenset[str]:
        """Those of the pool's files. If the folder has not changed, it is the same object as last time."""
        try:
            changed_at = self.path.stat().st_mtime_ns
            if changed_at != self._listed_at:
                is_settled = time.time_ns() - changed_at > _CLOCK_GRAIN_NS
                self._names = frozenset(filter(_OURS.fullmatch, os.listdir(self.path)))
                self._listed_at = changed_at if is_settled else None
        except OSError:
            return frozenset()
        return self._names

    def is_ours(self, name: str) -> bool:
        return self._status(name) is not None

    def touch(self, name: str, used_at: float) -> None:
        """Note a use, unless the file has had a later one."""
        status = self._status(name)
        if status is not None and status.st_mtime < used_at:
            self.set_use(name, used_at)

    def set_use(self, name: str, used_at: float) -> None:
        with suppress(OSError):
            os.utime(self.path / name, (used_at, used_at))

    def remove(self, name: str) -> None:
        if self.is_ours(name):
            with suppress(OSError):
                (self.path / name).unlink()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keep other writers out, so that together they stay within the budget. Raises `OSError`."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(self.path / ".kvplugins-lock", timeout=_LOCK_SECONDS, mode=0o600):
            yield

    def make_room(self, size: int, used_at: float, first: list[str]) -> bool:
        """Remove files until `size` more bytes fit: those in `first`, and then the least recently used.

        Files that were used after `used_at` stay. If the others are not enough, remove none and return False.
        """
        files = {name: status for name in self.names() if (status := self._status(name))}
        older = [name for name in files if files[name].st_mtime <= used_at and name not in first]
        older.sort(key=lambda name: files[name].st_mtime)
        candidates = [name for name in first if name in files] + older
        excess = size + sum(status.st_size for status in files.values()) - self.max_bytes
        doomed = []
        for name in candidates:
            if excess > 0:
                excess -= files[name].st_size
                doomed.append(name)
        if excess > 0:
            return False
        for name in doomed:
            self.remove(name)
        return True

    def _status(self, name: str) -> os.stat_result | None:
        """None unless it is a regular file of this user's. Another's could hold any keys."""
        try:
            status = (self.path / name).lstat()
        except OSError:
            return None
        is_foreign = hasattr(os, "geteuid") and status.st_uid != os.geteuid()
        if is_foreign or not stat.S_ISREG(status.st_mode):
            return None
        return status
