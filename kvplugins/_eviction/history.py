"""The history of a layer under a `Score`: the order of a scoring, and what it adds to crops, rows and files.

A scoring has three stages: `_score_layer`, `_evict` and `_finish_scoring`. Layers that share a budget do each together.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import KVPluginsError, UnfinishedError
from .._format import layer as layer_format
from .._policy import Score
from .._storage.choices import Choices
from .._storage.coding import sealable_blocks
from .._storage.entries import KEYS, Entries, named, of_role, take, with_axes_of
from .._storage.history import History, Marks
from .._storage.keepers import KeepChosen
from .._storage.scores import scores_of
from .._view import View
from . import counts
from .choose import staying
from .compact import compact
from .declarations import has_own_counts, has_uneven_heads, observes, rewrites, sees_queries
from .queries import NewQueries, Queries
from .schedule import Schedule, interval
from .showing import Showing
from .state import ScoreState

_LARGEST_SCORE = 1e30  # so that sums stay finite, and infinity can mean that a token must stay


class _Scoring(NamedTuple):
    """What a layer has found before it evicts."""

    scores: Tensor
    """By stored column: infinity for a token that must stay, and minus infinity for padding and holes."""
    kept: Tensor
    """`[batch, heads or 1, 1]`: how many tokens a head keeps."""
    is_too_long: Tensor
    """`[batch, 1, 1]`: whether the row has seen more tokens than it may keep."""


@contextmanager
def _calling_a_score(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class ScoredHistory(History):
    """Between two scorings it only appends. It seals after a scoring, so that a score sees new tokens exact."""

    keeper: KeepChosen

    def __init__(self, like: Entries, choices: Choices) -> None:
        super().__init__(like, choices)
        assert isinstance(choices.retention, Score)
        self._rule = choices.retention
        self._depth = choices.depth
        self._sees_queries = sees_queries(self._rule)
        self.schedule = Schedule(interval(self._rule) if self._rule.budget else None)
        self._queries = Queries()
        self._state = ScoreState()
        self._observed = 0
        """The length at the last `observe`."""

    # A step

    def note_appended(self, tokens: Entries, count: int, marks: Marks) -> None:
        super().note_appended(tokens, count, marks)
        if marks.real is not None:
            self.keeper.make_holes_of(~marks.real)
        self.schedule.appended(self.seen, marks.prompt_end, marks.is_scored_whole)

    @property
    def awaits_queries(self) -> bool:
        return self._sees_queries and self._queries.end < self.seen and not self.schedule.is_over

    def note_queries(self, new: NewQueries) -> None:
        new_tokens = self.seen - self._queries.end
        if new.query.shape[2] != new_tokens:
            raise KVPluginsError(
                f"{type(self._rule).__name__} needs one query for each of {new_tokens} new tokens, "
                f"but the model's attention has {new.query.shape[2]}. Use a score that needs none, such as keydiff."
            )
        self._queries = self._queries.extended(new)

    @property
    def is_due(self) -> bool:
        return self.schedule.is_due(self.seen) and not self.awaits_queries

    def settle(self) -> None:
        if self.schedule.is_over:
            super().settle()
        elif self.is_due and self._rule.per_layer != "adaptive":  # layers that share a budget wait for each other
            self.score_together([self])

    # A scoring

    @staticmethod
    def score_together(layers: Sequence["ScoredHistory"]) -> None:
        """Do what is due in one layer, or in all that share a budget."""
        try:
            scorings = {}
            for layer in layers:
                if scoring := layer._score_layer():
                    scorings[layer] = scoring
            if scorings and layers[0]._rule.per_layer == "adaptive":
                shares = counts.shared_by_layers(
                    scores=[scoring.scores for scoring in scorings.values()],
                    counts=[scoring.kept for scoring in scorings.values()],
                    least=max(counts.least_count(layer._rule) for layer in scorings),
                )
                for layer, share in zip(scorings, shares):
                    scorings[layer] = scorings[layer]._replace(kept=share)
            for layer, scoring in scorings.items():
                layer._evict(scoring)
            for layer in layers:
                layer._finish_scoring()
        except KVPluginsError as error:
            raise UnfinishedError(*error.args) from error

    def _score_layer(self) -> _Scoring | None:
        """Let the score observe the new tokens. If any must go, let it score all; otherwise return None."""
        rule = self._rule
        kept, is_too_long = self._counts()
        must_evict = self.schedule.may_evict and bool(is_too_long.any())
        if not (must_evict or observes(rule)):
            return None
        with _calling_a_score(self._device):
            showing = self._showing(kept)
            if observes(rule):
                self._observe(showing)
            if not must_evict:
                return None
            scores = scores_of(rule, self._view(showing)).clamp(-_LARGEST_SCORE, _LARGEST_SCORE)
            ranks = showing.positions()
            must_stay = (ranks < rule.sinks) | (ranks > ranks.amax(2, keepdim=True) - rule.window)
            scores = scores.masked_fill(must_stay, torch.inf).masked_fill(ranks < 0, -torch.inf)
            if has_own_counts(rule):
                own = rule.head_counts(self._view(showing), scores.clone())
                kept = showing.counts_from(own).clamp_min(counts.least_count(rule))
        return _Scoring(showing.stored(scores), kept, is_too_long)

    @property
    def _scored_end(self) -> int:
        """The position up to which tokens are scored. `keep` leaves out any drafts that came with the prompt."""
        if self._rule.keep and self.schedule.prompt_end:
            return self.schedule.prompt_end
        return self.seen

    def _counts(self) -> tuple[Tensor, Tensor]:
        """Each `[batch, 1, 1]`: how many tokens of a head stay, and whether the row has seen more than that."""
        end = self._scored_end
        lengths = [end - padded for padded in self.padding.before(end, self.store.exact.rows)]
        by_row = [counts.layer_count(self._rule, self._depth, length) for length in lengths]
        kept, length = torch.tensor([by_row, lengths], device=self._device).view(2, -1, 1, 1)  # in one transfer
        if has_own_counts(self._rule):  # they may be as low as this
            return kept, length > counts.least_count(self._rule)
        return kept, length > kept

    def _ranks(self) -> Tensor:
        """`[batch, heads, stored tokens]`: each one's place among the real tokens of its row, or -1."""
        positions = self._positions(self.store.length).expand(self.store.exact.rows, self.store.heads, -1)
        return self.padding.ranks(positions)

    def _showing(self, kept: Tensor) -> Showing:
        """It decodes all stored tokens."""
        shown = self.store.length - (self.seen - self._scored_end)
        tokens = self.snapshot(self.store.length).tokens()
        since_prompt = self._scored_end - self.schedule.prompt_end if self.schedule.prompt_end else -1
        return Showing(type(self._rule).__name__, self._layer, tokens, self._ranks()[..., :shown], kept, since_prompt)

    def _view(self, showing: Showing) -> View:
        """For `score`, `head_counts` and `rewrite`, which see the queries of the score's window."""
        latest = Queries()
        if "queries" in self._rule.needs:
            latest = self._queries.between(self._scored_end - self._rule.window, self._scored_end)
        return showing.view(self._state, latest, self.padding)

    def _observe(self, showing: Showing) -> None:
        end = self._scored_end
        new_queries = self._queries.between(self._observed, end)
        view = showing.view(self._state, new_queries, self.padding, new=end - self._observed)
        if "summed_attention" in self._rule.needs:
            summed = view.attention()
            if view.summed_attention is not None:
                summed = summed + view.summed_attention
            view = replace(view, summed_attention=summed.clone())
            self._state = replace(self._state, summed_attention=showing.stored(summed))
        self._state = showing.state_from(self._rule.observe(view), view, "observe", self._state)
        self._observed = end
        self.schedule.settled = self.seen

    def _evict(self, scoring: _Scoring) -> None:
        stays = staying(self._rule, scoring.scores, scoring.kept, self.store)
        stays = stays.where(scoring.is_too_long, scoring.scores > -torch.inf)  # other rows keep all real tokens
        if rewrites(self._rule):
            self._rewrite(stays, scoring.is_too_long)
        not_scored = self.store.length - stays.shape[2]
        self._keep_only(torch.nn.functional.pad(stays, (0, not_scored), value=True))

    def _keep_only(self, stays: Tensor) -> None:
        """Free all other tokens, and seal what can be."""
        rule = self._rule
        positions = self._positions(self.store.length).expand_as(stays)
        counts_follow_scores = rule.per_layer == "adaptive" or has_uneven_heads(rule)
        equal_tails = bool(rule.keep) and counts_follow_scores
        layout = compact(self.store, stays, self._origins(positions), equal_tails)
        self.keeper.note_eviction(take(positions, layout.sources).masked_fill(~layout.is_filled, -1), self.seen)
        if rule.budget:  # under `keep`, the score is never called again
            self._state = self._state.moved(layout.sources, stays.shape[2])
        self._free_holes()
        self.schedule.settled = self.seen

    def _rewrite(self, stays: Tensor, is_too_long: Tensor) -> None:
        """Let the score change the tokens that stay, and its state.

        Only rows that are too long take the changes: for any other, were it alone, `rewrite` would not be called.
        """
        # Decoded anew: to keep the showing of the scoring would hold all the layers of a shared budget decoded at once.
        kept, _ = self._counts()
        showing = self._showing(kept)
        with _calling_a_score(self._device):
            given = self._view(showing)
            before = showing.state_from(given, given, "rewrite", self._state).to_tensors()
            view = self._rule.rewrite(given, showing.shown(stays))
            after = showing.state_from(view, given, "rewrite", self._state).to_tensors()
        for name, x in after.items():
            after[name] = x.where(with_axes_of(is_too_long.flatten(), x), before.get(name, x.new_zeros(())))
        self._state = ScoreState.from_tensors(after)
        super().overwrite(showing.rewritten(view, stays & is_too_long))

    def _free_holes(self) -> None:
        """Stop storing the holes at the start of each head: whole blocks under a codec, and tokens without one."""
        if not has_uneven_heads(self._rule):
            return
        positions = self.keeper.positions
        if positions is None:
            return
        chain = self.store.sealed if self.store.codec else self.store.exact
        size = self.store.block_tokens
        is_hole = (positions[..., : chain.length * size] < 0).unflatten(2, (-1, size)).all(3)
        chain.free_holes(is_hole.cumprod(2).sum(2))

    def _finish_scoring(self) -> None:
        """Forget what no later scoring needs, and seal, unless an eviction has just done so."""
        schedule = self.schedule
        schedule.checked = self.seen
        if schedule.is_over:
            schedule.settled = self.seen if self.keeper.evicted_at else schedule.prompt_end
            self._queries = Queries()
            self._state = ScoreState()
        else:
            self._queries = self._queries.between(self.seen - self._rule.window, self.seen)
        if self.keeper.evicted_at == self.seen or schedule.awaits_prompt_end:
            return
        store = self.store
        if self._rule.budget and self.padding.real is not None and sealable_blocks(store.codec, store.exact.length):
            self._keep_only(self._ranks() >= 0)  # blocks will go whole, so they must be those that the row has alone
        else:
            super().settle()

    # Going back, rows and copies

    def can_return_to(self, length: int) -> bool:
        if length < self.schedule.settled:
            return False
        if "queries" not in self._rule.needs or self.schedule.is_over:
            return True
        # The next scoring needs a window of queries. They must still be here, or come again before the budget is full.
        window = self._rule.window
        is_refilled_in_time = length + window <= (self._rule.budget or 0) and not has_own_counts(self._rule)
        return self._queries.start <= max(length - window, 0) or is_refilled_in_time

    def take_back(self, tokens: int, was_recorded: bool) -> None:
        super().take_back(tokens, was_recorded)
        self.schedule.cropped(self.seen, was_recorded)
        self._queries = self._queries.between(0, self.seen)

    def overwrite(self, tokens: Entries) -> None:
        super().overwrite(tokens)
        self._free_holes()

    def select(self, rows: Tensor) -> None:
        super().select(rows)
        self._queries = self._queries.selected(rows)
        self._state = self._state.selected(rows)

    def fork(self) -> "ScoredHistory":
        twin = super().fork()
        twin.schedule = copy.copy(self.schedule)
        return twin

    def record(self) -> layer_format.Record:
        tensors = self.schedule.to_tensors() | {"observed": torch.tensor(self._observed)}
        tensors |= named("asked", self._queries.to_tensors())
        tensors |= {name: x.clone() for name, x in self._state.to_tensors().items()}
        return replace(super().record(), score=tensors)

    def restore(self, record: layer_format.Record) -> None:
        super().restore(record)
        tensors = record.score
        self.schedule.restore(tensors, self.seen)
        self._observed = int(tensors["observed"])
        self._queries = Queries.from_tensors(of_role("asked", tensors), record.exact[KEYS], self.seen)
        self._state = ScoreState.from_tensors({name: x.clone() for name, x in tensors.items()})
        self._state.check(self.store.exact.rows, self.store.heads, self.store.length)
        has_observed = self._observed > 0
        has_sums = self._state.summed_attention is not None
        would_have_observed = observes(self._rule) and self.schedule.checked > 0
        would_have_sums = "summed_attention" in self._rule.needs and has_observed and not self.schedule.is_over
        if has_observed != would_have_observed or has_sums != would_have_sums:
            raise ValueError("it was made with another score")
        self._free_holes()

    def allocations(self, on_disk: bool) -> list[Tensor]:
        found = super().allocations(on_disk)
        if not on_disk:
            found += self._state.to_tensors().values()
            for run in self._queries.runs:
                found += run.values()
        return found
