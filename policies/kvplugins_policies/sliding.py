"""Keeps a window of the latest tokens, and perhaps the first few, which draw much attention.

Those are the *sinks* of StreamingLLM (Xiao et al., 2023, arXiv 2309.17453).
"""

from dataclasses import dataclass

import kvplugins

MAX_SINKS = 4096


@dataclass(frozen=True)
class Sliding(kvplugins.Policy):
    """The model's own window (exact). With `window`, a forced one on full-attention layers (lossy), after `sinks`.

    With `reposition`, queries see the sinks directly before the window, and not at their true distance.
    """

    window: int | None = None
    sinks: int = 0
    reposition: bool = False

    examples = ({}, {"window": 1}, {"window": 6, "sinks": 2}, {"window": 5, "sinks": 2, "reposition": True})

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, not {self.window}.")
        if not 0 <= self.sinks <= MAX_SINKS:
            raise ValueError(f"sinks must be from 0 to {MAX_SINKS}, not {self.sinks}.")
        if self.sinks and self.window is None:
            raise ValueError("sinks need a forced window, as in sliding(window=1024, sinks=4).")
        if self.reposition and not self.sinks:
            raise ValueError("reposition moves the sinks, as in sliding(window=1024, sinks=4, reposition=True).")

    def for_layer(self, layer: kvplugins.Layer) -> kvplugins.Policy | None:
        if layer.window:
            return kvplugins.Window(layer.window)
        if self.window:
            return kvplugins.Window(self.window, self.sinks, self.reposition)
        return None  # `auto` serves the layer

    def remark(self, layer: kvplugins.Layer) -> str | None:
        if self.window and layer.window:
            return "window and sinks apply to full-attention layers only"
        return None
