"""Estimates, from a config alone, of what recurrent state and index streams take. None where the fields do not tell."""

from typing import Any

from kvplugins import Layer

from ._config import first_set

_FLOAT32 = 4  # recurrent states are computed in it


def state_bytes(config: Any, layer: Layer) -> int | None:
    """For one row of one layer: the latest inputs of its convolution, and its recurrent state if it has one."""
    itemsize = layer.dtype.itemsize
    hidden = config.hidden_size
    if width := first_set(config, "conv_L_cache"):  # short convolutions
        return hidden * width * itemsize
    if value_heads := first_set(config, "linear_num_value_heads"):  # gated delta nets
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * key_dim + value_heads * value_dim
        convolution = channels * config.linear_conv_kernel_dim * itemsize
        return convolution + value_heads * key_dim * value_dim * _FLOAT32
    if heads := first_set(config, "linear_num_heads"):  # Kimi's delta attention
        channels = heads * config.linear_head_dim
        convolution = 3 * channels * config.linear_conv_kernel_dim * itemsize
        return convolution + channels * config.linear_head_dim * _FLOAT32
    if width := first_set(config, "sconv_kernel_size"):  # Inkling convolves keys, values and both residual branches
        channels = layer.heads * (layer.key_dim + layer.value_dim) + 2 * hidden
        return channels * width * _FLOAT32
    if hasattr(config, "cca_time0"):  # Zaya convolves queries and keys, and delays half the values
        channels = (config.num_attention_heads + layer.heads) * layer.key_dim
        width = config.cca_time0 + config.cca_time1 - 2
        delayed = layer.heads * layer.value_dim // 2
        return (channels * width + delayed) * itemsize
    return _mamba_bytes(config, itemsize)


def _mamba_bytes(config: Any, itemsize: int) -> int | None:
    states = first_set(config, "mamba_d_state", "ssm_state_size", "state_size")
    width = first_set(config, "mamba_d_conv", "conv_kernel")
    if not (states and width):
        return None
    channels = _mamba_channels(config)
    groups = first_set(config, "mamba_n_groups", "mamba_ngroups", "n_groups") or 0  # Mamba-2 convolves B and C too
    convolution = (channels + 2 * groups * states) * width * itemsize
    return convolution + channels * states * _FLOAT32


def _mamba_channels(config: Any) -> int:
    if channels := first_set(config, "mamba_d_ssm"):
        return channels
    heads, head_dim = first_set(config, "mamba_num_heads"), first_set(config, "mamba_head_dim")
    if heads and head_dim:
        return heads * head_dim
    expansion = first_set(config, "mamba_expand", "expand") or 2
    return int(config.hidden_size * expansion)


def index_bytes_per_token(config: Any, layer: Layer) -> float | None:
    """For one row of one layer. Where one entry stands for several tokens, each token has its share of it."""
    index_dim = first_set(config, "index_head_dim", "indexer_head_dim")
    if not index_dim:
        return None
    types = first_set(config, "indexer_types")
    if types and types[layer.index] == "shared":  # it uses an earlier layer's choice
        return 0
    rates = first_set(config, "compress_rates") or {}
    if tokens_per_entry := rates.get(layer.kind):  # DeepSeek-V4's compressed keys, with an index if they are sparse
        entry_dim = layer.key_dim
        if layer.kind == "compressed_sparse_attention":
            entry_dim += index_dim
    else:
        tokens_per_entry = first_set(config, "index_group_size", "indexer_compress_ratio") or 1
        entry_dim = index_dim
    return entry_dim * layer.dtype.itemsize / tokens_per_entry
