"""What a `Score` or another retention rule sees of a layer when it chooses the tokens that stay."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ._architecture import Layer
from ._errors import KVPluginsError
from ._rotation import Rotation

# `View.attention` takes its queries in runs, so that it holds only about this many attention weights at once.
_WEIGHTS_AT_ONCE_ON_CPU = 1 << 21  # so few stay in the processor's cache
_WEIGHTS_AT_ONCE = 1 << 26
_MIN_QUERIES_AT_ONCE = 8

_HIDDEN = torch.finfo(torch.float32).min  # minus infinity would give NaN for a query that sees nothing


@dataclass(frozen=True, kw_only=True)
class View:
    """The tokens that a retention rule chooses among, oldest first. Padding holds zeros.

    Only a `Score` gets the fields after `layer`. For a score, all padding lies on the left, and a head that holds fewer
    tokens than the others has more of it.
    """

    keys: Tensor
    """`[batch, heads, tokens, dim]`."""
    values: Tensor
    positions: Tensor
    """`[batch, heads, tokens]`: each token's place among the real tokens of its row, or -1 for padding."""
    layer: Layer
    count: Tensor = field(default_factory=lambda: torch.empty(0, 1, 1, dtype=torch.long))
    """`[batch, 1, 1]`: how many tokens of a head will stay, on average."""
    since_prompt: int = -1
    """How many tokens have come since the end of the prompt: 0 at its end, and -1 before."""
    new: int = 0
    """In `observe`: how many of the last columns have come since its last call."""
    state: Mapping[str, Tensor] = field(default_factory=dict)
    """The score's own tensors, each `[batch, heads, tokens, ...]`. New tokens and padding have zeros."""
    row_state: Mapping[str, Tensor] = field(default_factory=dict)
    """The score's own tensors, each `[batch, ...]`."""
    queries: Tensor | None = None
    """`[batch, query heads, queries, dim]`: the latest `window`, or in `observe` the new ones. They are rotated."""
    query_positions: Tensor | None = None
    """`[batch, 1, queries]`, like `positions`."""
    scale: float = 1.0
    """What the model multiplies the product of a query and a key by."""
    softcap: float | None = None
    """As in `Attention`."""
    sink_logits: Tensor | None = None
    """`[batch, query heads, queries]`, as in `Attention`."""
    summed_attention: Tensor | None = None
    """`[batch, heads, tokens]`: `attention()` over all queries so far."""

    @property
    def rotation(self) -> Rotation:
        """The layer's rotation, for a score that has "rotation" in its `needs`."""
        if self.layer.rotation is None:
            raise KVPluginsError("This layer's rotation is unknown. A score that uses it must name it in its needs.")
        return self.layer.rotation

    @torch.no_grad()
    def attention(self) -> Tensor:
        """float32 `[batch, heads, tokens]`: the attention that each token gets from `queries`.

        It is summed over the queries, and averaged over the query heads that share a stored head.
        """
        if self.queries is None or self.query_positions is None:
            raise KVPluginsError("view.attention() needs queries. Give the score needs = ('queries',) and a window.")
        if not self.queries.shape[2]:
            raise KVPluginsError(
                "view.attention() uses the queries of the latest `window` tokens. Give the score a window above 0."
            )
        rows, heads, tokens, _ = self.keys.shape
        query_heads, query_count = self.queries.shape[1:3]
        keys = self.keys.float()
        query_positions = self.query_positions.expand(rows, heads, query_count).contiguous()

        # A query reaches the columns up to its own position. How many those are differs by row and head.
        reach = torch.searchsorted(self.positions.contiguous(), query_positions, right=True)
        least_reach = reach.amin((0, 1)).tolist()
        most_reach = reach.amax((0, 1)).tolist()
        padded_columns = int((self.positions < 0).sum(2).max())

        weights_at_once = _WEIGHTS_AT_ONCE_ON_CPU if keys.is_cpu else _WEIGHTS_AT_ONCE
        weights_per_query = rows * query_heads * tokens
        run_length = max(weights_at_once // weights_per_query, _MIN_QUERIES_AT_ONCE)
        scratch = keys.new_empty(weights_per_query * min(run_length, query_count))  # fresh memory for each run is slow
        total = keys.new_zeros(rows, heads, tokens)
        for start in range(0, query_count, run_length):
            run = slice(start, start + run_length)
            reached_by_all = min(least_reach[run])  # these columns need no causal mask
            end = max(most_reach[run])  # later columns get no attention

            # The logits are [batch, heads, query heads that share one, queries, columns].
            queries = (self.queries[:, :, run].float() * self.scale).unflatten(1, (heads, -1))
            logits = scratch[: queries.shape[:4].numel() * end].view(*queries.shape[:4], end)
            torch.matmul(queries.flatten(2, 3), keys[:, :, :end].mT, out=logits.flatten(2, 3))
            if self.softcap is not None:
                logits.div_(self.softcap).tanh_().mul_(self.softcap)

            key_positions = self.positions[:, :, None, None, :end]
            run_positions = query_positions[:, :, None, run, None]
            logits[..., reached_by_all:].masked_fill_(key_positions[..., reached_by_all:] > run_positions, _HIDDEN)
            logits[..., :padded_columns].masked_fill_(key_positions[..., :padded_columns] < 0, _HIDDEN)
            if self.sink_logits is not None:
                sinks = self.sink_logits[:, :, run].float().unflatten(1, (heads, -1))
                logits = torch.cat([logits, sinks.unsqueeze(4)], 4)

            weights = torch.softmax(logits, 4, out=logits)
            if padded_columns:
                weights.masked_fill_(run_positions < 0, 0)  # a query of padding attends to nothing
            total[..., :end] += weights.flatten(2, 3).sum(2)[..., :end]
        return total * (heads / query_heads)
