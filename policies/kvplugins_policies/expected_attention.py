"""Expected Attention (Devoto et al., 2025, arXiv 2510.00636).

It takes the coming queries to be Gaussian, with the mean and the covariance of those so far. The weight `exp(q . k)` of
a key then has the mean `exp(mean . k + k . covariance . k / 2)`. A score is that attention times the value's norm.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

import kvplugins

MAX_FUTURE = 65536
_POSITIONS_AT_ONCE = 64  # each takes a [dim, dim] matrix


@dataclass(frozen=True)
class ExpectedAttention(kvplugins.Score):
    """The tokens that the next `future` queries should attend to, if they are like those so far; and the `sinks`."""

    future: int = 512
    sinks: int = 4

    needs = ("queries", "rotation")
    examples = ({"keep": 0.5}, {"budget": 12, "future": 8, "sinks": 2, "per_head": "adaptive"})

    def __post_init__(self) -> None:
        if not 1 <= self.future <= MAX_FUTURE:
            raise ValueError(f"future must be from 1 to {MAX_FUTURE}, not {self.future}.")

    def observe(self, view: kvplugins.View) -> kvplugins.View:
        """Merge the new unrotated queries into a running count, mean and scatter matrix for each query head."""
        assert view.queries is not None and view.query_positions is not None, "the caller needs queries too"
        queries = view.rotation.undo(view.queries.float(), view.query_positions)
        is_counted = (view.query_positions >= self.sinks).unsqueeze(3)  # neither padding nor a sink

        zero = queries.new_zeros(())
        count = view.row_state.get("count", zero)  # [batch, 1, 1, 1]
        mean = view.row_state.get("mean", zero)  # [batch, query heads, 1, dim]
        scatter = view.row_state.get("scatter", zero)  # [batch, query heads, dim, dim]: the covariance times the count

        # Welford's update, for many queries at once.
        count = count + is_counted.sum(2, keepdim=True)
        from_old_mean = (queries - mean) * is_counted
        mean = mean + from_old_mean.sum(2, keepdim=True) / count.clamp_min(1)
        from_new_mean = (queries - mean) * is_counted
        scatter = scatter + from_new_mean.mT @ from_old_mean
        return replace(view, row_state={"count": count, "mean": mean, "scatter": scatter})

    def score(self, view: kvplugins.View) -> Tensor:
        moments = view.row_state
        rotation = self._mean_rotation(view).unsqueeze(1)
        mean = moments["mean"] @ rotation
        covariance = rotation.mT @ (moments["scatter"] / moments["count"].clamp_min(1)) @ rotation

        # From here on, the axes are [batch, heads, query heads that share one, ...].
        heads = view.keys.shape[1]
        mean = mean.unflatten(1, (heads, -1))
        covariance = covariance.unflatten(1, (heads, -1))
        keys = view.keys.float().unsqueeze(2) * view.scale
        variances = (keys @ covariance).mul_(keys).sum(4)
        logits = (keys @ mean.mT).squeeze(4) + variances / 2
        is_padding_or_sink = view.positions.unsqueeze(2) < self.sinks
        logits = logits.masked_fill(is_padding_or_sink, torch.finfo(torch.float32).min)
        return logits.softmax(3).mean(2) * view.values.float().norm(dim=3)

    def _mean_rotation(self, view: kvplugins.View) -> Tensor:
        """`[batch, dim, dim]`: it takes a query, as a row, to the mean of its rotations at the coming positions."""
        identity = torch.eye(view.keys.shape[3], device=view.keys.device)
        offsets = torch.arange(self.future, device=identity.device).view(-1, 1)
        # Rotations add up. So this is the mean for the positions from 0 on, which is then shifted to each row's next.
        from_zero = torch.zeros_like(identity)
        for some in offsets.split(_POSITIONS_AT_ONCE):
            rotations = view.rotation.apply(identity, some).expand(len(some), -1, -1)
            from_zero += rotations.sum(0) / self.future
        next_positions = view.positions.amax((1, 2)) + 1
        return view.rotation.shift(from_zero, next_positions.view(-1, 1)).expand(len(next_positions), -1, -1)
