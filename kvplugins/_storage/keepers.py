"""A *keeper* carries out a layer's retention: it says which stored tokens are held, and drops the others.

KeepAll     a `Window` without a size
KeepWindow  a `Window` with one
KeepBest    a `Retention` that is no `Score`; it scores at each step that is over the budget
KeepChosen  a `Score`; `_eviction/` chooses, and the keeper only knows the positions
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._policy import Retention, Score, Window
from .chosen import Chosen
from .entries import take
from .first import FirstTokens, columns_among
from .scores import best, block_means
from .store import Store

Scorer = Callable[[Retention, Tensor], Tensor]
"""Scores the stored tokens, given the rule and their positions. Both tensors are `[batch, heads, tokens]`."""


class KeepAll:
    """Every token stays. The other keepers say how they differ from this one.

    Keepers replace their tensors and never write to them, so a shallow copy is a fork.
    """

    evicts = False
    sinks = 0
    chosen: Chosen | None = None
    """The positions of the stored tokens, unless those are simply the latest ones."""
    evicted_at = 0
    """The length at the last eviction by score."""
    has_holes = False
    """Whether any of `positions` is -1, for a column that holds no token."""

    @property
    def positions(self) -> Tensor | None:
        """`chosen`, as int32 `[batch, heads, stored tokens]`."""
        return self.chosen.positions() if self.chosen else None

    def held(self, seen: int, stored: int) -> int:
        """How many of the stored tokens the next update attends to."""
        return seen

    def can_return_to(self, length: int, seen: int, stored: int) -> bool:
        """Whether all that was held after `length` tokens is still stored."""
        return True

    def first_columns(self, first: FirstTokens, seen: int, length: int, has_sinks: bool) -> Tensor | None:
        """The columns of the first tokens among the latest `length` stored ones. None if none can be in range."""
        offset = seen - length
        if not offset:
            return first.positions
        return None if offset >= first.end else first.positions - offset

    def left_to_seal(self, store: Store, exact_tokens: int) -> int:
        """How many of so many exact tokens `evict_before_sealing` will leave."""
        return exact_tokens

    def restore(self, positions: Tensor | None, evicted_at: int) -> None:
        """Take up what a saved keeper knew."""

    def appended(self, seen: int, keys: Tensor) -> None:
        """Note new tokens that follow `seen` earlier ones."""

    def cropped(self, tokens: int) -> None:
        """Note that the latest tokens are gone."""

    def select(self, rows: Tensor) -> None:
        """Keep these rows."""

    def evict_before_sealing(self, store: Store, seen: int, score: Scorer) -> None:
        """Drop what need not be encoded at all."""

    def evict_after_sealing(self, store: Store, seen: int, score: Scorer) -> None:
        """Drop what must be chosen among whole blocks."""


class KeepWindow(KeepAll):
    """The latest tokens stay. Sinks are first tokens, which take the leftmost columns once the window has passed."""

    evicts = True

    def __init__(self, window: Window) -> None:
        self._window = window
        self.sinks = window.sinks

    def held(self, seen: int, stored: int) -> int:
        return seen - self._window.start(seen)

    def can_return_to(self, length: int, seen: int, stored: int) -> bool:
        return seen - stored <= self._window.start(length)

    def first_columns(self, first: FirstTokens, seen: int, length: int, has_sinks: bool) -> Tensor | None:
        if not has_sinks:
            return super().first_columns(first, seen, length, has_sinks)
        columns = first.positions - (seen - length)
        ranks = torch.arange(first.count, device=columns.device)
        as_sinks = columns.maximum(ranks)  # sink i moves left with the window, and stops in column i
        as_others = columns.masked_fill(columns < self.sinks, -1)  # any other first token is gone once it is there
        return torch.where(ranks < self.sinks, as_sinks, as_others)

    def left_to_seal(self, store: Store, exact_tokens: int) -> int:
        return self.held(exact_tokens, exact_tokens)

    def evict_before_sealing(self, store: Store, seen: int, score: Scorer) -> None:
        passed = store.length - self.held(seen, store.length)
        if passed:
            store.drop_oldest(passed)


class _ByPosition(KeepAll):
    """Each head keeps tokens of its own, so their positions are stored."""

    evicts = True

    def held(self, seen: int, stored: int) -> int:
        return stored

    def can_return_to(self, length: int, seen: int, stored: int) -> bool:
        return length >= self.evicted_at

    def first_columns(self, first: FirstTokens, seen: int, length: int, has_sinks: bool) -> Tensor | None:
        if self.chosen is None:
            return super().first_columns(first, seen, length, has_sinks)
        return columns_among(first, self.chosen.positions()[..., -length:])

    def restore(self, positions: Tensor | None, evicted_at: int) -> None:
        if positions is not None:
            self.chosen = Chosen(positions.to(torch.int32, copy=True))
            self.evicted_at = evicted_at

    def appended(self, seen: int, keys: Tensor) -> None:
        if self.chosen:
            self.chosen = self.chosen.extended(seen, keys.shape[2])

    def cropped(self, tokens: int) -> None:
        if self.chosen:
            self.chosen = Chosen(self.chosen.positions()[..., :-tokens].clone())

    def select(self, rows: Tensor) -> None:
        if self.chosen:
            listed, latest = self.chosen
            self.chosen = Chosen(listed.index_select(0, rows.to(listed.device)), latest)


class KeepChosen(_ByPosition):
    """The tokens stay that a `ScoredHistory` has chosen. From its first choice on, padding counts as holes."""

    def note_eviction(self, positions: Tensor, seen: int) -> None:
        """The store now has the tokens at these positions, of `seen`."""
        self.restore(positions, seen)

    def restore(self, positions: Tensor | None, evicted_at: int) -> None:
        super().restore(positions, evicted_at)
        self.has_holes = positions is not None and bool((positions < 0).any())

    def make_holes_of(self, padding: Tensor) -> None:
        """Turn new padding into holes. `padding` is a boolean `[batch, latest tokens]`."""
        positions = self.positions
        if positions is not None:
            padding = torch.nn.functional.pad(padding, (positions.shape[2] - padding.shape[1], 0))
            self.restore(positions.masked_fill(padding.unsqueeze(1).to(positions.device), -1), self.evicted_at)


class KeepBest(_ByPosition):
    """The `budget` best tokens of each head stay: single ones while nothing is sealed, and whole blocks after that."""

    def __init__(self, rule: Retention) -> None:
        self._rule = rule

    def appended(self, seen: int, keys: Tensor) -> None:
        if self.chosen is None:
            self.chosen = Chosen(keys.new_empty((*keys.shape[:2], 0), dtype=torch.int32))
        self.chosen = Chosen(self.chosen.extended(seen, keys.shape[2]).positions())

    def left_to_seal(self, store: Store, exact_tokens: int) -> int:
        return exact_tokens if store.blocks else min(exact_tokens, self._rule.budget)

    def evict_before_sealing(self, store: Store, seen: int, score: Scorer) -> None:
        if not store.blocks:
            self.evict_after_sealing(store, seen, score)

    def evict_after_sealing(self, store: Store, seen: int, score: Scorer) -> None:
        while store.length > self._rule.budget:
            positions = self.positions
            assert positions is not None
            scores = score(self._rule, positions)
            if store.blocks:
                positions = self._evict_blocks(store, scores, positions)
            else:
                kept = best(scores, self._rule.budget)
                store.keep_tokens(kept)
                positions = take(positions, kept)
            self.chosen = Chosen(positions)
            self.evicted_at = seen

    def _evict_blocks(self, store: Store, scores: Tensor, positions: Tensor) -> Tensor:
        """Drop the blocks with the worst mean score. Return the positions that stay."""
        size = store.block_tokens
        sealed = store.blocks * size
        count = max((self._rule.budget - store.exact.length) // size, 0)
        kept = best(block_means(scores[..., :sealed].unflatten(2, (-1, size))), count)
        store.keep_blocks(kept)
        in_blocks = take(positions[..., :sealed].unflatten(2, (-1, size)), kept).flatten(2)
        return torch.cat([in_blocks, positions[..., sealed:]], 2)


def keeper_for(retention: Window | Retention) -> KeepAll:
    if isinstance(retention, Score):
        return KeepChosen()
    if isinstance(retention, Retention):
        return KeepBest(retention)
    if retention.size is not None:
        return KeepWindow(retention)
    return KeepAll()
