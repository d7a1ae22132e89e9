"""Further things that code does with a stock cache: moving, converting, exporting, autocast and gradients."""

import copy
from dataclasses import dataclass

import pytest
import torch
import transformers
from torch.utils import _pytree as pytree

import kvplugins
from models import SMALL_KIVI, build, close, generate, layers_config, left_padded, noise, tiny, tokens
from test_attention import IMPLEMENTATIONS, loaded  # noqa: F401

STATIC = "static(max_length=32)"


def warm(name, spec, length=12):
    return tiny(name)(tokens(length), cache=kvplugins.make_cache(tiny(name), spec)).cache


@pytest.mark.parametrize(
    ("name", "spec"), [("gemma3_text", SMALL_KIVI), ("falcon_h1", "auto"), ("deepseek_v4", "auto")]
)
def test_to_moves_every_tensor(name, spec):
    cache = warm(name, spec)
    shapes = {name: x.shape for name, x in cache.state().items()}
    assert cache.to("meta") is cache and cache.get_seq_length() == 12
    assert {name: x.shape for name, x in cache.state().items()} == shapes
    assert all(x.is_meta for x in cache.state().values() if x.ndim)


@pytest.mark.parametrize("spec", ["auto", f"{SMALL_KIVI}+offloaded", STATIC])
def test_to_the_same_device_changes_no_result_and_a_dtype_is_refused(spec):
    cache, model = warm("gemma3_text", spec), tiny("gemma3_text")
    expected = model(tokens(2), cache=copy.deepcopy(cache)).logits
    for wrong in (torch.float16, "gpu", "cuda:99"):
        with pytest.raises(kvplugins.KVPluginsError, match="takes a device"):
            cache.to(wrong)
    assert model(tokens(2), cache=cache.to("cpu")).logits.equal(expected)


def test_an_encoder_decoders_cache_moves_whole():
    cache = generate(tiny("bart"), tokens(5), cache=kvplugins.make_cache(tiny("bart"))).cache.to("meta")
    assert all(x.is_meta for layer in cache for x in layer if x is not None)


@pytest.mark.parametrize("spec", ["auto", "full", "offloaded", STATIC])
def test_a_dynamic_cache_built_from_ours_keeps_the_window(spec):
    model, ids = tiny("gemma3_text"), tokens(20)
    converted = transformers.DynamicCache(warm("gemma3_text", spec, 5))
    close(model(ids[:, 5:], cache=converted).logits, model(ids, use_cache=False).logits[:, 5:])
    stock = model(ids, cache=transformers.DynamicCache(config=model.config)).cache
    assert [layer.keys.shape for layer in converted.layers] == [layer.keys.shape for layer in stock.layers]


@pytest.mark.parametrize("name", ["gemma3_text", "falcon_h1"])
def test_a_static_cache_is_a_pytree(name):
    cache, model = warm(name, STATIC), tiny(name)
    mapped = pytree.tree_map(torch.clone, cache)
    assert model(tokens(2), cache=mapped).logits.equal(model(tokens(2), cache=cache).logits)
    assert mapped.get_seq_length() == cache.get_seq_length() == 14


@pytest.mark.slow
def test_a_decode_step_on_a_static_cache_can_be_exported():
    model, ids = build("mistral", num_hidden_layers=2), tokens(14)
    cache = model(ids[:, :4], cache=kvplugins.make_cache(model, STATIC)).cache
    program = torch.export.export(model, (ids[:, :1],), {"cache": copy.deepcopy(cache)}).module()
    logits = torch.cat([program(token, cache=cache).logits for token in ids[:, 4:].split(1, 1)], 1)
    close(logits, model(ids, use_cache=False).logits[:, 4:])
    assert cache.get_seq_length() == 14


def test_any_other_cache_passes_through_a_pytree_but_refuses_to_be_opened():
    cache = warm("llama", "auto")
    assert pytree.tree_map_only(torch.Tensor, torch.clone, {"cache": cache})["cache"] is cache
    for use in (
        lambda: pytree.tree_map(lambda x: x.clone(), cache),
        lambda: torch.export.export(tiny("llama"), (tokens(1),), {"cache": cache}),
    ):
        with pytest.raises(kvplugins.KVPluginsError, match="no fixed list of tensors.*static"):
            use()


@pytest.mark.parametrize("spec", ["auto", SMALL_KIVI])
def test_fused_attention_under_autocast_has_the_dtype_of_torchs(spec, kernel_calls):
    cache = kvplugins.make_cache(layers_config("full"), spec)
    cache.update(noise(140), noise(140), 0)
    with torch.autocast("cpu", torch.bfloat16):
        keys, values = cache.update(noise(1), noise(1), 0)
        attend = torch.nn.functional.scaled_dot_product_attention
        close(attend(noise(1), keys, values), attend(noise(1), keys.clone(), values.clone()), 0.03)
    assert kernel_calls


def gradient(cache, name="llama", between=lambda cache: None):
    model, ids = build(name), tokens(33)
    with torch.enable_grad():
        model(ids[:, :30], cache=cache)
        between(cache)
        loss = model(ids[:, 30:], cache=cache).logits.square().sum()
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.v_proj.weight)[0]


def look_without_grad(cache):
    with torch.no_grad():
        cache.layers[0].keys.sum()


def detach(cache):
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.detach(), layer.values.detach()


def detach_in_place(cache):
    for layer in cache.layers:
        layer.keys.detach_(), layer.values.detach_()


def hook(cache):
    for layer in cache.layers:
        layer.values.register_hook(lambda gradient: 5 * gradient)


def scale(cache):
    cache.layers[0].values = cache.layers[0].values * 3


@pytest.mark.parametrize(
    "between",
    [
        lambda cache: None,
        lambda cache: cache.reorder_cache(torch.tensor([0])),
        torch.no_grad()(lambda cache: cache.reorder_cache(torch.tensor([0]))),
        look_without_grad,
        detach,
        scale,
    ],
)
@pytest.mark.parametrize("spec", ["auto", "offloaded", "static(max_length=40)"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_gradients_are_stocks_under_exact_policies(name, spec, between):
    config = tiny(name).config
    ours = gradient(kvplugins.make_cache(config, spec), name, between)
    stock = gradient(transformers.DynamicCache(config=config), name, between)
    assert (ours - stock).norm() < 1e-4 * stock.norm()


@pytest.mark.parametrize("spec", ["auto", "offloaded", "static(max_length=40)"])
@pytest.mark.parametrize("steered", [False, True])
def test_a_cache_that_was_filled_without_grad_can_be_trained(spec, steered):
    model, gradients = tiny("llama"), []
    for cache in (kvplugins.make_cache(model, spec), transformers.DynamicCache()):
        model(tokens(20), cache=cache)
        trained = torch.ones(16, requires_grad=True) if steered else cache.layers[1].values.requires_grad_()
        with torch.enable_grad():
            if steered:
                cache.layers[1].values[:, :, -3:] += trained
            gradients += torch.autograd.grad(model(tokens(3), cache=cache).logits.square().sum(), trained)
    close(*gradients, 1e-3)


@pytest.mark.parametrize(
    ("name", "spec", "between"),
    [("llama", spec, detach_in_place) for spec in ("auto", "offloaded", "static(max_length=40)")]
    + [(name, "auto", hook) for name in ("llama", "gemma3_text")],
)
def test_what_is_done_to_the_graph_in_place_counts(name, spec, between):
    test_gradients_are_stocks_under_exact_policies(name, spec, between)


def test_a_hook_on_a_copy_is_refused():
    with pytest.raises(kvplugins.KVPluginsError, match="register_hook would not reach"):
        gradient(kvplugins.make_cache(tiny("llama"), "offloaded"), between=hook)


def test_a_codec_says_that_it_stops_gradients():
    with pytest.warns(UserWarning, match="no gradient passes through a sealed block"):
        gradient(kvplugins.make_cache(tiny("llama"), SMALL_KIVI))


@dataclass(frozen=True)
class FirstAndLatest(kvplugins.Retention):
    budget: int = 40

    def score(self, view):
        return view.positions + 1e6 * (view.positions < 2)


BLOCKS = "firsts+kivi(bits=8, group_size=8, residual=8, exact_first=0)"


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize("attention", IMPLEMENTATIONS)
def test_a_score_keeps_real_tokens_that_share_a_block_with_padding(attention, kernels, install, loaded, monkeypatch):  # noqa: F811
    install(firsts=FirstAndLatest)
    monkeypatch.setenv("KVPLUGINS_KERNELS", kernels)
    model, (ids, mask) = loaded("llama", attention, num_hidden_layers=1), left_padded([90, 83])
    cache, positions = kvplugins.make_cache(model, BLOCKS), (mask.cumsum(1) - 1).clamp_min(0)
    for start, end in [(0, 30), *((at, at + 1) for at in range(30, 90))]:
        held = cache.state()["0.kv.positions"][1, 0].tolist() if start else []
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        logits = model(ids[:, start:end], cache=cache, **inputs).logits
    assert {7, 8} <= set(held) and len(held) <= 40
    real = [at for at in [*held, 89] if at >= 7]  # with one layer, these tokens alone decide
    expected = build("llama", num_hidden_layers=1)(
        ids[1:, real], attention_mask=mask[1:, real], position_ids=positions[1:, real]
    )
    close(logits[1, -1], expected.logits[0, -1], 0.05)


def test_that_is_refused_where_the_host_cannot_hide_the_padding(install):
    install(firsts=FirstAndLatest)
    ids, mask = left_padded([12, 5])
    with pytest.raises(kvplugins.KVPluginsError, match="rows keep some padding"):
        generate(tiny("deepseek_v3"), ids, BLOCKS, mask=mask)
