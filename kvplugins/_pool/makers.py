"""Follows a model through its states, such as its adapters, so that each is planned once."""

import threading

from .._identity.value import Identity
from .._session.served import Served
from .realm import Maker

_REMEMBERED = 64  # one that comes back later is planned again, and still finds its prefixes


class Makers:
    """Threads may share it."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._lock = threading.RLock()
        self._latest: dict[Identity, Maker] = {}
        """The least recently used first."""

    def current(self) -> Maker:
        """For the model as it is now, under this thread's autocast."""
        with self._lock:
            identity = self._served.identify()
            maker = self._latest.pop(identity, None)
            if maker is None:
                maker = Maker.of(identity, self._served.plan())
            self._latest[identity] = maker
            if len(self._latest) > _REMEMBERED:
                del self._latest[next(iter(self._latest))]
            return maker

    def forget(self) -> set[str]:
        """Have the next call read all weights again. Return the families of the makers so far."""
        with self._lock:
            families = {maker.family for maker in self._latest.values()}
            self._latest.clear()
            self._served.reading = None
            return families
