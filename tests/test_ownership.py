"""What was handed out, copied, pickled or forked is independent; and what is written or assigned takes effect."""

import io
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import kvplugins_keynorm
import kvplugins_pages
import pytest
import torch
import transformers

import kvplugins
from models import assert_same_state, close, layers_config, left_padded, numbered, state_of, tiny, tokens

KIVI = "kivi(bits=8, group_size=8, residual=8)"
EXACT = ["auto", "offloaded", "static(max_length=64)", "pages"]
SPECS = [*EXACT, KIVI, f"{KIVI}+offloaded"]


@pytest.fixture(autouse=True)
def examples(install):
    install(kvplugins_pages), install(kvplugins_keynorm)


def warm(spec, name="llama", rows=1, length=30):
    model = tiny(name)
    cache = kvplugins.make_cache(model, spec) if spec else transformers.DynamicCache(config=model.config)
    model(tokens(length, rows), cache=cache)
    return cache


def step(cache, name="llama", rows=1):
    return tiny(name)(tokens(3, rows, seed=7), cache=cache).logits


def agrees_with_stock(spec, change, name="llama", rows=1, rows_after=None, length=30):
    """After the same change, and that moves the logits by far more than they differ."""
    logits = []
    for cache in (warm(spec, name, rows, length), warm(None, name, rows, length)):
        for layer in cache.layers:
            change(layer)
        logits.append(step(cache, name, rows_after or rows))
    untouched = step(warm(None, name, rows, length), name, rows)
    tolerance = 0.5 if "nf4" in spec else 0.03 if "kivi" in spec else 1e-4
    assert (logits[0] - logits[1]).norm() < tolerance * logits[1].norm()
    assert (untouched[: len(logits[1])] - logits[1]).norm() > 1.5 * tolerance * logits[1].norm()


def keep_first(layer):
    layer.keys, layer.values = layer.keys[:, :, :20], layer.values[:, :, :20]


def keep_three(layer):
    layer.keys, layer.values = layer.keys[:, :, :3], layer.values[:, :, :3]


def prune(layer):
    kept = torch.tensor([0, 1, 2, 9, 17, 18, 25, 28, 29])
    layer.values = layer.values.index_select(2, kept)
    layer.keys = layer.keys.index_select(2, kept)


def lengthen(layer):
    layer.keys, layer.values = (torch.cat([x, x[:, :, 3:9]], 2) for x in (layer.keys, layer.values))


def scale_keys(layer):
    layer.keys *= -1


def zero_a_slice(layer):
    layer.values[:, :, 2:15] = 0


def copy_through_views(layer):
    for x in (layer.keys, layer.values):
        x[..., 1:6, :].copy_(x[..., 2:7, :].flip(2))
        x.unbind(1)[0].mul_(0.2)


def write_through_data(layer):
    layer.values.data[:, 0].zero_()
    torch.neg(layer.keys, out=layer.keys)


def write_twice(layer):
    one, other = layer.values, layer.values
    one[:, :, :4] = 0
    other[:, :, -3:] = 0


def write_after_assigning_the_other(layer):
    keys, values = layer.keys, layer.values
    layer.keys = keys * 2
    values[:, :, 1:] = 0
    layer.keys = keys  # which the assignment has left as they were


def write_through_a_flat_view(layer):
    layer.values.reshape(-1)[::2] = 0


def apply_a_function(layer):
    layer.values.apply_(lambda number: -number)


IN_PLACE = [
    write_after_assigning_the_other,
    scale_keys,
    zero_a_slice,
    copy_through_views,
    write_through_data,
    write_twice,
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change", [keep_first, prune, lengthen, write_through_a_flat_view, apply_a_function, *IN_PLACE]
)
@pytest.mark.parametrize("spec", SPECS)
def test_assignments_and_writes_give_stocks_logits(spec, change, mode):
    with mode():
        agrees_with_stock(spec, change)


def test_nf4_takes_them_too():
    agrees_with_stock("nf4(residual=1)", prune, length=70)


@pytest.mark.parametrize("change", IN_PLACE)
@pytest.mark.parametrize(
    "spec", ["auto", "offloaded", "static(max_length=64)", "kivi(bits=8, group_size=2, residual=2)"]
)
def test_a_window_that_has_moved_on_takes_writes(spec, change):
    agrees_with_stock(spec, change, "mistral")


@pytest.mark.parametrize("spec", SPECS)
def test_rows_can_be_assigned(spec):
    def last_row(layer):
        layer.keys, layer.values = layer.keys[1:], layer.values[1:]

    agrees_with_stock(spec, last_row, rows=2, rows_after=1)


@pytest.mark.parametrize("spec", SPECS)
def test_an_empty_cache_can_be_filled_by_hand_and_emptied_again(spec):
    cache, stock = kvplugins.make_cache(tiny("llama"), spec), warm(None)
    for ours, theirs in zip(cache.layers, stock.layers):
        ours.keys, ours.values, ours.is_initialized = theirs.keys, theirs.values, True
    assert (cache.get_seq_length(), cache.batch_size) == (30, 1)
    close(step(cache), step(stock), 0.2 if "kivi" in spec else 1e-4)
    for layer in cache.layers:
        layer.keys = layer.values = None
    close(step(cache), tiny("llama")(tokens(3, seed=7)).logits)


def test_an_edit_encodes_only_the_block_that_it_changes():
    cache = warm("kivi(bits=2, group_size=8, residual=8)", length=60)
    keys, values = cache.layers[0].keys.clone(), cache.layers[0].values.clone()
    cache.layers[0].values[:, 1, 20] = 0
    assert cache.layers[0].keys.equal(keys)
    changed = (cache.layers[0].values != values).any(3)[0].nonzero().tolist()
    assert [1, 20] in changed and all(head == 1 and 16 <= token < 24 for head, token in changed)


@pytest.mark.parametrize(
    ("spec", "held"),
    [("sliding(window=3, sinks=2)", [1, 2, 8, 9]), ("keynorm(budget=4)", [1, 2, 3, 4])],
)
def test_sinks_and_chosen_tokens_take_writes(spec, held):
    cache, x = kvplugins.make_cache(layers_config("full"), spec), numbered(range(1, 10))
    cache.update(x, x, 0)
    cache.layers[0].values.mul_(10)
    assert cache.update(numbered([10]), numbered([5]), 0)[1].flatten().tolist() == [*(10 * n for n in held), 5]
    assert cache.layers[0].values.flatten().tolist()[:2] == [10, 20]


def test_moving_the_rows_of_a_padded_batch_by_hand_loses_no_real_token():
    model, (ids, mask) = tiny("llama"), left_padded([30, 9])
    logits = []
    for cache in (kvplugins.make_cache(model, KIVI), transformers.DynamicCache()):
        model(ids, attention_mask=mask, cache=cache)
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys.flip(0), layer.values.flip(0)
        longer = torch.nn.functional.pad(mask.flip(0), (0, 1), value=1)
        logits.append(model(tokens(1, 2), attention_mask=longer, cache=cache).logits)
    close(*logits, 0.2)


@pytest.mark.parametrize(
    ("name", "spec", "change", "message"),
    [
        ("mistral", "auto", keep_three, "has evicted tokens"),
        ("mistral", "static(max_length=64)", keep_three, "has evicted tokens"),
        ("llama", "static(max_length=32)", lengthen, "max_length"),
        ("llama", "auto", lambda layer: setattr(layer, "keys", [1.0]), "floating-point tensor"),
        ("llama", "auto", lambda layer: setattr(layer, "cumulative_length", 3), "follows from its tokens"),
        ("llama", "auto", lambda layer: layer.reorder_cache(torch.tensor([0])), "on the cache"),
        ("mamba2", "auto", lambda layer: setattr(layer, "keys", torch.ones(1, 1, 1, 1)), "has no keys"),
        ("mamba2", "auto", lambda layer: layer.conv_states.update({0: torch.ones(1)}), "shape that it has"),
    ],
)
def test_what_cannot_take_effect_is_refused_and_changes_nothing(name, spec, change, message):
    cache = warm(spec, name)
    before = state_of(cache)
    with pytest.raises(kvplugins.KVPluginsError, match=message):
        change(cache.layers[0])
    assert_same_state(cache, before)


def test_keys_without_their_values_stop_the_cache_until_those_come():
    cache, expected = warm("auto"), warm("auto")
    for layer in cache.layers:
        layer.keys = layer.keys[:, :, :20]
    with pytest.raises(kvplugins.KVPluginsError, match="Assign both"):
        step(cache)
    for layer in cache.layers:
        layer.values = layer.values[:, :, :20]
    expected.crop(-10)
    assert step(cache).equal(step(expected))


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(
    "between",
    [lambda cache: cache.crop(-20), lambda cache: cache.crop(0), lambda cache: cache.activate_past_recording()],
)
def test_a_tensor_that_was_read_still_takes_writes_after_a_crop(spec, between):
    logits = []
    for cache in (warm(spec), warm(None)):
        values = cache.layers[0].values
        between(cache)
        values[:, :, 1:].zero_()
        assert cache.layers[0].values.shape[2] == cache.get_seq_length()
        logits.append(step(cache))
    close(*logits, 0.2 if "kivi" in spec else 1e-4)


@pytest.mark.parametrize(
    ("name", "spec", "read"),
    [("mamba2", "auto", lambda layer: layer.conv_states[0]), ("mistral", EXACT[2], lambda layer: layer.values)],
)
def test_an_edit_that_a_crop_would_undo_is_refused(name, spec, read):
    cache = warm(spec, name)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    step(cache, name)
    with pytest.raises(kvplugins.KVPluginsError, match="stop_recording"):
        (earlier := read(cache.layers[0])).zero_()
    cache.crop(-2)
    with pytest.raises(kvplugins.KVPluginsError, match="Read it again"):
        earlier.zero_()


def test_a_write_through_numpy_is_refused_where_it_would_be_lost():
    with pytest.raises(ValueError, match="read-only"):
        warm(KIVI).layers[0].keys.numpy()[0] = 0


@pytest.mark.parametrize("spec", SPECS)
def test_what_was_read_and_the_cache_part_ways_at_the_next_step(spec):
    cache, twin = warm(spec), warm(spec)
    read = [cache.layers[0].keys, *(x for x in cache.state().values() if x.is_floating_point())]
    copies = [x.clone() for x in read]
    for item in (cache, twin):
        item.crop(-5)
        step(item)
    assert all(x.equal(copy) for x, copy in zip(read, copies))
    for x in read:
        x.zero_()
    assert step(cache).equal(step(twin))


@pytest.mark.parametrize("spec", ["auto", "static(max_length=64)"])
def test_recurrent_state_can_be_read_written_and_assigned_as_stocks(spec):
    caches = warm(spec, "falcon_h1"), warm(None, "falcon_h1")
    for kind in ("conv_states", "recurrent_states"):
        close(*(dict(getattr(cache.layers[1], kind)) for cache in caches))
    for cache in caches:
        cache.layers[0].conv_states[0].mul_(-3)
        cache.layers[1].recurrent_states[0] = cache.layers[1].recurrent_states[0] * -5
    read = caches[0].layers[0].recurrent_states[0]
    before, logits = read.clone(), [step(cache, "falcon_h1") for cache in caches]
    close(*logits)
    assert read.equal(before) and not logits[0].allclose(step(warm(None, "falcon_h1"), "falcon_h1"), atol=1e-3)


def through_torch_save(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "copied",
    [
        lambda cache: pickle.loads(pickle.dumps(cache)),
        lambda cache: pickle.loads(ForkingPickler.dumps(cache)),  # as multiprocessing sends it, in shared memory
        through_torch_save,
    ],
)
@pytest.mark.parametrize(
    ("name", "spec"),
    [("llama", spec) for spec in [*SPECS, f"keynorm(budget=20)+{KIVI}", "sliding(window=5, sinks=2)"]]
    + [(name, "auto") for name in ("gemma3_text", "falcon_h1", "deepseek_v4", "dory")]
    + [("falcon_h1", "static(max_length=64)")],
)
def test_a_pickled_cache_continues_as_the_original_and_apart_from_it(name, spec, copied):
    cache, untouched = warm(spec, name), warm(spec, name)
    twin = copied(cache)
    for _ in range(2):
        expected = step(untouched, name)
        assert step(twin, name).equal(expected) and step(cache, name).equal(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("crop", [0, 5])
def test_forked_processes_do_not_write_to_each_others_files(crop):
    cache, x = kvplugins.make_cache(layers_config("full"), "offloaded"), numbered(range(30))
    cache.update(x, x, 0)
    cache.crop(-crop)
    keys, (wait, go) = cache.layers[0].keys, os.pipe()
    if not (child := os.fork()):
        try:
            os.read(wait, 1)
            is_intact = cache.update(numbered([-1]), numbered([-1]), 0)[0].flatten().tolist() == [*range(30 - crop), -1]
            cache.layers[0].keys.zero_()
        finally:
            os._exit(0 if locals().get("is_intact") else 1)
    cache.update(numbered([77]), numbered([77]), 0)
    keys.zero_()
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert cache.layers[0].keys.flatten().tolist() == [*range(30 - crop), 77]
