"""One layer's parts, in the form of a transformers cache layer."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from .._architecture import PartName
from .._parts import KVPart
from .._plan import LayerPlan
from .._policy import Window


class PluginLayer:
    """The parts of a layer. The cache operates on them, so that it can do so on all layers or on none."""

    supports_early_init = False
    is_croppable = True

    def __init__(self, plan: LayerPlan, parts: dict[PartName, Any]) -> None:
        self.plan = plan
        self.parts = parts
        # Which mask the model gives this layer; a forced window does not change that.
        self.is_sliding = plan.layer.window is not None
        compileable = {policy.part for policy in plan.parts if policy.compileable}
        self.is_compileable = compileable == set(parts)
        self.recurrent_states_to_keep = 0
        self._recording = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.plan.policy})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PluginLayer":
        for shared in (self.plan, self.plan.layer, self.plan.codec, self.plan.retention, self.plan.placement):
            memo[id(shared)] = shared
        twin = object.__new__(type(self))
        with torch.inference_mode(False), torch.no_grad(), _CopyOutOfGraph():
            vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    @property
    def kv(self) -> KVPart | None:
        return self.parts.get("kv")

    @property
    def record_past(self) -> bool:
        return self._recording

    @record_past.setter
    def record_past(self, recording: bool) -> None:
        if recording != self._recording:
            self._recording = recording
            for part in self.parts.values():
                part.start_recording() if recording else part.stop_recording()

    def reset(self) -> None:
        self._recording = False
        for part in self.parts.values():
            part.reset()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        assert self.kv is not None
        return self.kv.update(key_states, value_states)

    def get_seq_length(self) -> int:
        part = self.kv or next(iter(self.parts.values()), None)
        return part.seen if part else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.kv.mask_span(query_length) if self.kv else (self.get_seq_length() + query_length, 0)

    def get_max_length(self) -> int:
        if self.kv and (limit := self.kv.max_length) is not None:
            return limit
        retention = self.plan.retention
        return retention.size + retention.sinks if isinstance(retention, Window) and retention.size else -1

    @property
    def is_initialized(self) -> bool:
        return bool(self.get_seq_length())

    @property
    def keys(self) -> Tensor | None:
        held = self.kv.read() if self.kv else None
        return held[0] if held else None

    @property
    def values(self) -> Tensor | None:
        held = self.kv.read() if self.kv else None
        return held[1] if held else None


class AttentionLayer(PluginLayer):
    """A layer with keys and values."""


class RecurrentLayer(PluginLayer):
    """A layer with recurrent state."""


class HybridLayer(AttentionLayer, RecurrentLayer):
    """A layer with both."""


# transformers tells layers apart with isinstance. Registering passes its checks without inheriting its storage.
CacheLayerMixin.register(AttentionLayer)
LinearAttentionCacheLayerMixin.register(RecurrentLayer)


def make_layer(plan: LayerPlan, parts: dict[PartName, Any]) -> PluginLayer:
    if "state" in parts:
        return (HybridLayer if "kv" in parts else RecurrentLayer)(plan, parts)
    return (AttentionLayer if "kv" in parts else PluginLayer)(plan, parts)


class _CopyOutOfGraph(TorchFunctionMode):
    """Lets `deepcopy` take tensors that an autograd graph made."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
