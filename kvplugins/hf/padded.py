"""The padding and the position ids of the tokens that a cache is about to get."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._fixed.marks import MarkTables
from .._fixed.part import FixedKV
from .._masks import needs_true_positions, takes_no_padding
from .._plan import Plan
from .._policy import Retention, Window
from .._storage.coding import sealing
from .layer import PluginLayer
from .scored import ScoredLayers
from .status import Status


class PaddedLayers(ScoredLayers):
    def __init__(self, layers: list[PluginLayer], status: Status, plan: Plan) -> None:
        ScoredLayers.__init__(self, layers, status, plan)
        self._real: Tensor | None = None
        """Boolean `[batch, columns up to the last with padding]`."""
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
        self._tables: MarkTables | None = None
        """What fixed-shape layers read in place of `_real` and `_position_ids`."""
        if limits := [x.kv.max_length for x in layers if isinstance(x.kv, FixedKV) and sealing(x.plan.codec)]:
            self._tables = MarkTables(max(limits))

    def note_pass(self, mask: Any, position_ids: Any, rows: int, tokens: int) -> None:
        """Learn what a forward pass was given, which `update` is not."""
        has_mask = getattr(mask, "ndim", 0) == 2
        has_ids = isinstance(position_ids, Tensor) and position_ids.shape in ((rows, tokens), (1, tokens))
        if self._tables:
            seen = next(layer.kv for layer in self.layers if isinstance(layer.kv, FixedKV))._peek()
            if has_mask:
                self._tables.note_mask(mask, end=_beside(seen, mask) + tokens)
            if has_ids and self.needs_position_ids:
                self._tables.note_position_ids(position_ids.expand(rows, -1), _beside(seen, position_ids))
            return
        if self.needs_padding and has_mask and mask.shape[1] == self.get_seq_length() + tokens:
            self.set_attention_mask(mask)
        if self.needs_position_ids:  # without ids, its own go on counting
            self._position_ids = None
            if has_ids:
                self._position_ids = self.get_seq_length(), position_ids.to(torch.int64, copy=True).expand(rows, -1)

    @abstractmethod
    def get_seq_length(self, layer_idx: int = 0) -> int: ...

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
        if self._tables:
            self._tables.note_mask(mask)
            return
        real = None
        if mask is not None and self.needs_padding and len(padded := (mask == 0).any(0).nonzero()):
            real = mask[:, : int(padded[-1]) + 1].to(torch.bool, copy=True)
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
                return

    def _forget_padding_from(self, seen: int) -> None:
        self._position_ids = None
        if self._real is not None:
            self._real = self._real[:, :seen]
        if self._tables:
            self._tables.forget_from(seen)
        if not seen:
            self.status.rows = -1


def _beside(count: Any, other: Tensor) -> Any:
    return count.to(other.device) if isinstance(count, Tensor) else count
