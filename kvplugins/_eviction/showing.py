"""Shows a layer to a score as a `View`, and checks what the score gives back.

Holes and padding may lie anywhere among the stored columns, but a view has them all on the left. So a tensor is in one
of two orders: `shown` puts it in that of a view, and `stored` puts it back.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .._architecture import Layer
from .._errors import KVPluginsError
from .._storage.entries import KEYS, VALUES, Entries, take, with_axes_of
from .._storage.padding import Padding
from .._view import View
from .queries import Queries
from .state import ScoreState, lengthened

_MAY_CHANGE = {"observe": ("state", "row_state"), "rewrite": ("keys", "values", "state", "row_state")}


class Showing:
    """One layer at one scoring."""

    def __init__(
        self, name: str, layer: Layer, tokens: Entries, ranks: Tensor, counts: Tensor, since_prompt: int
    ) -> None:
        """`tokens` are all the stored ones, and `ranks` those of the first so many, which the score will see.

        `name` is the score's, for errors. `counts` and `since_prompt` go into each view.
        """
        self._name = name
        self._layer = layer
        self._tokens = tokens
        self._ranks = ranks
        self._counts = counts
        self._since_prompt = since_prompt
        self._order: Tensor | None = None
        """The stored column of each column of a view. None if the two orders are one."""
        if bool((ranks < 0).any()):
            self._order = (ranks >= 0).to(torch.uint8).argsort(dim=2, stable=True)

    def view(self, score_state: ScoreState, queries: Queries, padding: Padding, new: int = 0) -> View:
        """All its tensors are copies, so that a score cannot damage the cache."""
        asked = queries.joined()
        query_positions = None
        if asked:
            positions = torch.arange(queries.start, queries.end, device=self._ranks.device).view(1, 1, -1)
            query_positions = padding.ranks(positions).expand(len(self._ranks), 1, -1).clone()
            asked = {name: _zeroed(x, query_positions < 0) for name, x in asked.items()}
        summed = score_state.summed_attention
        return View(
            keys=self.shown(self._tokens[KEYS]),
            values=self.shown(self._tokens[VALUES]),
            positions=self.positions(),
            layer=self._layer,
            count=self._counts.clone(),
            since_prompt=self._since_prompt,
            new=new,
            state={name: self.shown(x) for name, x in score_state.state.items()},
            row_state={name: x.clone() for name, x in score_state.row_state.items()},
            queries=asked.get("queries"),
            query_positions=query_positions,
            scale=queries.scale,
            softcap=queries.softcap,
            sink_logits=asked.get("sink_logits"),
            summed_attention=None if summed is None else self.shown(summed),
        )

    def positions(self) -> Tensor:
        """A copy of the ranks, in the order of a view."""
        if self._order is None:
            return self._ranks.clone()
        return take(self._ranks, self._order)

    def shown(self, x: Tensor) -> Tensor:
        """A copy of `[batch, heads, tokens, ...]` in the order of a view, with zeros for tokens that it lacks."""
        columns = self._ranks.shape[2]
        x = lengthened(x.detach()[:, :, :columns], columns)
        if self._order is None:
            return x.clone()
        return take(_zeroed(x, self._ranks < 0), self._order)

    def stored(self, x: Tensor) -> Tensor:
        """Invert the order of `shown`."""
        return x if self._order is None else take(x, self._order.argsort(dim=2))

    def state_from(self, view: object, given: View, method: str, score_state: ScoreState) -> ScoreState:
        """`score_state` with the state of `view`, which the score's `method` returned for the `given` one."""
        if not isinstance(view, View):
            raise KVPluginsError(
                f"{self._name}.{method} must return a view, as dataclasses.replace(view, state=...) makes it, "
                f"not {type(view).__name__}."
            )
        for name in vars(given).keys() - _MAY_CHANGE[method]:
            if getattr(view, name) is not getattr(given, name):
                raise KVPluginsError(
                    f"{self._name}.{method} returned a view with other {name}. It can change only "
                    f"{', '.join(_MAY_CHANGE[method])}."
                )
        state = self._checked(view.state, "state", method, self._ranks.shape)
        row_state = self._checked(view.row_state, "row_state", method, self._ranks.shape[:1])
        return replace(score_state, state={name: self.stored(x) for name, x in state.items()}, row_state=row_state)

    def counts_from(self, counts: object) -> Tensor:
        """What the score's `head_counts` returned, as `[batch, heads, 1]`."""
        rows, heads, _ = self._ranks.shape
        shapes = [(row, head, 1) for row in (1, rows) for head in (1, heads)]
        if not isinstance(counts, Tensor) or counts.shape not in shapes or counts.is_floating_point():
            raise KVPluginsError(
                f"{self._name}.head_counts must return integers as [batch or 1, heads or 1, 1] = {(rows, heads, 1)}, "
                f"not {_described(counts)}."
            )
        return counts.to(self._ranks.device, torch.long).expand(rows, heads, 1)

    def rewritten(self, view: View, changes: Tensor) -> Entries:
        """All the stored tokens, with those of `view` in place of the ones that `changes` marks."""
        return {
            KEYS: self._rewritten("keys", self._tokens[KEYS], view.keys, changes),
            VALUES: self._rewritten("values", self._tokens[VALUES], view.values, changes),
        }

    def _rewritten(self, role: str, stored: Tensor, returned: object, changes: Tensor) -> Tensor:
        columns = self._ranks.shape[2]
        old, not_shown = stored[:, :, :columns], stored[:, :, columns:]
        if not isinstance(returned, Tensor) or returned.shape != old.shape:
            raise KVPluginsError(
                f"{self._name}.rewrite must return {role} of the shape that it got, "
                f"{tuple(old.shape)}, not {_described(returned)}. The host drops what does not stay."
            )
        new = self.stored(returned).to(old.dtype)
        if not bool(new[changes].isfinite().all()) and bool(old[changes].isfinite().all()):
            raise KVPluginsError(f"{self._name}.rewrite made a token infinite or NaN. Does it divide by zero?")
        differs = changes.unsqueeze(3) & (new != old)
        if stored.requires_grad and torch.is_grad_enabled() and bool(differs.any()):
            warnings.warn(
                f"{self._name} has rewritten tokens that require gradients, and no gradient passes through what it "
                "changed. Use a score that rewrites nothing to train, or run under torch.no_grad().",
                stacklevel=1,
            )
        return torch.cat([new.where(differs, old), not_shown], 2)

    def _checked(self, tensors: object, field_name: str, method: str, outer: tuple[int, ...]) -> dict[str, Tensor]:
        if not (isinstance(tensors, Mapping) and all(isinstance(name, str) for name in tensors)):
            raise KVPluginsError(f"{self._name}.{method}: {field_name} must be a dict from names to tensors.")
        for name, x in tensors.items():
            if not isinstance(x, Tensor) or x.shape[: len(outer)] != outer:
                raise KVPluginsError(
                    f"{self._name}.{method}: {field_name}[{name!r}] must be a tensor whose shape begins with "
                    f"{tuple(outer)}, not {_described(x)}."
                )
        return {name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}


def _described(x: object) -> str:
    return f"{tuple(x.shape)} of {x.dtype}" if isinstance(x, Tensor) else type(x).__name__


def _zeroed(x: Tensor, where: Tensor) -> Tensor:
    return x.masked_fill(with_axes_of(where, x), 0)
