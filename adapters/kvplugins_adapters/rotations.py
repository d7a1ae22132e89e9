"""How each layer turns its keys by position: its rotary embedding, as a `kvplugins.Rotation`.

No field of a config says how a model pairs its channels, and a wrong rotation raises no error. So the model types are
listed, each checked against its own keys by `tests/test_rotation.py`, and the rotation of any other stays unknown.

Left out on purpose: latent attention, whose rotary part is not in the cached keys; HunYuan and Dory, which weigh the
channels of keys or queries after turning them; and BLT, whose layers count both bytes and patches.
"""

import json
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvplugins import Adapter, Architecture, Layer, Rotation

from ._config import change_layers, decoder_of


class _Layout(NamedTuple):
    """What a model's code decides. The defaults are Llama's."""

    interleaved: bool = False
    """Whether neighbouring channels form a pair, rather than one from each half."""
    partial: bool = False
    """Whether it heeds `partial_rotary_factor`."""
    trailing: bool = False
    """Whether the last channels turn, rather than the first."""
    backwards: bool = False
    """Whether the angles are negative."""


_TYPES_BY_LAYOUT = {
    _Layout(): """
        afmoe apertus apertus1p5_text arcee aria_text bitnet dbrx doge dots1 emu3_text_model exaone exaone4 exaone_moe
        falcon falcon_h1 flex_olmo flint gemma gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text gpt_oss
        granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared hrm_text hy_v3 hyperclovax
        internlm3 iquestcoder jetmoe lfm2 lfm2_moe lfm3 llama mellum minicpm5_moe ministral ministral3 mistral mixtral
        mllama_text_model moshi olmo olmo2 olmo3 olmo_hybrid olmoe phimoe qwen2 qwen2_moe qwen3 qwen3_moe seed_oss
        smollm3 starcoder2 vaultgemma zamba2
    """,
    _Layout(partial=True): """
        bamba glm4_moe gpt_neox gpt_neox_japanese laguna mimo_v2_flash minimax_m2 nemotron persimmon phi phi3
        phi4_multimodal qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_exp_text qwen4_text recurrent_gemma sarvam_moe
        stablelm zaya
    """,
    _Layout(interleaved=True): "codegen cohere cohere2 ergo ernie4_5 ernie4_5_moe gptj helium llama4_text roformer",
    _Layout(interleaved=True, partial=True): "glm glm4",
    _Layout(interleaved=True, partial=True, trailing=True): "deepseek_v4",
    _Layout(backwards=True): "nanochat",
    # These turn nothing. They have absolute positions, a bias on the logits, or no positions at all.
    None: """
        bart bigbird_pegasus biogpt blenderbot blenderbot-small bloom camembert cpmant data2vec-text electra ernie git
        gpt2 gpt_bigcode inkling2_loop_text inkling2_text jamba mbart megatron-bert mpt mvp nemotron_h opt plbart
        prophetnet roberta roberta-prelayernorm roc_bert t5 trocr whisper xglm xlm-roberta xlm-roberta-xl xmod zamba
    """,
}
_LAYOUTS = {name: layout for layout, names in _TYPES_BY_LAYOUT.items() for name in names.split()}

# Under a wrapper that gives it images or sound, such a decoder has several positions for each token.
_MULTIMODAL_POSITIONS = {"qwen3_5_moe_text", "qwen3_5_text", "qwen4_exp_text", "qwen4_text"}
# The frequencies of `dynamic` and `longrope` change with the length of the sequence.
_FIXED_ROPE_TYPES = {"default", "linear", "llama3", "proportional", "yarn"}


class Rotations(Adapter):
    """Gives each layer with keys its rotation, if the model's type is known to have a fixed one."""

    priority = -1

    def adapt(self, config: Any, architecture: Architecture) -> Architecture:
        decoder = decoder_of(config)
        # Remote code may use the name of a type that transformers has too.
        is_stock = all(type(each).__module__.startswith("transformers.") for each in (config, decoder))
        if not is_stock or decoder.model_type not in _LAYOUTS:
            return architecture
        if decoder.model_type in _MULTIMODAL_POSITIONS and decoder is not config:
            return architecture
        reader = _Reader(decoder)

        def changes(layer: Layer) -> dict[str, Any]:
            has_keys = "kv" in (layer.parts or ())
            return {"rotation": reader.rotation(layer)} if has_keys else {}

        return change_layers(architecture, changes)


class _Reader:
    """Reads the rotations of one decoder's config."""

    def __init__(self, decoder: Any) -> None:
        self.decoder = decoder
        self.model_type: str = decoder.model_type
        self.ropes: dict[str, Any] = getattr(decoder, "rope_parameters", None) or {}
        """One set of parameters, or a set for each layer type."""
        self.known: dict[tuple[str, int, float | None], Rotation | None] = {}
        """By layer type, head size and the layer's own theta: most layers of a model share one."""

    def rotation(self, layer: Layer) -> Rotation | None:
        """None if it is unknown. `Rotation()` turns nothing."""
        layout = _LAYOUTS[self.model_type]
        if layout is None or not self._turns(layer):
            return Rotation()
        key = (layer.kind, layer.key_dim, self._own_theta(layer))
        if key not in self.known:
            self.known[key] = self._read(layout, *key)
        return self.known[key]

    def _turns(self, layer: Layer) -> bool:
        """False for the layers that a rotary model leaves without positions."""
        match self.model_type:
            case "afmoe" | "cohere2" | "flint":
                return layer.window is not None
            case "exaone4" | "exaone_moe":
                return layer.window is not None or self.decoder.sliding_window is None
            case "ergo":
                return self.ropes.get(layer.kind) is not None
            case "falcon":
                return not self.decoder.alibi
            case "granite_swa" | "granitemoe_swa":
                return bool(self._own_theta(layer))
            case "granitemoehybrid":
                return self.decoder.position_embedding_type == "rope"
            case "llama4_text" | "smollm3":
                return bool(self.decoder.no_rope_layers[layer.index])  # despite the name, 1 means that it turns
            case "mllama_text_model":
                return layer.index not in self.decoder.cross_attention_layers
            case "olmo_hybrid":
                return self.ropes.get("rope_theta") is not None
            case "zamba2":
                return self.decoder.use_mem_rope
        return True

    def _own_theta(self, layer: Layer) -> float | None:
        if self.model_type in ("granite_swa", "granitemoe_swa"):
            return self.decoder.layer_rope_theta[layer.index]
        return None

    def _read(self, layout: _Layout, kind: str, head_dim: int, theta: float | None) -> Rotation | None:
        if self.model_type == "roformer" and self.decoder.rotary_value:  # moving its keys would leave its values behind
            return None
        if self.model_type in ("codegen", "gptj", "roformer"):  # older than `rope_parameters`
            turning = getattr(self.decoder, "rotary_dim", None) or head_dim
            return Rotation(frequencies=_plain_frequencies(10_000.0, turning), interleaved=layout.interleaved)

        found = self._frequencies_and_scale(layout, kind, head_dim, theta)
        if found is None:
            return None
        frequencies, scale = found
        if self._normalizes_afterwards():
            scale = 1.0
        return Rotation(
            frequencies=tuple(-frequency for frequency in frequencies) if layout.backwards else frequencies,
            scale=scale,
            start=head_dim - 2 * len(frequencies) if layout.trailing else 0,
            interleaved=layout.interleaved,
        )

    def _frequencies_and_scale(
        self, layout: _Layout, kind: str, head_dim: int, theta: float | None
    ) -> tuple[tuple[float, ...], float] | None:
        """From `rope_parameters`. None if those are incomplete, or if the result depends on the sequence's length."""
        if self.model_type == "deepseek_v4":  # it names its sets of parameters otherwise than its layer types
            kind = "main" if kind == "sliding_attention" else "compress"
        ropes = self.ropes if theta is None else self.ropes | {"rope_theta": theta}
        layer_type = kind if kind in ropes else None  # None if one set serves all layers
        rope: Any = ropes[layer_type] if layer_type else ropes
        if not rope or rope.get("rope_type") not in _FIXED_ROPE_TYPES or not rope.get("rope_theta"):
            return None

        if rope["rope_type"] == "default":
            default_share = 0.334 if self.model_type == "mimo_v2_flash" else 1.0
            share = rope.get("partial_rotary_factor", default_share)
            turning = int(head_dim * share) if layout.partial else head_dim
            return _plain_frequencies(rope["rope_theta"], turning), 1.0
        if self.model_type == "phimoe":  # it picks a scale by the length of the sequence
            return None
        max_positions = getattr(self.decoder, "max_position_embeddings", None)
        try:  # as JSON, since `lru_cache` cannot take a dict
            return _scaled_frequencies(json.dumps(ropes), layer_type, head_dim, max_positions)
        except (KeyError, TypeError):  # incomplete parameters must not stop a policy that needs no rotation
            return None

    def _normalizes_afterwards(self) -> bool:
        """A norm without weights keeps the angles, and cancels the scale."""
        return self.model_type == "nanochat" or (self.model_type == "llama4_text" and self.decoder.use_qk_norm)


@lru_cache(maxsize=64)
def _plain_frequencies(theta: float, channels: int) -> tuple[float, ...]:
    """In float32, as models compute them: far into a sequence, the last bit shows in the angle."""
    exponents = torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels
    return tuple((theta**exponents).reciprocal().tolist())


@lru_cache(maxsize=64)
def _scaled_frequencies(
    ropes_json: str, layer_type: str | None, head_dim: int, max_positions: int | None
) -> tuple[tuple[float, ...], float]:
    """Frequencies and scale, from a config made for the purpose, since transformers writes to the one that it reads."""
    ropes = json.loads(ropes_json)
    config = PreTrainedConfig()
    config.rope_parameters = ropes
    config.layer_types = [layer_type] if layer_type else None
    config.hidden_size = config.head_dim = head_dim
    config.num_attention_heads = 1
    config.max_position_embeddings = max_positions
    rope = ropes[layer_type] if layer_type else ropes
    compute = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
    with torch.device("cpu"):
        frequencies, scale = compute(config, layer_type=layer_type)
    return tuple(frequencies.tolist()), float(scale)
