"""The fast path is taken where it should be, and changes nothing else."""

import copy

import pytest
import torch
from transformers.integrations.sdpa_attention import repeat_kv

import kvplugins
from kvplugins._storage import coding
from kvplugins_policies.kernels import cpu
from models import SMALL_KIVI, build, close, generate, layers_config, left_padded, noise, tiny, tokens


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spec", ["auto", "kivi(residual=8)", "kivi(bits=2, residual=8)+sliding(window=64, sinks=4)"])
def test_each_decode_step_is_one_kernel_call_per_layer_and_decodes_nothing(
    spec, dtype, padded, kernel_calls, monkeypatch
):
    model, (ids, mask) = build("llama").to(dtype), left_padded([140, 100 if padded else 140])
    decoded, decode = [], coding.decode
    monkeypatch.setattr(coding, "decode", lambda *args: decoded.append(args) or decode(*args))
    generate(model, ids, spec, 4, mask)
    assert len(kernel_calls) == 3 * model.config.num_hidden_layers
    assert not decoded


@pytest.mark.parametrize("spec", ["auto", "kivi(residual=8)", "sliding(window=20, sinks=2)"])
@pytest.mark.parametrize(("queries", "fused"), [(1, True), (8, True), (20, True), (65, False)])
def test_the_kernel_gives_the_logits_of_the_torch_path(spec, queries, fused, kernel_calls, monkeypatch):
    model, (ids, mask) = tiny("llama"), left_padded([140 + queries, 90])
    cache = kvplugins.make_cache(model, spec)
    model(ids[:, :140], attention_mask=mask[:, :140], cache=cache)
    found = model(ids[:, 140:], attention_mask=mask, cache=copy.deepcopy(cache)).logits
    monkeypatch.setenv("KVPLUGINS_KERNELS", "off")
    close(found, model(ids[:, 140:], attention_mask=mask, cache=cache).logits)
    assert len(kernel_calls) == fused * model.config.num_hidden_layers


@pytest.mark.parametrize(("sets", "queries", "fused"), [(2, 8, True), (1, 1, True), (1, 8, False)])
def test_torch_takes_the_shapes_on_which_it_is_faster(sets, queries, fused, kernel_calls, monkeypatch):
    if len(available := cpu.instruction_sets()) < sets:
        pytest.skip("needs AVX2")
    monkeypatch.setattr(cpu, "instruction_sets", lambda: available[:sets])
    cache = kvplugins.make_cache(tiny("llama"))
    for length in (140, queries):
        tiny("llama")(tokens(length), cache=cache)
    assert bool(kernel_calls) == fused


def test_layers_that_share_a_cache_use_the_kernel_too(kernel_calls):
    model = tiny("gemma4_text")
    generate(model, tokens(20), SMALL_KIVI, new=2)
    assert len(kernel_calls) == model.config.num_hidden_layers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_with_the_switch_off_auto_is_stock_bit_for_bit(name, dtype, kernel_calls, monkeypatch):
    monkeypatch.setenv("KVPLUGINS_KERNELS", "off")
    model = build(name).to(dtype)
    for options in ({}, {"prefill_chunk_size": 130}):
        ours, stock = (generate(model, tokens(150), spec, **options).logits for spec in ("auto", None))
        assert ours.equal(stock)
    assert not kernel_calls and "KVPLUGINS_KERNELS is off" in str(kvplugins.plan(model))


def test_without_the_c_kernel_torch_serves_and_plan_says_so(monkeypatch):
    model = tiny("llama")
    expected = generate(model, tokens(20), SMALL_KIVI, new=2).logits
    monkeypatch.setattr(cpu, "library", lambda: None)
    close(generate(model, tokens(20), SMALL_KIVI, new=2).logits, expected, 0.05)
    assert "the C kernel was not built" in str(kvplugins.plan(model, "kivi"))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1,
        lambda x: torch.cat([x, x], 2),
        lambda x: x.transpose(2, 3) @ x,
        lambda x: x[:, :, 3:].half(),
        lambda x: x[torch.tensor([0])],
        lambda x: x.to(torch.float16),
        lambda x: repeat_kv(x, 3) * 1,
        lambda x: x[:, :, None, :, :].expand(1, 2, 3, 21, 16).sum(2),
        lambda x: x[:, :, None, :, :].expand(1, 2, 3, 21, 16).reshape(1, 3, 42, 16),
        lambda x: torch.tensor([x.tolist(), copy.deepcopy(x).tolist(), x.numpy().tolist()]),
        lambda x: torch.nn.functional.scaled_dot_product_attention(noise(21), x, x, is_causal=True),
    ],
)
def test_any_other_use_of_a_lazy_tensor_sees_plain_numbers(use):
    cache = kvplugins.make_cache(layers_config("full"), SMALL_KIVI)
    cache.update(noise(20), noise(20), 0)
    keys, _ = cache.update(noise(1), noise(1), 0)
    assert type(keys) is not torch.Tensor
    found = use(keys)
    assert type(found) is torch.Tensor and found.equal(use(keys.clone()))
