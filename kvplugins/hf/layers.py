"""What transformers itself says about a model's layers and their attention. The adapters start from this."""

import inspect
import sys
from functools import cache
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .._architecture import Architecture, Layer
from . import compat
from .dialects import dialect_of
from .eager import keeps_requests_to_itself


def first_description(config: Any, model: Any | None) -> Architecture:
    """Layers with their kinds, windows and attention, but no parts or sizes. `model` is None if it is not loaded."""
    decoder = config.get_text_config(decoder=True)
    types = compat.layer_types(decoder)
    compat.check_model(decoder, types)
    depth = getattr(decoder, "num_decoder_layers", None)
    if depth and (config.is_encoder_decoder or getattr(config, "is_decoder", False)):
        types = types[:1] * depth  # for T5's family and ProphetNet, transformers counts the encoder's layers
    attention = _attention(config, decoder, _decoder_class(config, decoder, model))
    layers = (
        Layer(index=index, count=len(types), kind=kind, parts=None, window=window, **attention)
        for index, (kind, window) in enumerate(types)
    )
    return Architecture(layers=tuple(layers))


def layer_devices(model: Any, count: int) -> dict[int, torch.device]:
    """Where each layer computes: where the weights of the module with its `layer_idx` lie."""
    default = next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))
    devices = dict.fromkeys(range(count), default)
    for module in model.modules():
        if isinstance(index := vars(module).get("layer_idx"), int):
            devices[index] = next((weight.device for weight in module.parameters() if not weight.is_meta), default)
    return devices


def position_limit(config: Any) -> int | None:
    """The length that the model was built for."""
    decoder = config.get_text_config(decoder=True)
    limit = getattr(decoder, "max_position_embeddings", None) or getattr(decoder, "max_target_positions", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def _decoder_class(config: Any, decoder: Any, model: Any | None) -> type | None:
    if model is not None:
        return type(model.get_decoder() if hasattr(model, "get_decoder") else model)
    for candidate in (decoder, config):
        for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING):
            if isinstance(found := mapping.get(type(candidate), None), type):
                return found
    return None


def _attention(config: Any, decoder: Any, model_class: type | None) -> dict[str, Any]:
    """The fields of `Layer` that say how the model attends, or will once it is loaded."""
    implementation = decoder._attn_implementation or config._attn_implementation
    if implementation is None:
        implementation = "sdpa" if getattr(model_class, "_supports_sdpa", True) else "eager"
    attention = _attention_class(model_class)
    if attention is None:
        return {"fusable": implementation == "sdpa"}

    eager = getattr(sys.modules[attention.__module__], "eager_attention_forward", None)
    function = ALL_ATTENTION_FUNCTIONS.get(implementation, eager)
    wants_weights = implementation == "eager" and (
        decoder.output_attentions or keeps_requests_to_itself(attention.forward)
    )
    # SDPA under any wrapper is still caught by the handles.
    is_served = implementation == "sdpa" or (dialect_of(function) is not None and not wants_weights)
    names = _names_in(eager) if implementation != "sdpa" else set()
    needs = []
    if "softcap" in names and getattr(decoder, "attn_logit_softcapping", None) is not None:
        needs.append("softcap")
    if "sinks" in names:
        needs.append("sink_logits")
    has_bias = "position_bias" in _names_in(eager)
    return {"fusable": is_served, "host_attends": True, "attention_needs": tuple(needs), "position_bias": has_bias}


@cache
def _attention_class(model_class: type | None) -> type[torch.nn.Module] | None:
    """A class in the model's own file that both updates a cache and calls the attention interface."""
    for base in model_class.__mro__ if model_class else ():
        source = sys.modules.get(base.__module__)
        for cls in list(vars(source).values()) if source else ():
            if isinstance(cls, type) and issubclass(cls, torch.nn.Module):
                names = {name for method in vars(cls).values() for name in _names_in(method)}
                if {"update", "get_interface"} <= names:
                    return cls
    return None


def _names_in(function: Any) -> set[str]:
    """The arguments, variables and attributes that a function mentions."""
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
    return {*code.co_names, *code.co_varnames} if code else set()
