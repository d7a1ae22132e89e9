"""Quirks of model families, recognized by the fields of their configs wherever those tell."""

from dataclasses import replace
from typing import Any

from kvplugins import Adapter, Architecture, Layer

from ._config import change_layers, config_of, decoder_of, first_set
from .generic import attention_sizes
from .state_sizes import index_bytes_per_token, state_bytes


class _Family(Adapter):
    priority = -1


class LatentAttention(_Family):
    """DeepSeek's attention caches a one-head latent as keys and a rotary part as values, and expands both."""

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        decoder = decoder_of(config)

        def changes(layer: Layer) -> dict[str, Any]:
            own = config_of(decoder, layer)
            prefixes = ("swa_", "") if layer.window else ("",)
            rank, rope = (
                first_set(own, *(p + name for p in prefixes)) for name in ("kv_lora_rank", "qk_rope_head_dim")
            )
            return {"heads": 1, "key_dim": rank, "value_dim": rope or 0, "fusable": False} if rank else {}

        return change_layers(architecture, changes)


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
            return change_layers(architecture, lambda layer: attention_sizes(decoder.encoder_config, False, None))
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
    """Indexers pick tokens by their place, and size their streams by the length of the mask."""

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
            scan = "resumes"
            if first_set(decoder, "mamba_dt_rank", "time_step_rank") and not first_set(decoder, "chunk_size"):
                scan = "restarts" if hasattr(decoder, "n_mamba_heads") else "stepwise"  # Zamba has a scan of its own
            return {"scan": scan, "state_bytes": state_bytes(decoder, layer)}

        return change_layers(architecture, changes)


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
_CANNOT_CONTINUE = {"blt", "cpmant", "git", "moshi", "prophetnet"}
_CANNOT_PREALLOCATE = {"blt", "cpmant", "fsmt", "gpt_neo", "led", "moshi", "paligemma", "prophetnet", "t5gemma2"}


class Positions(_Family):
    """How a model tells positions apart decides whether tokens can be evicted, and how long a prefix stays valid."""

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        decoder = decoder_of(config)
        biased = first_set(decoder, "relative_attention_num_buckets", "position_bias_num_buckets", "num_buckets")
        if biased or getattr(decoder, "alibi", False) or decoder.model_type in _CANNOT_EVICT:
            architecture = change_layers(architecture, lambda layer: {"can_evict": False})
        if {config.model_type, decoder.model_type} & _CANNOT_PREALLOCATE:
            architecture = change_layers(architecture, lambda layer: {"can_preallocate": False})
        both_ways = getattr(decoder, "use_bidirectional_attention", None) in (True, "all")
        if decoder.model_type in _CANNOT_CONTINUE or both_ways or getattr(decoder, "is_causal", True) is False:
            architecture = replace(architecture, session_obstacle="its results depend on how its input is split")
        if hasattr(decoder, "prompt_types"):  # CPM-Ant
            architecture = replace(architecture, prefix_tokens=decoder.prompt_length)
        ropes = getattr(decoder, "rope_parameters", None)
        for rope in (ropes, *ropes.values()) if isinstance(ropes, dict) else ():  # one, or one for each layer type
            kind = rope.get("rope_type") if isinstance(rope, dict) else None
            if kind == "longrope":
                architecture = replace(architecture, rope_switch=rope.get("original_max_position_embeddings"))
            elif kind == "dynamic":
                architecture = replace(architecture, rope_switch=decoder.max_position_embeddings, rope_drifts=True)
        return architecture
