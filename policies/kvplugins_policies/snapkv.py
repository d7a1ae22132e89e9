"""SnapKV (Li et al., 2024, arXiv 2404.14469)."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

import kvplugins

MAX_KERNEL = 4095


@dataclass(frozen=True)
class SnapKV(kvplugins.Score):
    """The latest `window` tokens, and those that their queries attend to, smoothed over `kernel` neighbours."""

    window: int = 64
    kernel: int = 5

    needs = ("queries",)
    examples = (
        {"keep": 0.5, "window": 4, "per_head": "adaptive"},
        {"budget": 12, "window": 3, "kernel": 3, "per_layer": "adaptive"},
    )

    def __post_init__(self) -> None:
        if self.window < 1:
            raise ValueError(f"window must be at least 1, not {self.window}.")
        if not 1 <= self.kernel <= MAX_KERNEL or self.kernel % 2 == 0:
            raise ValueError(f"kernel must be an odd number from 1 to {MAX_KERNEL}, not {self.kernel}.")

    def score(self, view: kvplugins.View) -> Tensor:
        attention = view.attention()  # [batch, heads, tokens], summed over the window's queries
        # The window stays anyway. It counts as zeros, so that it does not raise the scores of the tokens beside it.
        attention = pad(attention[..., : -self.window], (0, self.window))
        smoothed = avg_pool1d(attention, self.kernel, stride=1, padding=self.kernel // 2)
        return smoothed / self.window
