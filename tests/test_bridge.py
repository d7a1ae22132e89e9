"""How specs reach generate, and what stays as it was."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import kvplugins
from kvplugins.hf import patches
from models import CACHE, SMALL_KIVI, assert_same_state, build, close, generate, left_padded, tiny, tokens


def test_cache_config_holds_options_and_overrides():
    options = {"bits": 2, "layers": {"0": "auto", "-1:": "kivi(bits=8)"}}
    cache = generate(tiny("llama"), tokens(5), "kivi", cache_config=options).cache
    policies = [layer.policy for layer in cache.plan.layers]
    assert (policies[0], policies[1], policies[-1]) == ("full", "kivi(bits=2)+full", "kivi(bits=8)+full")
    assert options == {"bits": 2, "layers": {"0": "auto", "-1:": "kivi(bits=8)"}}


def test_a_saved_generation_config_brings_its_spec_back(tmp_path):
    model = build("llama")
    model.generation_config.update(cache_implementation="plugin:kivi", cache_config={"bits": 2, "layers": {0: "auto"}})
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    first = generate(loaded, tokens(5))
    assert (first.cache.plan.spec, first.cache.plan.overrides) == ("kivi(bits=2)", {"0": "auto"})
    assert generate(loaded, first.sequences, cache=first.cache).cache is first.cache
    assert type(generate(loaded, tokens(5), cache_implementation=None).cache) is transformers.DynamicCache
    assert kvplugins.Session(loaded).generate(tokens(5), max_new_tokens=2).shape == (1, 7)
    assert loaded.generation_config.cache_implementation == "plugin:kivi"


def test_a_generation_config_argument():
    config = transformers.GenerationConfig(
        cache_implementation="plugin:full", max_new_tokens=2, return_dict_in_generate=True
    )
    assert tiny("llama").generate(tokens(5), config)[CACHE].plan.spec == "full"


def test_pipeline(folder, kernel_calls):
    pipe = transformers.pipeline("text-generation", folder())
    options = {"max_new_tokens": 4, "do_sample": False}
    assert pipe("Some words", cache_implementation="plugin:auto", **options) == pipe("Some words", **options)
    assert not kernel_calls
    pipe("Some words", cache_implementation=f"plugin:{SMALL_KIVI}", **options)
    assert kernel_calls


def test_other_calls_are_as_without_us():
    model = tiny("llama")
    assert type(generate(model, tokens(5)).cache) is transformers.DynamicCache
    assert type(generate(model, tokens(5), cache_implementation="static").cache) is transformers.StaticCache
    with pytest.raises(ValueError, match="Invalid `cache_implementation`"):
        generate(model, tokens(5), cache_implementation="kivi")


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("kivy", {}),
        ("kivi(", {}),
        ("kivi", {"cache_config": {"nbits": 2}}),
        ("kivi", {"cache_config": "bits=2"}),
        ("kivi", {"use_cache": False}),
        ("kivi", {"cache": transformers.DynamicCache()}),
        ("static(max_length=6)", {}),
        ("sliding(window=2, sinks=1)", {"mask": torch.tensor([[1, 1, 0, 1, 1]])}),
    ],
)
def test_mistakes_raise_before_any_forward_pass(spec, options):
    model = build("llama")
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(kvplugins.KVPluginsError):
        generate(model, tokens(5), spec, **options)


def test_a_failed_call_leaves_no_padding_behind():
    model, (ids, mask) = build("llama"), left_padded([12, 5])
    used, new = (kvplugins.make_cache(model, "sliding(window=4, sinks=2)") for _ in range(2))
    with model.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        generate(model, ids, mask=mask, cache=used)
    for cache in (used, new):
        model(ids, cache=cache)
    assert_same_state(used, new.state())


def test_a_model_that_prepares_its_own_cache_does_not_ignore_a_spec():
    model = build("llama")
    model._prepare_cache_for_generation = lambda *args, **kwargs: None
    with pytest.raises(kvplugins.KVPluginsError, match="prepares a cache of its own"):
        generate(model, tokens(5), "kivi")


def test_a_missing_place_names_the_supported_versions(monkeypatch):
    monkeypatch.delattr(transformers.GenerationMixin, "_prepare_cache_for_generation")
    with pytest.raises(kvplugins.KVPluginsError, match="transformers >= 5.5"):
        patches.install()


def test_installing_again_wraps_nothing_twice():
    before = transformers.GenerationMixin.generate
    patches.install()
    assert transformers.GenerationMixin.generate is before


def test_two_threads_with_different_policies_get_what_each_gets_alone():
    model, specs = tiny("gemma3_text"), ["auto", "kivi(bits=2, residual=2, group_size=2)"] * 2

    def run(spec):
        return generate(model, tokens(140), spec, new=20).logits

    alone = list(map(run, specs))
    with ThreadPoolExecutor(2) as pool:
        close(list(pool.map(run, specs)), alone, 1e-5)
    assert not alone[0].equal(alone[1])
