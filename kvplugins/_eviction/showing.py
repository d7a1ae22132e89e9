"""Shows a layer to a score, and checks what that gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .._architecture import Layer
from .._errors import KVPluginsError
from .._storage.entries import KEYS, VALUES, Entries, named, of_role, take
from .._storage.padding import Padding
from .._view import View
from .queries import Queries

_MAY_CHANGE = {"observe": ("state", "row_state"), "rewrite": ("keys", "values", "state", "row_state")}


@dataclass(frozen=True, kw_only=True)
class Memory:
    """What a score keeps between its calls. The tokens that have come since the last have no entries yet."""

    state: Mapping[str, Tensor] = field(default_factory=dict)
    row_state: Mapping[str, Tensor] = field(default_factory=dict)
    summed_attention: Tensor | None = None

    def moved(self, columns: Tensor, tokens: int) -> "Memory":
        """For a layer of `tokens` that keeps only these columns."""
        summed = self.summed_attention
        if summed is not None:
            summed = take(_lengthened(summed, tokens), columns)
        state = {name: take(_lengthened(x, tokens), columns) for name, x in self.state.items()}
        return replace(self, state=state, summed_attention=summed)

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = named("state", self.state) | named("row_state", self.row_state)
        return tensors if self.summed_attention is None else tensors | {"summed_attention": self.summed_attention}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Memory":
        state, row_state = of_role("state", tensors), of_role("row_state", tensors)
        return cls(state=state, row_state=row_state, summed_attention=tensors.get("summed_attention"))

    def check(self, rows: int, heads: int, tokens: int) -> None:
        """Raise a `ValueError` unless it is that of such a layer."""
        by_token = [x for name, x in self.to_tensors().items() if not name.startswith("row_state.")]
        fit = [x.ndim >= 3 and x.shape[:2] == (rows, heads) and x.shape[2] <= tokens for x in by_token]
        if not all(fit) or any(x.shape[:1] != (rows,) for x in self.row_state.values()):
            raise ValueError("the score's state does not fit the keys")


class Showing:
    """Views of a layer's first `ranks.shape[2]` columns. Holes and padding, whose rank is -1, move to the left."""

    def __init__(
        self, name: str, layer: Layer, tokens: Entries, ranks: Tensor, counts: Tensor, since_prompt: int
    ) -> None:
        self._name, self._layer, self._tokens, self._counts = name, layer, tokens, counts
        self.ranks, self._since_prompt = ranks, since_prompt
        self._order = None
        if bool((ranks < 0).any()):
            self._order = (ranks >= 0).to(torch.uint8).argsort(dim=2, stable=True)

    def view(self, memory: Memory, queries: Queries, padding: Padding, new: int = 0) -> View:
        """All its tensors are copies, so that a score cannot damage the cache."""
        asked, query_positions = queries.joined(), None
        if asked:
            positions = torch.arange(queries.start, queries.end, device=self.ranks.device).view(1, 1, -1)
            query_positions = padding.ranks(positions).expand(len(self.ranks), 1, -1).clone()
            asked = {name: _zeroed(x, query_positions < 0) for name, x in asked.items()}
        summed = memory.summed_attention
        return View(
            keys=self.shown(self._tokens[KEYS]),
            values=self.shown(self._tokens[VALUES]),
            positions=self.positions(),
            layer=self._layer,
            count=self._counts.clone(),
            since_prompt=self._since_prompt,
            new=new,
            state={name: self.shown(x) for name, x in memory.state.items()},
            row_state={name: x.clone() for name, x in memory.row_state.items()},
            queries=asked.get("queries"),
            query_positions=query_positions,
            scale=queries.scale,
            softcap=queries.softcap,
            sink_logits=asked.get("sink_logits"),
            summed_attention=None if summed is None else self.shown(summed),
        )

    def positions(self) -> Tensor:
        """A copy of `ranks`, in the order of a view."""
        return self.ranks.clone() if self._order is None else take(self.ranks, self._order)

    def shown(self, x: Tensor) -> Tensor:
        """A copy of `[batch, heads, tokens, ...]` in the order of a view, with zeros for tokens that it lacks."""
        x = _lengthened(x.detach()[:, :, : self.ranks.shape[2]], self.ranks.shape[2])
        return x.clone() if self._order is None else take(_zeroed(x, self.ranks < 0), self._order)

    def stored(self, x: Tensor) -> Tensor:
        """Invert the order of `shown`."""
        return x if self._order is None else take(x, self._order.argsort(dim=2))

    def memory_from(self, view: object, given: View, method: str, memory: Memory) -> Memory:
        """`memory` with the state of the `view` that the score's `method` made of the `given` one."""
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
        state = self._checked(view.state, "state", method, self.ranks.shape)
        row_state = self._checked(view.row_state, "row_state", method, self.ranks.shape[:1])
        return replace(memory, state={name: self.stored(x) for name, x in state.items()}, row_state=row_state)

    def counts_from(self, counts: object) -> Tensor:
        """What the score's `head_counts` returned, as `[batch, heads, 1]`."""
        rows, heads, _ = self.ranks.shape
        shapes = [(row, head, 1) for row in (1, rows) for head in (1, heads)]
        if not isinstance(counts, Tensor) or counts.shape not in shapes or counts.is_floating_point():
            raise KVPluginsError(
                f"{self._name}.head_counts must return integers as [batch or 1, heads or 1, 1] = {(rows, heads, 1)}, "
                f"not {_described(counts)}."
            )
        return counts.to(self.ranks.device, torch.long).expand(rows, heads, 1)

    def rewritten(self, view: View, changes: Tensor) -> Entries:
        """All the stored tokens, with those of `view` in place of the ones that `changes` marks."""
        tokens, shown = {}, self.ranks.shape[2]
        for name, new in ((KEYS, view.keys), (VALUES, view.values)):
            old = self._tokens[name]
            if not isinstance(new, Tensor) or new.shape != old[:, :, :shown].shape:
                raise KVPluginsError(
                    f"{self._name}.rewrite must return {name.removesuffix('.tokens')} of the shape that it got, "
                    f"{tuple(old[:, :, :shown].shape)}, not {_described(new)}. The host drops what does not stay."
                )
            new = self.stored(new).to(old.dtype)
            if not bool(new[changes].isfinite().all()) and bool(old[:, :, :shown][changes].isfinite().all()):
                raise KVPluginsError(f"{self._name}.rewrite made a token infinite or NaN. Does it divide by zero?")
            tokens[name] = torch.cat([new.where(changes.unsqueeze(3), old[:, :, :shown]), old[:, :, shown:]], 2)
        return tokens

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


def _lengthened(x: Tensor, tokens: int) -> Tensor:
    """With zeros for the latest of `tokens`, where it lacks them."""
    if x.shape[2] == tokens:
        return x
    return torch.cat([x, x.new_zeros(*x.shape[:2], tokens - x.shape[2], *x.shape[3:])], 2)


def _described(x: object) -> str:
    return f"{tuple(x.shape)} of {x.dtype}" if isinstance(x, Tensor) else type(x).__name__


def _zeroed(x: Tensor, where: Tensor) -> Tensor:
    return x.masked_fill(where.view(*where.shape, *[1] * (x.ndim - 3)), 0)
