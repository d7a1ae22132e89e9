"""Estimates, from a config alone, of what recurrent state and index streams take. None where the fields do not tell."""

from typing import Any

from kvplugins import Layer

from ._config import first_set

_FLOAT32 = 4  # recurrent states are computed in it


def state_bytes(config: Any, layer: Layer) -> int | None:
    size, hidden = layer.dtype.itemsize, config.hidden_size
    if width := first_set(config, "conv_L_cache"):  # short convolutions
        return hidden * width * size
    if value_heads := first_set(config, "linear_num_value_heads"):  # gated delta nets
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * key_dim + value_heads * value_dim
        return channels * config.linear_conv_kernel_dim * size + value_heads * key_dim * value_dim * _FLOAT32
    if heads := first_set(config, "linear_num_heads"):  # Kimi's delta attention
        channels = heads * config.linear_head_dim
        return 3 * channels * config.linear_conv_kernel_dim * size + channels * config.linear_head_dim * _FLOAT32
    if width := first_set(config, "sconv_kernel_size"):  # Inkling convolves keys, values and both residual branches
        return (layer.heads * (layer.key_dim + layer.value_dim) + 2 * hidden) * width * _FLOAT32
    if hasattr(config, "cca_time0"):  # Zaya convolves queries and keys, and delays half the values
        channels = (config.num_attention_heads + layer.heads) * layer.key_dim
        return (channels * (config.cca_time0 + config.cca_time1 - 2) + layer.heads * layer.value_dim // 2) * size
    states = first_set(config, "mamba_d_state", "ssm_state_size", "state_size")
    width = first_set(config, "mamba_d_conv", "conv_kernel")
    if not (states and width):
        return None
    heads, head_dim = first_set(config, "mamba_num_heads"), first_set(config, "mamba_head_dim")
    inner = first_set(config, "mamba_d_ssm") or (heads and head_dim and heads * head_dim)
    inner = inner or int(hidden * (first_set(config, "mamba_expand", "expand") or 2))
    groups = first_set(config, "mamba_n_groups", "mamba_ngroups", "n_groups") or 0  # Mamba-2 convolves B and C too
    return (inner + 2 * groups * states) * width * size + inner * states * _FLOAT32


def index_bytes_per_token(config: Any, layer: Layer) -> float | None:
    if not (indexer := first_set(config, "index_head_dim", "indexer_head_dim")):
        return None
    if (types := first_set(config, "indexer_types")) and types[layer.index] == "shared":  # an earlier layer's choice
        return 0
    if rate := (first_set(config, "compress_rates") or {}).get(layer.kind):
        return (layer.key_dim + indexer * (layer.kind == "compressed_sparse_attention")) * layer.dtype.itemsize / rate
    return indexer * layer.dtype.itemsize / (first_set(config, "index_group_size", "indexer_compress_ratio") or 1)
