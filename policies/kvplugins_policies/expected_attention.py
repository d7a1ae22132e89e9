"""Expected Attention (Devoto et al., 2025, arXiv 2510.00636)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

import kvplugins

MAX_FUTURE = 65536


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
        counts = (view.query_positions >= self.sinks).unsqueeze(3)
        zero = queries.new_zeros(())
        before, mean, scatter = (view.row_state.get(name, zero) for name in ("count", "mean", "scatter"))
        count = before + counts.sum(2, keepdim=True)
        deviations = (queries - mean) * counts
        mean = mean + deviations.sum(2, keepdim=True) / count.clamp_min(1)
        scatter = scatter + ((queries - mean) * counts).mT @ deviations  # Welford's update, for many at once
        return replace(view, row_state={"count": count, "mean": mean, "scatter": scatter})

    def score(self, view: kvplugins.View) -> Tensor:
        moments, heads = view.row_state, view.keys.shape[1]
        rotation = self._mean_rotation(view).unsqueeze(1)
        mean = (moments["mean"] @ rotation).unflatten(1, (heads, -1))
        covariance = rotation.mT @ (moments["scatter"] / moments["count"].clamp_min(1)) @ rotation
        keys = view.keys.float().unsqueeze(2) * view.scale
        variances = (keys @ covariance.unflatten(1, (heads, -1))).mul_(keys).sum(4)
        logits = (keys @ mean.mT).squeeze(4) + variances / 2
        logits = logits.masked_fill(view.positions.unsqueeze(2) < self.sinks, torch.finfo(torch.float32).min)
        return logits.softmax(3).mean(2) * view.values.float().norm(dim=3)

    def _mean_rotation(self, view: kvplugins.View) -> Tensor:
        """`[batch, dim, dim]`: it takes a query, as a row, to the mean of its rotations at the coming positions."""
        identity = torch.eye(view.keys.shape[3], device=view.keys.device)
        offsets = torch.arange(self.future, device=identity.device).view(-1, 1)
        from_zero = torch.zeros_like(identity)
        for some in offsets.split(64):
            from_zero += view.rotation.apply(identity, some).expand(len(some), -1, -1).sum(0) / self.future
        following = view.positions.amax((1, 2)) + 1
        return view.rotation.shift(from_zero, following.view(-1, 1)).expand(len(following), -1, -1)
