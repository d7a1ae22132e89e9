"""Operations on all the layers of a cache: each happens on all of them or on none."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._parts import Part
from .._plan import Plan, build_parts
from .._policy import Retention, Window
from .layer import PluginLayer, make_layer


class LayerStack:
    """The layers of a plan, and the padding of the tokens that they are about to get.

    Looping models append copies of layers to `layers` in their first forward, so nothing here counts on its length.
    """

    layers: list[PluginLayer]

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.layers = [make_layer(layer, build_parts(layer)) for layer in plan.layers]
        self.torn = False
        """Whether an exception left a part half changed."""
        self.interrupted = False
        """Whether an exception left some layers a step ahead of the others."""
        self.refills = 0
        """How often the model has made the cache start again."""
        self._rows = -1
        self._real: Tensor | None = None
        self.length_limit = min((n for layer in self.layers if layer.kv and (n := layer.kv.max_length)), default=None)
        self._placed = any(layer.placement for layer in plan.layers)
        self._needs_left_padding = any(
            isinstance(kept := layer.retention, Retention) or (isinstance(kept, Window) and kept.sinks > 0)
            for layer in plan.layers
        )
        self.needs_padding = self._needs_left_padding or any(
            (layer.codec and layer.codec.residual is not None)
            or any(policy.part == "kv" and not policy.compileable for policy in layer.parts)
            for layer in plan.layers
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        memo[id(self.plan)] = self.plan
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
        return self._rows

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

    def check_whole(self) -> None:
        if self.torn or self.interrupted:
            raise KVPluginsError(
                "An exception or Ctrl-C left this cache in the middle of a step. Call cache.reset(), or use "
                "kvplugins.Session, which recovers by itself."
            )

    def note_exception(self) -> None:
        self.interrupted |= len({part.seen for _, part in self.named_parts(cross=False)}) > 1

    def check_attention_mask(self, mask: Tensor) -> None:
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            raise KVPluginsError("The attention mask must be a tensor of [batch, tokens], with 0 for padding.")
        if self._needs_left_padding and bool((mask[:, :-1].bool() & ~mask[:, 1:].bool()).any()):
            raise KVPluginsError(
                "Sinks and retention by score need left padding, but a row has padding after a real token. "
                "Set tokenizer.padding_side = 'left'."
            )

    def set_attention_mask(self, mask: Tensor | None) -> None:
        """Say which tokens are padding: `[batch, held and coming tokens]`, with 0 for padding.

        Only needed where the model does not get this 2-D mask itself, as with 4-D masks or direct calls of `update`.
        """
        if mask is not None:
            self.check_attention_mask(mask)
        self._real = None
        if mask is not None and self.needs_padding:
            real = mask.bool()
            if len(padded := (~real).any(0).nonzero()):
                self._real = real[:, : int(padded[-1]) + 1].clone()

    def reset(self) -> None:
        """Become a new cache: any batch size, dtype or device may follow."""
        with Changing(self):
            for layer in self.layers:
                layer.reset()
            self._rows, self._real = -1, None
        self.torn = self.interrupted = False

    def refill(self) -> None:
        """Forget the tokens, which are about to be fed again, but not their padding nor the recording."""
        real, recording = self._real, [layer.record_past for layer in self.layers]
        self.reset()
        self._real = real
        self.refills += 1
        for layer, was_recording in zip(self.layers, recording):
            layer.record_past = was_recording

    def activate_past_recording(self, recurrent_states_to_keep: int | None = 0, **kwargs: Any) -> None:
        """Keep what a crop of the coming tokens will need, until `stop_recording` or `reset`."""
        for layer in self.layers:
            layer.record_past = True
            layer.recurrent_states_to_keep = int(recurrent_states_to_keep or 0)

    def stop_recording(self) -> None:
        with Changing(self):
            for layer in self.layers:
                layer.record_past = False

    def can_crop(self, tokens: int) -> bool:
        """Whether every layer can take back its latest `tokens`."""
        return 0 <= tokens <= self.get_seq_length() and self._crop_obstacle(tokens) is None

    def crop(self, tokens_to_remove: int) -> None:
        """Take back the latest tokens, given as a negative number as in transformers."""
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
        with Changing(self):
            for _, part in self.named_parts(cross=False):
                part.crop(tokens if part.seen else 0)
            self._forget_padding_from(seen - tokens)

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keep these rows, in this order. They may repeat."""
        if self._rows < 0:
            return
        rows = torch.as_tensor(indices)
        if rows.dtype == torch.bool and rows.shape == (self._rows,):
            rows = rows.nonzero().flatten()
        valid = rows.ndim == 1 and len(rows) > 0 and not rows.is_floating_point() and rows.dtype != torch.bool
        if not (valid and bool(((rows >= -self._rows) & (rows < self._rows)).all())):
            raise KVPluginsError(f"Rows must be a non-empty list of indices below {self._rows}, not {rows.tolist()}.")
        rows = rows.long() % self._rows
        with Changing(self):
            for _, part in self.named_parts():
                part.select(rows)
            if self._real is not None and len(self._real) == self._rows:
                self._real = self._real.index_select(0, rows.to(self._real.device))
            self._rows = len(rows)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self._rows, 0)).repeat_interleave(max(repeats, 0)))

    def state(self) -> dict[str, Tensor]:
        """Everything needed to continue, as `layer.part.name`. The tensors may be views."""
        state = {f"{at}.{name}": tensor for at, part in self.named_parts() for name, tensor in part.state().items()}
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
            layers = [make_layer(plan, build_parts(plan)) for plan in plans]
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
        self.layers, self._rows, self._real = layers, max(rows, default=-1), None
        self.torn = self.interrupted = False

    def checkpoint(self) -> dict[str, Tensor]:
        """Copy what a crop could not bring back. Empty if a crop always can."""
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
        with Changing(self):
            for at, part in parts.items():
                if at in checkpoints or part.seen > seen:
                    part.rewind(seen, checkpoints.get(at, {}))
            for index, layer in enumerate(self.layers):
                if fork := forks.get(f"{index}.kv"):
                    layer.parts["kv"] = fork
            self._forget_padding_from(seen)
        self.interrupted = False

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
        if self._real is not None:
            self._real = self._real[:, :seen]
        if not seen:
            self._rows = -1


class Changing:
    """Marks a cache as torn if an exception escapes from a change. Our own errors come before anything changes."""

    def __init__(self, stack: LayerStack) -> None:
        self._stack = stack

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        if kind is not None and not issubclass(kind, KVPluginsError):
            self._stack.torn = True


def by_part(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Split `layer.part.name` into `layer.part` and `name`."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        fields = key.split(".", 2)
        groups[".".join(fields[:2])][fields[-1]] = tensor
    return dict(groups)
