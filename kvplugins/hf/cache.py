"""The `transformers.Cache` that models call. It translates their calls for the parts."""

from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from .._architecture import PartName
from .._attention.handles import Handle
from .._attention.step import Step
from .._errors import KVPluginsError
from .._fixed.part import FixedKV
from .._masks import wider_masks
from .._parts import IndexUpdate, KVPart, storage_bytes
from .._plan import Plan
from .._storage.engine import Engine
from . import compat
from .cross import CrossCache
from .stack import LayerStack

_EVERY_TOKEN = 2**31 - 1


@compat.with_older_methods
class PluginCache(LayerStack, DynamicCache):
    """A cache whose layers follow a plan. It derives from `DynamicCache` only because some models check for that."""

    layer_class_to_replicate = None
    offloading = False

    def __init__(self, plan: Plan) -> None:
        LayerStack.__init__(self, plan)
        self._compileable = bool(self.layers) and all(layer.is_compileable for layer in self.layers)
        self._wider_masks = wider_masks(plan.layers)
        self._restarts = any(layer.layer.scan == "restarts" for layer in plan.layers)
        self.is_recurrent_only = {part for layer in plan.layers for part in layer.layer.parts or ()} == {"state"}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.plan.spec!r}, layers={len(self.layers)})"

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if key_states is None and value_states is None:  # how a layer that shares another's cache passes
            return key_states, value_states
        kv = self._part(layer_idx, "kv")
        if self._tables and isinstance(kv, FixedKV):
            self._tables.mark(kv, key_states.shape[0], key_states.shape[2])
        if not torch.compiler.is_compiling():
            if self._placed:
                return self._update_placed(kv, key_states, value_states, layer_idx)
            return self._update(kv, key_states, value_states, layer_idx)
        if not self._compileable:
            return self._update_outside_graph(key_states, value_states, layer_idx)
        self.status.rows = key_states.shape[0]
        return kv.update(key_states, value_states)

    def _update(self, kv: KVPart, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        real, layer = self._real, self.layers[index]
        if real is not None and kv.seen < real.shape[1] and not layer.plan.layer.cross_attention:
            if len(real) != len(keys):
                raise KVPluginsError(f"The attention mask has {len(real)} rows, but the keys have {len(keys)}.")
            real = real[:, kv.seen : kv.seen + keys.shape[-2]]
            kv.mark_padding(torch.nn.functional.pad(real, (0, keys.shape[-2] - real.shape[1]), value=True))
        if self._position_ids and isinstance(kv, Engine):
            seen, position_ids = self._position_ids
            if seen == kv.seen and position_ids.shape == (len(keys), keys.shape[-2]):
                kv.mark_position_ids(position_ids)
        if not self._follows_prompts:
            return layer.update(keys, values)
        if isinstance(kv, Engine):
            kv.mark_prompt_end(self.prompt_end, self.scores_whole_prompts)
        result = layer.update(keys, values)
        if self._shares_budgets:
            step = _step_of(result[0])
            if step and step.listeners:
                step.listeners.append(lambda asked: self._share_if_due(kv))
            else:
                self._share_if_due(kv)
        return result

    def _share_if_due(self, kv: KVPart) -> None:
        """A look at all layers after each one's update would cost most steps more than their updates do."""
        if isinstance(kv, Engine) and kv.scored and kv.scored.is_due:
            self.share_budgets()

    def _update_placed(self, kv: KVPart, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        if kv is self._next_kv(-1):
            self._reserve(keys.shape[-2])
        was_empty = not kv.seen
        try:
            result = self._update(kv, keys, values, index)
        except KVPluginsError:
            if was_empty and not self.status.is_stepping:  # room for first tokens of unknown shape cannot be reserved
                self.reset()
            raise
        self._next_kv(index).prefetch()
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update_outside_graph(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        keys, values = self.update(keys, values, index)
        step = _step_of(keys)
        if self._wider_masks or (step and (step.snapshot.has_columns_to_hide or step.listeners)):
            raise KVPluginsError(
                "Under torch.compile the host cannot see queries or make a mask for each layer, which this plan needs. "
                "Give all layers the same plain window, or do not compile the model."
            )
        return keys.contiguous(), values.contiguous()  # lazy tensors cannot enter a graph

    def _part(self, index: int, name: PartName) -> Any:
        try:
            return self.layers[index].parts[name]
        except LookupError:
            raise KVPluginsError(
                f"The model uses the {name} part of layer {index}, which its plan does not have. Make the cache from "
                "this model's own config; if it is, the model needs an adapter (docs/writing-a-policy.md)."
            ) from None

    def _changing(self, index: int) -> AbstractContextManager[None]:
        """The context for a change of a layer's recurrent state or index streams."""
        self.layers[index].forget_drafts()
        return self.status.changing()

    def _next_kv(self, index: int) -> KVPart:
        """Those of the next layer that has keys and values. The first layer follows the last."""
        count = len(self.layers)
        following = (self.layers[(index + distance) % count] for distance in range(1, count + 1))
        return next(layer.kv for layer in following if layer.kv)

    def _reserve(self, tokens: int) -> None:
        for layer in self.layers:
            if layer.kv and layer.plan.placement:
                layer.kv.reserve(tokens)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Models call this before their first layer runs, so it is also where a step can be refused whole."""
        self.check_whole()
        if self.length_limit is not None and not self._compileable:  # a compiled graph cannot branch on the length
            self.check_room(self.get_seq_length() + query_length)
        if self._restarts and query_length > 1 and self.get_seq_length():
            raise KVPluginsError(
                "This model restarts its recurrent scan when it gets several tokens on a warm cache, which gives wrong "
                "results. Drop speculation and chunks, and feed one token at a time, as kvplugins.Session does."
            )
        if self._placed:
            self._reserve(query_length)
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if layer is None or not layer.kv or layer.plan.layer.cross_attention:
            layer = next((item for item in self.layers if item.kv and not item.plan.layer.cross_attention), layer)
        if layer is None:
            return query_length, 0
        if (covered := self._wider_masks.get(layer.plan.layer.index)) is None:
            return layer.get_mask_sizes(query_length)
        seen = layer.get_seq_length()
        start = covered.start(seen)
        return seen + query_length - start, start

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Tensor | None:
        return self._part(layer_idx, "index").tail(name)

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        update = IndexUpdate(
            name=name,
            entries=states,
            counts=attention_mask[:, -(query_length + 1) :],
            seen=attention_mask.shape[1] - 1,
            group_size=group_size,
            tail=tail,
            groups=groups,
        )
        with self._changing(layer_idx):
            stream = self._part(layer_idx, "index").update(update)
        self.status.rows = states.shape[0]
        return stream

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        self.status.is_touched = True  # the model may write to it
        return self._part(layer_idx, "state").conv(state_idx)

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        with self._changing(layer_idx):
            self._part(layer_idx, "state").advance(state_idx)

    def update_conv_state(
        self,
        conv_states: Tensor,
        layer_idx: int,
        state_idx: int = 0,
        conv_kernel_size: int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        part = self._part(layer_idx, "state")
        if conv_kernel_size is None:
            held = part.conv(state_idx)
            conv_kernel_size = (conv_states if held is None else held).shape[-1]
        with self._changing(layer_idx):
            inputs = part.update_conv(conv_states, state_idx, conv_kernel_size)
        self.status.rows = conv_states.shape[0]
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        self.status.is_touched = True
        return self._part(layer_idx, "state").recurrent(state_idx)

    def update_recurrent_state(
        self, recurrent_states: Tensor | list[Tensor], layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Tensor:
        states = [recurrent_states] if isinstance(recurrent_states, Tensor) else recurrent_states
        with self._changing(layer_idx):
            return self._part(layer_idx, "state").update_recurrent(states, state_idx)

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        if layer_idx is None:
            layer_idx = max((index for index, layer in enumerate(self.layers) if "state" in layer.parts), default=0)
        return layer_idx < len(self.layers) and self._part(layer_idx, "state").conv(state_idx or 0) is not None

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        if layer_idx is not None and self.layers[layer_idx].plan.layer.scan == "stepwise":  # noqa: SIM102
            # Mamba-1 restarts its scan on all tokens but those whose states it is asked for.
            if self.get_recurrent_state(layer_idx) is not None:
                return _EVERY_TOKEN
        return super().get_recurrent_states_to_keep(layer_idx)

    def offload(self, *args: Any, **kwargs: Any) -> None:
        raise KVPluginsError("A kvplugins cache is offloaded by its spec. Add '+offloaded' to that.")

    prefetch = offload

    def early_initialization(self, *args: Any, **kwargs: Any) -> None:
        """Nothing to do: each layer learns its shapes from its first update."""

    @property
    def is_initialized(self) -> bool:
        return self.status.rows >= 0

    @property
    def is_compileable(self) -> bool:
        return self._compileable

    @property
    def is_linear(self) -> list[bool]:
        return [layer.kv is None and len(layer.parts) > 0 for layer in self.layers]

    @property
    def is_dummy(self) -> list[bool]:
        return [not layer.parts or layer.plan.layer.cross_attention for layer in self.layers]


class PluginEncoderDecoderCache(EncoderDecoderCache):
    """Our cache for the decoder's own tokens, beside one for cross-attention: a stock one, unless it has a codec."""

    def __init__(self, cache: PluginCache) -> None:
        self.plan = cache.plan
        has_codec = any(layer.codec for layer in self.plan.cross_layers)
        super().__init__(cache, CrossCache(self.plan.cross_layers) if has_codec else DynamicCache())

    def __setattr__(self, name: str, value: Any) -> None:
        is_blank = isinstance(value, CrossCache) and not value.layers
        if not is_blank:  # T5Gemma would put a new one of the same class in the place of ours, to be rid of windows
            super().__setattr__(name, value)

    @property
    def nbytes(self) -> int:
        """Bytes allocated in memory, cross-attention included."""
        cross = self.cross_attention_cache
        if isinstance(cross, CrossCache):
            return self.self_attention_cache.nbytes + cross.nbytes
        tensors = [x for layer in cross.layers for x in (layer.keys, layer.values) if x is not None]
        return self.self_attention_cache.nbytes + storage_bytes(tensors)

    @property
    def disk_nbytes(self) -> int:
        return self.self_attention_cache.disk_nbytes

    def to(self, device: torch.device | str | int) -> Self:
        """Move the cache to a device, in place."""
        self.self_attention_cache.to(device)
        if isinstance(self.cross_attention_cache, CrossCache):
            self.cross_attention_cache.to(device)
            return self
        for layer in self.cross_attention_cache.layers:
            if layer.is_initialized:
                layer.keys, layer.values = layer.keys.to(device), layer.values.to(device)
                layer.device = layer.keys.device
        return self


def _step_of(keys: Tensor) -> Step | None:
    """The step that the engine's handle stands for, or None for any other tensor."""
    if isinstance(keys, Handle) and isinstance(keys.step, Step):
        return keys.step
    return None


def decoder_cache(cache: object) -> PluginCache | None:
    """Our cache in `cache`, if there is one."""
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache
    return cache if isinstance(cache, PluginCache) else None
