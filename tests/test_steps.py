"""After any exception, a cache is as it was before the step, or refuses to go on."""

import copy
import itertools
import sys
from dataclasses import dataclass

import peft
import pytest

import kvplugins
from models import SMALL_KIVI, assert_same_state, build, close, generate, noise, state_of, tiny, tokens

USES = [
    lambda model, cache: model(tokens(1), cache=cache),
    lambda model, cache: model(tokens(1), cache=copy.deepcopy(cache)),
    lambda model, cache: generate(model, tokens(30), cache=cache),
    lambda model, cache: cache.update(noise(1), noise(1), len(cache) - 1) if cache.layers[-1].kv else cache.state(),
    lambda model, cache: cache.state(),
    lambda model, cache: cache.crop(-1),
    lambda model, cache: cache.batch_repeat_interleave(2),
]


def assert_refuses_until_reset(model, cache):
    for use in USES:
        with pytest.raises(kvplugins.KVPluginsError, match="middle of a step"):
            use(model, cache)
    cache.reset()
    close(model(tokens(3), cache=cache).logits, model(tokens(3), use_cache=False).logits)


def fail_in(module, error=KeyboardInterrupt):
    def hook(*_):
        raise error

    return module.register_forward_hook(hook)


@pytest.mark.parametrize("where", ["model.embed_tokens", "model.layers.1", "lm_head"])
@pytest.mark.parametrize("spec", ["auto", "offloaded"])
@pytest.mark.parametrize("in_generate", [False, True])
def test_an_exact_cache_takes_a_failed_step_back(spec, where, in_generate):
    model, ids = build("llama"), tokens(29)
    cache = model(ids[:, :20], cache=kvplugins.make_cache(model, spec)).cache
    before = state_of(cache)
    with fail_in(model.get_submodule(where)), pytest.raises(KeyboardInterrupt):
        generate(model, ids, cache=cache) if in_generate else model(ids[:, 20:], cache=cache)
    assert_same_state(cache, before)
    close(model(ids[:, 20:], cache=cache).logits, model(ids, use_cache=False).logits[:, 20:])


@pytest.mark.parametrize(
    ("name", "spec"),
    [("llama", SMALL_KIVI), ("mistral", "auto"), ("falcon_h1", "auto"), ("llama", "static(max_length=64)")],
)
@pytest.mark.parametrize("where", ["model.layers.1", "lm_head"])
def test_any_other_refuses_to_go_on(name, spec, where):
    model = build(name)
    cache = model(tokens(20), cache=kvplugins.make_cache(model, spec)).cache
    with fail_in(model.get_submodule(where), MemoryError), pytest.raises(MemoryError):
        model(tokens(9), cache=cache)
    assert_refuses_until_reset(model, cache)


@pytest.mark.parametrize(("name", "spec"), [("falcon_h1", SMALL_KIVI), ("bart", "auto")])
def test_a_first_step_that_fails_leaves_an_empty_cache(name, spec):
    model = build(name)
    cache = kvplugins.make_cache(model, spec)
    with fail_in(model.lm_head), pytest.raises(KeyboardInterrupt):
        generate(model, tokens(9, rows=2, seed=3), cache=cache)
    close(generate(model, tokens(5), cache=cache).logits, generate(model, tokens(5), spec).logits)


def test_a_step_in_which_a_hook_edited_the_cache_is_not_passed_off_as_undone():
    model = build("llama")
    cache = model(tokens(20), cache=kvplugins.make_cache(model)).cache

    def steer(*_):
        cache.layers[0].values.mul_(2)

    with model.model.layers[0].register_forward_hook(steer), fail_in(model.lm_head), pytest.raises(KeyboardInterrupt):
        model(tokens(9), cache=cache)
    assert_refuses_until_reset(model, cache)


def test_a_peft_model_takes_a_failed_step_back():
    model, ids = peft.get_peft_model(build("llama"), peft.LoraConfig(task_type="CAUSAL_LM")), tokens(29)
    cache = model(ids[:, :20], cache=kvplugins.make_cache(model)).cache
    with fail_in(model.lm_head), pytest.raises(KeyboardInterrupt):
        model(ids[:, 20:], cache=cache)
    close(model(ids[:, 20:], cache=cache).logits, model(ids, use_cache=False).logits[:, 20:])


@pytest.mark.parametrize("wrong", [lambda view: 1 / 0, lambda view: view.positions[..., :1]])
@pytest.mark.parametrize("direct", [False, True])
def test_a_score_that_fails_on_one_layer(wrong, direct, install):
    @dataclass(frozen=True)
    class Fails(kvplugins.Retention):
        budget: int = 25

        def score(self, view):
            return wrong(view) if view.layer.index == 1 else view.positions

    install(fails=Fails)
    model = tiny("llama")
    cache = model(tokens(20), cache=kvplugins.make_cache(model, "fails")).cache
    with pytest.raises((ZeroDivisionError, kvplugins.KVPluginsError)):
        cache.update(noise(9), noise(9), 1) if direct else model(tokens(9), cache=cache)
    assert_refuses_until_reset(model, cache)


@pytest.mark.parametrize(("name", "spec"), [("mamba2", "auto"), ("llama", "auto"), ("falcon_h1", SMALL_KIVI)])
def test_ctrl_c_at_any_line_never_leaves_a_wrong_cache(name, spec):
    model = build(name, num_hidden_layers=2)
    start = model(tokens(9), cache=kvplugins.make_cache(model, spec)).cache
    stepped = model(tokens(1), cache=copy.deepcopy(start)).cache
    whole = [model(tokens(2), cache=copy.deepcopy(cache)).logits for cache in (start, stepped)]
    outcomes = []
    for line in itertools.count(0, 5):
        cache, lines = copy.deepcopy(start), itertools.count()

        def trace(frame, event, _, line=line, lines=lines):
            if "kvplugins" not in frame.f_globals["__name__"] and "modeling_" not in frame.f_globals["__name__"]:
                return None
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        earlier = sys.gettrace()
        try:
            sys.settrace(trace)
            model(tokens(1), cache=cache)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
        try:
            found = model(tokens(2), cache=cache).logits
        except kvplugins.KVPluginsError:
            outcomes.append("refuses")
        else:
            outcomes.append("before" if found.equal(whole[0]) else "after" if found.equal(whole[1]) else "wrong")
    # Only a Ctrl-C on the very last line, once the step is complete, may leave it taken.
    assert len(outcomes) > 30 and set(outcomes[:-1]) <= {"before", "refuses"} and outcomes[-1] != "wrong"
