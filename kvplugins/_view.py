"""What a retention rule sees of a layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ._architecture import Layer
from ._errors import KVPluginsError
from ._rotation import Rotation

_WEIGHTS_AT_ONCE_ON_CPU = 1 << 21  # they stay in the processor's cache
_WEIGHTS_AT_ONCE = 1 << 26
_MIN_QUERIES_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True)
class View:
    """The tokens that a retention rule chooses among, oldest first. Padding holds zeros.

    The fields after `layer` are a `Score`'s. It sees all padding on the left, also where a head holds fewer tokens.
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
    sink_logits: Tensor | None = None
    """`[batch, query heads, queries]`."""
    summed_attention: Tensor | None = None
    """`[batch, heads, tokens]`: `attention()` over all queries so far."""

    @property
    def rotation(self) -> Rotation:
        """The layer's, for a score that has "rotation" in its `needs`."""
        if self.layer.rotation is None:
            raise KVPluginsError("This layer's rotation is unknown. A score that uses it must name it in its needs.")
        return self.layer.rotation

    @torch.no_grad()
    def attention(self) -> Tensor:
        """float32 `[batch, heads, tokens]`: the attention that each token gets from `queries`.

        It is summed over the queries, and averaged over the query heads that share a stored head.
        """
        if self.queries is None or self.query_positions is None or not self.queries.shape[2]:
            raise KVPluginsError("view.attention() needs queries. Give the score needs = ('queries',) and a window.")
        rows, heads, tokens, _ = self.keys.shape
        query_heads, count = self.queries.shape[1:3]
        keys, total = self.keys.float(), self.keys.new_zeros(rows, heads, tokens, dtype=torch.float32)
        # How many columns each query reaches. Only those that some reach and others do not need a causal mask.
        latest = self.query_positions.expand(rows, heads, count).contiguous()
        reach = torch.searchsorted(self.positions.contiguous(), latest, right=True)
        shortest, longest = reach.amin((0, 1)).tolist(), reach.amax((0, 1)).tolist()
        padded = int((self.positions < 0).sum(2).max())

        at_once = _WEIGHTS_AT_ONCE_ON_CPU if keys.is_cpu else _WEIGHTS_AT_ONCE
        step = max(at_once // (rows * query_heads * tokens), _MIN_QUERIES_AT_ONCE)
        scratch = keys.new_empty(rows * query_heads * min(step, count) * tokens)  # fresh memory for each run is slow
        for start in range(0, count, step):
            some = slice(start, start + step)
            common, end = min(shortest[some]), max(longest[some])
            queries = (self.queries[:, :, some].float() * self.scale).unflatten(1, (heads, -1))
            logits = scratch[: queries.shape[:4].numel() * end].view(*queries.shape[:4], end)
            torch.matmul(queries.flatten(2, 3), keys[:, :, :end].mT, out=logits.flatten(2, 3))
            if self.softcap is not None:
                logits = logits.div_(self.softcap).tanh_().mul_(self.softcap)
            positions, own = self.positions[:, :, None, None, :end], latest[:, :, None, some, None]
            lowest = torch.finfo(torch.float32).min
            logits[..., common:].masked_fill_(positions[..., common:] > own, lowest)
            logits[..., :padded].masked_fill_(positions[..., :padded] < 0, lowest)
            if self.sink_logits is not None:
                sinks = self.sink_logits[:, :, some].float().unflatten(1, (heads, -1))
                logits = torch.cat([logits, sinks.unsqueeze(4)], 4)
            weights = torch.softmax(logits, 4, out=logits)
            if padded:
                weights.masked_fill_(own < 0, 0)
            total[..., :end] += weights.flatten(2, 3).sum(2)[..., :end]
        return total * (heads / query_heads)
