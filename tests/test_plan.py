from dataclasses import replace

import kvplugins_banded
import pytest
import torch

import kvplugins
from kvplugins._plan import layer_bytes
from models import CONFIGS, config, layers_config, noise, tiny, tokens


def policies(*args, **options):
    return [layer.policy for layer in kvplugins.plan(*args, **options).layers]


def test_auto_gives_each_layer_what_it_needs():
    assert policies(layers_config("full", "sliding", "linear", "indexed", window=4)) == [
        *("full", "sliding", "linear", "full+indexed")
    ]


def test_a_policy_takes_what_it_can_serve_and_auto_the_rest():
    assert policies(layers_config("linear", "full", "sliding", window=4), "kivi", bits=2) == [
        *("linear", "kivi(bits=2)+full", "kivi(bits=2)+sliding")
    ]


def test_overrides_replace_the_whole_spec():
    found = policies(layers_config(*["full"] * 5), "kivi", bits=2, layers={0: "auto", "-2:": "kivi(bits=8)"})
    assert found == ["full", *["kivi(bits=2)+full"] * 2, *["kivi(bits=8)+full"] * 2]
    assert policies(layers_config("full", "full"), layers={"-1": "kivi"}) == ["full", "kivi+full"]


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("kivi", {"layers": {"0:2": "auto", "1": "auto"}}, "overlap at layer 1"),
        ("kivi", {"layers": {0: "auto", "0": "auto"}}, "overlap at layer 0"),
        ("kivi", {"layers": {"3": "auto"}}, "out of range"),
        ("kivi", {"layers": {"::0": "auto"}}, "out of range"),
        ("kivi", {"layers": {"first": "auto"}}, "neither an index nor a slice"),
        ("kivi", {"layers": ["auto"]}, "must map"),
        ("kivi", {"layers": {":": "auto"}}, "overrides all"),
        ("auto", {"layers": {"0": "linear"}}, "serves no layer"),
        ("kivi+offloaded", {"bits": 2}, "ambiguous"),
        ("kivi(bits=2)", {"bits": 2}, "Give it once"),
        ("static(max_length=9)", {"layers": {"1": "static(max_length=8)"}}, "share one attention mask"),
        ("static(max_length=9)", {"layers": {"1": "auto"}}, "fixed-shape"),
    ],
)
def test_plans_that_cannot_work_are_refused(spec, options, message):
    with pytest.raises(kvplugins.KVPluginsError, match=message):
        kvplugins.plan(layers_config("full", "full", "full"), spec, **options)


@pytest.mark.parametrize("name", ["bloom", "blt", "mpt", "t5", "deepseek_v32"])
def test_layers_that_address_tokens_by_place_cannot_evict(name):
    with pytest.raises(kvplugins.KVPluginsError, match="none can be evicted"):
        kvplugins.plan(config(name), "sliding(window=4)")


def test_nothing_is_ignored_in_silence():
    text = str(kvplugins.plan(layers_config("sliding", "full", "linear", window=8), "kivi+sliding(window=999)"))
    for note in (
        "keeps its own window of 8",
        "too short ever to be quantized",
        "forced window of 999",
        "does not apply",
        "lossy: quantized",
    ):
        assert note in text
    assert "no fused kernel" not in text
    for name in ("deepseek_v3", "bloom"):
        assert "no fused kernel" in str(kvplugins.plan(config(name), "kivi"))


@pytest.mark.parametrize("spec", ["auto", "kivi", "kivi(bits=2)+offloaded", "sliding(window=300, sinks=4)", "nf4"])
def test_estimates_are_what_a_prefill_allocates(spec):
    made, x = layers_config("full", "sliding", window=600), noise(2000)
    plan, cache = kvplugins.plan(made, spec), kvplugins.make_cache(made, spec)
    for index in range(2):
        cache.update(x, x, index)
    assert (plan.nbytes(2000), plan.disk_nbytes(2000)) == pytest.approx((cache.nbytes, cache.disk_nbytes), rel=0.03)


def test_no_architecture_has_a_layer_of_unknown_size():
    layers = [
        (name, layer) for name in CONFIGS for layer in kvplugins.plan(config(name)).layers if layer.parts or layer.codec
    ]
    assert [name for name, layer in layers if not layer_bytes(layer, 100)[0]] == []


@pytest.mark.parametrize(
    "name",
    [
        *("mamba", "mamba2", "falcon_h1", "qwen3_5_text", "lfm2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"),
        *("kimi_linear", "zaya", "qwen4_text", "inkling2_loop_text", "dory", "blt", "mimo_v2_flash"),
    ],
)
def test_estimates_cover_state_and_streams(name):
    cache = kvplugins.make_cache(tiny(name))
    tiny(name)(tokens(40), cache=cache, use_cache=True)
    assert kvplugins.plan(config(name)).nbytes(40) == pytest.approx(cache.nbytes, rel=0.03)


@pytest.mark.parametrize(("bits", "ratio"), [(4, 2.7), (2, 4.2)])
def test_kivi_is_small_with_its_spare_room(bits, ratio):
    cache, x = kvplugins.make_cache(layers_config("full"), "kivi", bits=bits), noise(100, dim=64).bfloat16()
    for _ in range(80):
        cache.update(x, x, 0)
    assert 2 * 80 * x.nbytes / cache.nbytes >= ratio


def test_an_unknown_layer_type_asks_for_an_adapter_and_takes_one(install):
    made = layers_config("full", "banded")
    made.band = 3
    with pytest.raises(kvplugins.KVPluginsError, match="'banded_attention'.*kvplugins.Adapter"):
        kvplugins.plan(made)
    install(kvplugins_banded)
    assert [layer.retention for layer in kvplugins.plan(made).layers] == [kvplugins.Window(), kvplugins.Window(3)]


def window_adapter(window):
    class Narrow(kvplugins.Adapter):
        def adapt(self, config, architecture):
            return replace(architecture, layers=tuple(replace(layer, window=window) for layer in architecture.layers))

    return {"narrow": Narrow}


def test_a_third_party_adapter_wins_and_two_are_an_error(install):
    install(package="one", adapters=window_adapter(3))
    assert {layer.layer.window for layer in kvplugins.plan(config("mistral")).layers} == {3}
    install(package="two", adapters=window_adapter(5))
    with pytest.raises(kvplugins.KVPluginsError, match="one and two"):
        kvplugins.plan(config("mistral"))


def test_only_models_and_configs_can_be_planned():
    with pytest.raises(kvplugins.KVPluginsError, match="model or config"):
        kvplugins.plan(torch.nn.Linear(1, 1))
