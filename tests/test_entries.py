"""Every way into generation runs a spec or refuses it."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import GenerationConfig
from transformers.integrations import executorch

import kvplugins
from kvplugins.hf import compat, patches
from models import build, close, generate, tiny, tokens

KIVI = "plugin:kivi"
WINDOW = "sliding(window=4)"
WHISPER = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 8}


def never_runs(model):
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    return model


def caches_of(module):
    """Grows by the cache of each forward."""
    seen = []
    module.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs.get("cache")), with_kwargs=True)
    return seen


def specs_of(caches):
    return {cache.plan.spec if hasattr(cache, "plan") else None for cache in caches}


def test_this_transformers_has_every_entry():
    for place in patches.ENTRIES:
        assert getattr(*compat.locate(place.module, place.name))._kvplugins


@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize(
    "enter",
    [
        lambda model, config: model.generate_batch([[4, 5]], config),
        lambda model, config: model.init_continuous_batching(generation_config=config),
        lambda model, config: model.continuous_batching_context_manager(config).__enter__(),
        lambda model, config: transformers.ContinuousBatchingManager(model, config, None),
    ],
)
def test_continuous_batching_refuses(enter, is_default):
    model, config = never_runs(build("llama")), GenerationConfig(max_new_tokens=2)
    (model.generation_config if is_default else config).cache_implementation = KIVI
    with pytest.raises(kvplugins.KVPluginsError, match="paged cache of its own"):
        enter(model, config)


def test_continuous_batching_refuses_keywords_that_it_would_drop():
    model = never_runs(build("llama"))
    with pytest.raises(kvplugins.KVPluginsError, match="plugin:kivi cannot apply"):
        model.generate_batch([[4, 5]], cache_implementation=KIVI)
    with pytest.raises(kvplugins.KVPluginsError, match="cannot be used"):
        model.generate(tokens(3), cache_implementation="paged", cache=kvplugins.make_cache(model))
    model.generation_config.cache_implementation = KIVI
    assert model.generate_batch([], GenerationConfig(cache_implementation="paged")) == {}


@pytest.mark.parametrize(
    "recipe",
    [
        executorch.convert_and_export_with_cache,
        executorch.export_with_dynamic_cache,
        executorch.TorchExportableModuleWithHybridCache,
        executorch.TorchExportableModuleForDecoderOnlyLM,
        executorch.Seq2SeqLMExportableModule,
    ],
)
def test_export_recipes_refuse(recipe):
    model = never_runs(build("llama"))
    model.generation_config.cache_implementation = KIVI
    with pytest.raises(kvplugins.KVPluginsError, match="builds a stock cache"):
        recipe(model)


def repository(path, body):
    (path / "custom_generate").mkdir()
    (path / "custom_generate" / "generate.py").write_text(f"def generate(model, inputs, **kwargs):\n    {body}\n")
    return {"custom_generate": str(path), "trust_remote_code": True}


@pytest.fixture
def local_modules(monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")


def test_a_custom_function_runs_the_spec_or_is_stopped():
    def keeps(model, ids, cache, **_):
        return model(ids, cache=cache).cache

    def drops(model, ids, **_):
        return model(ids)

    def never_caches(model, ids, **_):
        return model(ids, use_cache=False)

    model, options = build("llama"), {"cache_implementation": KIVI, "max_new_tokens": 2}
    assert model.generate(tokens(5), custom_generate=keeps, **options).get_seq_length() == 5
    with pytest.raises(kvplugins.KVPluginsError, match="custom generate function"):
        model.generate(tokens(5), custom_generate=never_caches, **options)
    never_runs(model.model)
    with pytest.raises(kvplugins.KVPluginsError, match="custom generate function"):
        model.generate(tokens(5), custom_generate=drops, **options)
    assert not model._forward_pre_hooks


def test_a_repositorys_function_that_calls_generate_runs_the_spec(tmp_path, local_modules):
    body = "return type(model).generate(model, inputs, max_new_tokens=2, return_dict_in_generate=True)"
    output = tiny("llama").generate(tokens(5), cache_implementation=KIVI, **repository(tmp_path, body))
    assert output.cache.plan.spec == "kivi"


def test_a_repositorys_own_loop_is_refused(tmp_path, local_modules):
    model, custom = build("llama"), repository(tmp_path, "return model(inputs).logits")
    close(model.generate(tokens(5), **custom), model(tokens(5)).logits)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    for each, options in ((model, custom), (loaded, {})):
        never_runs(each.model)
        with pytest.raises(kvplugins.KVPluginsError, match="custom generate function"):
            each.generate(inputs=tokens(5), cache_implementation=KIVI, **options)


@pytest.mark.parametrize("spec", [None, "full", "static"])
def test_a_draft_model_runs_its_own_spec_and_not_the_main_ones_options(spec):
    model, draft = build("llama"), build("llama", seed=1, num_hidden_layers=1)
    expected, seen = generate(model, tokens(5), new=30).sequences, caches_of(draft)
    model.generation_config.cache_config = {"kvplugins": "kivi", "bits": 8}
    draft.generation_config.update(cache_implementation=spec and f"plugin:{spec}", num_assistant_tokens=2)
    output = generate(model, tokens(5), new=30, assistant_model=draft)
    assert output.sequences.equal(expected)
    assert (output.cache.plan.spec, specs_of(seen)) == ("kivi(bits=8)", {spec})


def test_guidance_runs_the_policy_on_both_sequences():
    model, options = build("llama"), {"guidance_scale": 2.0, "negative_prompt_ids": tokens(15, seed=1)}
    expected, seen = generate(model, tokens(5), output_scores=True, **options).scores, caches_of(model)
    close(generate(model, tokens(5), "static", output_scores=True, **options).scores, expected)
    assert len(set(map(id, seen))) == 2 and specs_of(seen) == {"static"}


@pytest.mark.parametrize("where", ["keyword", "config", "default", "shipped"])
def test_whisper(where):
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**WHISPER)).eval()
    features = torch.randn(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    expected, seen, options = model.generate(features, max_new_tokens=4), caches_of(model), {}
    if where == "keyword":
        options["cache_implementation"] = "plugin:full"
    elif where == "shipped":
        model.generation_config.cache_config = {"kvplugins": "full"}
    else:
        config = model.generation_config
        if where == "config":
            config = options["generation_config"] = copy.deepcopy(config)
        config.cache_implementation = "plugin:full"
    assert model.generate(features, max_new_tokens=4, **options).equal(expected)
    assert specs_of(seen) == {"full"}


def test_a_default_reaches_the_language_model_of_blip_2():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Blip2Config(
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        qformer_config=sizes,
        text_config=sizes | {"model_type": "llama", "vocab_size": 64},
        num_query_tokens=2,
        image_token_index=9,
    )
    model = transformers.Blip2ForConditionalGeneration(config).eval()
    model.generation_config.update(cache_implementation=KIVI, cache_config={"bits": 2})
    seen = caches_of(model.language_model)
    model.generate(torch.randn(1, 3, 8, 8), max_new_tokens=2)
    assert specs_of(seen) == {"kivi(bits=2)"}


@pytest.mark.parametrize(
    "name",
    [
        "MusicgenForConditionalGeneration",
        "MusicgenMelodyForCausalLM",
        "DiffusionGemmaForBlockDiffusion",
        "SpeechT5ForTextToSpeech",
        "BarkFineModel",
        "ParakeetForCTC",
        "ParakeetForRNNT",
        "VibeVoiceForConditionalGeneration",
    ],
)
def test_models_that_never_prepare_the_usual_cache_refuse_at_once(name):
    """These have no weights, so anything but a refusal would fail in another way."""
    model = object.__new__(getattr(transformers, name))
    torch.nn.Module.__init__(model)
    with pytest.raises(kvplugins.KVPluginsError, match=f"{name} prepares a cache of its own"):
        model.generate(cache_implementation=KIVI)


def test_a_subclass_that_only_seems_to_pass_the_spec_on_is_caught():
    class Forgetful(transformers.LlamaForCausalLM):
        def generate(self, ids, **_):
            return super().generate(ids, max_new_tokens=1, cache_implementation="dynamic")

    model = Forgetful(tiny("llama").config)
    assert model.generate(tokens(5)).shape == (1, 6)
    with pytest.raises(kvplugins.KVPluginsError, match="Forgetful prepares a cache of its own"):
        model.generate(tokens(5), cache_implementation=KIVI)


def test_a_spec_in_the_models_config_is_a_default():
    model = build("llama")
    model.config.cache_implementation = KIVI
    assert generate(model, tokens(5)).cache.plan.spec == "kivi"


def test_another_spec_does_not_get_the_defaults_options():
    model = build("llama")
    model.generation_config.update(cache_implementation=KIVI, cache_config={"bits": 2})
    assert [generate(model, tokens(5), spec).cache.plan.spec for spec in ("full", "kivi")] == ["full", "kivi(bits=2)"]


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_options_beside_a_cache_are_refused(name):
    model = never_runs(build("llama"))
    given = {name: kvplugins.make_cache(model, "kivi")}
    for more in ({"cache_config": {"bits": 2}}, {"generation_config": GenerationConfig(cache_config={"bits": 2})}):
        with pytest.raises(kvplugins.KVPluginsError, match="already made"):
            generate(model, tokens(5), **given, **more)
    with pytest.raises(kvplugins.KVPluginsError, match="both a cache and"):
        generate(model, tokens(5), "kivi", **given)


@pytest.mark.parametrize("name", ["cache", "past_key_values", "cache_params"])
def test_a_warm_encoder_decoder_cache_under_any_name(name):
    model = tiny("bart")
    expected, given = generate(model, tokens(7), new=8), {name: kvplugins.make_cache(model)}
    first = generate(model, tokens(7), new=4, forced_eos_token_id=None, **given)
    second = generate(model, tokens(7), new=4, decoder_input_ids=first.sequences, **given)
    close(second.logits, expected.logits[:, 4:])


def test_masks_take_the_cache_under_its_old_name():
    model = tiny("llama")
    cache = kvplugins.make_cache(model, "sliding(window=4, sinks=1)")
    with pytest.raises(kvplugins.KVPluginsError, match="left padding"):
        transformers.masking_utils.create_causal_mask(
            model.config, torch.zeros(1, 3, 1), torch.tensor([[1, 0, 1]]), past_key_values=cache
        )


@pytest.mark.thorough
@pytest.mark.slow
def test_a_shipped_spec_runs_with_kvplugins_and_is_overlooked_without(tmp_path):
    model = build("llama")
    stock, windowed = (generate(model, tokens(9), spec).sequences for spec in (None, WINDOW))
    assert not stock.equal(windowed)
    model.generation_config.cache_config = {"kvplugins": "sliding", "window": 4}
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert generate(loaded, tokens(9)).sequences.equal(windowed)
    assert generate(loaded, tokens(9), cache_implementation="dynamic").sequences.equal(stock)
    script = f"""
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
output = model.generate(torch.tensor({tokens(9).tolist()}), max_new_tokens=6, eos_token_id=None)
assert output.tolist() == {stock.tolist()} and "kvplugins" not in sys.modules
import kvplugins
assert "peft" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
