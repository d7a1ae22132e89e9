"""Keeps everything."""

from dataclasses import dataclass

import kvplugins


@dataclass(frozen=True)
class Full(kvplugins.Policy):
    """Every token, on sliding layers too, so that any crop works."""

    def for_layer(self, layer: kvplugins.Layer) -> kvplugins.Policy:
        return kvplugins.Window()  # without a size, it keeps every token
