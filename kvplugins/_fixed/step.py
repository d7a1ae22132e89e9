"""What attention reads of a fixed-shape layer, as the model's columns or where it lies."""

import torch
from torch import Tensor

from .._attention.step import under_autocast
from .._storage.first import overlaid
from .._storage.snapshot import Role
from . import ops
from .coder import Coder
from .rings import Span

MARK = "_kvplugins_step"
"""No lazy tensor can enter a graph. There, keys and values are decoded, and carry their step under this name. Once
attention has used the step instead, nothing reads them, and the compiler drops the decoding."""


class FixedStep:
    """It refers to the live buffers, so it holds until the layer changes again."""

    def __init__(
        self,
        span: Span,
        length: int,
        coder: Coder | None,
        tail: list[Tensor],
        blocks: list[Tensor],
        first: list[Tensor],
    ) -> None:
        """`length` is the number of the model's columns. `first` is empty, or the first keys, values and positions."""
        self.span, self.length = span, length
        self._coder, self._tail, self._blocks, self._first = coder, tail, blocks, first
        self.offered = coder is not None
        """Whether the codec may be asked to attend."""
        self._decoded: dict[Role, Tensor] = {}

    def decoded(self, role: Role) -> Tensor:
        """`[batch, heads, length, dim]`: the tokens in order, then zeros."""
        span = self.span
        if span.rings.is_flat:
            return self._tail[role == "values"]
        if role not in self._decoded:
            positions = torch.arange(self.length, device=span.device) + span.start
            tokens = self.stored(role).index_select(2, span.columns_of(positions))
            self._decoded[role] = tokens.masked_fill((positions >= span.end).unsqueeze(1), 0)
        return self._decoded[role]

    def stored(self, role: Role) -> Tensor:
        """All the stored columns, decoded."""
        tail = self._tail[role == "values"]
        if not self._blocks:
            return tail
        assert self._coder is not None
        like = [x.detach() for x in self._tail]
        if isinstance(self.span.end, Tensor):
            sealed = ops.decode(self._coder.number, role, like, self._blocks)
        else:
            used, _ = self.span.filled()
            blocks = [x[:, :, : max(used, 1)] for x in self._blocks]
            sealed = self._coder.decode(role, blocks, self._coder.form(*like))
            sealed = torch.nn.functional.pad(sealed, (0, 0, 0, self.span.rings.block_columns - sealed.shape[2]))
        if not self._first:
            return torch.cat([sealed, tail], 2)
        return overlaid([sealed, tail], self._first[role == "values"], self._first_columns())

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
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        first = [*self._first[:2], self._first_columns()] if self._first else []
        stored = query, self._in_stored_order(mask), self._tail, self._blocks, first
        blocks, tokens = self.span.filled()
        if isinstance(tokens, Tensor):
            filled = torch.stack([tokens * 0 + blocks, tokens])
            output = ops.attend(self._coder.number, *stored, filled, scale, softcap, sink_logits)
        else:
            call = ops.call_of(self._coder, *stored, (blocks, tokens), scale)
            call.softcap, call.sink_logits = softcap, sink_logits
            output = ops.ask(self._coder, call)
        return None if output is None else under_autocast(output)

    def outlive(self) -> None:
        """The layer is about to change, and someone still has this step's handles."""
        self.decoded("keys")
        self.decoded("values")
        self.offered = False

    def _first_columns(self) -> Tensor:
        positions, span = self._first[2], self.span
        return torch.where((positions >= span.start) & (positions < span.sealed), span.columns_of(positions), -1)

    def _in_stored_order(self, mask: Tensor) -> Tensor:
        if self.span.rings.is_flat:
            return mask
        positions = self.span.positions()
        mask = mask.index_select(-1, (positions - self.span.start).clamp_min(0))
        return mask & (positions >= 0) if mask.dtype == torch.bool else mask.masked_fill(positions < 0, -torch.inf)
