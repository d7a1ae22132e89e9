"""Quirks of model families, recognized by the fields of their configs wherever those tell.

Each adapter here handles one quirk, and leaves all other models alone. `kvplugins.Layer` explains the fields they set.
"""

from dataclasses import replace
from typing import Any

from kvplugins import Adapter, Architecture, Layer

from ._config import change_layers, config_of, decoder_of, first_set
from .generic import attention_sizes
from .state_sizes import index_bytes_per_token, state_bytes


class _Family(Adapter):
    """It runs after the generic adapter, and before those of third parties."""

    priority = -1


class LatentAttention(_Family):
    """DeepSeek's attention caches a one-head latent as keys and a rotary part as values, and expands both."""

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        decoder = decoder_of(config)

        def changes(layer: Layer) -> dict[str, Any]:
            own = config_of(decoder, layer)
            rank = _size(own, layer, "kv_lora_rank")
            if not rank:
                return {}
            rotary_dim = _size(own, layer, "qk_rope_head_dim") or 0
            return {"heads": 1, "key_dim": rank, "value_dim": rotary_dim, "fusable": False}

        return change_layers(architecture, changes)


def _size(config: Any, layer: Layer, name: str) -> int | None:
    """A sliding layer may have a size of its own."""
    return first_set(config, f"swa_{name}", name) if layer.window else first_set(config, name)


class ReworkedCache(_Family):
    """JetMoE repeats the cached heads for its experts, and Doge computes a mask from the cached values."""

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        decoder = decoder_of(config)
        if decoder.model_type == "jetmoe" or hasattr(decoder, "keep_window_size"):
            return change_layers(architecture, lambda layer: {"fusable": False})
        return architecture


class HiddenSizes(_Family):
    """Only the modeling code says that MiMo doubles its sliding heads, and that BLT caches its local encoder."""

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        decoder = decoder_of(config)
        if decoder.model_type == "mimo_v2_flash":
            return change_layers(architecture, lambda layer: {"heads": 2 * layer.heads} if layer.window else {})
        if decoder.model_type == "blt":
            return change_layers(
                architecture, lambda layer: attention_sizes(decoder.encoder_config, sliding=False, query_heads=None)
            )
        return architecture


class Loops(_Family):
    """Dory and Inkling 2 Loop run some layers several times, and keep a cache for each pass."""

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        decoder = decoder_of(config)
        if passes := first_set(decoder, "loop_num_passes"):
            looped = range(decoder.loop_layer_index_start, decoder.loop_layer_index_end)
        elif passes := first_set(decoder, "n_recurrent_loops"):
            looped = range(decoder.n_input_layers, decoder.n_input_layers + decoder.n_recurrent_layers)
        else:
            return architecture
        return change_layers(architecture, lambda layer: {"passes": passes} if layer.index in looped else {})


class SparseAttention(_Family):
    """An indexer picks tokens by position, so none may be evicted. It sizes its streams by the mask, so they grow."""

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        # DeepSeek-V4 joins compressed entries to a window's keys, and uses its keys as values on every layer.
        if any(layer.window and "index" in (layer.parts or ()) for layer in architecture.layers):
            architecture = change_layers(architecture, lambda layer: {"fusable": False})

        def changes(layer: Layer) -> dict[str, Any]:
            if "index" not in (layer.parts or ()):
                return {}
            size = index_bytes_per_token(decoder_of(config), layer)
            return {"can_evict": False, "can_preallocate": False, "index_bytes_per_token": size}

        return change_layers(architecture, changes)


class Recurrent(_Family):
    """The size of recurrent state, and Mamba-1's trouble with continuing from it."""

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        decoder = decoder_of(config)
        if hasattr(decoder, "lru_width"):  # RecurrentGemma
            architecture = replace(architecture, session_obstacle="it keeps its recurrent state on its modules")
            return change_layers(architecture, lambda layer: {"parts": ()} if layer.parts == ("state",) else {})

        def changes(layer: Layer) -> dict[str, Any]:
            if "state" not in (layer.parts or ()):
                return {}
            return {"scan": _scan(decoder), "state_bytes": state_bytes(decoder, layer)}

        return change_layers(architecture, changes)


def _scan(decoder: Any) -> str:
    """How the model continues from its recurrent state, as `Layer.scan`."""
    is_mamba_1 = first_set(decoder, "mamba_dt_rank", "time_step_rank") and not first_set(decoder, "chunk_size")
    if not is_mamba_1:
        return "resumes"
    if hasattr(decoder, "n_mamba_heads"):  # Zamba has a scan of its own
        return "restarts"
    return "stepwise"


class EncoderDecoder(_Family):
    """Policies apply to the decoder's own tokens."""

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        if not config.is_encoder_decoder:
            return architecture
        is_padded_audio = hasattr(config, "num_mel_bins")  # Whisper always hears 30 seconds
        fixed = first_set(config, "max_source_positions") if is_padded_audio else None
        return replace(architecture, encoder_decoder=True, encoder_tokens=fixed)


class CrossAttention(_Family):
    """Some multimodal decoders (Mllama) cache an image in layers of their own."""

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        cross = getattr(decoder_of(config), "cross_attention_layers", None)
        if not isinstance(cross, list | tuple):
            return architecture

        def changes(layer: Layer) -> dict[str, Any]:
            is_cross = layer.index in cross
            return {"cross_attention": is_cross, "can_preallocate": False, "fusable": layer.fusable and not is_cross}

        return change_layers(architecture, changes)


# These size a bias or a mask from the whole sequence, in their own code, which no field of their configs shows.
# BLT also gives the mask of the cached layers to others, which keep everything.
_CANNOT_EVICT = {"bloom", "blt", "mpt"}
# These compute other results when their input comes in several passes.
_CANNOT_CONTINUE = {"blt", "cpmant", "git", "moshi", "prophetnet"}
# These cannot mask the unused end of a fixed-shape buffer.
_CANNOT_PREALLOCATE = {"blt", "cpmant", "fsmt", "gpt_neo", "led", "moshi", "paligemma", "prophetnet", "t5gemma2"}


class Positions(_Family):
    """How a model tells positions apart decides whether tokens can be evicted, and how long a prefix stays valid."""

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        decoder = decoder_of(config)
        if _sizes_by_the_sequence(decoder):
            architecture = change_layers(architecture, lambda layer: {"can_evict": False})
        if config.model_type in _CANNOT_PREALLOCATE or decoder.model_type in _CANNOT_PREALLOCATE:
            architecture = change_layers(architecture, lambda layer: {"can_preallocate": False})
        if decoder.model_type in _CANNOT_CONTINUE or _attends_both_ways(decoder):
            architecture = replace(architecture, session_obstacle="its results depend on how its input is split")
        if hasattr(decoder, "prompt_types"):  # CPM-Ant
            architecture = replace(architecture, prefix_tokens=decoder.prompt_length)
        for rope in _rope_parameters(decoder):
            if rope.get("rope_type") == "longrope":
                architecture = replace(architecture, rope_switch=rope.get("original_max_position_embeddings"))
            elif rope.get("rope_type") == "dynamic":
                architecture = replace(architecture, rope_switch=decoder.max_position_embeddings, rope_drifts=True)
        return architecture


def _sizes_by_the_sequence(decoder: Any) -> bool:
    """Whether the model makes a bias or a mask for all the tokens that it has seen, whichever of them are held."""
    buckets = first_set(decoder, "relative_attention_num_buckets", "position_bias_num_buckets", "num_buckets")
    has_bias = bool(buckets or getattr(decoder, "alibi", False))
    return has_bias or decoder.model_type in _CANNOT_EVICT


def _attends_both_ways(decoder: Any) -> bool:
    if getattr(decoder, "use_bidirectional_attention", None) in (True, "all"):
        return True
    return getattr(decoder, "is_causal", True) is False


def _rope_parameters(decoder: Any) -> list[dict[str, Any]]:
    """A config has one set of them, or a dict with a set for each layer type."""
    ropes = getattr(decoder, "rope_parameters", None)
    if not isinstance(ropes, dict):
        return []
    by_layer_type = [rope for rope in ropes.values() if isinstance(rope, dict)]
    return [ropes, *by_layer_type]
