"""One update of a layer, between its append and its attention. Its handles carry it there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._eviction.queries import NewQueries
from .._policy import Attention, Segment, Stored
from .._selection.selector import Selector
from .._storage.entries import KEYS, VALUES, Role, concatenated, of_role
from .._storage.snapshot import Snapshot

if TYPE_CHECKING:
    from .reader import Reader

Listener = Callable[[NewQueries], None]


def under_autocast(output: Tensor) -> Tensor:
    """A codec's output in the dtype that torch's own attention and products would give."""
    device = "cpu" if output.is_cpu else output.device.type  # the first is quicker to ask
    if device != "meta" and torch.is_autocast_enabled(device) and output.dtype != torch.float64:
        return output.to(torch.get_autocast_dtype(device))
    return output


@dataclass(slots=True)
class Step:
    snapshot: Snapshot
    reader: "Reader"
    is_decoding: bool
    """Whether the new tokens are few, as in generation and not in a prefill."""
    offered: bool
    """Whether the codec may be asked to attend."""
    listeners: list[Listener]
    """Work that needs the queries, and so waits for attention. The engine gives a score's; the cache may add to it.

    The host's attention calls and removes each in turn, so a later layer that borrows these keys calls none.
    """
    selector: Selector | None
    """Set while a selection has yet to choose. Until then, offloaded tokens are not on the device."""
    most_queries: int | None = None
    """The most queries that the codec may be asked about, if their number was not known at the update."""

    def narrowed(self, query: Tensor) -> "Step":
        """The step with only the tokens that `query` selects."""
        assert self.selector is not None
        return replace(self, snapshot=self.selector.narrowed(self.snapshot, query), selector=None)

    def decoded(self, role: Role) -> Tensor:
        self.reader.last_step_was_decoded = self.is_decoding
        return self.snapshot.decoded(role)

    def attend(
        self,
        query: Tensor,
        mask: Tensor | None,
        scale: float | None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor | None:
        """The codec's own attention, `[batch, query heads, queries, value dim]`, or None if it cannot or will not."""
        snapshot, understood = self.snapshot, self.reader.understood
        if not self.offered or self.selector or snapshot.codec is None or type(query) is not Tensor:
            return None
        if self.most_queries and query.shape[2] > self.most_queries:
            return None
        if softcap is not None and "softcap" not in understood:
            return None
        if sink_logits is not None and "sink_logits" not in understood:
            return None
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, mask, sink_logits)):
            return None

        # The codec gets the last piece as its tail and the others as segments, or else all of them joined.
        segments: list[Segment] = []
        blocks = None
        if "segments" in understood:
            segments = self._segments()
            tail = snapshot.exact[-1].entries
        else:
            if snapshot.sealed:
                blocks = concatenated([piece.entries for piece in snapshot.sealed])
            tail = concatenated([piece.entries for piece in snapshot.exact])
        keys = Stored(site=snapshot.sites.keys, blocks={}, tail=tail[KEYS])
        values = Stored(site=snapshot.sites.values, blocks={}, tail=tail[VALUES])
        if blocks:
            keys.blocks, values.blocks = of_role("keys", blocks), of_role("values", blocks)
        if first := snapshot.first_tokens:
            keys.first, values.first = first[KEYS], first[VALUES]
        output = snapshot.codec.attend(
            Attention(
                query=query,
                keys=keys,
                values=values,
                mask=mask,
                scale=query.shape[-1] ** -0.5 if scale is None else scale,
                length=snapshot.length,
                skip=snapshot.skip,
                first_columns=snapshot.first_columns,
                segments=segments,
                softcap=softcap,
                sink_logits=sink_logits,
            )
        )
        if output is None:
            self.offered = False
            return None
        return under_autocast(output)

    def _segments(self) -> list[Segment]:
        """All pieces but the last."""
        with_starts = "starts" in self.reader.understood
        segments = []
        for piece in self.snapshot.sealed:
            segments.append(piece.segment(sealed=True, with_starts=with_starts))
        for piece in self.snapshot.exact[:-1]:
            segments.append(piece.segment(sealed=False, with_starts=with_starts))
        return segments
