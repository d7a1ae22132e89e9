"""Describes any config by the layer types that transformers itself derives from it."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING
from transformers.cache_utils import get_layer_types_and_kwargs

import kvplugins

from ._config import decoder_of, first_set

_PARTS: dict[str, Any] = {
    "full_attention": ("kv",),
    "sliding_attention": ("kv",),
    "chunked_attention": ("kv",),
    "indexed_attention": ("kv", "index"),
    "compressed_sparse_attention": ("kv", "index"),
    "heavily_compressed_attention": ("kv", "index"),
    "linear_attention": ("state",),
    "conv": ("state",),
    "hybrid": ("kv", "state"),
    "hybrid_sliding": ("kv", "state"),
    "dummy": (),  # no attention at all, or the keys and values of an earlier layer, as in Gemma
}


class Generic(kvplugins.Adapter):
    """Runs first. It leaves layer types that it does not know without parts, for a later adapter to fill in."""

    priority = -2

    def adapt(self, config: Any, architecture: kvplugins.Architecture) -> kvplugins.Architecture:
        decoder = decoder_of(config)
        try:
            kinds, options = get_layer_types_and_kwargs(decoder)
        except AttributeError:  # no layer count: only another adapter can describe this model
            return architecture
        dtype = first_set(decoder, "dtype") or first_set(config, "dtype")
        fusable = _uses_sdpa(config, decoder)
        layers = tuple(
            kvplugins.Layer(
                index=index,
                count=len(kinds),
                kind=kind,
                parts=_PARTS.get(kind),
                window=option.get("sliding_window"),
                dtype=dtype if isinstance(dtype, torch.dtype) else torch.float32,
                fusable=fusable,
                **_sizes(layer_config, option.get("sliding_window") is not None),
            )
            for index, (kind, option, layer_config) in enumerate(zip(kinds, options, decoder.per_layer_config))
        )
        return kvplugins.Architecture(layers=layers)


def _sizes(config: Any, sliding: bool) -> dict[str, Any]:
    def size(*names: str) -> int:
        value = first_set(config, *(f"swa_{name}" for name in names if sliding), *names)
        return value if isinstance(value, int) else 0

    query_heads = size("decoder_attention_heads", "num_attention_heads", "num_decoder_attention_heads") or 1
    heads = size("num_key_value_heads", "num_kv_heads") or query_heads
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        heads = 1
    dim = size("head_dim", "attention_head_dim", "d_kv", "dim_head") or size("hidden_size") // query_heads
    return {"heads": heads, "key_dim": dim, "value_dim": size("v_head_dim") or dim}


def _uses_sdpa(config: Any, decoder: Any) -> bool:
    """Whether the model runs SDPA, or will once it is loaded."""
    if implementation := first_set(decoder, "_attn_implementation") or first_set(config, "_attn_implementation"):
        return implementation == "sdpa"
    classes = (mapping.get(type(config), None) for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING))
    return getattr(next(filter(None, classes), None), "_supports_sdpa", True)
