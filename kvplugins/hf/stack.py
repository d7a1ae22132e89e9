"""The base class of the cache for operations on all its layers. Each happens on all of them or on none.

These are what users and sessions call: crop, choose rows, save and load, move, rewind. What a model calls is in
`cache.py`. A part's *address* is `layer.part`, as in `0.kv`, and its tensors are named `layer.part.name`.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._fixed.part import FixedKV
from .._parts import Part
from .._plan import LayerPlan, Plan, build_parts
from .._storage.coding import sealing
from .._storage.engine import Engine
from .layer import PluginLayer, make_layer
from .padded import PaddedLayers
from .status import Status


class LayerStack(PaddedLayers):
    """The layers of a plan.

    Looping models append copies of layers to `layers` in their first forward, so nothing here counts on its length.
    """

    def __init__(self, plan: Plan) -> None:
        status = Status()
        layers = [make_layer(layer, build_parts(layer), status) for layer in plan.layers]
        PaddedLayers.__init__(self, layers, status, plan)
        self.plan = plan
        self.refills = 0
        """How often the model has made the cache start again."""
        limits = [layer.kv.max_length for layer in layers if layer.kv and layer.kv.max_length]
        self.length_limit = min(limits, default=None)
        self._placed = any(layer.placement for layer in plan.layers)
        self._steps_can_be_undone = bool(plan.layers) and all(map(_crop_leaves_no_trace, plan.layers))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        memo[id(self.plan)] = self.plan
        if self.status.is_stepping:  # a model or a hook takes a copy of what has been fed so far
            memo[id(self.status)] = replace(self.status, is_stepping=False, interrupted=False)
        else:
            copy.deepcopy(self.status, memo)  # before the layers, which would share the original's
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    @property
    def nbytes(self) -> int:
        """Bytes allocated in memory, spare room included."""
        return sum(part.nbytes for _, part in self.named_parts())

    @property
    def disk_nbytes(self) -> int:
        """Bytes allocated in files."""
        return sum(part.disk_nbytes for _, part in self.named_parts())

    @property
    def batch_size(self) -> int:
        return self.status.rows

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Tokens seen, including any that were evicted."""
        if layer_idx >= len(self.layers):
            return 0
        layer = self.layers[layer_idx]
        # Layer 0 is the default, by which callers mean the whole cache. So there we never count an image's tokens.
        counts_an_image = layer_idx == 0 and layer.plan.layer.cross_attention
        if layer.parts and not counts_an_image:
            return layer.get_seq_length()
        for other in self.layers:
            if other.parts and not other.plan.layer.cross_attention:
                return other.get_seq_length()
        return 0

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        """The length, for a mask: as a tensor if an int would wait for the device."""
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if layer and isinstance(layer.kv, FixedKV):
            return layer.kv._peek()
        return self.get_seq_length(layer_idx)

    def check_room(self, length: int) -> None:
        if self.length_limit is not None and length > self.length_limit:
            raise KVPluginsError(
                f"This needs room for {length} tokens, but the cache has max_length={self.length_limit}. "
                "Raise max_length, or shorten the input or max_new_tokens."
            )

    @property
    def torn(self) -> bool:
        return self.status.torn

    def check_whole(self) -> None:
        self.status.check_whole()

    def lengths_to_return_to(self) -> list[int] | None:
        """Before a step: each layer's length, if a crop could undo the step without a trace."""
        if not self._steps_can_be_undone or self.layers[0].record_past:
            return None
        return [layer.get_seq_length() for layer in self.layers]

    def try_to_return_to(self, lengths: list[int]) -> None:
        """After an exception in a step. If a window has moved on, the cache stays interrupted."""
        fed = [(layer, layer.get_seq_length() - length) for layer, length in zip(self.layers, lengths)]
        if not self.torn and all(layer.kv is None or layer.kv.can_crop(tokens) for layer, tokens in fed):
            for layer, tokens in fed:
                layer.take_back(tokens)
            self.status.interrupted = False

    def reset(self) -> None:
        """Become a new cache: any batch size, dtype or device may follow."""
        with self.status.changing():
            for layer in self.layers:
                layer.reset()
            self._real = None
            self.prompt_end = 0
            self._forget_padding_from(0)
        self.status.torn = self.status.interrupted = False

    def refill(self) -> None:
        """Forget the tokens, which are about to be fed again, but not their padding nor the recording."""
        real, prompt_end, tables = self._real, self.prompt_end, self._tables
        recording = [layer.record_past for layer in self.layers]
        self._tables = None  # or `reset` would clear them
        self.reset()
        self._real, self.prompt_end, self._tables = real, prompt_end, tables
        self.refills += 1
        for layer, was_recording in zip(self.layers, recording):
            layer.record_past = was_recording

    def activate_past_recording(self, recurrent_states_to_keep: int | None = 0, **kwargs: Any) -> None:
        """Keep what a crop of the coming tokens will need, until `stop_recording` or `reset`."""
        for layer in self.layers:
            layer.activate_past_recording(recurrent_states_to_keep)

    def stop_recording(self) -> None:
        with self.status.changing():
            for layer in self.layers:
                layer.record_past = False
            self.share_budgets()

    def can_crop(self, tokens: int) -> bool:
        """Whether every layer can take back its latest `tokens`."""
        return 0 <= tokens <= self.get_seq_length() and self._crop_obstacle(tokens) is None

    def crop(self, tokens_to_remove: int) -> None:
        """Take back the latest tokens, given as a negative number as in transformers."""
        self.check_whole()
        tokens = -int(tokens_to_remove)
        seen = self.get_seq_length()
        if tokens != -tokens_to_remove:
            raise KVPluginsError(f"crop takes a whole number of tokens, not {tokens_to_remove!r}.")
        if tokens < 0:
            raise KVPluginsError(f"crop takes a negative number: crop({tokens}) removes {-tokens} tokens.")
        if tokens > seen:
            raise KVPluginsError(f"Cannot crop {tokens} tokens: the cache has seen only {seen}.")
        if obstacle := self._crop_obstacle(tokens):
            raise KVPluginsError(
                f"Cannot crop {tokens} of {seen} tokens: part {obstacle} (layer.part) no longer has that past, or the "
                "model did not hand it over. Call activate_past_recording() before feeding them, use the policy 'full' "
                "on sliding layers, or use kvplugins.Session, which keeps checkpoints."
            )
        with self.status.changing():
            for layer in self.layers:
                if not layer.plan.layer.cross_attention:
                    layer.take_back(tokens)
            self._forget_padding_from(seen - tokens)
            self.share_budgets(even_if_recording=True)

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keep these rows, in this order. They may repeat."""
        self.check_whole()
        if self.status.rows < 0:
            return
        rows = _checked_rows(indices, self.status.rows)
        with self.status.changing():
            for layer in self.layers:
                layer.select(rows)
            if self._real is not None and len(self._real) == self.status.rows:
                self._real = self._real.index_select(0, rows.to(self._real.device))
            if self._tables:
                self._tables.select(rows, self.status.rows)
            self.status.rows = len(rows)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self.status.rows, 0)).repeat_interleave(max(repeats, 0)))

    def state(self) -> dict[str, Tensor]:
        """Copies of everything needed to continue, as `layer.part.name`."""
        self.check_whole()
        state: dict[str, Tensor] = {}
        for address, part in self.named_parts():
            gives_copies = type(part) is Engine
            for name, x in part.state().items():
                state[f"{address}.{name}"] = x if gives_copies else x.clone()
        for index in range(len(self.plan.layers), len(self.layers)):  # those that a looping model has added
            state[f"{index}.copy.of"] = torch.tensor(self.layers[index].plan.layer.index)
        return state

    def load_state(self, state: Mapping[str, Tensor], device_of: Mapping[int, torch.device] | None = None) -> None:
        """Become the cache that gave `state`, or stay as it is if that does not fit.

        A layer goes to `device_of` its index, or else to the device of its tensors. Offloaded ones lie in host memory,
        so their layer stays on the device that it has. An empty cache has none, and needs `device_of` for them.
        """
        if not (isinstance(state, Mapping) and all(isinstance(x, Tensor) for x in state.values())):
            raise KVPluginsError("load_state takes a dict of tensors, as state() gives it.")
        groups = by_part(state)
        try:
            layers = self._loaded_layers(groups, device_of or {})
            rows = _rows_in(state)
        except (LookupError, ValueError, TypeError, RuntimeError) as error:
            raise KVPluginsError(f"The state does not fit a cache of {self.plan.spec}: {error!r}.") from error
        for layer in self.layers:
            layer.forget_drafts()
        self.layers = layers
        self._real = None
        self._forget_padding_from(0)
        vars(self.status).update(vars(Status(rows=rows)))  # in place, since the layers hold it too

    def _loaded_layers(
        self, groups: dict[str, dict[str, Tensor]], device_of: Mapping[int, torch.device]
    ) -> list[PluginLayer]:
        """New layers that hold the tensors of each part. They use `groups` up."""
        plans = list(self.plan.layers)
        while copied := groups.pop(f"{len(plans)}.copy", None):
            plans.append(self.plan.layers[int(copied["of"])])
        layers = [make_layer(plan, build_parts(plan), self.status) for plan in plans]
        for index, layer in enumerate(layers):
            for name, part in layer.parts.items():
                tensors = groups.pop(f"{index}.{name}", {})
                device = device_of.get(layer.plan.layer.index)
                if device is None and name == "kv" and layer.plan.placement:
                    device = self._device_served_by(tensors, layer.plan)
                part.load_state({key: x.to(device) if x.ndim else x for key, x in tensors.items()})
        if groups:
            raise ValueError(f"it has no part {min(groups)}")
        return layers

    def _device_served_by(self, offloaded: Mapping[str, Tensor], plan: LayerPlan) -> torch.device | None:
        """Where a layer computes, if its tensors all lie in host memory and so do not say: where it does now."""
        present = self.layers[plan.layer.index].kv
        is_on_host = all(x.is_cpu for x in offloaded.values())
        return present.device if is_on_host and isinstance(present, Engine) else None

    def to(self, device: torch.device | str | int) -> Self:
        """Move the cache to a device, in place. Offloaded tokens stay offloaded, and serve that device."""
        try:
            device = torch.empty(0, device=device).device
        except (RuntimeError, TypeError, AssertionError, ImportError) as error:
            raise KVPluginsError(
                f"cache.to takes a device that this machine has, not {device!r:.80}. For another dtype, convert the "
                "model and fill a new cache."
            ) from error
        self.check_whole()
        if all(_devices(part) <= {device} for _, part in self.named_parts()):
            return self
        # Loading a state forgets the padding and the recording, so we put those back.
        real = self._real
        tables = copy.deepcopy(self._tables)
        recording = [(layer.record_past, layer.recurrent_states_to_keep) for layer in self.layers]
        self.load_state(self.state(), dict.fromkeys(range(len(self.layers)), device))
        self._tables = tables
        self._real = None if real is None else real.to(device)
        for layer, (was_recording, states_to_keep) in zip(self.layers, recording):
            if was_recording:
                layer.activate_past_recording(states_to_keep)
        return self

    def checkpoint(self) -> dict[str, Tensor]:
        """Copy what a crop could not bring back. Empty if a crop always can."""
        self.check_whole()
        checkpoint = {}
        for address, part in self.named_parts():
            for name, x in part.checkpoint().items():
                checkpoint[f"{address}.{name}"] = x
        return checkpoint

    def rewind(self, seen: int, checkpoint: Mapping[str, Tensor]) -> None:
        """Go back to a checkpoint, even from the middle of a forward pass."""
        self.go_back(seen, by_part(checkpoint), forks={})

    def go_back(self, seen: int, checkpoints: Mapping[str, Mapping[str, Tensor]], forks: Mapping[str, Part]) -> None:
        """Rewind each part to its checkpoint, or put its earlier fork in its place, or else crop it.

        `checkpoints` and `forks` go by the address of the part.
        """
        parts = {address: part for address, part in self.named_parts(cross=False) if address not in forks}
        cropped = [part for address, part in parts.items() if address not in checkpoints and part.seen > seen]
        if not 0 <= seen <= self.get_seq_length() or not all(part.can_crop(part.seen - seen) for part in cropped):
            raise KVPluginsError(
                f"Cannot rewind from {self.get_seq_length()} to {seen} tokens. Pass an earlier length of this cache, "
                "with what checkpoint() gave there."
            )
        with self.status.changing():
            for address, part in parts.items():
                if address in checkpoints or part.seen > seen:
                    part.rewind(seen, checkpoints.get(address, {}))
            for index, layer in enumerate(self.layers):
                layer.forget_drafts()
                if fork := forks.get(f"{index}.kv"):
                    layer.parts["kv"] = fork
            self._forget_padding_from(seen)
        self.status.interrupted = False

    def named_parts(self, cross: bool = True) -> Iterator[tuple[str, Part]]:
        """Each part with its address. Without `cross`, not those of cross-attention."""
        for index, layer in enumerate(self.layers):
            if cross or not layer.plan.layer.cross_attention:
                yield from ((f"{index}.{name}", part) for name, part in layer.parts.items())

    def _crop_obstacle(self, tokens: int) -> str | None:
        """The first part that cannot be cropped. Parts that the model never fed have nothing to take back."""
        if not tokens:
            return None
        for address, part in self.named_parts(cross=False):
            if part.seen and not part.can_crop(tokens):
                return address
        return None


def _crop_leaves_no_trace(plan: LayerPlan) -> bool:
    """Sealing is lossy, we cannot vouch for a whole part, and cross-attention is never cropped."""
    return not (sealing(plan.codec) or plan.parts or plan.layer.cross_attention)


def _checked_rows(indices: Tensor, count: int) -> Tensor:
    """Indices or a boolean mask over `count` rows, as indices from 0."""
    rows = torch.as_tensor(indices)
    if rows.dtype == torch.bool and rows.shape == (count,):
        rows = rows.nonzero().flatten()
    are_integers = not rows.is_floating_point() and rows.dtype != torch.bool
    is_list = rows.ndim == 1 and len(rows) > 0
    if not (are_integers and is_list and bool(((rows >= -count) & (rows < count)).all())):
        raise KVPluginsError(f"Rows must be a non-empty list of indices below {count}, not {rows.tolist()}.")
    return rows.long() % count


def _rows_in(state: Mapping[str, Tensor]) -> int:
    """The batch size of a state, or -1 for that of an empty cache."""
    rows = {len(x) for x in state.values() if x.ndim}
    if len(rows) > 1:
        raise ValueError(f"its tensors have different numbers of rows, {sorted(rows)}")
    return max(rows, default=-1)


def _devices(part: Part) -> set[torch.device]:
    if isinstance(part, Engine):
        return {part.device} if part.device else set()
    return {x.device for x in part.state().values() if x.ndim}


def by_part(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Group tensors that are named `layer.part.name`: by `layer.part`, and then by `name`."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        fields = key.split(".", 2)
        groups[".".join(fields[:2])][fields[-1]] = tensor
    return dict(groups)
