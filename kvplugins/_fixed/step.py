"""What attention reads of a fixed-shape layer.

The model's function gets the tokens `decoded`, in the order of their positions. A codec reads them in the *stored
order*: the slots of the blocks, then those of the tail.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._attention.step import under_autocast
from .._storage.entries import Role
from .._storage.first import overlaid
from . import ops
from .coder import Coder
from .rings import Span

MARK = "_kvplugins_step"
"""No lazy tensor can enter a graph. There, keys and values are decoded, and carry their step under this name. Once
attention has used the step instead, nothing reads them, and the compiler drops the decoding."""


class First(NamedTuple):
    """Each row's first real tokens, `[batch, heads, first tokens, dim]`, which are kept aside exact."""

    keys: Tensor
    values: Tensor
    positions: Tensor
    """`[batch, 1, first tokens]`."""


class FixedStep:
    """It refers to the live buffers, so it holds until the layer changes again."""

    def __init__(
        self,
        span: Span,
        length: int,
        coder: Coder | None,
        tail_keys: Tensor,
        tail_values: Tensor,
        blocks: list[Tensor],
        first: First | None,
    ) -> None:
        self.span = span
        self.length = length
        """The number of columns in the model's mask."""
        self.offered = coder is not None
        """Whether the codec may be asked to attend."""
        self._coder = coder
        self._tail = {"keys": tail_keys, "values": tail_values}
        self._blocks = blocks
        self._first = first
        self._decoded: dict[Role, Tensor] = {}

    def decoded(self, role: Role) -> Tensor:
        """`[batch, heads, length, dim]`: the tokens in order, then zeros."""
        span = self.span
        if span.rings.is_flat:
            return self._tail[role]
        if role not in self._decoded:
            positions = torch.arange(self.length, device=span.device) + span.start
            tokens = self.stored(role).index_select(2, span.columns_of(positions))
            self._decoded[role] = tokens.masked_fill((positions >= span.end).unsqueeze(1), 0)
        return self._decoded[role]

    def stored(self, role: Role) -> Tensor:
        """All the stored columns, decoded."""
        tail = self._tail[role]
        if not self._blocks:
            return tail
        assert self._coder is not None
        like = [x.detach() for x in self._tail.values()]
        if isinstance(self.span.end, Tensor):
            sealed = ops.decode(self._coder.number, role, like, self._blocks)
        else:  # outside a graph, the slots that were never reached need no decoding
            used, _ = self.span.filled()
            blocks = [x[:, :, : max(used, 1)] for x in self._blocks]
            sealed = self._coder.decode(role, blocks, self._coder.form(*like))
            sealed = torch.nn.functional.pad(sealed, (0, 0, 0, self.span.rings.block_columns - sealed.shape[2]))
        if self._first is None:
            return torch.cat([sealed, tail], 2)
        first = self._first.keys if role == "keys" else self._first.values
        return overlaid([sealed, tail], first, self._columns_of(self._first))

    def attend(
        self,
        query: Tensor,
        mask: Tensor | None,
        scale: float | None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor | None:
        """As `Step.attend`. Only a mask hides the columns that are not filled yet."""
        if not (self.offered and self._coder) or mask is None or mask.shape[-1] != self.length:
            return None
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, mask, sink_logits)):
            return None
        if scale is None:
            scale = query.shape[-1] ** -0.5
        first = []
        if self._first is not None:
            first = [self._first.keys, self._first.values, self._columns_of(self._first)]
        tail = [self._tail["keys"], self._tail["values"]]
        tensors = (query, self._in_stored_order(mask), tail, self._blocks, first)
        used_blocks, used_tail = self.span.filled()
        if isinstance(used_tail, Tensor):
            filled = torch.stack([used_tail * 0 + used_blocks, used_tail])  # `used_blocks` may be the int 0
            output = ops.attend(self._coder.number, *tensors, filled, scale, softcap, sink_logits)
        else:
            call = ops.call_of(self._coder, *tensors, (used_blocks, used_tail), scale)
            call.softcap, call.sink_logits = softcap, sink_logits
            output = ops.ask(self._coder, call)
        return None if output is None else under_autocast(output)

    def outlive(self) -> None:
        """Decode now: the layer is about to change, and someone still has this step's handles."""
        self.decoded("keys")
        self.decoded("values")
        self.offered = False

    def _columns_of(self, first: First) -> Tensor:
        """The stored column that each first token replaces. -1 unless it is held and sealed."""
        positions, span = first.positions, self.span
        return torch.where((positions >= span.start) & (positions < span.sealed), span.columns_of(positions), -1)

    def _in_stored_order(self, mask: Tensor) -> Tensor:
        if self.span.rings.is_flat:
            return mask
        positions = self.span.positions()
        mask = mask.index_select(-1, (positions - self.span.start).clamp_min(0))
        if mask.dtype == torch.bool:
            return mask & (positions >= 0)
        return mask.masked_fill(positions < 0, -torch.inf)
