"""An adapter for a made-up architecture, whose `banded_attention` layers attend to the latest `config.band` tokens."""

from dataclasses import replace
from typing import Any

import kvplugins


class Banded(kvplugins.Adapter):
    def adapt(self, config: Any, architecture: kvplugins.Architecture) -> kvplugins.Architecture:
        layers = []
        for layer in architecture.layers:
            if layer.kind == "banded_attention":
                layers.append(replace(layer, parts=("kv",), window=config.band))
            else:
                layers.append(layer)  # an adapter sees every model, and must leave the others as they are
        return replace(architecture, layers=tuple(layers))


@kvplugins.hookimpl
def register_adapters() -> dict[str, type[kvplugins.Adapter]]:
    return {"banded": Banded}
