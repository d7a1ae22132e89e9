"""Operations on all the layers of a cache: each happens on all of them or on none."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._eviction.history import ScoredHistory
from .._masks import needs_true_positions, takes_no_padding
from .._parts import Part
from .._plan import Plan, build_parts
from .._policy import Retention, Score, Window
from .._storage.coding import sealing
from .._storage.engine import Engine
from .layer import PluginLayer, make_layer
from .status import Status


class LayerStack:
    """The layers of a plan, and the padding of the tokens that they are about to get.

    Looping models append copies of layers to `layers` in their first forward, so nothing here counts on its length.
    """

    layers: list[PluginLayer]

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.status = Status()
        self.layers = [make_layer(layer, build_parts(layer), self.status) for layer in plan.layers]
        self.refills = 0
        """How often the model has made the cache start again."""
        self._real: Tensor | None = None
        self.length_limit = min((n for layer in self.layers if layer.kv and (n := layer.kv.max_length)), default=None)
        self._placed = any(layer.placement for layer in plan.layers)
        self._steps_can_be_undone = bool(plan.layers) and not any(
            layer.parts or sealing(layer.codec) or layer.layer.cross_attention for layer in plan.layers
        )
        self.prompt_end = 0
        """Where the prompt ends that is being fed, if `generate` or a session feeds one."""
        self.scores_whole_prompts = False
        """Whether a score with a budget also waits for that end before it evicts, as one with `keep` does."""
        scores = [layer.retention for layer in plan.layers if isinstance(layer.retention, Score)]
        self._follows_prompts = bool(scores) or any(layer.selection for layer in plan.layers)
        self._shares_budgets = any(score.per_layer == "adaptive" for score in scores)
        self._takes_no_padding = any(map(takes_no_padding, plan.layers))
        self._needs_left_padding = any(
            isinstance(kept := layer.retention, Retention)
            or (isinstance(kept, Window) and kept.sinks > 0)
            or layer.selection
            for layer in plan.layers
        )
        self.needs_position_ids = any(
            (codec := sealing(layer.codec)) and codec.needs_positions for layer in plan.layers
        )
        self._position_ids: tuple[int, Tensor] | None = None
        """The length before the last forward pass, and the position ids of its tokens."""
        self.needs_padding = self._needs_left_padding or any(
            sealing(layer.codec) or any(policy.part == "kv" and not policy.compileable for policy in layer.parts)
            for layer in plan.layers
        )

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
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if layer and (not layer.parts or (layer_idx == 0 and layer.plan.layer.cross_attention)):
            layer = next((item for item in self.layers if item.parts and not item.plan.layer.cross_attention), None)
        return layer.get_seq_length() if layer else 0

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

    def check_attention_mask(self, mask: Tensor) -> None:
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            raise KVPluginsError("The attention mask must be a tensor of [batch, tokens], with 0 for padding.")
        if self._needs_left_padding and bool((mask[:, :-1].bool() & ~mask[:, 1:].bool()).any()):
            raise KVPluginsError(
                "Sinks, scores and selections need left padding, but a row has padding after a real token. "
                "Set tokenizer.padding_side = 'left'. If virtual tokens come before the padding, as in prompt tuning, "
                "feed rows of equal length."
            )
        if self._takes_no_padding and not bool(mask.all()):
            raise KVPluginsError(
                "Under a score with keep or a codec, rows keep some padding, which only the host's own mask can hide, "
                "and this model's attention does not let it make one. Feed rows of equal length, or use a budget and "
                "drop the codec."
            )

    def set_attention_mask(self, mask: Tensor | None) -> None:
        """Say which tokens are padding: `[batch, held and coming tokens]`, with 0 for padding.

        Only needed where the model does not get this 2-D mask itself, as with 4-D masks or direct calls of `update`.
        """
        if mask is not None:
            self.check_attention_mask(mask)
        real = None
        if mask is not None and self.needs_padding and len(padded := (mask == 0).any(0).nonzero()):
            real = mask[:, : int(padded[-1]) + 1].to(torch.bool, copy=True)
            self._refuse_new_padding(real)
        self._real = real

    def note_position_ids(self, position_ids: Tensor | None, rows: int, tokens: int) -> None:
        """Before a forward pass. Without ids of `[rows, tokens]`, its tokens are taken to go on counting."""
        self._position_ids = None
        if isinstance(position_ids, Tensor) and position_ids.shape in ((rows, tokens), (1, tokens)):
            self._position_ids = self.get_seq_length(), position_ids.to(torch.int64, copy=True).expand(rows, -1)

    def _refuse_new_padding(self, real: Tensor) -> None:
        """After an eviction, the model's mask no longer says which tokens it hides, unless the host cuts it."""
        for layer, history in self.scored_layers():
            if history and history.has_evicted and not needs_true_positions(layer.plan):
                known = history.padding.before(history.seen, self.status.rows)
                hidden = (~real[:, : history.seen]).sum(1).tolist()
                if len(hidden) == len(known) and any(now > then for now, then in zip(hidden, known)):
                    raise KVPluginsError(
                        "The attention mask hides tokens that it showed when a score chose among them. Keep the "
                        "earlier columns of the mask as they were, or reset the cache."
                    )
                return

    def scored_layers(self) -> Iterator[tuple[PluginLayer, ScoredHistory | None]]:
        """The layers under a `Score`, with their histories once they have tokens."""
        for layer in self.layers:
            if isinstance(layer.plan.retention, Score) and isinstance(layer.kv, Engine):
                yield layer, layer.kv.scored

    @property
    def will_score(self) -> bool:
        """Whether coming tokens may be scored. Where a prompt is split into passes may matter then."""
        return any(history is None or not history.schedule.is_over for _, history in self.scored_layers())

    @property
    def awaits_prompt_end(self) -> bool:
        """Whether a layer holds a whole prompt, until its end lets a score shrink it."""
        return any(history and history.schedule.awaits_prompt_end for _, history in self.scored_layers())

    def share_budgets(self, even_if_recording: bool = False) -> None:
        """Evict in the layers that share a budget, once a scoring is due in all of them."""
        if not self._shares_budgets:
            return
        groups: dict[tuple[int, ...], list[tuple[PluginLayer, ScoredHistory | None]]] = defaultdict(list)
        for layer, history in self.scored_layers():
            if getattr(layer.plan.retention, "per_layer", None) == "adaptive":
                groups[layer.plan.peers].append((layer, history))
        for group in groups.values():
            due = [history for layer, history in group if history and history.is_due]
            is_waiting = group[0][0].record_past and not even_if_recording
            if len(due) == len(group) and len({history.seen for history in due}) == 1 and not is_waiting:
                with self.status.changing():
                    for layer, _ in group:
                        layer.forget_drafts()
                    ScoredHistory.score_together(due)

    def reset(self) -> None:
        """Become a new cache: any batch size, dtype or device may follow."""
        with self.status.changing():
            for layer in self.layers:
                layer.reset()
            self.status.rows, self._real, self._position_ids, self.prompt_end = -1, None, None, 0
        self.status.torn = self.status.interrupted = False

    def refill(self) -> None:
        """Forget the tokens, which are about to be fed again, but not their padding nor the recording."""
        real, prompt_end, recording = self._real, self.prompt_end, [layer.record_past for layer in self.layers]
        self.reset()
        self._real, self.prompt_end = real, prompt_end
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
        tokens, seen = -int(tokens_to_remove), self.get_seq_length()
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
        rows = torch.as_tensor(indices)
        if rows.dtype == torch.bool and rows.shape == (self.status.rows,):
            rows = rows.nonzero().flatten()
        valid = rows.ndim == 1 and len(rows) > 0 and not rows.is_floating_point() and rows.dtype != torch.bool
        if not (valid and bool(((rows >= -self.status.rows) & (rows < self.status.rows)).all())):
            raise KVPluginsError(
                f"Rows must be a non-empty list of indices below {self.status.rows}, not {rows.tolist()}."
            )
        rows = rows.long() % self.status.rows
        with self.status.changing():
            for layer in self.layers:
                layer.select(rows)
            if self._real is not None and len(self._real) == self.status.rows:
                self._real = self._real.index_select(0, rows.to(self._real.device))
            self.status.rows = len(rows)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self.status.rows, 0)).repeat_interleave(max(repeats, 0)))

    def state(self) -> dict[str, Tensor]:
        """Copies of everything needed to continue, as `layer.part.name`."""
        self.check_whole()
        state: dict[str, Tensor] = {}
        for at, part in self.named_parts():
            is_copied = type(part) is Engine
            state |= {f"{at}.{name}": x if is_copied else x.clone() for name, x in part.state().items()}
        copies = enumerate(self.layers[len(self.plan.layers) :], len(self.plan.layers))
        return state | {f"{index}.copy.of": torch.tensor(layer.plan.layer.index) for index, layer in copies}

    def load_state(self, state: Mapping[str, Tensor], device_of: Mapping[int, torch.device] | None = None) -> None:
        """Become the cache that gave `state`, or stay as it is if that does not fit."""
        if not (isinstance(state, Mapping) and all(isinstance(x, Tensor) for x in state.values())):
            raise KVPluginsError("load_state takes a dict of tensors, as state() gives it.")
        groups = by_part(state)
        try:
            plans = list(self.plan.layers)
            while copied := groups.pop(f"{len(plans)}.copy", None):
                plans.append(self.plan.layers[int(copied["of"])])
            layers = [make_layer(plan, build_parts(plan), self.status) for plan in plans]
            for index, layer in enumerate(layers):
                device = (device_of or {}).get(layer.plan.layer.index)
                for name, part in layer.parts.items():
                    tensors = groups.pop(f"{index}.{name}", {})
                    part.load_state({key: x.to(device) if x.ndim else x for key, x in tensors.items()})
            if groups:
                raise ValueError(f"it has no part {min(groups)}")
            if len(rows := {len(tensor) for tensor in state.values() if tensor.ndim}) > 1:
                raise ValueError(f"its tensors have different numbers of rows, {sorted(rows)}")
        except (LookupError, ValueError, TypeError, RuntimeError) as error:
            raise KVPluginsError(f"The state does not fit a cache of {self.plan.spec}: {error!r}.") from error
        for layer in self.layers:
            layer.forget_drafts()
        self.layers, self._real, self._position_ids = layers, None, None
        vars(self.status).update(vars(Status(rows=max(rows, default=-1))))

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
        if any(_devices(part) - {device} for _, part in self.named_parts()):
            real, recording = self._real, [(layer.record_past, layer.recurrent_states_to_keep) for layer in self.layers]
            self.load_state(self.state(), dict.fromkeys(range(len(self.layers)), device))
            self._real = None if real is None else real.to(device)
            for layer, (was_recording, states) in zip(self.layers, recording):
                if was_recording:
                    layer.activate_past_recording(states)
        return self

    def checkpoint(self) -> dict[str, Tensor]:
        """Copy what a crop could not bring back. Empty if a crop always can."""
        self.check_whole()
        return {f"{at}.{name}": tensor for at, part in self.named_parts() for name, tensor in part.checkpoint().items()}

    def rewind(self, seen: int, checkpoint: Mapping[str, Tensor]) -> None:
        """Go back to a checkpoint, even from the middle of a forward pass."""
        self.go_back(seen, by_part(checkpoint), {})

    def go_back(self, seen: int, checkpoints: Mapping[str, Mapping[str, Tensor]], forks: Mapping[str, Part]) -> None:
        """Rewind each part to its checkpoint, or put its earlier fork in its place, or else crop it."""
        parts = {at: part for at, part in self.named_parts(cross=False) if at not in forks}
        cropped = [part for at, part in parts.items() if at not in checkpoints and part.seen > seen]
        if not 0 <= seen <= self.get_seq_length() or not all(part.can_crop(part.seen - seen) for part in cropped):
            raise KVPluginsError(
                f"Cannot rewind from {self.get_seq_length()} to {seen} tokens. Pass an earlier length of this cache, "
                "with what checkpoint() gave there."
            )
        with self.status.changing():
            for at, part in parts.items():
                if at in checkpoints or part.seen > seen:
                    part.rewind(seen, checkpoints.get(at, {}))
            for index, layer in enumerate(self.layers):
                layer.forget_drafts()
                if fork := forks.get(f"{index}.kv"):
                    layer.parts["kv"] = fork
            self._forget_padding_from(seen)
        self.status.interrupted = False

    def named_parts(self, cross: bool = True) -> Iterator[tuple[str, Part]]:
        """Each part, as `layer.part`. Without `cross`, not those of cross-attention."""
        for index, layer in enumerate(self.layers):
            if cross or not layer.plan.layer.cross_attention:
                yield from ((f"{index}.{name}", part) for name, part in layer.parts.items())

    def _crop_obstacle(self, tokens: int) -> str | None:
        """The first part that cannot be cropped. Parts that the model never fed have nothing to take back."""
        parts = self.named_parts(cross=False) if tokens else ()
        return next((at for at, part in parts if part.seen and not part.can_crop(tokens)), None)

    def _forget_padding_from(self, seen: int) -> None:
        self._position_ids = None
        if self._real is not None:
            self._real = self._real[:, :seen]
        if not seen:
            self.status.rows = -1


def _devices(part: Part) -> set[torch.device]:
    if isinstance(part, Engine):
        return {part.device} if part.device else set()
    return {x.device for x in part.state().values() if x.ndim}


def by_part(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Split `layer.part.name` into `layer.part` and `name`."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        fields = key.split(".", 2)
        groups[".".join(fields[:2])][fields[-1]] = tensor
    return dict(groups)
