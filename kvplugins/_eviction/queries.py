"""The queries that wait for the next scoring. A decode step only notes its own, which makes it cheap."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._storage.entries import concatenated


class NewQueries(NamedTuple):
    """The queries of one call of attention, and what it needs to weigh the tokens."""

    query: Tensor
    """`[batch, query heads, queries, dim]`."""
    scale: float
    softcap: float | None
    sink_logits: Tensor | None
    """Broadcasts to `[batch, query heads, queries]`."""


@dataclass(frozen=True, kw_only=True)
class Queries:
    """Those of the positions from `start` up to `end`."""

    start: int = 0
    end: int = 0
    runs: tuple[dict[str, Tensor], ...] = ()
    """One for each update: its "queries", and any "sink_logits". Both have the positions along axis 2."""
    scale: float = 1.0
    softcap: float | None = None

    def extended(self, new: NewQueries) -> "Queries":
        query = new.query.detach()
        run = {"queries": query.clone()}
        if new.sink_logits is not None:
            run["sink_logits"] = new.sink_logits.detach().expand(query.shape[:3]).clone()
        end = self.end + query.shape[2]
        return Queries(start=self.start, end=end, runs=(*self.runs, run), scale=new.scale, softcap=new.softcap)

    def joined(self) -> dict[str, Tensor]:
        """All runs as one. It is empty if there are none."""
        return concatenated(self.runs) if self.runs else {}

    def between(self, start: int, end: int) -> "Queries":
        """Those of these positions, as far as they are here. They keep no others alive."""
        end = min(end, self.end)
        start = min(max(start, self.start), end)
        if (start, end) == (self.start, self.end):
            return self
        kept = slice(max(start - self.start, 0), max(end - self.start, 0))
        run = {name: x[:, :, kept].clone() for name, x in self.joined().items()}
        return replace(self, start=start, end=end, runs=(run,) if run else ())

    def selected(self, rows: Tensor) -> "Queries":
        run = {name: x.index_select(0, rows.to(x.device)) for name, x in self.joined().items()}
        return replace(self, runs=(run,) if run else ())

    def to_tensors(self) -> dict[str, Tensor]:
        if not self.runs:
            return {}
        scalars = {
            "scale": torch.tensor(self.scale, dtype=torch.float64),
            "softcap": torch.tensor(self.softcap or 0, dtype=torch.float64),  # 0 stands for None
            "end": torch.tensor(self.end),
        }
        return scalars | {name: x.clone() for name, x in self.joined().items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], keys: Tensor, seen: int) -> "Queries":
        """Invert `to_tensors`, for a layer with such `keys`."""
        if not tensors:
            return cls()
        run = {name: tensors[name].clone() for name in ("queries", "sink_logits") if name in tensors}
        rows, query_heads, count, dim = run["queries"].shape
        end = int(tensors["end"])
        fit_keys = rows == len(keys) and dim == keys.shape[3] and query_heads % keys.shape[1] == 0
        fit_each_other = all(x.shape[:3] == (rows, query_heads, count) for x in run.values())
        if not (fit_keys and fit_each_other and count <= end <= seen):
            raise ValueError("the queries do not fit the keys")
        softcap = float(tensors["softcap"]) or None
        return cls(start=end - count, end=end, runs=(run,), scale=float(tensors["scale"]), softcap=softcap)
