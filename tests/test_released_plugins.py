"""Plugins and scripts that were written for release 0.1.0 give the results that they gave then."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import kvplugins
from fixtures import DATA, fixed_model, fixed_tokens
from models import close, generate, layers_config, numbered
from released import attending, banded, keynorm, pages, tapered

# A prompt of 20 tokens seals two blocks, and the tokens after it seal none. So two runs hold the very same codes.
KIVI_OPTIONS = "bits=4, group_size=8, residual=4"
SINKS = "sliding(window=12, sinks=2)"
KEYNORM = "keynorm(budget=12, recent=2)"
PADDING = (0, 11, 3)


@pytest.fixture(autouse=True)
def plugins(install):
    for plugin in (attending, banded, keynorm, pages, tapered):
        install(plugin)
    attending.CALLS.clear()


@cache
def model_for(name):
    # The usual cap of 50 would hardly bend the scores of so small a model.
    return fixed_model(name, **({"attn_logit_softcapping": 0.5} if name == "gemma2" else {}))


def generating(name, padding=(0,), **options):
    def run(spec, length=20, **more):
        ids, mask = fixed_tokens(length, padding)
        return generate(model_for(name), ids, spec, 6, mask, **options, **more).logits

    return run


def forking(spec, length=20, cache_config=None):
    """A fork and its parent go different ways, and then the fork goes back into the prompt."""
    model = model_for("llama")
    calls = [
        ("parent", fixed_tokens(length, PADDING), 0),
        ("fork", fixed_tokens(length + 3, PADDING, branch_at=length), length),
        ("parent", fixed_tokens(length + 2, PADDING), length),
        ("fork", fixed_tokens(length + 4, PADDING, branch_at=length), length + 3),
        ("fork", fixed_tokens(length + 1, PADDING, branch_at=length - 1), length - 1),
        ("parent", fixed_tokens(length + 3, PADDING), length + 2),
    ]
    if spec is None:
        return torch.cat([generate(model, ids, None, 1, mask).logits for _, (ids, mask), _ in calls], 1)
    sessions, logits = {"parent": kvplugins.Session(model, spec, **(cache_config or {}))}, []
    for name, tokens, reused in calls:
        if name not in sessions:
            sessions[name] = sessions["parent"].fork()
        logits.append(sessions[name].logits(*tokens))
        assert sessions[name].reused == reused
    return torch.stack(logits, 1)


# Each takes a spec, or None for the stock cache, and returns logits as [rows, steps, vocab].
USES = {
    "greedy": generating("llama"),
    "padding": generating("llama", PADDING),
    "beams": generating("llama", (0, 7), num_beams=2),
    "forks": forking,
    "softcap": generating("gemma2", (0, 7)),
    "learned-sinks": generating("gpt_oss", (0, 7)),
}
# A released `attend` computes a plain softmax. It can know nothing of a cap or of learned sinks.
BEYOND_ATTEND = ("softcap", "learned-sinks")


def released_logits(name):
    return load_file(DATA / "plugin-logits.safetensors")[name]


def assert_attended(use):
    if use in BEYOND_ATTEND:
        assert not attending.CALLS
    else:
        assert len(attending.CALLS) >= 5 * model_for("llama").config.num_hidden_layers
        assert all(call.blocks for call in attending.CALLS)


@pytest.mark.parametrize("use", USES)
def test_a_whole_part_gives_the_stock_logits(use):
    close(USES[use]("pages"), USES[use](None))


@pytest.mark.parametrize("use", USES)
def test_a_retention_rule_gives_the_released_logits(use):
    close(USES[use](KEYNORM), released_logits(f"keynorm/{use}"))


@pytest.mark.parametrize("use", USES)
def test_a_mixed_precision_scheme_gives_what_its_layers_give_when_spelled_out(use):
    middle = {"layers": {"1:3": "kivi(key_bits=4, value_bits=2, residual=4)"}}
    found = USES[use]("tapered(edge=1, residual=4)", length=40)
    close(found, USES[use]("kivi(bits=8, residual=4)", length=40, cache_config=middle))
    assert (found - USES[use](None, length=40)).abs().max() > 1e-3


def test_an_adapter_gives_its_layers_a_window():
    config = layers_config("full", "banded")
    config.band = 3
    cache = kvplugins.make_cache(config)
    for layer, attended in enumerate(([1, 2, 3, 4, 5], [3, 4, 5])):
        cache.update(numbered([1, 2, 3, 4]), numbered([1, 2, 3, 4]), layer)
        keys, _ = cache.update(numbered([5]), numbered([5]), layer)
        assert keys.flatten().tolist() == attended


@pytest.mark.parametrize("use", USES)
def test_a_codec_with_its_own_attend_gives_the_stock_logits(use):
    close(USES[use]("split"), USES[use](None))
    assert_attended(use)


@pytest.mark.parametrize("use", USES)
def test_a_codec_with_its_own_attend_gives_the_released_logits_under_sinks(use):
    close(USES[use](f"split+{SINKS}"), released_logits(f"sinks/{use}"))
    assert_attended(use)


def test_the_blocks_of_a_codec_follow_their_beams():
    def shuffle(ids, scores):
        """Random scores, so that beams keep trading rows after the tokens in which they differ are sealed."""
        return torch.rand(scores.shape, generator=torch.Generator().manual_seed(ids.shape[1]))

    def run(spec):
        return generate(model_for("llama"), fixed_tokens(8)[0], spec, 24, num_beams=8, logits_processor=[shuffle])

    close(run("split").logits, run(None).logits)


def test_attend_is_handed_a_mask_a_skip_and_first_tokens():
    USES["padding"](f"split+{SINKS}")
    assert any(call.blocks and call.skip and call.has_first and call.has_mask for call in attending.CALLS)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("window", ["", f"+{SINKS}"])
@pytest.mark.parametrize("delegate", [False, True])
def test_a_subclass_of_kivi_with_its_own_attend_gives_the_logits_of_kivi(delegate, window, use):
    found = USES[use](f"own_kivi({KIVI_OPTIONS}, delegate={delegate}){window}")
    close(found, USES[use](f"kivi({KIVI_OPTIONS}){window}"))
    assert_attended(use)


@pytest.mark.parametrize("length", [20, 140])  # short caches and long ones take different paths
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gemma2"])
def test_a_write_into_the_keys_and_values_of_an_exact_layer_takes_effect(name, length):
    model, (ids, _) = model_for(name), fixed_tokens(length + 2)

    def edited(cache):
        cache = model(ids[:, :length], cache=cache, use_cache=True).cache
        for layer in cache.layers:
            layer.keys[:, :, -5:-2] *= -3
            layer.values[:, 0].zero_()
        return torch.cat([model(token, cache=cache).logits for token in ids[:, length:].split(1, 1)], 1)

    found = edited(kvplugins.make_cache(model, "auto"))
    close(found, edited(None))
    assert (found - model(ids, use_cache=False).logits[:, length:]).abs().max() > 0.01


STATEFUL = [
    ("llama", "auto"),
    ("llama", "static(max_length=32)"),
    ("llama", f"kivi({KIVI_OPTIONS})"),
    ("llama", f"split+{SINKS}"),
    ("llama", KEYNORM),
    ("llama", "pages"),
    ("gemma3_text", "auto"),
    ("falcon_h1", "auto"),
    ("deepseek_v4", "auto"),
]


def prefilled(name, spec):
    cache = kvplugins.make_cache(model_for(name), spec)
    model_for(name)(fixed_tokens(20)[0], cache=cache)
    return cache


def stepped(name, cache, branch_at=None):
    """The logits of four decode steps after `prefilled`."""
    ids, _ = fixed_tokens(24, branch_at=branch_at)
    steps = [model_for(name)(ids[:, [at]], position_ids=torch.tensor([[at]]), cache=cache) for at in range(20, 24)]
    return torch.cat([step.logits for step in steps], 1)


@pytest.mark.parametrize(("name", "spec"), STATEFUL)
def test_load_state_makes_an_independent_cache_at_the_same_point(name, spec):
    source, loaded = prefilled(name, spec), kvplugins.make_cache(model_for(name), spec)
    loaded.load_state(source.state())
    assert loaded.get_seq_length() == 20
    stepped(name, source, branch_at=20)
    close(stepped(name, loaded), stepped(name, prefilled(name, spec)))


@pytest.mark.parametrize(("name", "spec"), STATEFUL)
def test_rewind_goes_back_to_a_checkpoint_as_often_as_asked(name, spec):
    cache, expected = prefilled(name, spec), stepped(name, prefilled(name, spec))
    checkpoint = cache.checkpoint()
    stepped(name, cache, branch_at=20)
    for _ in range(2):
        cache.rewind(20, checkpoint)
        assert cache.get_seq_length() == 20
        close(stepped(name, cache), expected)
