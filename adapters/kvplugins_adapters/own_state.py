"""Models that take no ordinary cache. Their configs do not show it, so they are known by name.

A session can still reuse the state of those that have a `Carrier`, which turns it into named tensors and back.
"""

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
        shifted_inputs = [torch.zeros(shape, dtype=model.dtype, device=model.device) for _ in range(2)]
        numerator = torch.zeros(shape, dtype=torch.float32, device=model.device)
        denominator = torch.zeros_like(numerator)
        maximum = torch.full_like(numerator, -1e30)
        return [*shifted_inputs, numerator, denominator, maximum]


class Xlstm(kvplugins.Carrier):
    """Three tensors for each layer."""

    def unpack(self, state: Any) -> dict[str, Tensor]:
        return {f"{layer}.{index}": x for layer, group in state.rnn_state.items() for index, x in enumerate(group)}

    def pack(self, model: Any, rows: int, tensors: Mapping[str, Tensor]) -> Any:
        from transformers.models.xlstm.modeling_xlstm import xLSTMCache

        if not tensors:
            return xLSTMCache(model.config, rows, dtype=model.dtype, device=model.device)
        state = xLSTMCache(model.config, 0, dtype=model.dtype, device=model.device)  # no rows, so it allocates nothing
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


_CARRIERS: dict[str, kvplugins.Carrier] = {"rwkv": Rwkv(), "xlstm": Xlstm(), "minimax": MiniMax()}
_WITHOUT_A_CARRIER = {"reformer", "xlnet", "xlm", "flaubert", "openai-gpt"}


class OwnState(kvplugins.Adapter):
    """Leaves these models their own state, and tells sessions how to carry it where that can be done."""

    priority = -1

    def adapt(self, config: Any, architecture: kvplugins.Architecture) -> kvplugins.Architecture:
        decoder = decoder_of(config)
        model_type = decoder.model_type
        if model_type in _CARRIERS or model_type in _WITHOUT_A_CARRIER or _needs_own_layers(decoder, architecture):
            return kvplugins.Architecture(takes_cache=False, carrier=_CARRIERS.get(model_type))
        return architecture


def _needs_own_layers(decoder: Any, architecture: kvplugins.Architecture) -> bool:
    """Whether the model works only on cache layers of its own classes."""
    if getattr(decoder, "recurrent_kv_cache_mode", None) == "last_loop":  # Dory, in this mode
        return True
    return any(layer.kind == "reference_sliding_attention" for layer in architecture.layers)  # Unlimited-OCR
