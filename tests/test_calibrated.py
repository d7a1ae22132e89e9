"""`calibrated` in a cache: its bytes, its positions, and its work beside the other features."""

import copy
import pickle
from dataclasses import dataclass
from functools import cache

import pytest
import torch
import transformers

import kvplugins
import models
from kvplugins.hf.forward import feed
from kvplugins_policies.calibrated import allocation, tables
from kvplugins_policies.kernels import transform

FINE = "calibrated(bits=6, residual=8)"


@pytest.fixture(scope="module", autouse=True)
def cache_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@cache
def calibrated(name="llama", attention=None, **changes):
    model = models.build(name, attention, **changes)
    kvplugins.calibrate(model, text=models.tokens(256, seed=9), progress=False)
    return model


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def step_logits(model, spec, ids, mask=None, steps=2):
    """Of the last tokens, fed one by one after a prefill of the others."""
    cache, mask = kvplugins.make_cache(model, spec), torch.ones_like(ids) if mask is None else mask
    ends = range(ids.shape[1] - steps, ids.shape[1] + 1)
    return torch.cat([feed(model, cache, ids[:, :n], mask[:, :n], 1 if n > ends[0] else n) for n in ends][1:], 1)


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        *((name, None) for name in ("llama", "gpt_neox", "cohere", "gemma3_text", "llama4_text", "gpt2", "bamba")),
        *((name, None) for name in ("deepseek_v3", "gemma4_text", "jamba")),
        *((name, "eager") for name in ("gemma2", "gpt_oss")),
    ],
)
def test_more_bits_come_nearer_to_an_uncached_forward(name, attention, kernel_calls):
    model, ids = calibrated(name, attention), models.tokens(150)
    truth = model(ids, use_cache=False).logits[:, -2:]
    coarse, fine = (error(step_logits(model, f"calibrated(bits={n}, residual=8)", ids), truth) for n in (2, 6))
    assert 0 < fine < min(coarse / 4, 0.1)
    assert bool(kernel_calls) == (name != "deepseek_v3")


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_an_encoder_decoder_is_calibrated_and_served(name):
    if name == "whisper":
        config = models.config(name, max_target_positions=256, is_encoder_decoder=True)
        model = transformers.WhisperForConditionalGeneration(config).eval()
        kvplugins.calibrate(model, text=models.tokens(256, seed=9), progress=False)
    else:
        model = calibrated(name)
    shape = (1, model.config.num_mel_bins, 2 * model.config.max_source_positions) if name == "whisper" else None
    inputs = {"input_features": torch.randn(shape)} if shape else {"input_ids": models.tokens(9)}
    ids, cache = models.tokens(150), kvplugins.make_cache(model, FINE)
    model(**inputs, decoder_input_ids=ids[:, :-1], cache=cache)
    found = model(**inputs, decoder_input_ids=ids[:, -1:], cache=cache).logits[:, -1]
    assert 0 < error(found, model(**inputs, decoder_input_ids=ids, use_cache=False).logits[:, -1]) < 0.03


@pytest.mark.parametrize("bits", [1, 1.5, 2, 3.3, 6])
def test_bits_is_the_mean_with_scales_and_the_plan_knows_it(bits):
    model = calibrated(head_dim=64)
    cache = kvplugins.make_cache(model, "calibrated", bits=bits, residual=0)
    model(models.tokens(256), cache=cache)
    stored = sum(x.nbytes for name, x in cache.state().items() if ".blocks." in name)
    numbers = sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)
    assert bits - 0.02 < 8 * stored / numbers <= bits
    for planned in (model, model.config):
        assert kvplugins.plan(planned, "calibrated", bits=bits, residual=0).nbytes(256) == pytest.approx(
            cache.nbytes, 0.02
        )


@pytest.mark.parametrize("name", ["bart", "mimo_v2_flash"])
def test_the_plan_has_the_shapes_that_were_measured(name):
    plan = kvplugins.plan(calibrated(name), "calibrated")
    assert 0 < plan.nbytes(10**4, 0) < kvplugins.plan(calibrated(name)).nbytes(10**4, 0) / 4


def test_a_model_that_cannot_continue_by_chunks_is_measured_token_by_token():
    model, ids = calibrated("blt"), models.tokens(140)
    assert 0 < error(models.generate(model, ids, FINE, 2).logits, models.generate(model, ids, "auto", 2).logits) < 0.1


def test_heads_get_bytes_by_their_worth_and_each_kind_of_layer_has_the_mean():
    def layer(window, *worths):
        worth = torch.tensor(worths).unsqueeze(1).expand(-1, 64)
        return {
            "window": torch.tensor(window),
            "turns": torch.tensor(False),
            "keys.worth": worth,
            "values.worth": worth,
        }

    # 2.125 bits are 17 bytes a token, of which the header takes one and a little. 3.7 times the worth is a bit more.
    found = allocation.head_bytes({0: layer(0, 3.7**2, 1.0), 1: layer(512, 1e-9, 1e-9)}, 2.13)
    assert found == {(0, "keys"): (24, 8), (0, "values"): (24, 8), (1, "keys"): (16, 16), (1, "values"): (16, 16)}


def test_the_plan_says_where_a_rotation_cannot_be_undone():
    unknown = next(
        name
        for name in models.CONFIGS
        if name.startswith("qwen") and kvplugins.plan(models.config(name)).layers[-1].layer.rotation is None
    )
    assert "cannot undo this layer's rotation" in str(kvplugins.plan(models.config(unknown), "calibrated"))
    assert "cannot undo" not in str(kvplugins.plan(models.config("gpt2"), "calibrated"))


@dataclass(frozen=True)
class Positions(kvplugins.Codec):
    """Stores the positions that it is told, and each head's tokens apart."""

    block_tokens, residual, needs_positions = 2, 0, True

    def encode(self, x, site):
        return {"positions": site.positions.clone()} | {f"x@{h}": x[:, h : h + 1] for h in range(x.shape[1])}

    def decode(self, parts, site):
        return torch.cat([parts[f"x@{head}"] for head in range(len(parts) - 1)], 1)


def told(cache):
    return cache.state()["0.kv.keys.blocks.positions"][:, 0].flatten(1).tolist()


def test_a_codec_is_told_the_position_ids_that_the_model_got(install):
    install(positions=Positions)
    model, mask = models.tiny("llama"), torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    ids = models.tokens(5, rows=2)
    assert told(models.generate(model, ids, "positions", 2, mask).cache) == [[0, 1, 2, 3, 4, 5], [-1, -1, 0, 1, 2, 3]]

    cache = kvplugins.make_cache(model, "positions")
    model(ids, attention_mask=mask, cache=cache)  # without ids, the model counts padding too
    model(ids[:, :3], position_ids=torch.tensor([[50, 51, 60], [5, 6, 7]]), cache=cache)
    assert told(cache) == [[0, 1, 2, 3, 4, 50, 51, 60], [-1, -1, 2, 3, 4, 5, 6, 7]]

    cache.crop(-1)
    cache.batch_select_indices(torch.tensor([1, 0]))
    cache = pickle.loads(pickle.dumps(cache))
    x = cache.layers[0].keys[:, :, :1]
    cache.update(x, x, 0)  # with no model, tokens count on
    assert told(cache) == [[-1, -1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3, 4, 50, 51, 52]]


@pytest.mark.parametrize(
    "others",
    [
        "knorm(keep=0.5, per_head='adaptive')",
        "h2o(budget=12, per_head='adaptive')+offloaded",
        "quest(budget=8, whole_layers=0)",
    ],
)
def test_parts_of_single_heads_go_where_whole_ones_do(install, others):
    class Whole(Positions):
        def encode(self, x, site):
            return {"x": x}

        def decode(self, parts, site):
            return parts["x"]

    install(apart=Positions, whole=Whole)
    model, (ids, mask) = models.tiny("llama"), models.left_padded([40, 31])
    found, expected = (
        models.generate(model, ids, f"{name}+{others}", 8, mask, num_beams=2) for name in ("apart", "whole")
    )
    models.close(found.logits, expected.logits)


def unturned_error(model, cache, ids, position_ids, mask=None):
    """Of the sealed keys of the first layer, whose tokens are all the same, and so are easy if they are turned back."""
    exact = kvplugins.make_cache(model)
    for own in (cache, exact):
        model(ids, position_ids=position_ids, attention_mask=mask, cache=own)
    is_real = torch.ones_like(ids).bool() if mask is None else mask.bool()
    return error(*(own.layers[0].keys.transpose(1, 2)[is_real] for own in (cache, exact)))


def test_keys_are_turned_back_under_padding_gaps_and_jumps():
    model, ids = calibrated(), torch.full((2, 300), 7)
    mask = torch.ones_like(ids)
    mask[1, :37] = mask[0, 100:110] = mask[0, 150] = 0
    jumping = torch.arange(300)[None] + 1000 * (torch.arange(300) > 70)
    for position_ids in (None, (mask.cumsum(1) - 1).clamp_min(0), jumping):
        assert unturned_error(model, kvplugins.make_cache(model, "calibrated"), ids, position_ids, mask) < 0.015
    with pytest.warns(UserWarning, match="more than 7 gaps"):
        assert unturned_error(model, kvplugins.make_cache(model, "calibrated"), ids, 2 * torch.arange(300)[None]) > 0.03


@pytest.mark.parametrize(
    "others",
    [
        "full",
        "offloaded",
        "sliding(window=200, sinks=2, reposition=True)",
        "snapkv(keep=0.7, window=4, per_head='adaptive')",
        "keydiff(budget=400)",
        "quest(budget=150, whole_layers=0)",
    ],
)
def test_it_combines_and_loses_little_more_than_the_others_alone(others, monkeypatch):
    model, (ids, mask) = calibrated(), models.left_padded([330, 290])
    found = step_logits(model, f"{FINE}+{others}", ids, mask)
    assert 0 < error(found, step_logits(model, others, ids, mask)) < 0.12
    monkeypatch.setenv("KVPLUGINS_KERNELS", "off")
    assert error(step_logits(model, f"{FINE}+{others}", ids, mask), found) < 0.01


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_no_step_decodes_a_layer(kernels, monkeypatch):
    monkeypatch.setenv("KVPLUGINS_KERNELS", kernels)
    monkeypatch.setattr(transform, "decode", None)
    assert models.generate(calibrated(), models.tokens(200), FINE, num_beams=2).logits.isfinite().all()


def test_an_edit_of_one_head_leaves_the_others_as_they_were():
    model = calibrated()
    model(models.tokens(200), cache=(cache := kvplugins.make_cache(model, FINE)))
    before = cache.layers[0].values.clone()
    cache.layers[0].values[:, 1, 10:20] = 0
    cache.layers[0].forget_drafts()
    after = cache.layers[0].values
    assert after[:, 0].equal(before[:, 0])
    assert after[:, 1, 10:20].abs().max() < 0.05 * before.abs().max()


def test_caches_share_one_copy_of_the_tables():
    model = calibrated()
    first, second = (kvplugins.make_cache(model, "calibrated") for _ in range(2))
    layers = [
        cache.plan.layers[0] for cache in (first, second, copy.deepcopy(first), pickle.loads(pickle.dumps(first)))
    ]
    found = [tables.transform_of(x.codec.calibration, 2, x.layer, torch.device("cpu")) for x in layers]
    assert len({id(layer.codec.calibration) for layer in layers}) == len(set(map(id, found))) == 1


def test_other_shapes_are_refused():
    cache = kvplugins.make_cache(calibrated(), "calibrated")
    with pytest.raises(kvplugins.KVPluginsError, match="was calibrated on keys of 2 heads of .*, but got 2 of 24"):
        cache.update(models.noise(3, dim=24), models.noise(3, dim=24), 0)


@pytest.mark.parametrize("options", ["bits=0.9", "bits=6.1", "bits='2'", "residual=-1", "exact_first=5000"])
def test_bad_options_are_named(options):
    with pytest.raises(kvplugins.KVPluginsError, match=options.split("=")[0]):
        kvplugins.plan(models.config("llama"), f"calibrated({options})")
