"""Gives the layers that transformers derives from a config their parts and sizes."""

from typing import Any

import torch

import kvplugins

from ._config import change_layers, config_of, decoder_of, first_set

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
        if not architecture.layers:  # no layer count: only another adapter can describe this model
            return architecture
        decoder = decoder_of(config)
        dtype = first_set(decoder, "dtype") or first_set(config, "dtype")

        # In the decoder's copy of an encoder-decoder's config, this field is back at its default.
        query_heads = first_set(config, "decoder_attention_heads") or first_set(decoder, "decoder_attention_heads")

        def changes(layer: kvplugins.Layer) -> dict[str, Any]:
            return {
                "parts": _PARTS.get(layer.kind),
                "dtype": dtype if isinstance(dtype, torch.dtype) else torch.float32,
                **attention_sizes(config_of(decoder, layer), layer.window is not None, query_heads),
            }

        return change_layers(architecture, changes)


def attention_sizes(config: Any, sliding: bool, query_heads: int | None) -> dict[str, Any]:
    def size(*names: str) -> int:
        value = first_set(config, *(f"swa_{name}" for name in names if sliding), *names)
        return value if isinstance(value, int) else 0

    query_heads = query_heads or size("num_decoder_attention_heads", "num_attention_heads") or 1
    heads = size("num_key_value_heads", "num_kv_heads") or query_heads
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        heads = 1
    dim = size("head_dim", "attention_head_dim", "d_kv", "dim_head") or size("hidden_size") // query_heads
    if not sliding and size("global_head_dim"):  # Gemma 4, unless its config lists each layer's sizes
        dim = size("global_head_dim")
        if getattr(config, "attention_k_eq_v", False):
            heads = size("num_global_key_value_heads") or heads
    return {"heads": heads, "key_dim": dim, "value_dim": size("v_head_dim") or dim}
