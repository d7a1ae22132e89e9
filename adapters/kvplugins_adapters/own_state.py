"""Models that take no ordinary cache. Their configs do not show it, so they are known by name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import kvplugins

from ._config import decoder_of


class Rwkv(kvplugins.Carrier):
    """Five tensors: two shifted inputs, then the numerator, denominator and running maximum of the attention."""

    argument = "state"
    batches_single_tokens = False  # the model would mix the rows' shifted inputs

    def unpack(self, state: Any) -> dict[str, Tensor]:
        return {str(index): x for index, x in enumerate(state)}

    def pack(self, model: Any, rows: int, tensors: Mapping[str, Tensor]) -> Any:
        if tensors:
            return [tensors[str(index)] for index in range(5)]
        shape = (rows, model.config.hidden_size, model.config.num_hidden_layers)
        starts = [(0.0, model.dtype)] * 2 + [(0.0, torch.float32)] * 2 + [(-1e30, torch.float32)]
        return [torch.full(shape, value, dtype=dtype, device=model.device) for value, dtype in starts]


class Xlstm(kvplugins.Carrier):
    """Three tensors for each layer."""

    def unpack(self, state: Any) -> dict[str, Tensor]:
        return {f"{layer}.{index}": x for layer, group in state.rnn_state.items() for index, x in enumerate(group)}

    def pack(self, model: Any, rows: int, tensors: Mapping[str, Tensor]) -> Any:
        from transformers.models.xlstm.modeling_xlstm import xLSTMCache

        state = xLSTMCache(model.config, 0 if tensors else rows, dtype=model.dtype, device=model.device)
        if tensors:
            state.rnn_state = {layer: tuple(tensors[f"{layer}.{i}"] for i in range(3)) for layer in state.rnn_state}
        return state


class MiniMax(kvplugins.Carrier):
    """Keys and values on some layers, a linear-attention state on the others."""

    reads_mask = True

    def unpack(self, state: Any) -> dict[str, Tensor]:
        tensors = {f"linear.{index}": x for index, x in enumerate(state.linear_cache) if isinstance(x, Tensor)}
        for index, layer in enumerate(state.layers):
            if layer.is_initialized:
                tensors |= {f"keys.{index}": layer.keys, f"values.{index}": layer.values}
        return tensors

    def pack(self, model: Any, rows: int, tensors: Mapping[str, Tensor]) -> Any:
        from transformers.models.minimax.modeling_minimax import MiniMaxCache

        state = MiniMaxCache()
        for index in range(model.config.num_hidden_layers):
            if f"linear.{index}" in tensors:
                state.set_linear_cache(index, tensors[f"linear.{index}"])
            elif f"keys.{index}" in tensors:
                keys, values = tensors[f"keys.{index}"], tensors[f"values.{index}"]
                state.update(keys[:, :, :0], values[:, :, :0], index)  # makes the layer without copying the tokens
                state.layers[index].keys, state.layers[index].values = keys, values
        return state

    def token_axis(self, name: str) -> int | None:
        return None if name.startswith("linear") else 2


_CARRIERS: dict[str, kvplugins.Carrier | None] = {
    "rwkv": Rwkv(),
    "xlstm": Xlstm(),
    "minimax": MiniMax(),
    **dict.fromkeys(["reformer", "xlnet", "xlm", "flaubert", "openai-gpt"]),
}


class OwnState(kvplugins.Adapter):
    """Leaves these models their own state, and tells sessions how to carry it where that can be done."""

    priority = -1

    def adapt(self, config: Any, architecture: kvplugins.Architecture) -> kvplugins.Architecture:
        decoder = decoder_of(config)
        # Dory in this mode and Unlimited-OCR work only on cache layers of their own classes.
        needs_own_layers = getattr(decoder, "recurrent_kv_cache_mode", None) == "last_loop" or any(
            layer.kind == "reference_sliding_attention" for layer in architecture.layers
        )
        if needs_own_layers or decoder.model_type in _CARRIERS:
            return kvplugins.Architecture(takes_cache=False, carrier=_CARRIERS.get(decoder.model_type))
        return architecture
