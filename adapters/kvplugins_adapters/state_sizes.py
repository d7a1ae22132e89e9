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
    if not (indexer := first_set(config, "index_head_dim")):
        return None
    if rate := (first_set(config, "compress_rates") or {}).get(layer.kind):
        return (layer.key_dim + indexer * (layer.kind == "compressed_sparse_attention")) * layer.dtype.itemsize / rate
    return indexer * layer.dtype.itemsize / (first_set(config, "index_group_size") or 1)
