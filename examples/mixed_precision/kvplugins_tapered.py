"""A mixed-precision scheme: `for_layer` hands each layer to another policy."""

from dataclasses import dataclass

import kvplugins


@dataclass(frozen=True)
class Tapered(kvplugins.Policy):
    """8 bits on the `edge` first and last layers; 4-bit keys and 2-bit values between them."""

    edge: int = 2
    residual: int = 128

    examples = ({"edge": 1, "residual": 4},)

    def __post_init__(self) -> None:
        if min(self.edge, self.residual) < 0:
            raise ValueError("edge and residual must not be negative.")

    def for_layer(self, layer: kvplugins.Layer) -> kvplugins.Policy:
        kivi = kvplugins.installed_policies()["kivi"]  # not at import, when discovery is still running
        if layer.index < self.edge or layer.index >= layer.count - self.edge:
            return kivi(bits=8, residual=self.residual)
        return kivi(key_bits=4, value_bits=2, residual=self.residual)


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {"tapered": Tapered}
