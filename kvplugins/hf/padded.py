"""The base class of the cache that knows the padding and the position ids of the coming tokens.

Models give neither to `cache.update`. So `masks.py` notes them as a forward pass begins, and `cache.py` hands each
layer its share. Fixed-shape layers under a codec read them from tables that keep their addresses, as a graph needs.
"""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._fixed.marks import MarkTables
from .._fixed.part import FixedKV
from .._masks import needs_true_positions, takes_no_padding
from .._plan import LayerPlan, Plan
from .._policy import Retention, Window
from .._storage.coding import sealing
from .layer import PluginLayer
from .scored import ScoredLayers
from .status import Status


class PaddedLayers(ScoredLayers):
    def __init__(self, layers: list[PluginLayer], status: Status, plan: Plan) -> None:
        ScoredLayers.__init__(self, layers, status, plan)
        self._real: Tensor | None = None
        """False for padding. `[batch, columns]`, and only up to the last column that has any."""
        self._position_ids: tuple[int, Tensor] | None = None
        """The length before the last forward pass, and the position ids of its tokens."""
        self._takes_no_padding = any(map(takes_no_padding, plan.layers))
        self._needs_left_padding = any(map(_needs_left_padding, plan.layers))
        self.needs_padding = any(map(_must_know_padding, plan.layers))
        """Whether any layer must be told which tokens are padding."""
        self._needs_position_ids = any(map(_needs_position_ids, plan.layers))
        self._tables: MarkTables | None = None
        """What fixed-shape layers read in place of `_real` and `_position_ids`."""
        limits = [
            layer.kv.max_length for layer in layers if isinstance(layer.kv, FixedKV) and sealing(layer.plan.codec)
        ]
        if limits:
            self._tables = MarkTables(max(limits))

    def note_pass(self, mask: Any, position_ids: Any, rows: int, tokens: int) -> None:
        """Note what a forward pass over `tokens` new tokens was given. Masks and ids of other forms are ignored."""
        has_mask = getattr(mask, "ndim", 0) == 2
        has_ids = isinstance(position_ids, Tensor) and position_ids.shape in ((rows, tokens), (1, tokens))
        if self._tables:
            fixed = next(layer.kv for layer in self.layers if isinstance(layer.kv, FixedKV))
            seen = fixed._peek()
            if has_mask:
                self._tables.note_mask(mask, end=_on_device_of(mask, seen) + tokens)
            if has_ids and self._needs_position_ids:
                self._tables.note_position_ids(position_ids.expand(rows, -1), _on_device_of(position_ids, seen))
            return
        if self.needs_padding and has_mask and mask.shape[1] == self.get_seq_length() + tokens:
            self.set_attention_mask(mask)
        if self._needs_position_ids:
            self._position_ids = None  # without ids, each layer counts on from its last one
            if has_ids:
                self._position_ids = self.get_seq_length(), position_ids.to(torch.int64, copy=True).expand(rows, -1)

    @abstractmethod
    def get_seq_length(self, layer_idx: int = 0) -> int: ...

    def check_attention_mask(self, mask: Tensor) -> None:
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            raise KVPluginsError("The attention mask must be a tensor of [batch, tokens], with 0 for padding.")
        if self._needs_left_padding and _has_padding_after_a_token(mask):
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
        if self._tables:
            self._tables.note_mask(mask)
            return
        real = None
        if mask is not None and self.needs_padding:
            padded_columns = (mask == 0).any(0).nonzero()
            if len(padded_columns):
                real = mask[:, : int(padded_columns[-1]) + 1].to(torch.bool, copy=True)
                self._refuse_new_padding(real)
        self._real = real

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
                return  # all layers were told the same padding

    def _forget_padding_from(self, seen: int) -> None:
        """The cache has gone back to `seen` tokens. An empty one also forgets its number of rows."""
        self._position_ids = None
        if self._real is not None:
            self._real = self._real[:, :seen]
        if self._tables:
            self._tables.forget_from(seen)
        if not seen:
            self.status.rows = -1


def _needs_left_padding(plan: LayerPlan) -> bool:
    has_sinks = isinstance(plan.retention, Window) and plan.retention.sinks > 0
    return has_sinks or isinstance(plan.retention, Retention) or plan.selection is not None


def _must_know_padding(plan: LayerPlan) -> bool:
    """Padding must not take a sink's place, be scored or shape a block. A whole part may have reasons of its own."""
    has_whole_part = any(policy.part == "kv" and not policy.compileable for policy in plan.parts)
    return _needs_left_padding(plan) or sealing(plan.codec) is not None or has_whole_part


def _needs_position_ids(plan: LayerPlan) -> bool:
    codec = sealing(plan.codec)
    return codec is not None and codec.needs_positions


def _has_padding_after_a_token(mask: Tensor) -> bool:
    real = mask.bool()
    return bool((real[:, :-1] & ~real[:, 1:]).any())


def _on_device_of(other: Tensor, count: Any) -> Any:
    """A fixed-shape layer's count is an int or a tensor."""
    return count.to(other.device) if isinstance(count, Tensor) else count
