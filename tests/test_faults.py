"""Ways in which caches have broken. Window boundaries are in test_windows.py."""

import copy

import pytest
import torch

import kvplugins
from models import (
    SMALL_KIVI,
    assert_same_state,
    build,
    close,
    generate,
    layers_config,
    long_rope_model,
    noise,
    state_of,
    tiny,
    tokens,
    uncached_logits,
)

FULL = layers_config("full")
SPECS = ["auto", "static(max_length=64)", SMALL_KIVI, "offloaded"]
REPEATING = tokens(4).repeat(1, 4)


def error(found, truth):
    return float((found - truth).norm() / truth.norm())


def test_a_chunk_across_the_window_gives_uncached_logits():
    model, ids = tiny("mistral", sliding_window=4), tokens(9)
    cache = kvplugins.make_cache(model, "sliding")
    model(ids[:, :2], cache=cache)
    close(model(ids[:, 2:], cache=cache).logits, model(ids, use_cache=False).logits[:, 2:])


@pytest.mark.parametrize("spec", ["sliding", "kivi", "static(max_length=5000)"])
def test_a_window_keeps_no_view_of_a_long_prefill(spec):
    cache, x = kvplugins.make_cache(layers_config("sliding", window=4), spec), noise(4096)
    cache.update(x, x, 0)
    assert cache.nbytes <= 2 * noise(12).nbytes


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("name", ["gemma3_text", "falcon_h1", "deepseek_v4"])
def test_after_a_reset_any_batch_and_dtype_may_follow(name, spec):
    if name == "deepseek_v4" and "static" in spec:
        spec = "full"
    cache, other = (
        kvplugins.make_cache(tiny(name), spec),
        build(name).bfloat16() if name != "deepseek_v4" else tiny(name),
    )
    tiny(name)(tokens(6, rows=2), cache=cache)
    cache.reset()
    assert cache.get_seq_length() == 0 and cache.state() == {}
    fresh = kvplugins.make_cache(other, spec)
    for ids in (tokens(3, rows=3), tokens(1, rows=3)):
        assert other(ids, cache=cache).logits.equal(other(ids, cache=fresh).logits)
    assert cache.get_seq_length() == 4


@pytest.mark.parametrize("raises", [False, True])
def test_recording_ends_with_generate(raises):
    model = tiny("mistral", sliding_window=4)
    cache = kvplugins.make_cache(model)

    def stop(ids, scores):
        if raises and ids.shape[1] > 18:
            raise KeyboardInterrupt
        return torch.tensor([False])

    try:
        generate(model, REPEATING, cache=cache, prompt_lookup_num_tokens=3, stopping_criteria=[stop])
    except KeyboardInterrupt:
        assert raises
    model(tokens(40), cache=cache)
    assert cache.nbytes <= kvplugins.plan(model).nbytes(3) * 1.5


@pytest.mark.parametrize("spec", SPECS)
def test_gptj_in_float16_has_float32_keys(spec):
    model = tiny("gptj")
    model = type(model).from_pretrained(
        None, config=copy.deepcopy(model.config), state_dict=model.state_dict(), dtype=torch.float16
    )
    stock, ours = generate(model, tokens(9), new=2), generate(model, tokens(9), spec, new=2)
    for side in ("keys", "values"):
        assert getattr(ours.cache.layers[0], side).dtype == getattr(stock.cache.layers[0], side).dtype
    close(ours.logits, stock.logits, 0.2)


@pytest.mark.parametrize("spec", SPECS)
def test_keys_and_values_keep_their_own_dtypes(spec):
    cache = kvplugins.make_cache(FULL, spec)
    for length in (9, 1):
        keys, values = cache.update(noise(length), noise(length).bfloat16(), 0)
        assert (keys.dtype, values.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("wrong", [noise(1).half(), noise(1, rows=2), noise(1, dim=8)])
def test_tokens_that_do_not_fit_are_refused(spec, wrong):
    cache = kvplugins.make_cache(FULL, spec)
    cache.update(noise(9), noise(9), 0)
    before = state_of(cache)
    with pytest.raises(kvplugins.KVPluginsError, match="reset"):
        cache.update(wrong, wrong, 0)
    assert_same_state(cache, before)


def test_crop_reaches_into_quantized_tokens():
    cache, x = kvplugins.make_cache(FULL, SMALL_KIVI), noise(12)
    cache.update(x[:, :, :11], x[:, :, :11], 0)
    cache.crop(-3)
    assert cache.get_seq_length() == 8
    keys, _ = cache.update(x[:, :, 11:], x[:, :, 11:], 0)
    assert error(keys, x[:, :, [0, 1, 2, 3, 4, 5, 6, 7, 11]]) < 0.01


@pytest.mark.parametrize(
    ("name", "crop"), [("dots1", -4), ("llama", -11), ("llama", 2), ("bamba", -1), ("deepseek_v4", -1)]
)
def test_a_refused_crop_changes_no_layer(name, crop):
    cache = kvplugins.make_cache(tiny(name))
    tiny(name)(tokens(10), cache=cache)
    before = state_of(cache)
    with pytest.raises(kvplugins.KVPluginsError, match="crop"):
        cache.crop(crop)
    assert_same_state(cache, before)


def test_recurrent_state_cannot_be_cropped_deeper_than_was_recorded():
    model, ids = tiny("mamba2"), tokens(12)
    cache = kvplugins.make_cache(model)
    cache.activate_past_recording(recurrent_states_to_keep=2)
    model(ids[:, :10], cache=cache)
    with pytest.raises(kvplugins.KVPluginsError):
        cache.crop(-3)
    cache.crop(-2)
    close(model(ids[:, 8:], cache=cache).logits, model(ids, use_cache=False).logits[:, 8:])


@pytest.mark.parametrize("name", ["falcon_h1", "deepseek_v4", "qwen4_text"])
@pytest.mark.parametrize("spec", ["auto", SMALL_KIVI])
def test_every_part_moves_with_its_row_between_recording_and_crop(name, spec):
    model, ids = tiny(name), tokens(16, rows=2)

    def logits(rows, swap):
        cache = kvplugins.make_cache(model, spec)
        model(rows[:, :10], cache=cache)
        cache.activate_past_recording(recurrent_states_to_keep=3)
        model(rows[:, 10:14], cache=cache)
        cache.reorder_cache(torch.tensor(swap))
        cache.crop(-3)
        return model(rows[swap, 11:], cache=cache).logits

    close(logits(ids, [1, 0]), logits(ids.flip(0), [0, 1]))


@pytest.mark.parametrize("rows", [[2], [], [[0]], [0.5]])
def test_rows_that_do_not_exist_are_refused(rows):
    cache = kvplugins.make_cache(FULL)
    cache.update(noise(3, rows=2), noise(3, rows=2), 0)
    with pytest.raises(kvplugins.KVPluginsError, match="indices below 2"):
        cache.batch_select_indices(torch.tensor(rows))


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}])
@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
def test_a_prefix_of_one_row_is_repeated(name, options):
    model, ids = tiny(name), tokens(12)
    cache = kvplugins.make_cache(model)
    model(ids[:, :9], cache=cache)
    close(generate(model, ids, cache=cache, **options).logits, generate(model, ids, **options).logits)


def quantized(x, **options):
    cache = kvplugins.make_cache(FULL, "kivi", **options)
    cache.update(x, x, 0)
    return cache


def test_a_row_beside_a_larger_one_has_the_error_it_has_alone():
    x = noise(300)
    assert quantized(torch.cat([x, 50 * noise(300, seed=1)])).layers[0].keys[:1].equal(quantized(x).layers[0].keys)


@pytest.mark.parametrize("spec", ["kivi(bits=2, residual=2, group_size=4)", "sliding(window=4, sinks=2)"])
def test_pad_ids_change_nothing_even_in_direct_forward_calls(spec):
    model, mask = tiny("llama"), (torch.arange(21) >= torch.tensor([[0], [7]])).long()

    def logits(pad):
        cache, ids = kvplugins.make_cache(model, spec), tokens(21, rows=2).masked_fill(mask == 0, pad)
        model(ids[:, :20], attention_mask=mask[:, :20], cache=cache)
        return model(ids[:, 20:], attention_mask=mask, cache=cache).logits

    assert logits(0).equal(logits(99))


def test_sealed_tokens_never_drift_and_the_latest_are_exact():
    x = noise(1600)
    cache = quantized(x[:, :, :300])
    prompt = cache.layers[0].keys[:, :, :160].clone()
    assert 0.03 < error(prompt, x[:, :, :160]) < 0.1
    assert prompt[:, :, :4].equal(x[:, :, :4])
    for end in range(301, 1601):
        keys, _ = cache.update(x[:, :, end - 1 : end], x[:, :, end - 1 : end], 0)
        assert end % 7 or keys[:, :, -129:].equal(x[:, :, end - 129 : end])
    assert keys[:, :, :160].equal(prompt)


@pytest.mark.parametrize("length", range(1, 9))
def test_any_head_size_and_prompt_length(length):
    x = noise(length, dim=96)
    assert error(quantized(x, residual=0, group_size=5, exact_first=0).layers[0].values, x) < 0.1


def test_constant_zero_and_suddenly_larger_groups():
    x = torch.cat([torch.zeros(1, 2, 32, 16), torch.full((1, 2, 32, 16), 3.0), noise(32), 10 * noise(32)], 2)
    keys = quantized(x, residual=0).layers[0].keys
    assert keys[:, :, :64].equal(x[:, :, :64])
    assert error(keys[:, :, 64:96], x[:, :, 64:96]) < 0.1 and error(keys[:, :, 96:], x[:, :, 96:]) < 0.1


@pytest.mark.parametrize("name", ["llama", "bamba"])
def test_an_overflow_names_max_length_and_changes_nothing(name):
    cache = kvplugins.make_cache(tiny(name), "static", max_length=4)
    with pytest.raises(kvplugins.KVPluginsError, match="max_length"):
        tiny(name)(tokens(6), cache=cache)
    with pytest.raises(kvplugins.KVPluginsError, match="max_length"):
        generate(tiny(name), tokens(3), cache=cache)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "bamba"])
def test_prompt_lookup_on_a_warm_cache_gives_cold_logits(name):
    model = tiny(name)
    cache = kvplugins.make_cache(model)
    model(REPEATING[:, :10], cache=cache)
    close(generate(model, REPEATING, cache=cache, prompt_lookup_num_tokens=3).logits, generate(model, REPEATING).logits)


def test_generate_given_exactly_what_the_cache_holds():
    ids = tokens(12)
    caches = {name: tiny(name)(ids, cache=kvplugins.make_cache(tiny(name))).cache for name in ("llama", "bamba")}
    close(generate(tiny("llama"), ids, cache=caches["llama"]).logits, generate(tiny("llama"), ids).logits)
    with pytest.raises(kvplugins.KVPluginsError, match="no token to feed"):
        generate(tiny("bamba"), ids, cache=caches["bamba"])
    assert caches["bamba"].get_seq_length() == 12


@pytest.mark.parametrize("prompt", [10, 14])
def test_phi3_refills_our_cache_past_its_original_length(prompt):
    model = long_rope_model()
    ours = generate(model, tokens(prompt), "auto", new=8)
    assert ours.cache.plan.spec == "auto" and ours.cache.get_seq_length() == prompt + 7
    close(ours.logits, generate(model, tokens(prompt), new=8).logits)
    close(ours.logits[:, -2:], uncached_logits(model, ours.sequences, 2))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_under_a_forced_window_positions_count_the_tokens_seen(attention):
    model, ids = tiny("llama", attention), tokens(14)
    cache, place = kvplugins.make_cache(model, "sliding(window=4, sinks=2)"), torch.arange(14)
    distance = place[:, None] - place
    mask = torch.where((distance >= 0) & ((distance < 4) | (place < 2)), 0, -torch.inf)[None, None]
    logits = torch.cat([model(token, cache=cache).logits for token in ids.split(1, 1)], 1)
    close(logits, model(ids, attention_mask=mask, use_cache=False).logits)


@pytest.mark.parametrize("spec", SPECS)
def test_a_deep_copy_is_equal_and_independent_even_with_gradients(spec):
    model = tiny("falcon_h1")
    cache = kvplugins.make_cache(model, spec)
    with torch.enable_grad():
        model(tokens(9), cache=cache)
        twin = copy.deepcopy(cache)
    expected = model(tokens(2), cache=cache).logits
    assert twin.get_seq_length() == 9
    close(model(tokens(2), cache=twin).logits, expected)


def test_gradients_match_an_uncached_forward():
    model, ids = build("gemma3_text"), tokens(12)
    weight = model.model.layers[0].self_attn.k_proj.weight
    with torch.enable_grad():
        cache = kvplugins.make_cache(model)
        last = [model(chunk, cache=cache).logits for chunk in ids.split([10, 1, 1], 1)][-1]
        truth = model(ids, use_cache=False).logits[:, -1:]
        close(*(torch.autograd.grad(logits.sum(), weight)[0] for logits in (last, truth)), 1e-3)


@pytest.mark.parametrize("spec", ["auto", "kivi", "sliding(window=1000)"])
def test_appending_copies_a_constant_amount_per_token(spec, monkeypatch):
    copied, copy_ = [], torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, source: copied.append(source.numel()) or copy_(to, source))
    cache, x = kvplugins.make_cache(FULL, spec), noise(1)
    for _ in range(4000):
        cache.update(x, x, 0)
    assert 4000 < sum(copied) / (2 * x.numel()) < 40 * 4000


@pytest.mark.parametrize(
    "misuse",
    [
        lambda cache: cache.crop(-1.5),
        lambda cache: cache.rewind(11, {}),
        lambda cache: cache.rewind(-1, {}),
        lambda cache: cache.rewind(2, {}),
        lambda cache: cache.load_state(None),
        lambda cache: cache.load_state({"0.kv.seen": 3}),
    ],
)
def test_going_back_to_where_the_cache_never_was_changes_nothing(misuse):
    cache = kvplugins.make_cache(tiny("falcon_h1"))
    tiny("falcon_h1")(tokens(10), cache=cache)
    before = state_of(cache)
    with pytest.raises(kvplugins.KVPluginsError):
        misuse(cache)
    assert_same_state(cache, before)
