"""What a `Score` or a `Selection` of a third party can rely on, against hand-written tables."""

from dataclasses import dataclass, replace

import pytest
import torch

import kvplugins
from models import SMALL_KIVI, build, close, generate, layers_config, left_padded, numbered, tiny, tokens
from scoring import Uncached


@pytest.fixture
def fed(install):
    """Makes a cache of one layer under a score, and returns it with a function that feeds rows of numbers."""

    def make(score, options):
        install(mine=score)
        cache = kvplugins.make_cache(layers_config("full"), f"mine({options})")

        def feed(*rows):
            cache.update(numbered(*rows), numbered(*rows), 0)
            return cache.layers[0].values[:, 0, :, 0].tolist()

        return cache, feed

    return make


class Largest(kvplugins.Score):
    def score(self, view):
        return view.keys[..., 0]


def test_a_budget_is_enforced_after_the_prompt_and_then_every_so_many_tokens(fed):
    _, feed = fed(Largest, "budget=2, every=3")
    assert feed([5, 1, 9, 2]) == [[5, 9]]
    assert feed([3]) == [[5, 9, 3]]
    assert feed([7]) == [[5, 9, 3, 7]]
    assert feed([4]) == [[9, 7]]
    assert feed([8, 1, 1, 1]) == [[9, 8]]


def test_the_window_and_the_sinks_stay_and_count(fed):
    _, feed = fed(type("Guarded", (Largest,), {"window": 2, "sinks": 1}), "keep=0.5")
    assert feed([0, 5, 9, 6, 7, 3, 1, 2]) == [[0, 9, 1, 2]]


def test_state_follows_its_tokens_and_rows_through_a_crop_and_a_load(fed):
    class Ageing(kvplugins.Score):
        """A token's worth is its number, less one for each scoring that it has been through."""

        def observe(self, view):
            ages = view.state.get("age", torch.zeros_like(view.positions)) + 1
            seen = view.row_state.get("seen", 0) + view.keys[:, 0, -view.new :, 0].sum(1)
            return replace(view, state={"age": ages}, row_state={"seen": seen})

        def score(self, view):
            return view.keys[..., 0] - view.state["age"]

    cache, feed = fed(Ageing, "budget=2, every=2")
    assert feed([4, 1, 9], [1, 8, 3]) == [[4, 9], [8, 3]]
    cache.batch_select_indices([1, 0])
    feed([100], [100])
    cache.crop(-1)
    cache.load_state(cache.state())
    assert feed([2.5, 0], [0, 2.5]) == [[8, 2.5], [4, 9]]
    state = cache.state()
    assert state["0.kv.score.state.age"].tolist() == [[[2, 1]], [[2, 2]]]
    assert state["0.kv.score.row_state.seen"].tolist() == [14.5, 16.5]


def test_rewrite_changes_only_what_stays_and_only_in_rows_that_lose_tokens(fed):
    class Summing(Largest):
        def rewrite(self, view, stays):
            lost = (view.values * ~stays.unsqueeze(3)).sum(2, keepdim=True)
            return replace(view, values=view.values * 10 + lost)

    cache, feed = fed(Summing, "budget=2")
    cache.set_attention_mask(torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]]))
    assert feed([5, 1, 9, 2], [7, 7, 3, 4]) == [[53, 93], [3, 4]]


def test_head_counts_can_apply_a_threshold(fed):
    class Above(Largest):
        def head_counts(self, view, scores):
            return (scores > 4).sum(2, keepdim=True)

    cache, feed = fed(Above, "keep=1")
    assert feed([5, 1, 9, 6], [1, 8, 2, 3]) == [[5, 9, 6], [8, 8, 8]]
    assert cache.state()["0.kv.positions"].tolist() == [[[0, 2, 3]], [[-1, -1, 1]]]


def test_a_score_can_tell_the_prompt_from_later_tokens(install):
    calls = []

    class Noting(Largest):
        def observe(self, view):
            calls.append((view.layer.index, view.since_prompt, view.new))
            return view

    install(mine=Noting)
    generate(tiny("llama"), tokens(10), "mine(budget=8, every=3)", 8, prefill_chunk_size=4)
    assert [call[1:] for call in calls if call[0] == 0] == [(-1, 4), (-1, 4), (0, 2), (3, 3), (6, 3)]


def test_a_score_cannot_damage_the_cache_through_its_view(fed):
    class Careless(kvplugins.Score):
        def score(self, view):
            view.values.zero_()
            view.count.zero_()
            return view.positions.neg_()

    assert fed(Careless, "keep=0.5")[1]([5, 1, 9, 2]) == [[5, 1]]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"needs": "queries"}, "needs must be a tuple"),
        ({"needs": ("hidden_states",)}, "needs must be a tuple"),
        ({"score": lambda self, view: view.keys}, "score must return"),
        ({"score": lambda self, view: view.attention()}, "needs queries"),
        ({"needs": ("queries",), "score": lambda self, view: view.attention()}, "a window above 0"),
        ({"score": lambda self, view: view.positions * torch.nan}, "a real token NaN"),
        ({"observe": lambda self, view: replace(view, values=view.values * 2)}, "other values"),
        ({"rewrite": lambda self, view, stays: replace(view, positions=view.positions + 1)}, "other positions"),
        ({"observe": lambda self, view: None}, "observe must return a view"),
        ({"observe": lambda self, view: replace(view, state={"x": view.count})}, "shape begins with"),
        ({"observe": lambda self, view: replace(view, row_state={"x": 1})}, "must be a tensor"),
        ({"head_counts": lambda self, view, scores: view.count / 2}, "must return integers"),
        ({"rewrite": lambda self, view, stays: replace(view, keys=view.keys[:, :, :2])}, "of the shape that it got"),
        ({"rewrite": lambda self, view, stays: replace(view, values=view.values / 0)}, "infinite or NaN"),
    ],
)
def test_an_authors_mistake_is_named(install, members, message):
    install(mine=type("Mine", (Largest,), members))
    with pytest.raises(kvplugins.KVPluginsError, match=message):
        generate(tiny("llama"), tokens(12), "mine(keep=0.5)", 2)


@pytest.mark.parametrize("member", ["summarize", "rank"])
def test_a_selection_of_the_wrong_shape_is_named(install, member):
    install(mine=type("Mine", (kvplugins.installed_policies()["quest"],), {member: lambda self, x, *others: x}))
    with pytest.raises(kvplugins.KVPluginsError, match=f"{member} must return"):
        generate(tiny("llama"), tokens(20), "mine(budget=8)", 2)


def test_a_score_that_raises_after_attention_leaves_a_cache_that_refuses_to_go_on(install):
    @dataclass(frozen=True)
    class Failing(kvplugins.Score):
        needs = ("queries",)

        def score(self, view):
            raise ZeroDivisionError

    install(mine=Failing)
    model, cache = tiny("llama"), kvplugins.make_cache(tiny("llama"), "mine(budget=8, every=4)")
    model(tokens(6), cache=cache)
    with pytest.raises(ZeroDivisionError):
        model(tokens(4), cache=cache)
    with pytest.raises(kvplugins.KVPluginsError, match="middle of a step"):
        model(tokens(1), cache=cache)


@pytest.mark.parametrize(
    ("name", "spoiled"),
    [
        ("positions", lambda x: x - 2),
        ("score.settled", lambda x: x + 100),
        ("score.asked.queries", lambda x: x[..., 1:]),
        ("score.summed_attention", lambda x: x[:, :1]),
        ("score.checked", None),
    ],
)
def test_a_state_that_does_not_fit_is_refused(name, spoiled):
    cache = generate(tiny("llama"), tokens(20), f"h2o(budget=8, every=4)+{SMALL_KIVI}", 3).cache
    state = cache.state()
    x = state.pop(f"0.kv.{name}")
    with pytest.raises(kvplugins.KVPluginsError, match="does not fit"):
        cache.load_state(state | ({f"0.kv.{name}": spoiled(x)} if spoiled else {}))


@pytest.mark.parametrize("other", ["knorm(budget=8)", "expected_attention(budget=8)"])
def test_the_state_of_a_score_with_other_needs_is_refused(other):
    ours, theirs = (generate(tiny("llama"), tokens(20), spec, 1).cache for spec in ("h2o(budget=8)", other))
    for cache, state in ((ours, theirs.state()), (theirs, ours.state())):
        with pytest.raises(kvplugins.KVPluginsError, match="another score"):
            cache.load_state(state)


def test_gradients_pass_through_all_that_a_rewrite_leaves_alone(fed):
    class Capping(Largest):
        def rewrite(self, view, stays):
            return replace(view, values=view.values.clamp_max(6))

    cache, x = fed(Capping, "keep=0.5")[0], numbered([5, 1, 9, 2]).requires_grad_()
    with torch.enable_grad(), pytest.warns(UserWarning, match="no gradient passes"):
        cache.update(x, x, 0)
        _, values = cache.update(numbered([0]), numbered([0]), 0)
        assert torch.autograd.grad(values.contiguous().sum(), x)[0].flatten().tolist() == [1, 0, 0, 0]


def test_a_mask_that_hides_tokens_after_they_were_scored_is_refused():
    model, cache = tiny("llama"), kvplugins.make_cache(tiny("llama"), "knorm(budget=8)")
    model(tokens(20), cache=cache)
    with pytest.raises(kvplugins.KVPluginsError, match="hides tokens that it showed"):
        model(tokens(1), attention_mask=(torch.arange(21) >= 5)[None], cache=cache)
    model(tokens(1), cache=cache)


def test_a_draft_model_evicts_while_its_drafts_are_accepted(install):
    scored_at = []

    class Noting(Largest):
        def observe(self, view):
            scored_at.append(view.since_prompt)
            return view

    install(mine=Noting)
    model, draft = tiny("llama"), build("llama")
    draft.generation_config.update(cache_implementation="plugin:mine(budget=500, every=4)", num_assistant_tokens=3)
    generate(model, tokens(10), None, 30, assistant_model=draft, pad_token_id=None)
    assert max(scored_at) >= 16


def test_a_selection_breaks_ties_alike_in_a_padded_row_and_cannot_touch_the_query(install):
    def rank(self, query, summaries):
        return summaries["bounds"][..., 0] * query.zero_().sum()

    install(mine=type("Mine", (kvplugins.installed_policies()["quest"],), {"rank": rank}))
    model, (ids, mask) = tiny("llama"), left_padded([61, 42])
    alone = generate(model, ids[1:, -42:], "mine(budget=12)", 3).logits[0]
    close(generate(model, ids, "mine(budget=12)", 3, mask).logits[1], alone)
    visible = torch.ones(2, 43, 43, dtype=torch.bool)
    visible[:, 42, 3:36] = False  # the first block of 3 stays, the latest 4 tokens, and one more block
    sequence = torch.cat([ids[1, -42:], alone[:1].argmax(1)])
    close(Uncached("llama")(sequence, {2: visible, 3: visible})[-1], alone[1])
