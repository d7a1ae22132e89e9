"""Tables of tokens, to check by eye. A 0 is padding."""

import kvplugins_keynorm
import pytest
import torch

import kvplugins
from models import layers_config, numbered


def own(window, spec="sliding"):
    return kvplugins.make_cache(layers_config("sliding", window=window), spec)


def forced(spec):
    return kvplugins.make_cache(layers_config("full"), spec)


def attended_rows(cache, *rows):
    length, offset = cache.get_mask_sizes(len(rows[0]), 0)
    keys, values = cache.update(numbered(*rows), -numbered(*rows), 0)
    assert keys.shape[2] == length and values.round().equal(-keys.round())
    return keys[:, 0, : cache.get_seq_length() - offset, 0].round().int().tolist()


def attended(cache, tokens):
    return attended_rows(cache, tokens)[0]


WINDOWS = {
    "own": own,
    "static": lambda window: own(window, "static(max_length=64)"),
    "forced": lambda window: forced(f"sliding(window={window})"),
    "kivi": lambda window: own(window, "kivi(bits=8, group_size=2, residual=0, exact_first=1)"),
    "disk": lambda window: own(window, "offloaded"),
}


@pytest.fixture(params=WINDOWS)
def sliding(request):
    return WINDOWS[request.param]


def test_window_fills_before_it_slides(sliding):
    layer = sliding(4)
    assert attended(layer, [1, 2, 3]) == [1, 2, 3]
    assert attended(layer, [4]) == [1, 2, 3, 4]
    assert attended(layer, [5]) == [2, 3, 4, 5]
    assert layer.get_seq_length() == 5


def test_window_of_one(sliding):
    layer = sliding(1)
    assert [attended(layer, [token]) for token in range(1, 6)] == [[1], [2], [3], [4], [5]]


def test_a_chunk_comes_back_whole(sliding):
    layer = sliding(4)
    assert attended(layer, [1, 2]) == [1, 2]
    assert attended(layer, [3, 4, 5, 6, 7, 8, 9]) == [1, 2, 3, 4, 5, 6, 7, 8, 9]
    assert attended(layer, [10, 11]) == [7, 8, 9, 10, 11]


def test_a_recorded_crop_brings_the_window_back(sliding):
    layer = sliding(4)
    attended(layer, [1, 2, 3, 4, 5])
    layer.activate_past_recording()
    assert attended(layer, [6, 7]) == [3, 4, 5, 6, 7]
    assert attended(layer, [8]) == [5, 6, 7, 8]
    layer.crop(-2)
    assert attended(layer, [9]) == [4, 5, 6, 9]


def test_an_unrecorded_crop_past_the_window_is_refused(sliding):
    layer = sliding(4)
    attended(layer, [1, 2, 3, 4, 5, 6, 7, 8, 9])
    with pytest.raises(kvplugins.KVPluginsError, match="activate_past_recording"):
        layer.crop(-2)
    assert attended(layer, [10]) == [7, 8, 9, 10]


def test_full_keeps_everything_on_a_sliding_layer():
    layer = own(2, "full")
    attended(layer, [1, 2, 3, 4, 5])
    layer.crop(-3)
    assert attended(layer, [6]) == [1, 2, 6]


@pytest.mark.parametrize("codec", ["auto", "kivi(bits=8, group_size=2, residual=0, exact_first=3)"])
def test_sinks_are_each_rows_first_real_tokens(codec):
    layer = forced(f"{codec}+sliding(window=3, sinks=2)")
    rows = [1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5], [0, 0, 0, 0, 0, 1]
    layer.set_attention_mask(torch.tensor(rows) > 0)
    attended_rows(layer, *rows)
    assert attended_rows(layer, [7], [6], [2])[:2] == [[1, 2, 5, 6, 7], [1, 2, 4, 5, 6]]
    assert attended_rows(layer, [8], [7], [3])[2][2:] == [1, 2, 3]
    attended_rows(layer, [9], [8], [4])
    assert attended_rows(layer, [10], [9], [5]) == [[1, 2, 8, 9, 10], [1, 2, 7, 8, 9], [1, 2, 3, 4, 5]]
    assert attended_rows(layer, [11], [10], [6]) == [[1, 2, 9, 10, 11], [1, 2, 8, 9, 10], [1, 2, 4, 5, 6]]


def test_sinks_refuse_padding_after_a_real_token():
    with pytest.raises(kvplugins.KVPluginsError, match="left padding"):
        forced("sliding(window=3, sinks=1)").set_attention_mask(torch.tensor([[1, 1, 0]]))


def test_a_score_keeps_the_best_in_order_and_drops_padding_first(install):
    install(kvplugins_keynorm)
    layer = forced("keynorm(budget=3)")
    rows = [7, 2, 9, 1, 5], [0, 0, 8, 9, 7], [0, 0, 0, 0, 6]
    layer.set_attention_mask(torch.tensor(rows) > 0)
    attended_rows(layer, *rows)
    assert attended_rows(layer, [3], [3], [9]) == [[2, 1, 5, 3], [8, 9, 7, 3], [0, 0, 6, 9]]
    assert attended_rows(layer, [4], [4], [8]) == [[2, 1, 3, 4], [8, 7, 3, 4], [0, 6, 9, 8]]
    assert layer.get_seq_length() == 7


def test_a_score_drops_whole_blocks_once_any_is_sealed(install):
    install(kvplugins_keynorm)
    layer = forced("keynorm(budget=4)+kivi(bits=8, group_size=2, residual=0, exact_first=0)")
    attended(layer, [9, 1, 7, 8, 2])
    assert attended(layer, [3]) == [1, 7, 8, 2, 3]
    assert attended(layer, [4]) == [1, 7, 3, 4]
