"""Lets a model with a state of its own (RWKV, xLSTM, MiniMax) run on one of our caches, for sessions."""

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


class CarriedState(Part):
    """The whole state of such a model, as one part. The model never calls it; `on_our_cache` runs the model on it."""

    def __init__(self, carrier: Carrier) -> None:
        self._carrier = carrier
        self.reset()

    def reset(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._seen = 0

    @property
    def seen(self) -> int:
        return self._seen

    def run(self, model: Any, input_ids: Tensor, mask: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
        """Feed new tokens, and return logits. The state changes only if that succeeds."""
        carrier, count = self._carrier, input_ids.shape[1]
        edges = [0, count]
        if carrier.reads_mask:
            kwargs["attention_mask"] = mask
        elif mask is not None:  # feed runs of columns with the same padded rows, and undo each for those rows
            mask = mask[:, -count:].bool()
            edges[1:1] = ((mask[:, 1:] != mask[:, :-1]).any(0).nonzero().flatten() + 1).tolist()
        tensors = self._tensors or carrier.unpack(carrier.pack(model, len(input_ids), {}))
        logits = []
        for start, end in pairwise(edges):
            before, (piece, tensors) = tensors, self._forward(model, input_ids[:, start:end], tensors, kwargs)
            if mask is not None and not carrier.reads_mask:
                real = mask[:, start]
                tensors = {n: x.where(real.view(-1, *[1] * (x.ndim - 1)), before[n]) for n, x in tensors.items()}
            logits.append(piece)
        self._tensors, self._seen = tensors, self._seen + count
        return torch.cat(logits, 1)

    def _forward(
        self, model: Any, ids: Tensor, tensors: dict[str, Tensor], kwargs: dict[str, Any]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        carrier = self._carrier
        if ids.shape[1] == 1 and len(ids) > 1 and not carrier.batches_single_tokens:
            rows = [slice(row, row + 1) for row in range(len(ids))]
            results = [self._forward(model, ids[r], {name: x[r] for name, x in tensors.items()}, kwargs) for r in rows]
            logits, states = zip(*results)
            return torch.cat(logits), {name: torch.cat([state[name] for state in states]) for name in states[0]}
        # Models change their state in place.
        copies = {name: x.clone() if carrier.token_axis(name) is None else x for name, x in tensors.items()}
        output = model(input_ids=ids, **{carrier.argument: carrier.pack(model, len(ids), copies)}, **kwargs)
        return output.logits, carrier.unpack(output[carrier.argument])

    def can_crop(self, tokens: int) -> bool:
        return tokens in (0, self._seen)

    def crop(self, tokens: int) -> None:
        if tokens:
            self.reset()

    def select(self, rows: Tensor) -> None:
        self._tensors = {name: x.index_select(0, rows.to(x.device)) for name, x in self._tensors.items()}

    def state(self) -> dict[str, Tensor]:
        return {"seen": torch.tensor(self._seen)} | self._tensors if self._seen else {}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self._tensors = {name: x.clone() for name, x in state.items() if name != "seen"}
        self._seen = int(state["seen"]) if state else 0

    def checkpoint(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.state().items() if name == "seen" or self._carrier.token_axis(name) is None}

    def rewind(self, seen: int, checkpoint: Mapping[str, Tensor]) -> None:
        axes = {name: axis for name in self._tensors if (axis := self._carrier.token_axis(name)) is not None}
        cropped = {name: self._tensors[name].narrow(axis, 0, seen) for name, axis in axes.items()}
        self.load_state(checkpoint)
        self._tensors |= cropped


@dataclass(frozen=True)
class _Carried(PartPolicy):
    carrier: Carrier
    part = "state"

    def build(self, layer: Layer) -> Part:
        return CarriedState(self.carrier)


def carrying_cache(plan: Plan, carrier: Carrier) -> PluginCache:
    """A cache of one layer, whose one part is the model's whole state."""
    layer = Layer(index=0, count=1, kind="own state", parts=())
    return PluginCache(replace(plan, layers=(LayerPlan(layer=layer, policy="auto", parts=(_Carried(carrier),)),)))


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
