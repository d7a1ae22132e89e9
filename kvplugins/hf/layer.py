"""One layer's parts, in the form of a transformers cache layer: what `cache.layers[i]` is.

The method names are those of stock layers, since models and users call them. The tensors are in `editable.py`.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from .._architecture import PartName
from .._attention.handles import Handle
from .._attention.step import Listener, Step
from .._errors import KVPluginsError
from .._eviction.queries import NewQueries
from .._plan import LayerPlan
from .._policy import Window
from .editable import EditableState, EditableTokens
from .status import Status


class PluginLayer(EditableTokens):
    """The parts of a layer. The cache operates on them, so that it can do so on all layers or on none."""

    supports_early_init = False
    is_croppable = True

    def __init__(self, plan: LayerPlan, parts: dict[PartName, Any], status: Status) -> None:
        super().__init__(plan, parts, status)
        # Which mask the model gives this layer; a forced window does not change that.
        self.is_sliding = plan.layer.window is not None
        compileable_parts = {policy.part for policy in plan.parts if policy.compileable}
        self.is_compileable = compileable_parts == set(parts)
        self.recurrent_states_to_keep = 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.plan.policy})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PluginLayer":
        """The copy shares the plan and its policies, which never change, and has no drafts."""
        plan = self.plan
        for shared in (plan, plan.layer, plan.codec, plan.retention, plan.placement, plan.selection):
            memo[id(shared)] = shared
        memo.setdefault(id(self.status), self.status)  # looping models add copies of layers to the same cache
        twin = object.__new__(type(self))
        with torch.inference_mode(False), torch.no_grad(), _CopyOutOfGraph():
            vars(twin).update(copy.deepcopy(vars(self) | {"drafts": None}, memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Of a copy, since `multiprocessing` would share the tensors' memory with the receiver."""
        return vars(copy.deepcopy(self))

    @property
    def record_past(self) -> bool:
        return self._recording

    @record_past.setter
    def record_past(self, recording: bool) -> None:
        if recording == self._recording:
            return
        self._recording = recording
        for part in self.parts.values():
            if recording:
                part.start_recording()
            else:
                part.stop_recording()
        self.keep_drafts_that_fit(cropped=0)

    def activate_past_recording(self, recurrent_states_to_keep: int | None = 0, **kwargs: Any) -> None:
        self.record_past = True
        self.recurrent_states_to_keep = int(recurrent_states_to_keep or 0)

    def reset(self) -> None:
        self._recording = False
        self._set_assigned({})
        self.forget_drafts()
        for part in self.parts.values():
            part.reset()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.drafts is not None:  # saves a call in each step
            self.forget_drafts()
        status = self.status
        status.check_whole()
        status.is_touched = True
        try:  # as `status.changing()`, whose cost would show in each layer of each step
            result = self.parts["kv"].update(key_states, value_states)
        except BaseException as error:
            status.note_cut_short(type(error))
            raise
        status.rows = key_states.shape[0]
        keys = result[0]
        step = keys.step if isinstance(keys, Handle) else None
        if isinstance(step, Step) and step.listeners:
            step.listeners[:] = [partial(self._settle_after_attention, listener) for listener in step.listeners]
        return result

    def _settle_after_attention(self, listener: Listener, new: NewQueries) -> None:
        """A score that waits for the queries changes the layer after `update`, so it needs the same guards."""
        self.forget_drafts()
        with self.status.changing():
            listener(new)

    def crop(self, tokens_to_remove: int) -> None:
        tokens = -int(tokens_to_remove)
        if tokens < 0 or not all(part.can_crop(tokens) for part in self.parts.values() if part.seen):
            raise KVPluginsError(f"This layer cannot crop({tokens_to_remove}). cache.crop says why, and what would do.")
        self.status.check_whole()
        self.take_back(tokens)

    def take_back(self, tokens: int) -> None:
        """Crop, once that is known to work. Parts that the model never fed have nothing to take back."""
        self.status.only_appended = False
        with self.status.changing():
            for part in self.parts.values():
                part.crop(tokens if part.seen else 0)
        if self.get_seq_length():
            self.keep_drafts_that_fit(tokens)
        else:
            self.forget_drafts()

    def select(self, rows: Tensor) -> None:
        """Keep these rows, which are known to exist."""
        self.status.only_appended = False
        self.forget_drafts()
        with self.status.changing():
            for part in self.parts.values():
                part.select(rows)

    def _refuse_rows(self, rows: object) -> None:
        raise KVPluginsError("Rows move on all layers together, with their padding. Call this method on the cache.")

    reorder_cache = batch_select_indices = batch_repeat_interleave = _refuse_rows

    def get_seq_length(self) -> int:
        part = self.kv
        if part is None:
            part = next(iter(self.parts.values()), None)
        return part.seen if part else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many columns the mask needs, and the position of the first."""
        if self.kv:
            return self.kv.mask_span(query_length)
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        """-1 if there is no limit, as in transformers."""
        limit = self.kv.max_length if self.kv else None
        if limit is not None:
            return limit
        retention = self.plan.retention
        if isinstance(retention, Window) and retention.size:
            return retention.size + retention.sinks
        return -1

    @property
    def is_initialized(self) -> bool:
        return bool(self.get_seq_length())

    @is_initialized.setter
    def is_initialized(self, value: bool) -> None:
        """Code that fills a stock layer by hand sets this. Here it follows from the tokens."""

    @property
    def cumulative_length(self) -> int:
        return self.get_seq_length()

    @cumulative_length.setter
    def cumulative_length(self, length: int) -> None:
        if length != self.get_seq_length():
            raise KVPluginsError("A layer's length follows from its tokens. Use cache.crop, or pass position_ids.")

    @property
    def sliding_window(self) -> int | None:
        return self.plan.layer.window

    @property
    def _sliding_window_tensor(self) -> Tensor | None:
        """How a `DynamicCache` that is built from this one learns the window."""
        return None if self.sliding_window is None else torch.tensor(self.sliding_window)


class AttentionLayer(PluginLayer):
    """A layer with keys and values."""


class RecurrentLayer(PluginLayer, EditableState):
    """A layer with recurrent state."""


class HybridLayer(AttentionLayer, RecurrentLayer):
    """A layer with both."""


# transformers tells layers apart with isinstance. Registering passes its checks without inheriting its storage.
CacheLayerMixin.register(AttentionLayer)
LinearAttentionCacheLayerMixin.register(RecurrentLayer)


def make_layer(plan: LayerPlan, parts: dict[PartName, Any], status: Status) -> PluginLayer:
    if "kv" in parts and "state" in parts:
        return HybridLayer(plan, parts, status)
    if "kv" in parts:
        return AttentionLayer(plan, parts, status)
    if "state" in parts:
        return RecurrentLayer(plan, parts, status)
    return PluginLayer(plan, parts, status)


class _CopyOutOfGraph(TorchFunctionMode):
    """Lets `deepcopy` take tensors that an autograd graph made."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
