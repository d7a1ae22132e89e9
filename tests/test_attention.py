"""The host's attention: each implementation that it stands in for, and the masks that it makes."""

import copy
from contextlib import contextmanager

import kvplugins_keynorm
import kvplugins_pages
import pytest
import torch
import transformers
from torch.nn.attention import flex_attention as flex
from transformers import masking_utils
from transformers.integrations import flash_attention, flex_attention
from transformers.models.llama import modeling_llama

import kvplugins
from models import build, close, config, generate, left_padded, tiny, tokens

UNEVEN = {"0": "sliding(window=8)", "1": "sliding(window=14)"}
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def plain_flash(query, key, value, real, *, softmax_scale, sliding_window, softcap, s_aux, **_):
    """Flash attention as documented, a row and a query at a time. Tensors are `[batch, tokens, heads, dim]`."""
    output = torch.zeros(*query.shape[:3], value.shape[3])
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    if real is not None and not key[:, real.shape[1] :].any():  # it drops the unused end of a fixed-shape buffer
        key, value = key[:, : real.shape[1]], value[:, : real.shape[1]]
    assert real is None or real.shape == key.shape[:2]
    for row in range(len(query)):
        for at in range(query.shape[1]):
            end = key.shape[1] - query.shape[1] + at + 1
            seen = [column for column in range(end) if real is None or real[row, column]][-(sliding_window or end) :]
            scores = torch.einsum("hd,thd->ht", query[row, at], key[row, seen]) * softmax_scale
            scores = softcap * torch.tanh(scores / softcap) if softcap else scores
            scores = scores if s_aux is None else torch.cat([scores, s_aux[:, None]], 1)
            output[row, at] = torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(seen)], value[row, seen])
    return output


@pytest.fixture
def loaded(monkeypatch):
    """Builds a model with any attention. Flash needs a GPU and flex a compiler, so plain code stands in for those."""
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", plain_flash)
    monkeypatch.setattr(masking_utils, "create_block_mask", lambda _compile, **rest: flex.create_block_mask(**rest))

    def uncompiled_flex(query, key, value, score_mod, block_mask, scale, **_):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = score_mod(query @ key.mT * scale, None, None, None, None)
        assert block_mask.shape[-2:] == scores.shape[-2:]
        visible = flex.create_mask(block_mask.mask_mod, *scores.shape, device="cpu")
        return scores.masked_fill(~visible, -torch.inf).softmax(3).nan_to_num() @ value

    monkeypatch.setattr(flex_attention, "compile_friendly_flex_attention", uncompiled_flex)

    def load(name, attention, **changes):
        model = build(name, "eager", **changes)
        model.config._attn_implementation = attention
        return model

    return load


IMPLEMENTATIONS = ["eager", "sdpa", "flash_attention_2", "flex_attention"]
CASES = [("llama", attention) for attention in IMPLEMENTATIONS]
CASES += [("gemma2", attention) for attention in IMPLEMENTATIONS if attention != "sdpa"]
CASES += [("gpt_oss", "eager"), ("gpt_oss", "flash_attention_2"), ("inkling2_text", "eager"), ("granite_swa", "eager")]
CASES += [("gpt2", "eager")]
CHANGES = {"gemma2": {"attn_logit_softcapping": 0.5, "sliding_window": 135}, "gpt_oss": {"sliding_window": 135}}


@pytest.mark.parametrize("spec", ["auto", "full", "kivi(residual=8, group_size=8)"])
@pytest.mark.parametrize(("name", "attention"), CASES)
def test_the_kernel_gives_what_the_models_own_eager_attention_does(
    name, attention, spec, loaded, kernel_calls, monkeypatch
):
    model, (ids, mask) = loaded(name, "eager", **CHANGES.get(name, {})), left_padded([144, 100])
    positions = (mask.cumsum(1) - 1).clamp_min(0)

    def feed(cache, start, end):
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        return model(ids[:, start:end], cache=cache, **inputs).logits

    cache = kvplugins.make_cache(model, spec)
    feed(cache, 0, 140)
    twin = copy.deepcopy(cache)
    with monkeypatch.context() as patch:
        patch.setenv("KVPLUGINS_KERNELS", "off")
        expected = [feed(twin, 140, 141), feed(twin, 141, 144)]
    assert not kernel_calls
    model.config._attn_implementation = attention
    assert "no fused kernel" not in str(kvplugins.plan(model, spec))
    close([feed(cache, 140, 141), feed(cache, 141, 144)], expected, 3e-4)
    is_long = [spec == "full" or (layer.layer.window or 200) > 128 for layer in cache.plan.layers]
    assert len(kernel_calls) == 2 * sum(is_long)


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize("spec", ["h2o(keep=0.95, per_head='adaptive')", "tova(budget=20)", "quest(budget=20)"])
@pytest.mark.parametrize("attention", ["flash_attention_2", "flex_attention"])
def test_scores_and_selections_give_the_same_under_any_attention(attention, spec, kernels, loaded, monkeypatch):
    monkeypatch.setenv("KVPLUGINS_KERNELS", kernels)
    ids, mask = left_padded([150, 17])
    expected = generate(tiny("llama"), ids, spec, 4, mask, prefill_chunk_size=90)
    close(generate(loaded("llama", attention), ids, spec, 4, mask, prefill_chunk_size=90).logits, expected.logits, 3e-4)


def test_a_model_that_does_not_pass_output_attentions_on_still_gets_them():
    model = tiny("falcon", "eager")
    ours, stock = (generate(model, tokens(140), spec, 2, output_attentions=True) for spec in ("auto", None))
    close(ours.attentions, stock.attentions)


def test_attention_weights_come_from_the_models_own_function(kernel_calls):
    model = build("llama", "eager")
    ours, stock = (generate(model, tokens(140), spec, 2, output_attentions=True) for spec in ("auto", None))
    close(ours.attentions, stock.attentions)
    assert len(ours.attentions[1]) == len(model.model.layers)

    model.config.output_attentions = True
    assert "no fused kernel" in str(kvplugins.plan(model))
    assert model(tokens(1), cache=ours.cache).attentions[0].shape[-1] == 142
    assert not kernel_calls

    model.config.output_attentions, hooked = False, []
    model.model.layers[0].self_attn.register_forward_hook(lambda module, args, output: hooked.append(output[1]))
    model(tokens(1), cache=ours.cache)
    assert hooked[0].shape[-1] == 143 and len(kernel_calls) == len(model.model.layers) - 1


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_dropout_is_the_models_own(attention, kernel_calls):
    model = build("llama", attention, attention_dropout=0.5).train()
    close(generate(model, tokens(140), "auto", 3).logits, generate(model, tokens(140), None, 3).logits)
    assert not kernel_calls


@pytest.mark.parametrize("disguised", [False, True])
def test_an_eager_function_that_computes_something_else_runs_itself(disguised, monkeypatch, kernel_calls):
    stock = modeling_llama.eager_attention_forward

    def eager_attention_forward(module, query, *args, stock=stock, **kwargs):
        return stock(module, 2 * query, *args, **kwargs)

    if disguised:  # as if a later release had changed the model's own file
        monkeypatch.setitem(globals(), "__name__", modeling_llama.__name__)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager_attention_forward)
    model = tiny("llama", "eager")
    close(generate(model, tokens(140), "auto", 3).logits, generate(model, tokens(140), None, 3).logits)
    assert not kernel_calls
    assert disguised or "no fused kernel" in str(kvplugins.plan(model))


def test_an_argument_that_we_do_not_know_leaves_attention_to_the_model(kernel_calls):
    model = tiny("llama", "eager")
    cache = generate(model, tokens(140), "auto", 1).cache
    model(tokens(1), cache=cache, temperature_of_attention=2.0)
    assert not kernel_calls
    model(tokens(1), cache=cache)
    assert kernel_calls


def test_learned_sinks_get_their_gradient():
    model, ids = build("gpt_oss"), tokens(141)
    sinks = model.requires_grad_(False).model.layers[-1].self_attn.sinks.requires_grad_()
    gradients = []
    for cache in (kvplugins.make_cache(model), transformers.DynamicCache(config=model.config)):
        model(ids[:, :140], cache=cache)
        with torch.enable_grad():
            gradients += torch.autograd.grad(model(ids[:, 140:], cache=cache).logits.sum(), sinks)
    close(*gradients)


# Layers that hold different numbers of tokens


@contextmanager
def masked_by_hand(model, windows, starts, sinks=0):
    """Makes an uncached forward of one row see what these windows would let it, fed in passes that start so."""

    def mask_for(window):
        def hook(module, args, kwargs):
            length = kwargs["hidden_states"].shape[1]
            visible = torch.zeros(length, length, dtype=torch.bool)
            for at in range(length):
                start = max(start for start in starts if start <= at)
                visible[at, max(start - window + 1, 0) : at + 1] = visible[at, : min(sinks, at + 1)] = True
            return args, kwargs | {"attention_mask": torch.where(visible, 0, -torch.inf)[None, None]}

        return hook

    layers = model.model.layers
    hooks = [layers[i].self_attn.register_forward_pre_hook(mask_for(w), with_kwargs=True) for i, w in windows.items()]
    yield
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize("sinks", [0, 2])
@pytest.mark.parametrize("chunk", [24, 5])
@pytest.mark.parametrize("depth", [2, 3])
@pytest.mark.parametrize("attention", IMPLEMENTATIONS)
def test_each_layer_sees_its_own_window_with_padding_and_chunks(attention, depth, chunk, sinks, loaded):
    model, oracle = (loaded("llama", name, num_hidden_layers=depth) for name in (attention, "eager"))
    lengths, layers = [24, 13, 3], {at: spec.replace(")", f", sinks={sinks})") for at, spec in UNEVEN.items()}
    ids, mask = left_padded(lengths)
    ours = generate(model, ids, "auto", 12, mask, cache_config={"layers": layers}, prefill_chunk_size=chunk)
    assert [layer.keys.shape[2] for layer in ours.cache.layers] == [7 + sinks, 13 + sinks, 35][:depth]
    for row, length in enumerate(lengths):
        starts = [max(column - (24 - length), 0) for column in (*range(0, 24, chunk), *range(24, 36))]
        with masked_by_hand(oracle, {0: 8, 1: 14}, starts, sinks):
            expected = oracle(ours.sequences[row : row + 1, 24 - length : -1], use_cache=False).logits[0, -12:]
        close(ours.logits[row], expected)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_beams_on_uneven_layers(attention):
    model, (ids, mask) = build("llama", attention), left_padded([20, 11])
    ours = generate(model, ids, "auto", 8, mask, cache_config={"layers": UNEVEN}, num_beams=3)
    for row, length in enumerate([20, 11]):
        with masked_by_hand(model, {0: 8, 1: 14}, [0, *range(length, 40)]):
            expected = generate(model, ids[row : row + 1, -length:], None, 8, num_beams=3, use_cache=False)
        assert ours.sequences[row, -8:].equal(expected.sequences[0, -8:])
        close(ours.logits[3 * row : 3 * row + 3], expected.logits)


def test_gradients_pass_through_uneven_layers():
    model, ids = build("llama", "eager"), tokens(21)
    weight = model.model.layers[0].self_attn.k_proj.weight
    with torch.enable_grad():
        cache = kvplugins.make_cache(model, layers=UNEVEN)
        last = [model(chunk, cache=cache).logits for chunk in ids.split([19, 1, 1], 1)][-1]
        with masked_by_hand(model, {0: 8, 1: 14}, [0, 19, 20]):
            truth = model(ids, use_cache=False).logits[:, -1:]
        close(*(torch.autograd.grad(logits.sum(), weight)[0] for logits in (last, truth)), 1e-3)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_scores_with_different_budgets_give_each_padded_row_what_it_gives_alone(attention, install):
    install(kvplugins_keynorm)
    model, lengths = tiny("llama", attention), [16, 2, 7]
    options = {"cache_config": {"layers": {"0": "keynorm(budget=5)", "2": "keynorm(budget=9, recent=2)"}}}
    ids, mask = left_padded(lengths)
    batch = generate(model, ids, "auto", 8, mask, **options).logits
    for row, length in enumerate(lengths):
        close(batch[row], generate(model, ids[row : row + 1, -length:], "auto", 8, **options).logits[0])


def test_the_models_own_window_survives_beside_a_layer_that_keeps_everything():
    model, (ids, mask) = tiny("mistral", sliding_window=5), left_padded([20, 9])
    ours = generate(model, ids, "auto", 6, mask, cache_config={"layers": {"1": "full"}}, prefill_chunk_size=7)
    close(ours.logits, generate(model, ids, None, 6, mask).logits)


def test_a_callers_mask_over_the_whole_sequence_is_read_at_the_true_positions():
    model, ids = tiny("llama", "eager"), tokens(13)
    bias = torch.randn(1, 1, 13, 13, generator=torch.Generator().manual_seed(0)) + torch.full(
        (13, 13), -torch.inf
    ).triu(1)
    cache = kvplugins.make_cache(model, "sliding(window=4, sinks=2)")
    model(ids[:, :12], attention_mask=bias[..., :12, :12], cache=cache)
    with pytest.raises(kvplugins.KVPluginsError, match="a column for every token"):
        model(ids[:, 12:], attention_mask=bias[..., 12:, 3:], cache=copy.deepcopy(cache))
    found = model(ids[:, 12:], attention_mask=bias[..., 12:, :], cache=cache).logits
    bias[..., 12, 2:9] = -torch.inf
    close(found, model(ids, attention_mask=bias, use_cache=False).logits[:, 12:])


@pytest.mark.parametrize("name", ["xglm", "deepseek_v3", "jetmoe", "doge"])
def test_uneven_layers_are_refused_where_the_host_does_not_attend(name):
    with pytest.raises(kvplugins.KVPluginsError, match="does not let the host make a mask"):
        kvplugins.plan(config(name), layers=UNEVEN)


def test_a_whole_part_may_be_the_widest_layer_only(install):
    install(kvplugins_pages)
    model = tiny("llama")
    beside_pages, beside_auto = (
        generate(model, tokens(20), spec, cache_config={"layers": UNEVEN}).logits for spec in ("pages", "auto")
    )
    close(beside_pages, beside_auto)


@pytest.mark.slow
def test_uneven_layers_are_refused_under_compile():
    model = build("llama", num_hidden_layers=2)
    torch._dynamo.reset()  # past its limit of recompilations, torch runs the model eagerly
    with pytest.raises(kvplugins.KVPluginsError, match="Under torch.compile"):
        torch.compile(model, backend="eager")(tokens(3), cache=kvplugins.make_cache(model, layers=UNEVEN))
