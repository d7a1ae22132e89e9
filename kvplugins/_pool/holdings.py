"""All that the threads of a pool share: its prefixes, those that are being computed, and its counts."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from .realm import Realm
from .shelf import Entry, Shelf
from .spill import Spill
from .stats import PoolStats
from .tree import Match, length_of, shared_length

LONG_TOKENS = 256  # so many are worth waiting for, and worth sharing before their reply is done
_MAX_WAITS = 2  # what the other thread computes may not be kept


@dataclass(eq=False)
class Claim:
    """A running call's prompt. Other threads may wait for it, rather than compute the same tokens."""

    realm: Realm
    key: bytes
    """Its tokens, from `key_of`."""
    thread: int = field(default_factory=threading.get_ident)
    is_over: threading.Event = field(default_factory=threading.Event)


class Holdings:
    """The lock is never held while a model runs or a file is read or written."""

    def __init__(self, max_bytes: int, spill: Spill | None) -> None:
        self.spill = spill
        self.room = max(max_bytes, spill.folder.max_bytes) if spill else max_bytes
        """The most bytes that one prefix may have."""
        self._lock = threading.Lock()
        self._shelf = Shelf(max_bytes)
        self._computing: set[Claim] = set()
        """The running calls that are worth waiting for."""
        self._in_use: dict[Claim, Entry] = {}
        """The entries that running calls continue. Dropping one would free nothing."""
        self._stats = PoolStats()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return self._shelf.nbytes

    @property
    def stats(self) -> PoolStats:
        with self._lock:
            return replace(self._stats, entries=len(self._shelf.entries), unserved=dict(self._stats.unserved))

    @contextmanager
    def counting(self) -> Iterator[PoolStats]:
        """The counts, to be changed under the lock."""
        with self._lock:
            yield self._stats

    def find(self, claim: Claim, limit: int) -> Match[Entry]:
        """The best entry for the claim's first `limit` tokens. If another thread is computing many of them, wait."""
        waits = 0
        while True:
            with self._lock:
                match = self._shelf.match(claim.realm, claim.key, limit)
                other = self._computing_more(claim, match.length) if waits < _MAX_WAITS else None
                if other is None:
                    self._take(claim, match)
                    return match
            other.is_over.wait()
            waits += 1

    def release(self, claim: Claim) -> None:
        """The call has ended."""
        with self._lock:
            self._in_use.pop(claim, None)
        self.stop_computing(claim)

    def stop_computing(self, claim: Claim) -> None:
        """The call has kept all of its prompt that it will, so those who wait for it may go on."""
        with self._lock:
            self._computing.discard(claim)
        claim.is_over.set()

    def put(self, entry: Entry, claim: Claim) -> None:
        """Keep an entry that the call of `claim` has made. It may push out any entry that no other call is using."""
        with self._lock:
            in_use = {used for other, used in self._in_use.items() if other is not claim}
            try:
                dropped = self._shelf.put(entry, in_use)
            except BaseException:  # such as Ctrl-C, which may have left the tree half changed
                self._shelf.clear()
                raise
            self._stats.dropped += len(dropped)
        self._write(dropped)

    def flush(self) -> None:
        with self._lock:
            entries = list(self._shelf.entries)
        self._write(entries)

    def flush_at_the_end(self) -> None:
        """A folder that was removed meanwhile, such as a temporary one, is not made again."""
        if self.spill and self.spill.folder.path.is_dir():
            self.flush()

    def clear(self) -> None:
        with self._lock:
            self._shelf.clear()

    def _computing_more(self, claim: Claim, held: int) -> Claim | None:
        """Another thread's call that will soon have far more of this prompt than the `held` tokens."""
        for other in self._computing:
            can_help = other.realm == claim.realm and other.thread != claim.thread
            if can_help and shared_length(other.key, claim.key) >= held + LONG_TOKENS:
                return other
        return None

    def _take(self, claim: Claim, match: Match[Entry]) -> None:
        """Note that the call goes on from `match`."""
        if length_of(claim.key) >= match.length + LONG_TOKENS:
            self._computing.add(claim)
        entry = match.item
        # Nearly all prompts share a few tokens, so an entry counts as in use only if half of it is.
        if entry is not None and 2 * match.length >= len(entry.prefix):
            self._in_use[claim] = entry
            if match.length == len(entry.prefix):
                self._shelf.touch(entry)

    def _write(self, entries: list[Entry]) -> None:
        if self.spill and entries:
            written = self.spill.write(entries)
            with self._lock:
                self._stats.files_written += written
