"""The history of a layer under a `Score`."""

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
from .._storage.entries import KEYS, Entries, named, of_role, take
from .._storage.history import History, Marks
from .._storage.keepers import KeepChosen
from .._storage.scores import scores_of
from .._view import View
from . import counts
from .choose import staying
from .compact import compact
from .declarations import has_own_counts, has_uneven_heads, observes, rewrites, sees_queries
from .queries import Asked, Queries
from .schedule import Schedule, interval
from .showing import Memory, Showing

_LARGEST_SCORE = 1e30  # so that sums stay finite, and infinity can mean that a token must stay


class _Offer(NamedTuple):
    """What a layer has found before it evicts."""

    scores: Tensor
    """By stored column: infinity for a token that must stay, and minus infinity for padding and holes."""
    kept: Tensor
    """`[batch, heads or 1, 1]`: how many tokens a head keeps."""
    is_over: Tensor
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
        self._rule, self._depth = choices.retention, choices.depth
        self._sees_queries = sees_queries(self._rule)
        self.schedule = Schedule(interval(self._rule) if self._rule.budget else None)
        self._queries, self._memory = Queries(), Memory()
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

    def note_queries(self, asked: Asked) -> None:
        if asked.query.shape[2] != self.seen - self._queries.end:
            raise KVPluginsError(
                f"{type(self._rule).__name__} needs one query for each of {self.seen - self._queries.end} new tokens, "
                f"but the model's attention has {asked.query.shape[2]}. Use a score that needs none, such as keydiff."
            )
        self._queries = self._queries.extended(asked)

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
            offers = {layer: offer for layer in layers if (offer := layer._offer())}
            if offers and layers[0]._rule.per_layer == "adaptive":
                scores, means, _ = zip(*offers.values())
                least = max(counts.least_count(layer._rule) for layer in offers)
                shares = counts.shared_by_layers(scores, means, least)
                offers = {layer: offer._replace(kept=share) for (layer, offer), share in zip(offers.items(), shares)}
            for layer, offer in offers.items():
                layer._evict(offer)
            for layer in layers:
                layer._finish_scoring()
        except KVPluginsError as error:
            raise UnfinishedError(*error.args) from error

    def _offer(self) -> _Offer | None:
        """Let the score observe the new tokens. If any must go, let it score all."""
        rule = self._rule
        count, is_over = self._counts()
        must_evict = self.schedule.may_evict and bool(is_over.any())
        if not (must_evict or observes(rule)):
            return None
        with _calling_a_score(self._device):
            showing = self._showing(count)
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
                count = showing.counts_from(own).clamp_min(counts.least_count(rule))
        return _Offer(showing.stored(scores), count, is_over)

    @property
    def _scored_end(self) -> int:
        """The position up to which tokens are scored. Drafts that came with the prompt are none of it."""
        return (self._rule.keep and self.schedule.prompt_end) or self.seen

    def _counts(self) -> tuple[Tensor, Tensor]:
        """Each `[batch, 1, 1]`: how many tokens of a head stay, and whether the row has seen more than that."""
        end = self._scored_end
        lengths = [end - padded for padded in self.padding.before(end, self.store.exact.rows)]
        kept = [counts.layer_count(self._rule, self._depth, length) for length in lengths]
        count, length = torch.tensor([kept, lengths], device=self._device).view(2, -1, 1, 1)
        return count, length > (counts.least_count(self._rule) if has_own_counts(self._rule) else count)

    def _ranks(self) -> Tensor:
        """`[batch, heads, stored tokens]`: each one's place among the real tokens of its row, or -1."""
        positions = self._positions(self.store.length).expand(self.store.exact.rows, self.store.heads, -1)
        return self.padding.ranks(positions)

    def _showing(self, count: Tensor) -> Showing:
        shown = self.store.length - (self.seen - self._scored_end)
        tokens = self.snapshot(self.store.length).tokens()
        since_prompt = self._scored_end - self.schedule.prompt_end if self.schedule.prompt_end else -1
        return Showing(type(self._rule).__name__, self._layer, tokens, self._ranks()[..., :shown], count, since_prompt)

    def _view(self, showing: Showing) -> View:
        end = self._scored_end
        latest = self._queries.between(end - self._rule.window, end) if "queries" in self._rule.needs else Queries()
        return showing.view(self._memory, latest, self.padding)

    def _observe(self, showing: Showing) -> None:
        end = self._scored_end
        view = showing.view(
            self._memory, self._queries.between(self._observed, end), self.padding, end - self._observed
        )
        if "summed_attention" in self._rule.needs:
            summed = view.attention() + (0 if view.summed_attention is None else view.summed_attention)
            view = replace(view, summed_attention=summed.clone())
            self._memory = replace(self._memory, summed_attention=showing.stored(summed))
        self._memory = showing.memory_from(self._rule.observe(view), view, "observe", self._memory)
        self._observed, self.schedule.settled = end, self.seen

    def _evict(self, offer: _Offer) -> None:
        stays = staying(self._rule, offer.scores, offer.kept, self.store)
        stays = stays.where(offer.is_over, offer.scores > -torch.inf)
        if rewrites(self._rule):
            self._rewrite(stays, offer.is_over)
        self._keep_only(torch.nn.functional.pad(stays, (0, self.store.length - stays.shape[2]), value=True))

    def _keep_only(self, stays: Tensor) -> None:
        """Free all other tokens, and seal what can be."""
        rule, positions = self._rule, self._positions(self.store.length).expand_as(stays)
        counts_follow_scores = rule.per_layer == "adaptive" or has_uneven_heads(rule)
        layout = compact(self.store, stays, self._origins(positions), bool(rule.keep) and counts_follow_scores)
        self.keeper.chose(take(positions, layout.sources).masked_fill(~layout.is_filled, -1), self.seen)
        if rule.budget:
            self._memory = self._memory.moved(layout.sources, stays.shape[2])
        self._free_holes()
        self.schedule.settled = self.seen

    def _rewrite(self, stays: Tensor, is_over: Tensor) -> None:
        """A row that loses nothing is left as it would be alone, where `rewrite` is not called."""
        showing = self._showing(self._counts()[0])
        with _calling_a_score(self._device):
            given = self._view(showing)
            before = showing.memory_from(given, given, "rewrite", self._memory).to_tensors()
            view = self._rule.rewrite(given, showing.shown(stays))
            after = showing.memory_from(view, given, "rewrite", self._memory).to_tensors()
        for name, x in after.items():
            after[name] = x.where(is_over.view(-1, *[1] * (x.ndim - 1)), before.get(name, x.new_zeros(())))
        self._memory = Memory.from_tensors(after)
        super().overwrite(showing.rewritten(view, stays & is_over))

    def _free_holes(self) -> None:
        if has_uneven_heads(self._rule) and self.keeper.positions is not None:
            store = self.store
            chain, size = (store.sealed, store.block_tokens) if store.codec else (store.exact, 1)
            is_hole = (self.keeper.positions[..., : chain.length * size] < 0).unflatten(2, (-1, size)).all(3)
            chain.free_holes(is_hole.cumprod(2).sum(2))

    def _finish_scoring(self) -> None:
        schedule = self.schedule
        schedule.checked = self.seen
        if schedule.is_over:
            schedule.settled = self.seen if self.keeper.evicted_at else schedule.prompt_end
            self._queries, self._memory = Queries(), Memory()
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
        tensors = self._memory.to_tensors()
        self._memory = Memory.from_tensors({name: x.index_select(0, rows.to(x.device)) for name, x in tensors.items()})

    def fork(self) -> "ScoredHistory":
        twin = super().fork()
        twin.schedule = copy.copy(self.schedule)
        return twin

    def record(self) -> layer_format.Record:
        tensors = self.schedule.to_tensors() | {"observed": torch.tensor(self._observed)}
        tensors |= named("asked", self._queries.to_tensors())
        tensors |= {name: x.clone() for name, x in self._memory.to_tensors().items()}
        return replace(super().record(), score=tensors)

    def restore(self, record: layer_format.Record) -> None:
        super().restore(record)
        tensors = record.score
        self.schedule.restore(tensors, self.seen)
        self._observed = int(tensors["observed"])
        self._queries = Queries.from_tensors(of_role("asked", tensors), record.exact[KEYS], self.seen)
        self._memory = Memory.from_tensors({name: x.clone() for name, x in tensors.items()})
        self._memory.check(self.store.exact.rows, self.store.heads, self.store.length)
        has_sums = "summed_attention" in self._rule.needs and self._observed > 0 and not self.schedule.is_over
        has_observed = observes(self._rule) and self.schedule.checked > 0
        if (has_sums, has_observed) != (self._memory.summed_attention is not None, self._observed > 0):
            raise ValueError("it was made with another score")
        self._free_holes()

    def allocations(self, on_disk: bool) -> list[Tensor]:
        found = super().allocations(on_disk)
        if not on_disk:
            found += [*self._memory.to_tensors().values(), *(x for run in self._queries.runs for x in run.values())]
        return found
