"""What `compare` and `eval` measure, against models that run without a cache. Nothing here needs the harness."""

import json
from dataclasses import dataclass

import pytest

import kvplugins
from kvplugins._tools import measure
from kvplugins._tools.likelihood import Scorer
from kvplugins._tools.plot import plot_results
from kvplugins.hf.stock import stock_caches
from masked import log_likelihood, log_probabilities
from models import SMALL_KIVI, long_rope_model, tiny, tokens
from test_cli import run  # noqa: F401

PROMPT, SCORED = 48, 10


def sharp():
    """Its predictions depend strongly on its context."""
    return tiny("llama", initializer_range=0.3)


def measured(*specs, passages=1):
    model = sharp()
    trial = measure.Trial(
        model, tokens(PROMPT + SCORED + 1, passages), PROMPT, stock_caches(model.config)[measure.EXACT]
    )
    for spec in specs:
        trial.add(spec, measure.plugin_cache(model, spec))
    return trial.results()


def test_kl_and_recall_are_those_of_a_masked_model():
    def kl(ids):
        exact, windowed = (log_probabilities(sharp(), ids, window, PROMPT)[PROMPT:] for window in (None, 8))
        return float((exact.exp() * (exact - windowed)).sum(1).mean())

    passages = tokens(PROMPT + SCORED + 1, 3).tolist()
    kls, recalls = [kl(ids[:-1]) for ids in passages], [kl(ids[:PROMPT] + ids[24:34]) for ids in passages]
    exact, windowed = measured("auto", "sliding(window=8)", passages=3)
    assert max(exact.recall_spread) < 1e-6 and min(recalls) > 0.01
    assert (windowed.kl, *windowed.kl_spread) == pytest.approx((sum(kls) / 3, min(kls), max(kls)), rel=1e-3)
    expected = sum(recalls) / 3, min(recalls), max(recalls)
    assert (windowed.recall, *windowed.recall_spread) == pytest.approx(expected, rel=1e-3)


@pytest.fixture
def scorings(install):
    """The last position that the policy `spy` is shown at each scoring."""
    shown = []

    @dataclass(frozen=True, kw_only=True)
    class Spy(kvplugins.Score):
        needs = ("queries",)
        window = 2

        def score(self, view):
            if view.layer.index == 0:
                shown.append(int(view.positions.max()))
            return view.positions.float()

    install(spy=Spy)
    return shown


def test_a_score_sees_only_the_prompt_under_keep(scorings):
    measured("spy(keep=0.5)")
    assert scorings == [PROMPT - 1] * 2  # for the repeat, and for the text that follows


def test_a_budget_scores_when_decoding_would(scorings):
    measured("spy(budget=16, every=4)")
    assert scorings[:6] == [PROMPT - 1, PROMPT + 3, PROMPT + 7] * 2


def test_a_selection_selects():
    (result,) = measured("quest(budget=16, whole_layers=0)")
    assert result.kl > 0.01 and result.recall > 0.01


def test_the_plot_takes_a_cache_that_gave_nan(tmp_path):
    nan = float("nan")
    plot_results(
        [measure.Result("$broken", 9, 0, 1, 1, nan, nan, 0, nan, (nan,) * 2, (nan,) * 2)], "", tmp_path / "a.svg"
    )
    assert "recall: a repeat" in (tmp_path / "a.svg").read_text()


def test_compare_says_which_text_it_took(run, folder):  # noqa: F811
    arguments = "compare", folder(), "-p", "sliding(window=4)", "--no-stock", "--tokens", 40, "--scored", 16
    written = json.loads(run(*arguments, "--json")[1])
    assert [written[key] for key in ("text", "text_source", "passages", "recall_tokens")] == [None, "model", 2, 10]
    windowed, exact = written["results"]
    assert 0 == exact["recall"] < windowed["recall_spread"][0] < windowed["recall"] < windowed["recall_spread"][1]
    table = run(*arguments, "--text", "story.txt")[1]
    assert "on 'story.txt'" in table and " recall " in table and table.count("0.0000 (0.0000-0.0000)") >= 2


def test_a_model_without_keys_writes_its_text_too(run, folder):  # noqa: F811
    assert run("compare", folder("mamba2"), "--no-stock", "--tokens", 8, "--scored", 2, "--passages", 1)[0] == 0


CONTEXT = tokens(40)[0].tolist()
CHOICES = [[7], [9, 8, 7], tokens(20, seed=1)[0].tolist()]


@pytest.mark.parametrize(("spec", "window"), [("auto", None), ("static", None), ("sliding(window=8)+offloaded", 8)])
@pytest.mark.parametrize("context", [CONTEXT, CONTEXT[:1]], ids=["long", "one token"])
def test_likelihoods_are_those_of_a_masked_model(spec, window, context):
    scorer = Scorer(sharp(), spec)
    expected = [log_likelihood(sharp(), context, choice, window) for choice in CHOICES]
    assert [found.log_probability for found in scorer.choices(context, CHOICES)] == pytest.approx(expected, abs=1e-3)
    whole = log_probabilities(sharp(), context + CHOICES[2][:-1], window)[-20:]
    expected = float(whole[range(20), CHOICES[2]].sum())
    assert scorer.running_text(context, CHOICES[2]).log_probability == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "spec", [SMALL_KIVI, "snapkv(keep=0.5, window=4)", "h2o(budget=12)", "quest(budget=16, whole_layers=0)"]
)
def test_the_first_token_depends_on_the_policy_and_no_choice_on_another(spec):
    scorer = Scorer(sharp(), spec)
    together = scorer.choices(CONTEXT, CHOICES[::-1])[::-1]
    assert abs(together[0].log_probability - log_likelihood(sharp(), CONTEXT, CHOICES[0])) > 1e-4
    assert together[1] == pytest.approx(scorer.choices(CONTEXT, CHOICES[1:2])[0], abs=1e-4)


def test_a_context_is_computed_once_and_a_score_sees_no_choice(fed, scorings):
    shapes = fed(sharp())
    Scorer(sharp(), "spy(keep=0.5)").choices(CONTEXT, CHOICES[:2])
    assert shapes == [(1, 39), (1, 1), (1, 1), (1, 1)] and scorings == [38]


def test_what_would_score_wrongly_is_refused():
    with pytest.raises(kvplugins.KVPluginsError, match="budget= in place of keep="):
        Scorer(sharp(), "keydiff(keep=0.5)").running_text([1], CONTEXT)
    scorer = Scorer(long_rope_model(), "auto")
    with pytest.raises(kvplugins.KVPluginsError, match="rotates all its keys anew past 12"):
        scorer.choices(CONTEXT[:12], CHOICES[:2])
    for context in (CONTEXT[:10], CONTEXT[:14]):
        expected = log_likelihood(long_rope_model(), context, CHOICES[1])
        assert scorer.choices(context, CHOICES[1:2])[0].log_probability == pytest.approx(expected, abs=1e-3)
