"""Windows. Sinks are those of StreamingLLM (Xiao et al., 2023, arXiv 2309.17453), but keep their true positions."""

from dataclasses import dataclass

import kvplugins

MAX_SINKS = 4096


@dataclass(frozen=True)
class Sliding(kvplugins.Policy):
    """The model's own window (exact). With `window`, a forced one on full-attention layers (lossy), after `sinks`."""

    window: int | None = None
    sinks: int = 0

    examples = ({}, {"window": 1}, {"window": 6, "sinks": 2})

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, not {self.window}.")
        if not 0 <= self.sinks <= MAX_SINKS:
            raise ValueError(f"sinks must be from 0 to {MAX_SINKS}, not {self.sinks}.")
        if self.sinks and self.window is None:
            raise ValueError("sinks need a forced window, as in sliding(window=1024, sinks=4).")

    def for_layer(self, layer: kvplugins.Layer) -> kvplugins.Policy | None:
        if layer.window:
            return kvplugins.Window(layer.window)
        return kvplugins.Window(self.window, self.sinks) if self.window else None

    def remark(self, layer: kvplugins.Layer) -> str | None:
        return "window and sinks apply to full-attention layers only" if self.window and layer.window else None
