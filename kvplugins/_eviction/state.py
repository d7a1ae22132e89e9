"""What a score keeps between its calls. The host stores it, so that it follows evictions, rows, forks and files."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .._storage.entries import named, of_role, take


@dataclass(frozen=True, kw_only=True)
class ScoreState:
    """The fields of a `View` of these names, by stored column. Tokens that came since the last call have no entries."""

    state: Mapping[str, Tensor] = field(default_factory=dict)
    row_state: Mapping[str, Tensor] = field(default_factory=dict)
    summed_attention: Tensor | None = None

    def moved(self, columns: Tensor, tokens: int) -> "ScoreState":
        """For a layer of `tokens` that keeps only these columns."""
        summed = self.summed_attention
        if summed is not None:
            summed = take(lengthened(summed, tokens), columns)
        state = {name: take(lengthened(x, tokens), columns) for name, x in self.state.items()}
        return replace(self, state=state, summed_attention=summed)

    def selected(self, rows: Tensor) -> "ScoreState":
        return self.from_tensors({name: x.index_select(0, rows.to(x.device)) for name, x in self.to_tensors().items()})

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = named("state", self.state) | named("row_state", self.row_state)
        if self.summed_attention is not None:
            tensors["summed_attention"] = self.summed_attention
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "ScoreState":
        return cls(
            state=of_role("state", tensors),
            row_state=of_role("row_state", tensors),
            summed_attention=tensors.get("summed_attention"),
        )

    def check(self, rows: int, heads: int, tokens: int) -> None:
        """Raise a `ValueError` unless it is that of such a layer."""
        for name, x in self.to_tensors().items():
            if name.startswith("row_state."):
                fits = x.shape[:1] == (rows,)
            else:
                fits = x.ndim >= 3 and x.shape[:2] == (rows, heads) and x.shape[2] <= tokens
            if not fits:
                raise ValueError("the score's state does not fit the keys")


def lengthened(x: Tensor, tokens: int) -> Tensor:
    """With zeros for the latest of `tokens`, where it lacks them."""
    if x.shape[2] == tokens:
        return x
    return torch.cat([x, x.new_zeros(*x.shape[:2], tokens - x.shape[2], *x.shape[3:])], 2)
