"""Makes a policy out of the class of a part."""

import kvplugins
from kvplugins._storage.choices import Choices
from kvplugins._storage.engine import Engine
from kvplugins_policies.kivi import Kivi
from kvplugins_policies.static import StaticKV

QUANTIZER = Kivi(bits=4, group_size=4, residual=2, exact_first=0)


def policy_for(cls):
    class Whole(kvplugins.PartPolicy):
        part = (
            "kv" if issubclass(cls, kvplugins.KVPart) else "index" if issubclass(cls, kvplugins.IndexPart) else "state"
        )
        tolerance = 0.15 if issubclass(cls, Quantized) else 0
        compileable = issubclass(cls, StaticKV)

        def keeps(self, layer):
            return getattr(cls, "window", kvplugins.Window())

        def build(self, layer):
            if issubclass(cls, Engine):
                return cls(Choices(layer, QUANTIZER if self.tolerance else None, self.keeps(layer), None))
            return cls(32, kvplugins.Window()) if self.compileable else cls()

    return Whole


class Quantized(Engine):
    """Its subclasses get `QUANTIZER` as their codec."""

    @property
    def blocks(self):
        return self._history.store.blocks if self._history else 0
