"""The exact default for every layer."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

import kvplugins

from . import kernels
from .full import Full
from .indexed import Indexed
from .linear import Linear
from .sliding import Sliding


@dataclass(frozen=True)
class Exact(kvplugins.Codec):
    """Never seals, so every token stays exact. It is a codec only so that the kernels can attend to those."""

    residual = None

    def encode(self, x: Tensor, site: kvplugins.Site) -> dict[str, Tensor]:
        return {"tokens": x}

    def decode(self, parts: dict[str, Tensor], site: kvplugins.Site) -> Tensor:
        return parts["tokens"]

    def attend(self, attention: kvplugins.Attention) -> Tensor | None:
        return kernels.attend(attention, packing=None)

    def understands(self, layer: kvplugins.Layer) -> Collection[str]:
        return kernels.understands(layer, has_blocks=False)

    def remark(self, layer: kvplugins.Layer) -> str | None:
        return kernels.obstacle(layer)


@dataclass(frozen=True)
class Auto(kvplugins.Policy):
    """What each layer needs, exactly: full, sliding, indexed or linear. Runs on every model."""

    def for_layer(self, layer: kvplugins.Layer) -> list[kvplugins.Policy]:
        # One policy for each thing that a layer may store. The host uses those that this layer needs.
        retention = Sliding() if layer.window else Full()
        return [retention, Exact(), Indexed(), Linear()]

    @classmethod
    def status(cls) -> str:
        return kernels.status()
