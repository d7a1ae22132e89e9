"""An encoder-decoder's cross-attention under a codec. Each layer is written once, and then read at every step.

`PluginEncoderDecoderCache` holds a `CrossCache` beside the decoder's own cache. Without a codec it holds a stock one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from .._errors import KVPluginsError
from .._plan import LayerPlan, build_parts
from .._storage.engine import Engine


class CrossLayer:
    """Models read `keys` and then `values`, and hand both to attention, which finds the codec's blocks behind them."""

    is_sliding = is_compileable = False

    def __init__(self, plan: LayerPlan) -> None:
        self.engine: Engine = build_parts(plan)["kv"]
        self._waiting_values: Tensor | None = None
        """Attention needs keys and values of the same read, so reading `keys` leaves the values here."""

    @property
    def is_initialized(self) -> bool:
        return self.engine.seen > 0

    @property
    def keys(self) -> Tensor | None:
        keys, self._waiting_values = self._read()
        return keys

    @property
    def values(self) -> Tensor | None:
        values = self._waiting_values
        self._waiting_values = None  # kept, they would keep alive whatever they had to decode
        if values is None:
            _, values = self._read()
        return values

    def engine_to_change(self) -> Engine:
        """The engine, for a call after which the waiting values would be out of date."""
        self._waiting_values = None
        return self.engine

    def _read(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Keys and values: handles, except in a graph, which none can enter."""
        held = self.engine.read() if torch.compiler.is_compiling() else self.engine.handles()
        return (None, None) if held is None else held


class CrossCache(DynamicCache):
    """It derives from `DynamicCache` only because `EncoderDecoderCache` checks for that."""

    layer_class_to_replicate = None
    offloading = False

    def __init__(self, plans: Sequence[LayerPlan] = (), **stock_options: Any) -> None:
        """T5Gemma calls this as it would a `DynamicCache`, with no plans. That blank cache is never used."""
        self.layers = [CrossLayer(plan) for plan in plans]

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None, None]]:
        for layer in self.layers:
            keys, values = layer.engine.read() or (None, None)
            yield keys, values, None

    @property
    def nbytes(self) -> int:
        return sum(layer.engine.nbytes for layer in self.layers)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """The pass that brings the encoder's keys and values reads them exact."""
        if self.layers[layer_idx].is_initialized:
            raise KVPluginsError("This cache already holds an encoder's output. Call cache.reset() before another.")
        self.layers[layer_idx].engine_to_change().update(key_states, value_states)
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.layers[layer_idx].engine.seen if layer_idx < len(self.layers) else 0

    def reset(self) -> None:
        for layer in self.layers:
            layer.engine_to_change().reset()

    def batch_select_indices(self, indices: Tensor) -> None:
        for layer in self.layers:
            if layer.is_initialized:
                # Indexing turns a boolean mask and negative indices into plain ones.
                rows = torch.arange(layer.engine.rows)[torch.as_tensor(indices).cpu()]
                layer.engine_to_change().select(rows)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = max(layer.engine.rows for layer in self.layers)
        self.batch_select_indices(torch.arange(rows).repeat_interleave(repeats))

    def to(self, device: torch.device | str | int) -> None:
        for layer in self.layers:
            moved = {name: x.to(device) if x.ndim else x for name, x in layer.engine.state().items()}
            layer.engine_to_change().load_state(moved)
