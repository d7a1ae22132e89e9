"""The rotation of each layer, against the keys that the model itself hands to its cache."""

import copy
import math
from dataclasses import replace

import pytest
import torch
import transformers

import kvplugins
import models
from kvplugins import Rotation
from kvplugins_adapters.rotations import _LAYOUTS
from models import CONFIGS, close, tiny, tokens

LATENT = """
    axk1 axk2 deepseek_v3 deepseek_v32 dots3_note_text glm4_moe_lite glm_moe_dsa hy_v4 kimi_linear minicpm3 sarvam_mla
    youtu
"""
WEIGHTED_AFTERWARDS = ["dory", "hunyuan_v1_dense", "hunyuan_v1_moe"]
UNKNOWN = {*LATENT.split(), *WEIGHTED_AFTERWARDS, "blt"}
WITHOUT_LAYERS_OF_KEYS = {"falcon_mamba", "mamba", "mamba2", "minimax", "openai-gpt", "reformer", "rwkv"}
WITHOUT_LAYERS_OF_KEYS |= {"xlm", "xlnet", "xlstm"}
# Types without a tiny config. They get Llama's sizes, and these fields.
OTHERS = {
    "cohere2": {},
    "exaone_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
    "gemma": {},
    "granite": {},
    "granitemoehybrid": {"layer_types": ["full_attention"] * 4, "position_embedding_type": "rope"},
    "opt": {"ffn_dim": 64},
    "phi": {},
    "phi3": {},
}

LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
HALF = {"partial_rotary_factor": 0.5}
# Too few for DeepSeek-V4 to compress, and past position 0, at which RecurrentGemma resets its state.
IDS = tokens(3)
POSITIONS = torch.arange(1, 4)


def build(name, **changes):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    if name not in OTHERS:
        return models.build(name, **copy.deepcopy(changes)) if changes else tiny(name)
    config = transformers.AutoConfig.for_model(name, **CONFIGS["llama"]["kwargs"] | OTHERS[name] | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def rotations(model):
    layers = kvplugins.plan(model).architecture.layers
    return {layer.index: layer.rotation for layer in layers if "kv" in layer.parts}


def cached_keys(model, ids=IDS, **inputs):
    """What each layer passes to `update`. Norms start with equal weights, which would hide one after the rotation."""
    if model.config.model_type == "recurrent_gemma":  # it would carry its state from one call to the next
        model = copy.deepcopy(model)
    keys, cache = {}, transformers.DynamicCache(config=model.config)
    update = cache.update

    def record(key, value, index, *args, **kwargs):
        keys[index] = key.clone()
        return update(key, value, index, *args, **kwargs)

    cache.update = record
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
        cache = transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
    vectors = {name: weight for name, weight in model.named_parameters() if weight.ndim == 1}
    uneven = {name: weight + torch.linspace(-0.3, 0.3, len(weight)).to(weight) for name, weight in vectors.items()}
    torch.func.functional_call(model, uneven, kwargs={"input_ids": ids, "cache": cache, "use_cache": True, **inputs})
    return keys


def agree(found, expected, tolerance=1e-3):
    return (found - expected).abs().max() <= tolerance * expected.abs().max()


def follows_positions(model, found, distance=100, tolerance=1e-3):
    """Moving all tokens alike changes no attention in a rotary model, so every layer turns the same keys further."""
    early = cached_keys(model, position_ids=POSITIONS[None])
    late = cached_keys(model, position_ids=POSITIONS[None] + distance)
    return all(
        agree(rotation.shift(early[index], torch.tensor(distance)), late[index], tolerance)
        and agree(rotation.undo(early[index], POSITIONS), rotation.undo(late[index], POSITIONS + distance), tolerance)
        for index, rotation in found.items()
    )


def caches_keys_as_made(model, indices, **inputs):
    """Whether each number in these layers' keys came straight from a projection or a norm, which get no positions."""
    made = []

    def note(module, args, output):
        if isinstance(output, torch.Tensor) and len(args) == 1 and not module._modules:
            made.append(output.flatten().clone())

    with torch.nn.modules.module.register_module_forward_hook(note):
        keys = cached_keys(model, **inputs)
    numbers = set(torch.cat(made).tolist())
    return all(numbers.issuperset(keys[index].flatten().tolist()) for index in indices)


def follows_repeats(model, found):
    """For a model that takes no positions: one token, repeated, has one key before the rotation."""
    keys = cached_keys(model, torch.full((1, 40), 7))
    undone = [rotation.undo(keys[index], torch.arange(40)) for index, rotation in found.items()]
    return all(agree(key, key[..., :1, :]) for key in undone)


def is_right(model, found):
    if all(rotation == Rotation() for rotation in found.values()):
        return caches_keys_as_made(model, found)
    if model.config.model_type == "roformer":
        return follows_repeats(model, found)
    cross = getattr(model.config, "cross_attention_layers", ())  # they are skipped without an image
    return follows_positions(model, {index: rotation for index, rotation in found.items() if index not in cross})


def turns_the_projection(model, found, source="k_proj"):
    """Whether `apply` leads from the output of each layer's `source` to its cached keys. This sees the scale too."""
    made, sources = [], [module for name, module in model.named_modules() if name.endswith(source)]
    hooks = [module.register_forward_hook(lambda module, args, output: made.append(output)) for module in sources]
    keys = cached_keys(model, position_ids=POSITIONS[None] + 100)
    for hook in hooks:
        hook.remove()
    plain = [output.view(1, len(POSITIONS), -1, keys[0].shape[-1]).transpose(1, 2) for output in made]
    return all(agree(rotation.apply(plain[index], POSITIONS + 100), keys[index]) for index, rotation in found.items())


QUARTER = (math.pi / 2,)


@pytest.mark.parametrize(
    ("rotation", "at_one", "at_two"),
    [
        (Rotation(), [1, 2, 3, 4], [1, 2, 3, 4]),
        (Rotation(frequencies=(math.pi / 2, math.pi)), [-3, -2, 1, -4], [-1, 2, -3, 4]),
        (Rotation(frequencies=(math.pi / 2, math.pi), interleaved=True), [-2, 1, -3, -4], [-1, -2, 3, 4]),
        (Rotation(frequencies=QUARTER), [-2, 1, 3, 4], [-1, -2, 3, 4]),
        (Rotation(frequencies=QUARTER, start=2), [1, 2, -4, 3], [1, 2, -3, -4]),
        (Rotation(frequencies=QUARTER, scale=10), [-20, 10, 3, 4], [-10, -20, 3, 4]),
        (Rotation(frequencies=(-math.pi / 2,)), [2, -1, 3, 4], [-1, -2, 3, 4]),
    ],
)
def test_apply_undo_and_shift(rotation, at_one, at_two):
    plain, turned = torch.tensor([[1.0, 2, 3, 4]] * 2), torch.tensor([at_one, at_two]).float()
    close(rotation.apply(plain, torch.tensor([1, 2])), turned)
    close(rotation.undo(turned, torch.tensor([1, 2])), plain)
    close(rotation.shift(turned, torch.tensor([1, -1])), turned.flip(0))
    assert rotation.apply(plain.bfloat16(), torch.tensor(1)).dtype == torch.bfloat16


@pytest.mark.parametrize("name", [*CONFIGS, *OTHERS])
def test_the_rotation_is_that_of_the_cached_keys(name):
    model = build(name)
    if name in WITHOUT_LAYERS_OF_KEYS:
        assert not rotations(model)
        return
    found = rotations(model)
    assert (None in found.values()) == (name in UNKNOWN)
    if name in UNKNOWN:
        assert set(found.values()) == {None}
        return
    assert found
    assert is_right(model, found)
    for index, from_config in rotations(model.config).items():
        assert from_config.frequencies == pytest.approx(found[index].frequencies, rel=1e-6)


def test_every_listed_type_is_checked():
    inner = {"emu3_text_model", "mllama_text_model", "persimmon"}  # the decoders of emu3, mllama and fuyu
    assert set(_LAYOUTS) <= {*CONFIGS, *OTHERS, *inner}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_parameters": LINEAR}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"rope_parameters": YARN}),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5, "truncate": False}}),
        ("llama", {"rope_parameters": PLAIN | HALF}),  # Llama ignores the factor
        ("glm", {"rope_parameters": YARN | HALF}),
        ("stablelm", {"rope_parameters": LINEAR | HALF}),
        ("gpt_oss", {}),
        ("llama4_text", {"rope_parameters": YARN, "use_qk_norm": False}),
        ("granite_swa", {"rope_parameters": YARN, "layer_rope_theta": [100.0, 0, 9000.0, 100.0]}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0]}),
    ],
)
def test_frequencies_and_scale_lead_from_the_projection_to_the_key(name, changes):
    model = build(name, **changes)
    assert turns_the_projection(model, rotations(model))
    assert turns_the_projection(model, rotations(model.config))


def test_each_layer_type_has_its_own_parameters():
    ropes = {"sliding_attention": PLAIN, "full_attention": YARN}
    model = build("olmo3", rope_parameters=ropes, layer_types=["sliding_attention", "full_attention"] * 2)
    found = rotations(model.config)
    assert [rotation.scale > 1 for rotation in found.values()] == [False, True, False, True]
    assert turns_the_projection(model, found, "k_norm")


def test_a_norm_without_weights_cancels_the_scale():
    plain, scaled = build("nanochat"), build("nanochat", rope_parameters=YARN)
    close(cached_keys(scaled)[0][..., 0, :], cached_keys(plain)[0][..., 0, :])
    assert rotations(scaled)[0].scale == 1


@pytest.mark.parametrize(
    ("name", "changes", "turning"),
    [
        ("falcon", {"alibi": True}, False),
        ("granitemoehybrid", {"position_embedding_type": "nope"}, False),
        ("olmo_hybrid", {"rope_parameters": {"rope_type": "default", "rope_theta": None}}, False),
        ("zamba2", {"use_mem_rope": True}, True),
        ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 4}, True),
    ],
)
def test_a_field_of_the_config_switches_the_rotation(name, changes, turning):
    model = build(name, **changes)
    found = rotations(model)
    assert {bool(rotation.frequencies) for rotation in found.values()} == {turning}
    assert is_right(model, found)


def test_the_keys_of_an_image_are_not_turned():
    model = tiny("mllama")
    cross = [index for index in rotations(model) if index in model.config.cross_attention_layers]
    assert {rotations(model)[index] for index in cross} == {Rotation()}
    assert caches_keys_as_made(model, cross, cross_attention_states=torch.randn(1, 6, model.config.hidden_size))


def test_the_checks_catch_a_wrong_rotation():
    model = tiny("gpt_oss")
    right = rotations(model)[0]
    backwards = tuple(-frequency for frequency in right.frequencies)
    for wrong in ({"interleaved": True}, {"frequencies": backwards}, {"frequencies": right.frequencies[:-1]}):
        assert not is_right(model, {0: replace(right, **wrong)})
    assert not is_right(model, {0: Rotation()})
    assert not turns_the_projection(model, {0: replace(right, scale=1.0)})
    assert not is_right(tiny("roformer"), {0: replace(rotations(tiny("roformer"))[0], interleaved=False)})


@pytest.mark.parametrize("name", WEIGHTED_AFTERWARDS)
def test_weights_after_the_rotation_spoil_it(name):
    model = build(name)
    buffers = [buffer for key, buffer in model.named_buffers() if key.endswith("inv_freq")]
    for buffer in buffers:
        assert not is_right(model, {3: Rotation(frequencies=tuple(buffer.tolist()))})


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.config("llama", rope_parameters=LINEAR | {"rope_type": "dynamic"}),
        lambda: models.long_rope_model(),
        lambda: models.config("phimoe", rope_parameters=YARN | {"short_mscale": 1.1, "long_mscale": 1.2}),
        lambda: models.config("roformer", rotary_value=True),
        lambda: transformers.Qwen3_5Config(),
        lambda: transformers.Qwen2VLConfig(),
        lambda: type("RemoteConfig", (transformers.LlamaConfig,), {"__module__": "transformers_modules.some"})(),
        lambda: transformers.LlamaConfig(model_type="llama9"),
    ],
    ids=["dynamic", "longrope", "two scales", "turned values", "mrope", "unlisted mrope", "remote code", "future"],
)
def test_unknown_rather_than_guessed(make):
    assert set(rotations(make()).values()) == {None}


def test_a_wrapper_has_the_rotation_of_its_decoder():
    text = models.config("llama")
    assert rotations(transformers.LlavaConfig(text_config=text)) == rotations(text)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "nanochat"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_model_turns_by_its_rounded_frequencies(name, dtype):
    model = copy.deepcopy(tiny(name))
    exact = rotations(model)
    rounded = rotations(model.to(dtype))
    assert rotations(model.float()) == rounded
    assert follows_positions(model, rounded, distance=1000)
    assert not follows_positions(model, exact, distance=1000)


def test_a_cast_does_not_reach_frequencies_that_are_computed_at_each_call():
    model = copy.deepcopy(tiny("phimoe")).bfloat16().float()
    assert follows_positions(model, rotations(model), distance=1000)


def test_remote_code_with_a_stock_config_is_unknown():
    remote = type("Remote", (transformers.LlamaForCausalLM,), {"__module__": "transformers_modules.some"})
    model = copy.copy(tiny("llama"))
    model.__class__ = remote
    assert set(rotations(model).values()) == {None}


def test_loading_in_half_precision_keeps_the_frequencies(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder(), dtype=torch.bfloat16)
    assert rotations(model) == rotations(tiny("llama"))


def test_a_model_without_weights_has_the_rotation_of_its_config():
    with torch.device("meta"):
        model = build("llama", rope_parameters=YARN | {"rope_theta": 777.0})
        assert rotations(model) == rotations(model.config)
    assert rotations(model)[0].scale > 1


@pytest.mark.parametrize("edited", [LINEAR, {"rope_type": "yarn", "rope_theta": 500.0}])
def test_a_config_edited_after_loading_makes_the_rotation_unknown(edited):
    model = copy.deepcopy(tiny("llama"))
    model.config.rope_parameters = dict(edited)
    assert set(rotations(model).values()) == {None}
    assert model.config.rope_parameters == edited


def test_a_third_party_has_the_last_word(install):
    theirs = Rotation(frequencies=(0.5, 0.25))

    class Theirs(kvplugins.Adapter):
        def adapt(self, config, architecture):
            return replace(architecture, layers=tuple(replace(layer, rotation=theirs) for layer in architecture.layers))

    install(adapters={"theirs": Theirs})
    assert set(rotations(tiny("llama")).values()) == {theirs}
