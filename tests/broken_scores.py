"""Scores, selections and their kin with one planted fault each, and unusual ones that are sound."""

from dataclasses import dataclass, replace

import torch
from kvplugins_pages import PagedKV

import kvplugins
from broken import Int8, caught_by
from kvplugins_policies.kernels import reference
from kvplugins_policies.kivi import Kivi
from kvplugins_policies.quest import Quest


def is_real(view):
    return view.positions >= 0


def mean_key(view):
    return view.keys.float().sum(2, keepdim=True) / is_real(view).sum(2)[..., None, None].clamp_min(1)


@dataclass(frozen=True)
class Outliers(kvplugins.Score):
    """The keys furthest from the mean."""

    budget: int | None = 10
    examples = ()

    def centre(self, view):
        return mean_key(view)

    def score(self, view):
        return (view.keys.float() - self.centre(view)).norm(dim=3)


@dataclass(frozen=True)
class Merging(Outliers):
    """Each evicted token is averaged into the latest one before it that stays, by the tokens that each stands for."""

    sinks = 1
    window = 2

    def observe(self, view):
        return replace(view, state={"tokens": view.state.get("tokens", is_real(view).float()).clamp_min(1)})

    def rewrite(self, view, stays):
        owners = (torch.arange(stays.shape[2], device=stays.device) * stays).cummax(2).values
        weights = view.state["tokens"] * is_real(view)
        tokens = torch.zeros_like(weights).scatter_add(2, owners, weights)

        def merged(x):
            weighted = x.float() * weights.unsqueeze(3)
            sums = torch.zeros_like(weighted).scatter_add(2, owners.unsqueeze(3).expand_as(x), weighted)
            return sums / tokens.clamp_min(1).unsqueeze(3)

        return replace(view, keys=merged(view.keys), values=merged(view.values), state={"tokens": tokens})


@dataclass(frozen=True)
class Threshold(Outliers):
    """Each head keeps the tokens that score above its mean."""

    window = 1

    def threshold(self, finite):
        return finite.nanmean(2, keepdim=True)

    def head_counts(self, view, scores):
        return (scores > self.threshold(scores.where(scores.isfinite(), torch.nan))).sum(2, keepdim=True)


@dataclass(frozen=True)
class Both(Outliers, Int8):
    budget: int | None = 20


SOUND = {"merging": Merging, "threshold": Threshold, "both": Both}


@caught_by("score.best")
class AsksForNoEviction(Outliers):
    def for_layer(self, layer):
        return replace(self, budget=None, keep=1.0)


@caught_by("score.best")
class AddsNoise(Outliers):
    generator = torch.Generator().manual_seed(0)

    def score(self, view):
        return super().score(view) + torch.rand(view.positions.shape, generator=self.generator)


@caught_by("score.schedule")
class ShrinksItsOwnBudget(Outliers):
    def score(self, view):
        vars(self)["budget"] = max(self.budget - 1, 1)
        return super().score(view)


@caught_by("score.padding")
class CountsPaddingIntoAMean(Outliers):
    def centre(self, view):
        return view.keys.float().mean(2, keepdim=True)


@caught_by("score.padding")
class FindsSinksByColumn(Outliers):
    def score(self, view):
        return super().score(view) + 100 * (torch.arange(view.keys.shape[2]) < 2)


@caught_by("score.rows")
class AveragesOverTheBatch(Outliers):
    def centre(self, view):
        return mean_key(view).mean(0, keepdim=True)


@caught_by("score.state")
class RemembersItsRowNumber(Outliers):
    def observe(self, view):
        return replace(view, row_state=view.row_state or {"row": torch.arange(len(view.keys))})

    def centre(self, view):
        return mean_key(view)[view.row_state["row"].clamp_max(len(view.keys) - 1)]


@caught_by("score.pure")
class KeepsStateOnTheInstance(Outliers):
    def centre(self, view):
        latest = mean_key(view)
        earlier = vars(self).get("earlier", latest)
        vars(self)["earlier"] = latest[:1]
        return earlier


@caught_by("score.pure")
class SeedsTheGlobalGeneratorToScore(Outliers):
    def score(self, view):
        torch.manual_seed(0)
        return (view.keys.float() @ torch.randn(view.keys.shape[3])).abs()


@caught_by("score.finite")
class DividesByTheNorm(Outliers):
    def score(self, view):
        return super().score(view) / view.keys.float().norm(dim=3)


@caught_by("score.finite")
class KeepsTheVarianceOfOneToken(Outliers):
    def observe(self, view):
        squares = (view.keys.float() - mean_key(view)).square().sum(3) * is_real(view)
        return replace(view, row_state={"variance": squares.sum(2) / (is_real(view).sum(2) - 1)})


@caught_by("dtype.kept")
class MultipliesByFloat32(Outliers):
    def score(self, view):
        return view.keys @ torch.ones(view.keys.shape[3])


@caught_by("score.head_counts")
class SharesAThresholdAcrossRows(Threshold):
    def threshold(self, finite):
        return finite.nanmean()


@caught_by("score.rewrite")
class MergesPaddingToo(Outliers):
    def rewrite(self, view, stays):
        gone = (~stays).unsqueeze(3)
        return replace(view, values=view.values + (view.values * gone).sum(2, True) / gone.sum(2, True).clamp_min(1))


@caught_by("score.memory")
class LogsEveryKey(Outliers):
    def observe(self, view):
        logged = [*view.row_state.values(), view.keys[:, :, -view.new :]]
        return replace(view, row_state={"keys": torch.cat(logged, 2)})


@caught_by("score.options")
class AssumesABudget(Outliers):
    def score(self, view):
        age = view.positions.amax(2, keepdim=True) - view.positions
        return super().score(view) + 100 * (age < self.budget // 2)


@caught_by("score.chunks")
class ForgetsEarlierChunks(Outliers):
    def observe(self, view):
        latest = replace(view, keys=view.keys[:, :, -view.new :], positions=view.positions[..., -view.new :])
        return replace(view, row_state={"centre": mean_key(latest)})

    def centre(self, view):
        return view.row_state["centre"]


@dataclass(frozen=True)
class Bounds(Quest):
    budget: int = 8
    whole_layers: int = 0
    examples = ()


@caught_by("selection.reads")
class RanksByTheNumberOfTheBlock(Bounds):
    def rank(self, query, summaries):
        ranks = super().rank(query, summaries)
        return ranks + 100 * (torch.arange(ranks.shape[2]) == 1)


@caught_by("selection.blocks")
class CentresOnAllBlocks(Bounds):
    def summarize(self, keys):
        return super().summarize(keys - keys.mean((2, 3), keepdim=True))


@caught_by("selection.blocks")
class TakesASoftmaxOverBlocks(Bounds):
    def rank(self, query, summaries):
        return super().rank(query, summaries).softmax(2)


@caught_by("selection.rows")
class AveragesTheQueriesOfTheBatch(Bounds):
    def rank(self, query, summaries):
        return super().rank(query.mean(0, keepdim=True), summaries)


@caught_by("selection.pure")
class ScalesItsSummariesInPlace(Bounds):
    def rank(self, query, summaries):
        return super().rank(query, {"bounds": summaries["bounds"].mul_(0.25)})


@caught_by("selection.pure")
class RemembersTheLastQuery(Bounds):
    def rank(self, query, summaries):
        earlier = vars(self).get("earlier", query)
        vars(self)["earlier"] = query
        return super().rank(query + earlier, summaries)


@caught_by("selection.finite")
class DividesByTheSpread(Bounds):
    def summarize(self, keys):
        return super().summarize(keys / keys.std(3, keepdim=True))


@caught_by("window.reposition")
class LeavesItsSinksWhereTheyWere(PagedKV):
    window = kvplugins.Window(4, sinks=2, reposition=True)

    def mask_span(self, tokens):
        held = min(self.seen, self.window.held)
        return held + tokens, self.seen - held

    def update(self, keys, values):
        gone = self.window.start(self.seen)
        return tuple(torch.cat([x[:, :, :2], x[:, :, 2 + gone :]], 2) for x in super().update(keys, values))


@caught_by("attention.starts")
@dataclass(frozen=True)
class AttentionIgnoresStarts(Kivi):
    group_size: int = 4
    residual: int = 4
    examples = ()

    def understands(self, layer):
        return ("segments", "starts")

    def attend(self, attention):
        attention.segments = [
            segment if segment.starts is None else replace(segment, starts=segment.starts * 0)
            for segment in attention.segments
        ]
        return reference.attend(attention, self._packing).to(attention.query.dtype)


@caught_by("calibration.repeatable")
@dataclass(frozen=True)
class MeasuresRandomTokens(Int8, kvplugins.Calibratable):
    @classmethod
    def measure(cls, sample):
        return {"sum": sample.keys[:, torch.randperm(sample.keys.shape[1])[:8]].sum(1)}
