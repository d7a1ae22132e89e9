"""Lets a model with a state of its own (RWKV, xLSTM, MiniMax) run on one of our caches, for sessions.

Such a model takes no cache, but returns an object that it wants back in its next call. Its adapter gives a `Carrier`,
which turns that object into named tensors and back. Between calls, we keep those tensors as the one part of a cache.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import wraps
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from .._architecture import Carrier, Layer
from .._parts import Part
from .._plan import LayerPlan, Plan
from .._policy import PartPolicy
from .cache import PluginCache

_Tensors = dict[str, Tensor]
"""A model's state as its carrier unpacks it. Each tensor has the batch first."""


class CarriedState(Part):
    """The whole state of such a model, as one part. The model never calls it; `on_our_cache` runs the model on it."""

    def __init__(self, carrier: Carrier) -> None:
        self._carrier = carrier
        self.reset()

    def reset(self) -> None:
        self._tensors: _Tensors = {}
        self._seen = 0

    @property
    def seen(self) -> int:
        return self._seen

    def run(self, model: Any, input_ids: Tensor, mask: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
        """Feed new tokens, and return logits. The state changes only if that succeeds."""
        carrier, tensors = self._carrier, self._tensors
        if not tensors:  # the state before any token
            tensors = carrier.unpack(carrier.pack(model, len(input_ids), {}))
        if carrier.reads_mask:
            logits, tensors = self._forward(model, input_ids, tensors, kwargs | {"attention_mask": mask})
        elif mask is None:
            logits, tensors = self._forward(model, input_ids, tensors, kwargs)
        else:
            logits, tensors = self._forward_with_padding(model, input_ids, mask, tensors, kwargs)
        self._tensors = tensors
        self._seen += input_ids.shape[1]
        return logits

    def _forward_with_padding(
        self, model: Any, ids: Tensor, mask: Tensor, tensors: _Tensors, kwargs: dict[str, Any]
    ) -> tuple[Tensor, _Tensors]:
        """For a model that reads no mask: feed runs of columns with the same padded rows, and undo each for those."""
        count = ids.shape[1]
        real = mask[:, -count:].bool()
        differs_from_next = (real[:, 1:] != real[:, :-1]).any(0)
        later_starts = (differs_from_next.nonzero().flatten() + 1).tolist()
        all_logits = []
        for start, end in pairwise([0, *later_starts, count]):
            logits, after = self._forward(model, ids[:, start:end], tensors, kwargs)
            all_logits.append(logits)
            tensors = {name: _where_rows(real[:, start], x, tensors[name]) for name, x in after.items()}
        return torch.cat(all_logits, 1), tensors

    def _forward(self, model: Any, ids: Tensor, tensors: _Tensors, kwargs: dict[str, Any]) -> tuple[Tensor, _Tensors]:
        """The logits of `ids`, and the state after them. `tensors`, the state before them, stays as it is."""
        carrier = self._carrier
        if ids.shape[1] == 1 and len(ids) > 1 and not carrier.batches_single_tokens:
            return self._forward_row_by_row(model, ids, tensors, kwargs)
        # Models change their state in place, except for what grows with the tokens.
        copies = {name: x.clone() if carrier.token_axis(name) is None else x for name, x in tensors.items()}
        state = carrier.pack(model, len(ids), copies)
        output = model(input_ids=ids, **{carrier.argument: state}, **kwargs)
        return output.logits, carrier.unpack(output[carrier.argument])

    def _forward_row_by_row(
        self, model: Any, ids: Tensor, tensors: _Tensors, kwargs: dict[str, Any]
    ) -> tuple[Tensor, _Tensors]:
        all_logits, states = [], []
        for row in range(len(ids)):
            before = {name: x[row : row + 1] for name, x in tensors.items()}
            logits, after = self._forward(model, ids[row : row + 1], before, kwargs)
            all_logits.append(logits)
            states.append(after)
        joined = {name: torch.cat([state[name] for state in states]) for name in states[0]}
        return torch.cat(all_logits), joined

    def can_crop(self, tokens: int) -> bool:
        return tokens in (0, self._seen)

    def crop(self, tokens: int) -> None:
        if tokens:
            self.reset()

    def select(self, rows: Tensor) -> None:
        self._tensors = {name: x.index_select(0, rows.to(x.device)) for name, x in self._tensors.items()}

    def state(self) -> dict[str, Tensor]:
        if not self._seen:
            return {}
        return {"seen": torch.tensor(self._seen)} | self._tensors

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self._tensors = {name: x.clone() for name, x in state.items() if name != "seen"}
        self._seen = int(state["seen"]) if state else 0

    def checkpoint(self) -> dict[str, Tensor]:
        """Without the tensors that have a token axis, since `rewind` can crop those."""
        return {name: x for name, x in self.state().items() if name == "seen" or self._carrier.token_axis(name) is None}

    def rewind(self, seen: int, checkpoint: Mapping[str, Tensor]) -> None:
        cropped = {}
        for name, x in self._tensors.items():
            axis = self._carrier.token_axis(name)
            if axis is not None:
                cropped[name] = x.narrow(axis, 0, seen)
        self.load_state(checkpoint)
        self._tensors |= cropped


def _where_rows(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """The rows of `chosen` for which `condition`, `[batch]`, holds, and elsewhere those of `other`."""
    trailing_axes = [1] * (chosen.ndim - 1)
    return chosen.where(condition.view(-1, *trailing_axes), other)


@dataclass(frozen=True)
class _CarriedPolicy(PartPolicy):
    carrier: Carrier
    part = "state"

    def build(self, layer: Layer) -> Part:
        return CarriedState(self.carrier)


def carrying_cache(plan: Plan, carrier: Carrier) -> PluginCache:
    """A cache of one layer, whose one part is the model's whole state."""
    layer = Layer(index=0, count=1, kind="own state", parts=())
    layer_plan = LayerPlan(layer=layer, policy="auto", parts=(_CarriedPolicy(carrier),))
    return PluginCache(replace(plan, layers=(layer_plan,)))


def on_our_cache(model: Any) -> Any:
    """A shallow copy of `model` whose forward takes a `carrying_cache`, so that `generate` works on it as usual."""

    @wraps(model.forward)
    def forward(input_ids: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        if not isinstance(cache, PluginCache):  # classifier-free guidance runs the model on a state of its own
            return model(input_ids, cache=cache, attention_mask=attention_mask, **kwargs)
        state = cache.layers[0].parts["state"]
        assert isinstance(state, CarriedState)
        logits = state.run(model, input_ids, attention_mask, kwargs | {"return_dict": True})
        cache.status.rows = len(input_ids)
        return CausalLMOutputWithPast(logits=logits, cache=cache)

    proxy = copy.copy(model)
    proxy.forward = forward
    proxy._forward_hooks, proxy._forward_pre_hooks = {}, {}  # they run in the model's own call
    return proxy
