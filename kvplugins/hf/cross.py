"""An encoder-decoder's cross-attention under a codec. Each layer is written once, and then read at every step."""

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
        self._values: Tensor | None = None
        """Those that belong with the keys that were read last."""

    @property
    def is_initialized(self) -> bool:
        return self.engine.seen > 0

    @property
    def keys(self) -> Tensor | None:
        keys, self._values = self._read()
        return keys

    @property
    def values(self) -> Tensor | None:
        values, self._values = self._values, None  # kept, they would keep alive whatever they had to decode
        return self._read()[1] if values is None else values

    def changing(self) -> Engine:
        self._values = None
        return self.engine

    def _read(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        tokens = self.engine.read() if torch.compiler.is_compiling() else self.engine.handles()
        return tokens or (None, None)


class CrossCache(DynamicCache):
    """It derives from `DynamicCache` only because `EncoderDecoderCache` checks for that."""

    layer_class_to_replicate = None
    offloading = False

    def __init__(self, plans: Sequence[LayerPlan] = (), **stock_options: Any) -> None:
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
        self.layers[layer_idx].changing().update(key_states, value_states)
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.layers[layer_idx].engine.seen if layer_idx < len(self.layers) else 0

    def reset(self) -> None:
        for layer in self.layers:
            layer.changing().reset()

    def batch_select_indices(self, indices: Tensor) -> None:
        for layer in self.layers:
            if layer.is_initialized:
                layer.changing().select(torch.arange(layer.engine.rows)[torch.as_tensor(indices).cpu()])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = max(layer.engine.rows for layer in self.layers)
        self.batch_select_indices(torch.arange(rows).repeat_interleave(repeats))

    def to(self, device: torch.device | str | int) -> None:
        for layer in self.layers:
            state = layer.engine.state()
            layer.changing().load_state({name: x.to(device) if x.ndim else x for name, x in state.items()})
