"""The prefixes that a pool has in memory: a tree for each realm, one budget, and one order of use."""

import time
from collections import Counter, OrderedDict

from .._identity.value import Identity
from .._session.prefix import Prefix
from .realm import Realm
from .tree import Match, Tree, key_of


class Entry:
    """A prefix of one row that never changes again. Calls work on forks of it."""

    def __init__(self, realm: Realm, made_by: Identity, prefix: Prefix, is_branch: bool = False) -> None:
        self.realm = realm
        self.made_by = made_by
        self.prefix = prefix
        self.key = key_of(prefix.tokens)
        self.checkpoints = tuple(prefix.checkpoints)
        self.is_branch = is_branch
        """Whether prompts part here. Such an entry stays beside the longer ones."""
        self.used_at = time.time()
        self.storages = _storages(prefix)
        """The bytes of each allocation, which other entries may have too. Offloaded ones count like any."""

    def can_return_to(self, length: int) -> bool:
        return self.prefix.can_return_to(length)


def _storages(prefix: Prefix) -> dict[object, int]:
    sizes: dict[object, int] = {}
    for on_disk in (False, True):
        allocations = prefix.allocations(on_disk)
        for x in allocations.shareable:
            storage = x.untyped_storage()
            sizes[x.device, storage.data_ptr()] = storage.nbytes()
        sizes[object()] = allocations.own_bytes  # under a key that no other entry has
    return sizes


def _nbytes(entries: set[Entry]) -> int:
    """Counting once what they share."""
    sizes: dict[object, int] = {}
    for entry in entries:
        sizes |= entry.storages
    return sum(sizes.values())


class Shelf:
    """It is for one thread at a time: `Holdings` has the lock."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.clear()

    def clear(self) -> None:
        self._trees: dict[Realm, Tree[Entry]] = {}
        self.entries: OrderedDict[Entry, None] = OrderedDict()
        """The least recently used first."""
        self._holders: Counter[object] = Counter()
        """How many entries have each storage."""
        self.nbytes = 0

    def match(self, realm: Realm, key: bytes, limit: int) -> Match[Entry]:
        tree = self._trees.get(realm)
        return tree.match(key, limit) if tree else Match()

    def touch(self, entry: Entry) -> None:
        if entry in self.entries:
            self.entries.move_to_end(entry)
            entry.used_at = time.time()

    def put(self, entry: Entry, in_use: set[Entry]) -> list[Entry]:
        """Keep `entry` if it fits beside those in use. Return what was dropped for lack of room, which may be it."""
        tree = self._trees.get(entry.realm)
        beginnings = tree.within(entry.key) if tree else []
        if beginnings and beginnings[-1].key == entry.key:
            same = beginnings[-1]
            same.is_branch |= entry.is_branch
            self.touch(same)
            return []
        staying = {entry} | {other for other in in_use if other in self.entries}
        if _nbytes(staying) > self.max_bytes:
            return [entry]
        self._add(entry)
        for other in beginnings:  # the new entry can give all that these could
            if not other.is_branch and entry.can_return_to(len(other.prefix)):
                self._remove(other)
        dropped = []
        while self.nbytes > self.max_bytes:
            oldest = next(other for other in self.entries if other not in staying)
            self._remove(oldest)
            dropped.append(oldest)
        return dropped

    def _add(self, entry: Entry) -> None:
        self._trees.setdefault(entry.realm, Tree()).add(entry)
        self.entries[entry] = None
        self.nbytes += sum(size for storage, size in entry.storages.items() if storage not in self._holders)
        self._holders.update(entry.storages.keys())

    def _remove(self, entry: Entry) -> None:
        tree = self._trees[entry.realm]
        tree.remove(entry)
        if not tree:
            del self._trees[entry.realm]
        del self.entries[entry]
        for storage, size in entry.storages.items():
            self._holders[storage] -= 1
            if not self._holders[storage]:
                del self._holders[storage]
                self.nbytes -= size
