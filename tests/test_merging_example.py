"""examples/merging, against a plain loop."""

from dataclasses import dataclass

import kvplugins_merging
import pytest
import torch
from torch.overrides import TorchFunctionMode

import kvplugins
from models import SMALL_KIVI, close, generate, left_padded, tiny, tokens

OPTIONS = "window=2, sinks=1, similarity=0.3"
BUDGET = f"merging(budget=12, every=3, {OPTIONS})"
KEEP = f"merging(keep=0.5, {OPTIONS})"


@pytest.fixture(autouse=True)
def example(install):
    install(kvplugins_merging)
    return kvplugins_merging


def merged_by_loop(keys, values, sizes, attention, stays):
    """One head's values and sizes after an eviction under OPTIONS, for the tokens that stay."""
    groups = {token: [token] for token in range(len(keys)) if stays[token]}
    for token in range(len(keys)):
        if not stays[token]:
            cosine, target = max((keys[token].dot(keys[t]) / keys[t].norm(), t) for t in list(groups)[1:-2])
            if cosine / keys[token].norm() >= 0.3:
                groups[target].append(token)
    weights = [size * share for size, share in zip(sizes, attention)]
    means = [sum(weights[t] * values[t] for t in group) / sum(weights[t] for t in group) for group in groups.values()]
    return torch.stack(means), [sum(sizes[t] for t in group) for group in groups.values()]


def test_the_cache_holds_what_a_plain_loop_merges(example, install, monkeypatch):
    evictions = []

    @dataclass(frozen=True)
    class Watched(example.Merging):
        def rewrite(self, view, stays):
            if view.layer.index == 1:
                evictions.append((view.keys.clone(), view.values.clone(), view.attention(), stays))
            return super().rewrite(view, stays)

    install(package="watcher", watched=Watched)
    monkeypatch.setattr(example, "CHUNK", 7)
    model = tiny("llama")
    cache = kvplugins.make_cache(model, BUDGET.replace("merging", "watched"))
    sizes = [[], []]  # by head; the loop keeps its own
    for ids in tokens(60).split(20, 1):
        model(ids, cache=cache)
        keys, values, attention, stays = (x[0] for x in evictions.pop())
        for head in range(2):
            expected, sizes[head] = merged_by_loop(
                keys[head], values[head], sizes[head] + [1] * 20, attention[head], stays[head]
            )
            close(cache.layers[1].values[0, head], expected)
            assert torch.equal(cache.layers[1].keys[0, head], keys[head, stays[head]])
    assert all(12 < sum(held) < 60 and max(held) > 2 for held in sizes)  # some tokens merged, and some did not


@pytest.mark.parametrize("spec", [BUDGET, KEEP, f"merging(keep=0.5, per_head='adaptive', {OPTIONS})"])
def test_a_padded_row_is_as_it_is_alone(spec):
    model, lengths = tiny("llama"), [30, 19, 3]
    ids, mask = left_padded(lengths)
    batch = generate(model, ids, spec, mask=mask)
    for row, length in enumerate(lengths):
        close(batch.logits[row], generate(model, ids[row : row + 1, -length:], spec).logits[0], 1e-3)


def test_a_codec_seals_the_merged_values():
    def values(spec):
        return generate(tiny("llama"), tokens(40), spec, new=1).cache.layers[0].values

    close(values(f"{KEEP}+{SMALL_KIVI}"), values(KEEP), 0.05)
    assert (values(KEEP) - values(KEEP.replace("0.3", "None"))).abs().max() > 0.5


@pytest.mark.parametrize("spec", [BUDGET, f"{BUDGET}+{SMALL_KIVI}"])
def test_a_session_file_keeps_the_sizes(spec, tmp_path):
    model, ids = tiny("llama"), tokens(50)
    session = kvplugins.Session(model, spec)
    session.logits(ids[:, :30])
    session.save(tmp_path / "session.safetensors")
    loaded = kvplugins.Session.load(tmp_path / "session.safetensors", model)
    for length in (40, 50):  # the second call reads what the first merged, by the loaded sizes
        close(loaded.logits(ids[:, :length]), session.logits(ids[:, :length]), 1e-6)
        assert loaded.reused == length - 10


def test_no_tensor_has_tokens_by_tokens(example):
    sizes = []

    class Sizes(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        example.nearest(torch.ones(1, 1, 2000, 4), torch.ones(1, 1, 2000, dtype=torch.bool))
    assert max(sizes) == example.CHUNK * 2000


@pytest.mark.parametrize(("option", "value"), [("similarity", 2.0), ("window", 0)])
def test_a_bad_option_is_refused(option, value):
    with pytest.raises(kvplugins.KVPluginsError, match=f"{option} must be"):
        kvplugins.plan(tiny("llama"), f"merging(keep=0.5, {option}={value})")
