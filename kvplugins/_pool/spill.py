"""The prefixes that a pool has on disk. Each is a session file, named after its realm and its tokens."""

import os
import threading
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from .._errors import KVPluginsError
from .._format import session as session_format
from .._session.prefix import Prefix
from .._session.restore import restore
from .._session.served import Served
from .folder import SUFFIX, Folder
from .realm import Maker, Realm, short_digest
from .shelf import Entry
from .tree import Match, Tree, key_of, length_of


@dataclass(frozen=True, eq=False)
class SpilledPrefix:
    """What is known of a file without reading the whole of it."""

    name: str
    key: bytes
    checkpoints: tuple[int, ...]
    is_croppable: bool

    def can_return_to(self, length: int) -> bool:
        return self.is_croppable or length in self.checkpoints


def _file_name(realm: Realm, key: bytes) -> str:
    return f"{realm.name}-{short_digest(key)}{SUFFIX}"


def _realm_name(name: str) -> str:
    return name.rpartition("-")[0]


class Spill:
    """Threads may share it. What goes wrong here costs reuse and gives a warning, but never fails a call."""

    def __init__(self, folder: Folder, served: Served) -> None:
        self.folder = folder
        self._served = weakref.ref(served)  # what writes the files when a pool ends must not keep its model alive
        self._lock = threading.RLock()
        self._names: frozenset[str] = frozenset()
        """The folder's files when it was last listed. Each is either unread or known."""
        self._unread: dict[str, set[str]] = defaultdict(set)
        """By the realm's name. A file's tokens are read when a prompt of its realm first comes."""
        self._known: dict[str, SpilledPrefix] = {}
        """By the file's name."""
        self._trees: dict[str, Tree[SpilledPrefix]] = {}
        """The known files again, by the realm's name."""

    def match(self, realm: Realm, key: bytes, limit: int | None, is_croppable: bool) -> Match[SpilledPrefix]:
        """`is_croppable` says whether this realm's caches can go back to any length."""
        with self._lock:
            return self._tree(realm, is_croppable).match(key, limit)

    def load(self, stored: SpilledPrefix, realm: Realm, served: Served, maker: Maker) -> Prefix | None:
        """None if the file is gone or damaged."""
        path = self.folder.path / stored.name
        prefix = maker.empty_prefix()
        try:
            saved = session_format.read(path, served.model, maker.identity)
            if saved.realm != realm.name or key_of(saved.tokens) != stored.key:
                raise KVPluginsError(f"{os.fspath(path)!r} does not hold what its name says.")
            restore(path, saved, prefix, served.model, served.probe(maker.plan))
        except KVPluginsError as error:
            self._discard(stored.name, error)
            return None
        self.folder.touch(stored.name, time.time())
        return prefix

    def write(self, entries: list[Entry]) -> int:
        """Return how many new files that took. Branches come last, since longer entries will cover most of them."""
        written = 0
        knows_the_weights = cache(self._knows_the_weights)  # it reads every weight: once, and only if a file is due
        try:
            for entry in sorted(entries, key=lambda entry: (entry.is_branch, -entry.used_at)):
                with self.folder.writing():
                    written += self._write(entry, knows_the_weights)
        except (KVPluginsError, OSError) as error:
            cause = error.__cause__ or error  # without the file's name, so that Python shows it once
            reason = getattr(cause, "strerror", None) or cause
            warnings.warn(
                f"Cannot spill to {os.fspath(self.folder.path)!r}: {reason}. Dropped prefixes will be computed again.",
                stacklevel=1,
            )
        return written

    def remove_all(self, families: set[str]) -> None:
        with self._lock:
            for name in self.folder.names():
                if name.partition("-")[0] in families:
                    self.folder.remove(name)

    def _knows_the_weights(self) -> bool:
        """Whether it is certain which weights made the keys. A file that named others would mislead every process."""
        served = self._served()
        if served is None:
            return False
        reading = served.reading
        if reading is None:
            return False
        if reading.missed_a_write(served.model):
            raise KVPluginsError(
                "a weight was written in a way that torch does not count, such as through .data, so the pool's keys "
                "may be stale. Call pool.clear()"
            )
        return True

    def _write(self, entry: Entry, knows_the_weights: Callable[[], bool]) -> bool:
        """Return whether a file was written. It replaces those that hold only beginnings of it."""
        with self._lock:
            tree = self._tree(entry.realm, not entry.prefix.needs_checkpoints)
            match = tree.match(entry.key)
            needless = [stored.name for stored in tree.within(entry.key) if entry.can_return_to(length_of(stored.key))]
        if match.item is not None and match.length == len(entry.prefix):  # a file already has all of it
            self.folder.touch(match.item.name, entry.used_at)
            return False
        if not knows_the_weights():
            return False
        # The realm stands for the calibrations, which would be the same in every file.
        saved = replace(entry.prefix.to_saved(entry.made_by), calibrations=(), realm=entry.realm.name)
        if not self.folder.make_room(session_format.most_bytes(saved), entry.used_at, first=needless):
            return False
        name = _file_name(entry.realm, entry.key)
        session_format.write(self.folder.path / name, saved)
        self.folder.set_use(name, entry.used_at)
        for shorter in needless:
            self.folder.remove(shorter)
        return True

    def _tree(self, realm: Realm, is_croppable: bool) -> Tree[SpilledPrefix]:
        """The realm's files, as the folder is now. Other processes may have added and removed some."""
        names = self.folder.names()
        if names is not self._names:
            for name in self._names - names:
                self._forget(name)
            for name in names - self._names:
                self._unread[_realm_name(name)].add(name)
            self._names = names
        for name in self._unread.pop(realm.name, ()):
            self._read_tokens(name, realm, is_croppable)
        return self._trees.get(realm.name, Tree())

    def _read_tokens(self, name: str, realm: Realm, is_croppable: bool) -> None:
        if not self.folder.is_ours(name):
            return
        try:
            tokens, checkpoints = session_format.read_tokens_and_checkpoints(self.folder.path / name)
            key = key_of(tokens)
            if _file_name(realm, key) != name or not all(0 < length <= length_of(key) for length in checkpoints):
                raise KVPluginsError(f"{os.fspath(self.folder.path / name)!r} does not hold what its name says.")
        except KVPluginsError as error:
            self._discard(name, error)
            return
        stored = SpilledPrefix(name, key, tuple(checkpoints), is_croppable)
        self._known[name] = stored
        self._trees.setdefault(realm.name, Tree()).add(stored)

    def _forget(self, name: str) -> None:
        realm_name = _realm_name(name)
        self._unread[realm_name].discard(name)
        if not self._unread[realm_name]:
            del self._unread[realm_name]
        if stored := self._known.pop(name, None):
            self._trees[realm_name].remove(stored)
            if not self._trees[realm_name]:
                del self._trees[realm_name]

    def _discard(self, name: str, error: KVPluginsError) -> None:
        is_damaged = self.folder.is_ours(name)  # or else another process has just removed it
        with self._lock:
            self.folder.remove(name)
            self._forget(name)
            self._names -= {name}
        if is_damaged:
            cause = str(error).replace(session_format.FIX, "")
            warnings.warn(f"The pool has removed a damaged file, and computes its tokens again. {cause}", stacklevel=1)
