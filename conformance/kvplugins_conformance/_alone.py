"""One row of one layer under a score, without the host: no padding, no other rows, and nothing is ever moved.

Every real token has the column of its position, and a boolean says whether its head still holds it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvplugins

from ._counts import least_count, observes, overrides, sees_queries
from ._oracle import scale_of
from ._verdicts import expect

_BY_TOKEN = ("keys", "values", "queries", "truth", "held")


class Offer(NamedTuple):
    """What a score says of a row alone. `_choices` holds the tokens that the host has kept against it."""

    scores: Tensor
    """`[heads, tokens]`: infinity for the window and the sinks, and minus infinity for tokens that are gone."""
    counts: list[int]
    """Of each head, before any adaptive budget."""


@dataclass
class Row:
    """Tensors are `[heads, tokens, ...]`. They are replaced and never written to, so a shallow copy is a fork."""

    keys: Tensor
    """As the layer gives them, which under a codec is not as they came."""
    values: Tensor
    queries: Tensor
    truth: Tensor
    """float32 keys and values side by side, as they came or as `rewrite` made them."""
    held: Tensor
    """Boolean `[heads, tokens]`."""
    observed: int = 0
    """The tokens that the score has observed."""
    summed_attention: Tensor | None = None
    state: Mapping[str, Tensor] = field(default_factory=dict)
    row_state: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, keys: Tensor, values: Tensor, queries: Tensor) -> "Row":
        truth = torch.cat([keys.float(), values.float()], 2)
        return cls(keys, values, queries, truth, torch.ones(keys.shape[:2], dtype=torch.bool))

    def __len__(self) -> int:
        return self.held.shape[1]

    def extended(self, new: "Row") -> "Row":
        joined: dict[str, Any] = {name: torch.cat([getattr(self, name), getattr(new, name)], 1) for name in _BY_TOKEN}
        return replace(self, **joined)

    def cropped(self, length: int) -> "Row":
        return replace(self, **{name: getattr(self, name)[:, :length] for name in _BY_TOKEN})


class Scoring:
    """Calls the score of a planned layer on the first `end` tokens of a row, of which a head should keep `count`."""

    def __init__(self, plan: Any, row: Row, end: int, count: int, since_prompt: int, device: torch.device) -> None:
        self._score: kvplugins.Score = plan.retention
        self._layer = plan.layer
        self._device = device
        self._end = end
        self._count = count
        self._since_prompt = since_prompt
        self._row = row
        self._held = row.held[:, :end]
        # A view has the held tokens of each head on the right. Evicted ones fill its other columns, as zeros.
        most_held = int(self._held.sum(1).max())
        self._columns = self._held.byte().argsort(dim=1, stable=True)[:, -most_held:]
        """`[heads, columns]`: the position that each column of a view shows."""
        self._is_real = self._held.gather(1, self._columns)
        self._heads = torch.arange(len(self._held)).unsqueeze(1)

    def observe(self) -> None:
        row = self._row
        if not observes(self._score):
            return
        if "summed_attention" in self._score.needs:
            before = 0 if row.summed_attention is None else self._lengthened(row.summed_attention)
            row.summed_attention = before + self._attention_from(row.observed)
        view = self._view(first_query=row.observed if sees_queries(self._score) else None)
        self._take_state("observe", self._score.observe(replace(view, new=self._end - row.observed)))
        row.observed = self._end

    def offer(self) -> Offer | None:
        """None if the row is too short to lose any token."""
        score, heads = self._score, len(self._held)
        has_own_counts = overrides(score, "head_counts")
        fewest_kept = least_count(score) if has_own_counts else self._count
        if self._end <= fewest_kept:
            return None
        given = score.score(self._latest_view()).float().cpu().expand(1, *self._columns.shape)
        positions = torch.arange(self._end)
        must_stay = (positions < score.sinks) | (positions >= self._end - score.window)
        scores = self._by_position(given).clamp(-1e30, 1e30).masked_fill(must_stay, torch.inf)
        scores = scores.masked_fill(~self._held, -torch.inf)
        expect(not scores.isnan().any(), "the scores of real tokens", "numbers", "NaN")
        if not has_own_counts:
            return Offer(scores, [self._count] * heads)
        shown_scores = scores[self._heads, self._columns].unsqueeze(0).to(self._device)
        counts = score.head_counts(self._latest_view(), shown_scores)
        return Offer(scores, counts.clamp_min(least_count(score)).expand(1, heads, 1).flatten().tolist())

    def keep(self, stays: Tensor) -> None:
        """`stays` is a boolean `[heads, end]`."""
        row, end = self._row, self._end
        if overrides(self._score, "rewrite"):
            view = self._score.rewrite(self._latest_view(), self._shown(stays))
            self._take_state("rewrite", view)
            keys = self._by_position(view.keys).to(row.keys)
            values = self._by_position(view.values).to(row.values)
            rewritten = torch.cat([keys.float(), values.float()], 2)
            row.truth = torch.cat([rewritten, row.truth[:, end:]], 1)
        row.held = torch.cat([stays, row.held[:, end:]], 1)

    def _attention_from(self, start: int) -> Tensor:
        """`[heads, end]`: what the queries from `start` on give each token, averaged over a head's query heads."""
        queries = self._row.queries[:, start : self._end].float().unflatten(0, (len(self._held), -1))
        keys = self._row.keys[:, None, : self._end].float()
        is_future = torch.arange(self._end) > torch.arange(start, self._end).unsqueeze(1)
        is_hidden = is_future | ~self._held[:, None, None]
        logits = ((queries * scale_of(keys)) @ keys.mT).masked_fill_(is_hidden, -torch.inf)
        return logits.softmax(3).sum(2).mean(1)

    def _latest_view(self) -> kvplugins.View:
        """With the queries of the score's window, if it needs any."""
        if "queries" not in self._score.needs:
            return self._view(first_query=None)
        return self._view(first_query=max(self._end - self._score.window, 0))

    def _view(self, first_query: int | None) -> kvplugins.View:
        row, device = self._row, self._device
        view = kvplugins.View(
            keys=self._shown(row.keys),
            values=self._shown(row.values),
            positions=self._columns.where(self._is_real, -1).unsqueeze(0).to(device),
            layer=self._layer,
            count=torch.tensor([[[self._count]]], device=device),
            since_prompt=self._since_prompt,
            state={name: self._shown(x) for name, x in row.state.items()},
            row_state={name: x.clone() for name, x in row.row_state.items()},
            summed_attention=None if row.summed_attention is None else self._shown(row.summed_attention),
        )
        if first_query is None:
            return view
        return replace(
            view,
            queries=row.queries[None, :, first_query : self._end].to(device, copy=True),
            query_positions=torch.arange(first_query, self._end, device=device).view(1, 1, -1),
            scale=scale_of(row.keys),
        )

    def _take_state(self, method: str, view: kvplugins.View) -> None:
        self._row.state = {name: self._by_position(x) for name, x in view.state.items()}
        self._row.row_state = {name: x.clone() for name, x in view.row_state.items()}
        of_real_tokens = {name: x[self._held] for name, x in self._row.state.items()}
        for name, x in (*of_real_tokens.items(), *view.row_state.items()):
            expect(not x.isnan().any(), f"the state {name!r} after {method}", "numbers", "NaN")

    def _lengthened(self, x: Tensor) -> Tensor:
        """With zeros for the tokens that have come since."""
        if x.shape[1] >= self._end:
            return x
        return torch.cat([x, x.new_zeros(len(x), self._end - x.shape[1], *x.shape[2:])], 1)

    def _shown(self, x: Tensor) -> Tensor:
        """From `[heads, positions, ...]` to a view's `[1, heads, columns, ...]`."""
        shown = self._lengthened(x)[self._heads, self._columns]
        shown[~self._is_real] = 0
        return shown.unsqueeze(0).to(self._device)

    def _by_position(self, shown: Tensor) -> Tensor:
        """Invert `_shown`."""
        x = torch.zeros(len(self._held), self._end, *shown.shape[3:], dtype=shown.dtype)
        x[self._heads, self._columns] = shown[0].cpu()
        return x
