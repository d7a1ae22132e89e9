"""Forks, beams, samples and checkpoints share their past, and nothing that one of them does reaches another."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch

import kvplugins
from kvplugins._storage.room import MAX_PIECES
from kvplugins_conformance._storages import reachable_bytes
from models import SMALL_KIVI, close, generate, layers_config, noise, numbered, tiny, tokens

FULL = layers_config("full")


def bytes_of(*caches):
    """Found by walking their attributes, and not by asking them."""
    return reachable_bytes(SimpleNamespace(parts=[layer.parts for cache in caches for layer in cache.layers]))


def pieces(cache):
    store = cache.layers[0].parts["kv"]._history.store
    return max(len(store.sealed.pieces), len(store.exact.pieces))


@pytest.mark.parametrize(("spec", "most"), [("auto", 1.3), ("kivi", 1.8), ("offloaded", 1.3)])
def test_forks_of_a_session_share_its_past(spec, most):
    model, ids = tiny("llama"), tokens(2000)
    session = kvplugins.Session(model, spec)
    session.logits(ids)
    alone, forks = bytes_of(session._prefix.cache), [session.fork() for _ in range(8)]
    prompts = [torch.cat([ids, tokens(4, seed=seed)], 1) for seed in range(8)]
    found = [fork.logits(prompt) for fork, prompt in zip(forks, prompts)]
    assert bytes_of(*(item._prefix.cache for item in (session, *forks))) < most * alone
    assert found[3].equal(session.logits(prompts[3]))


@pytest.mark.parametrize("options", [{"num_beams": 4}, {"do_sample": True, "num_return_sequences": 4}])
@pytest.mark.parametrize(("spec", "most"), [("auto", 1.15), ("kivi(residual=16)", 1.7)])
def test_beams_and_samples_share_their_prompt(spec, most, options):
    model, ids = tiny("llama"), tokens(1200, rows=2)
    branched = generate(model, ids, spec, **options)
    assert branched.cache.nbytes == bytes_of(branched.cache) < most * generate(model, ids, spec).cache.nbytes
    if spec == "auto":
        close(branched.logits, generate(model, ids, **options).logits, 5e-4)


def test_checkpoints_share_a_window_with_their_session():
    model, ids = tiny("mistral", sliding_window=1000), tokens(1200)
    session = kvplugins.Session(model)
    for end in range(1100, 1200, 10):
        session.logits(ids[:, :end])
    assert session.nbytes < 1.4 * session.plan.nbytes(1200)
    close(session.logits(ids[:, :1151]), model(ids[:, :1151], use_cache=False).logits[:, -1], 5e-4)
    assert session.reused >= 1149


@pytest.mark.parametrize("spec", ["auto", "kivi(residual=8, group_size=8)", "sliding(window=3000)"])
def test_segments_stay_few_over_many_steps(spec):
    cache, x, most = kvplugins.make_cache(FULL, spec), noise(1, dim=4), 0
    for _ in range(100_000 if spec == "auto" else 20_000):
        cache.update(x, x, 0)
        most = max(most, pieces(cache))
    assert 1 < most <= MAX_PIECES
    assert cache.nbytes < 1.15 * cache.plan.nbytes(cache.get_seq_length())


@pytest.mark.parametrize("spec", ["auto", "kivi(residual=8, group_size=8)"])
def test_segments_stay_few_over_many_turns_that_fork_and_crop(spec):
    cache, x, most = kvplugins.make_cache(FULL, spec), noise(40), 0
    for _ in range(1000):
        cache = copy.deepcopy(cache)
        cache.update(x, x, 0)
        cache.crop(-3)
        most = max(most, pieces(cache))
    assert 1 < most <= MAX_PIECES
    assert cache.nbytes < 1.15 * cache.plan.nbytes(37_000)


def test_no_step_copies_more_than_a_small_share_of_the_history(monkeypatch):
    cache, x = kvplugins.make_cache(FULL), noise(8, dim=1)
    copied, copy_ = [], torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, source: copied.append(source.shape[2]) or copy_(to, source))
    for _ in range(8000):
        copied.clear()
        cache.update(x, x, 0)
        assert sum(copied) / 2 <= 200 + cache.get_seq_length() / 7


@pytest.mark.thorough_if(when=lambda spec, seed: seed >= 2)
@pytest.mark.parametrize(
    "spec", ["auto", "offloaded", "sliding(window=150)", "kivi(bits=8, group_size=1, residual=70)"]
)
@pytest.mark.parametrize("seed", range(4))
def test_a_family_of_caches_agrees_with_plain_lists(spec, seed):
    """Each token is a number that bfloat16 holds exactly, so that `kivi` with groups of one loses nothing."""
    rng, window = random.Random(seed), 149 if "sliding" in spec else 10**9
    family, handed_out = [(kvplugins.make_cache(FULL, spec), [[]])], []
    for _ in range(250):
        cache, rows = rng.choice(family)
        action = rng.choice(["step"] * 5 + ["chunk", "fork", "crop", "select", "select"])
        if action in ("step", "chunk"):
            count = rng.randint(1, 3) if action == "step" else rng.randint(9, 120)
            new = [[rng.randint(1, 250) for _ in range(count)] for _ in rows]
            expected = numbered(*(row[-window:] + fresh for row, fresh in zip(rows, new)))
            keys, values = cache.update(numbered(*new), -numbered(*new), 0)
            handed_out.append((keys, values, expected))
            rows[:] = [row + fresh for row, fresh in zip(rows, new)]
        elif action == "fork":
            family = [*family[-3:], (copy.deepcopy(cache), list(rows))]
        elif action == "crop" and cache.can_crop(count := rng.randint(1, 80)) and count < len(rows[0]):
            cache.crop(-count)
            rows[:] = [row[:-count] for row in rows]
        elif action == "select" and rows[0]:
            kept = rng.choices(range(len(rows)), k=rng.randint(1, 4))
            cache.reorder_cache(torch.tensor(kept))
            rows[:] = [rows[row] for row in kept]
        assert cache.nbytes + cache.disk_nbytes == bytes_of(cache)
    for keys, values, expected in handed_out:  # only now, after all that happened since
        assert keys.equal(expected) and values.equal(-expected)


@pytest.mark.parametrize("spec", ["auto", SMALL_KIVI])
def test_results_do_not_depend_on_how_the_past_is_cut_into_segments(spec):
    model, ids = tiny("llama"), tokens(700)
    cut = kvplugins.make_cache(model, spec)
    for chunk in ids[:, :600].split(50, 1):
        cut = copy.deepcopy(cut)
        model(chunk, cache=cut)
    whole = kvplugins.make_cache(model, spec)
    whole.load_state(cut.state())
    assert pieces(cut) > 3 and pieces(whole) == 1
    for chunk in ids[:, 600:].split([1, 3, 30, 60, 6], 1):
        assert model(chunk, cache=cut).logits.equal(model(chunk, cache=whole).logits)


@pytest.mark.parametrize("spec", ["auto", "offloaded"])
def test_a_write_in_place_takes_effect_and_reaches_no_fork(spec):
    cache = kvplugins.make_cache(FULL, spec)
    cache.update(numbered([1, 2, 3]), numbered([1, 2, 3]), 0)
    earlier = copy.deepcopy(cache)
    keys = cache.layers[0].keys
    keys[:, :, 0] = 7
    later = copy.deepcopy(cache)
    keys[:, :, 1] = 8
    found = [item.update(numbered([4]), numbered([4]), 0)[0] for item in (earlier, later, cache)]
    keys[:, :, 2] = 9
    assert [x.flatten().tolist() for x in found] == [[1, 2, 3, 4], [7, 2, 3, 4], [7, 8, 3, 4]]


def test_without_a_kernel_steps_read_one_piece_in_place(monkeypatch):
    monkeypatch.setenv("KVPLUGINS_KERNELS", "off")
    model = tiny("llama")
    cache = copy.deepcopy(generate(model, tokens(200), "auto").cache)
    for _ in range(3):
        model(tokens(1), cache=cache)
    assert pieces(cache) == 1
