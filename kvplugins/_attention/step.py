"""One update of a layer, between its append and its attention."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._eviction.queries import Asked
from .._policy import Attention, Segment, Stored
from .._selection.selector import Selector
from .._storage.entries import KEYS, VALUES, Entries, concatenated, of_role
from .._storage.snapshot import Role, Snapshot

if TYPE_CHECKING:
    from .reader import Reader

Listener = Callable[[Asked], None]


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
    """Whether the new tokens are few."""
    offered: bool
    """Whether the codec may be asked to attend."""
    listeners: list[Listener]
    """They learn what attention asked, once it is done. Layers that borrow these keys tell them nothing."""
    selector: Selector | None
    """If attention reads only some tokens. Offloaded ones are not on the device then."""
    most_queries: int | None = None
    """That the codec may be asked about, if their number was not known when it was `offered`."""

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

        blocks, segments, tail = self._in_segments() if "segments" in understood else self._joined()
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

    def _in_segments(self) -> tuple[Entries, list[Segment], Entries]:
        """No joined blocks; all pieces but the last as segments; and that as the tail."""
        sealed, exact = self.snapshot.sealed, self.snapshot.exact
        with_starts = "starts" in self.reader.understood
        segments = []
        for piece in sealed:
            segments.append(piece.segment(True, with_starts))
        for piece in exact[:-1]:
            segments.append(piece.segment(False, with_starts))
        return {}, segments, exact[-1].entries

    def _joined(self) -> tuple[Entries, list[Segment], Entries]:
        """All blocks in one tensor each; no segments; and all exact tokens as the tail."""
        sealed, exact = self.snapshot.sealed, self.snapshot.exact
        blocks = concatenated([piece.entries for piece in sealed]) if sealed else {}
        return blocks, [], concatenated([piece.entries for piece in exact])
