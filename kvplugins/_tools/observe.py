"""Runs one side of a diff, and notes what its cache hands to the model.

It also follows how far a policy's declared loss has spread, since only that excuses a difference: a token that a layer
has changed or evicted affects all that later layers compute from then on.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention.handles import Handle
from .._attention.step import Step
from .._eviction.declarations import rewrites
from .._plan import LayerPlan, Plan
from .._policy import Retention, Score, Window
from .._storage.entries import take
from ..hf.build import build_cache
from ..hf.cache import PluginCache
from ..hf.forward import feed
from ..hf.layer import PluginLayer


class Span(NamedTuple):
    """What one row has in one place, at consecutive positions among its real tokens."""

    start: int
    contents: Tensor
    """`[heads, positions, features]`."""
    held: Tensor
    """`[heads, positions]`: False for a token that was evicted."""
    lossy: Tensor
    """`[positions]`: whether a loss that the policy declares has changed this, or something it was computed from."""

    @property
    def end(self) -> int:
        return self.start + len(self.lossy)

    def between(self, start: int, end: int) -> "Span":
        kept = slice(start - self.start, end - self.start)
        return Span(start, self.contents[:, kept], self.held[:, kept], self.lossy[kept])


class Place(NamedTuple):
    layer: int | None
    """None for the logits."""
    part: str


LOGITS = Place(None, "logits")
Observation = dict[Place, list[Span]]
"""For each place, in the order of the model, a span for each row."""


class _Given(NamedTuple):
    """All the keys, or all the values, that the model has given to one layer."""

    tokens: Tensor
    """`[batch, heads, columns, dim]`."""
    after_loss: Tensor
    """`[batch, columns]`: which were computed after an earlier layer had lost something."""


class _Share(NamedTuple):
    """A run, and what it gets of the batch."""

    run: "_Run"
    rows: slice
    first_column: int


class Side:
    """A batch on one cache, or with `alone`, each row without its padding on a cache of its own.

    With `one_by_one`, each token gets a forward pass of its own. Without `fused`, no codec's kernel attends.
    """

    def __init__(
        self, model: Any, plan: Plan, mask: Tensor, alone: bool = False, one_by_one: bool = False, fused: bool = True
    ) -> None:
        paddings = (mask == 0).sum(1).cpu()
        self._one_by_one = one_by_one
        if alone:
            self._shares = [
                _Share(_Run(model, plan, paddings.new_zeros(1), fused), slice(row, row + 1), padding)
                for row, padding in enumerate(paddings.tolist())
            ]
        else:
            self._shares = [_Share(_Run(model, plan, paddings, fused), slice(None), 0)]

    def advance(self, ids: Tensor) -> Observation:
        """Feed the tokens of `ids` that are new."""
        observation: Observation = {}
        for run, rows, first_column in self._shares:
            for place, spans in run.advance(ids[rows, first_column:], self._one_by_one).items():
                observation.setdefault(place, []).extend(spans)
        in_order = sorted(observation, key=lambda place: torch.inf if place.layer is None else place.layer)
        return {place: observation[place] for place in in_order}


class _Run:
    """One cache, whose updates it intercepts. `paddings` has the number of padding columns of each row."""

    def __init__(self, model: Any, plan: Plan, paddings: Tensor, fused: bool) -> None:
        self._model = model
        self._paddings = paddings
        self._fused = fused
        self._length = 0
        self._cache: Any = build_cache(plan)
        self._cache.update, self._cache.update_compressed_states = self._update, self._update_stream
        self._observed: Observation = {}
        """In the present step."""
        self._given: dict[Place, _Given] = {}
        self._first_lossy_layer = torch.full(paddings.shape, torch.inf, device="cpu")
        """For each row, the first layer that has lost anything so far."""

    def advance(self, ids: Tensor, one_by_one: bool) -> Observation:
        self._observed = {}
        length = ids.shape[1]
        mask = (torch.arange(length, device="cpu") >= self._paddings.unsqueeze(1)).long().to(ids.device)
        ends = range(self._length + 1, length + 1) if one_by_one else [length]
        for end in ends:
            if self._length:
                self._assume_declared_losses()
            logits = feed(self._model, self._cache, ids[:, :end], mask[:, :end], end - self._length)
            self._length = end
        latest = (length - 1 - self._paddings).tolist()
        for index, layer in enumerate(self._cache.layers):
            if "state" not in layer.parts:
                continue
            for name, x in layer.parts["state"].state().items():
                if x.ndim > 1 and x.is_floating_point():
                    self._note(Place(index, f"state {name}"), latest, list(x.unsqueeze(1)))
        self._note(LOGITS, latest, list(logits))
        return self._observed

    def _assume_declared_losses(self) -> None:
        """Streams and recurrent state cannot be compared with their inputs, so a lossy one is taken at its word."""
        for index, layer in enumerate(self._cache.layers):
            if any(policy.tolerance and policy.part != "kv" for policy in layer.plan.parts):
                self._first_lossy_layer.clamp_(max=index)

    def _note(self, place: Place, starts: list[int], rows: list[Tensor]) -> None:
        """Note each row's `[positions, ...]`, which begin at its start."""
        layer = len(self._cache.layers) if place.layer is None else place.layer
        self._observed[place] = []
        for start, x, lossy in zip(starts, rows, self._first_lossy_layer <= layer):
            contents = x.flatten(1).to("cpu", torch.float32, copy=True).unsqueeze(0)
            self._observed[place].append(Span(start, contents, lossy.new_ones(1, len(x)), lossy.expand(len(x))))

    def _update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if key_states is None:
            return key_states, value_states
        layer = self._cache.layers[layer_idx]
        seen = layer.get_seq_length()
        columns = self._columns(layer, key_states)
        new = [x.to("cpu", torch.float32, copy=True) for x in (key_states, value_states)]
        result = PluginCache.update(self._cache, key_states, value_states, layer_idx)
        for role, x, returned in zip(("keys", "values"), new, result):
            place = Place(layer_idx, role)
            after_loss = (self._first_lossy_layer < layer_idx).unsqueeze(1).expand(-1, x.shape[2])
            if seen:
                earlier = self._given[place]
                x = torch.cat([earlier.tokens, x], 2)
                after_loss = torch.cat([earlier.after_loss, after_loss], 1)
            self._given[place] = _Given(x, after_loss)
            self._note_tokens(layer_idx, role, returned[:, :, : columns.shape[2]].float().cpu(), columns, seen)
        keys, _ = result
        if isinstance(keys, Handle):
            keys.step.offered &= self._fused
            if isinstance(keys.step, Step) and keys.step.selector:
                reads_some = seen + 1 - self._paddings > keys.step.selector.rule.budget
                self._first_lossy_layer[reads_some] = self._first_lossy_layer[reads_some].clamp(max=layer_idx)
        return result

    def _columns(self, layer: PluginLayer, new: Tensor) -> Tensor:
        """`[batch, heads, tokens]`: the column in the whole sequence of each token that the update will return.

        A column that holds no token has -1.
        """
        rows, heads, count, _ = new.shape
        seen = layer.get_seq_length()
        _, offset = layer.get_mask_sizes(count)
        columns = torch.arange(offset, seen + count, device="cpu").repeat(rows, heads, 1)
        retention = layer.plan.retention
        if isinstance(retention, Retention):
            positions = layer.parts["kv"].state().get("positions")
            if positions is not None:
                columns[..., : seen - offset] = positions
        elif isinstance(retention, Window):  # once the window has passed the sinks, they are in its leftmost columns
            columns[..., : retention.sinks] -= (offset - self._paddings).clamp_min(0).view(-1, 1, 1)
        return columns

    def _note_tokens(self, index: int, role: str, returned: Tensor, columns: Tensor, seen: int) -> None:
        """Note each token that an update has `returned` at its own column, and whether the layer has lost anything."""
        place = Place(index, role)
        plan = self._cache.layers[index].plan
        given, after_loss = self._given[place]

        # Scatter into the columns of the whole sequence. A spare one at the end takes those that hold no token.
        given = torch.nn.functional.pad(given, (0, 0, 0, 1))
        columns = columns % given.shape[2]
        contents = torch.zeros_like(given).scatter(2, columns.unsqueeze(3).expand_as(returned), returned)[:, :, :-1]
        nothing = after_loss.new_zeros(given.shape[:3])
        held = nothing.scatter(2, columns, True)[..., :-1]

        # Only a change that the plan declares counts as a loss. Any other is what `diff` is looking for.
        may_change = (columns < seen) & _changes_tokens(plan)
        differs = (returned != take(given, columns)).any(3)
        changed = nothing.scatter(2, columns, differs & may_change).any(1)[:, :-1]
        lost = changed
        if plan.retention not in (Window(), Window(plan.layer.window)):  # the model's own window loses nothing
            lost = changed | ~held.all(1)

        spans = []
        for row, padding in enumerate(self._paddings.tolist()):
            if lost[row, padding:].any():
                self._first_lossy_layer[row].clamp_(max=index)
            span = Span(0, contents[row, :, padding:], held[row, :, padding:], (changed | after_loss)[row, padding:])
            if place in self._observed:
                span = _filled_in(span, self._observed[place][row])
            spans.append(span)
        self._observed[place] = spans

    def _update_stream(
        self, states: Tensor, layer_idx: int, attention_mask: Tensor, query_length: int, group_size: int = 1,
        name: str = "indexer", **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        stream = PluginCache.update_compressed_states(
            self._cache, states, layer_idx, attention_mask, query_length, group_size, name, **kwargs
        )
        # Streams hold no padding. Only complete groups count, and each stands for the positions of its tokens.
        complete = (attention_mask[:, -1] // group_size).tolist()
        rows = [entries[:count].repeat_interleave(group_size, 0) for entries, count in zip(stream, complete)]
        self._note(Place(layer_idx, f"index {name}"), [0] * len(rows), rows)
        return stream


def _changes_tokens(plan: LayerPlan) -> bool:
    """Whether the plan declares that tokens may come back other than they went in."""
    retention = plan.retention
    is_moved = isinstance(retention, Window) and retention.reposition
    is_rewritten = isinstance(retention, Score) and rewrites(retention)
    return plan.tolerance > 0 or is_moved or is_rewritten


def _filled_in(span: Span, earlier: Span) -> Span:
    """Fill in the tokens that `span` no longer holds from an earlier forward of the same step."""
    shared = span.between(0, earlier.end)
    shared.contents.copy_(shared.contents.where(shared.held.unsqueeze(2), earlier.contents))
    lossy = span.lossy | torch.nn.functional.pad(earlier.lossy, (0, span.end - earlier.end))
    shared.held.logical_or_(earlier.held)
    return span._replace(lossy=lossy)
