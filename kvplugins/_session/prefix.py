"""A cache together with the tokens that it holds, and the ways back to an earlier point."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from .._parts import storage_bytes
from .._policy import Window
from .._storage.engine import Engine
from ..hf.cache import PluginCache
from .checkpoint import Checkpoint

PADDING = -1
MAX_CHECKPOINTS = 8


def common_length(a: Tensor, b: Tensor) -> Tensor:
    """For each pair of rows, how many leading tokens they share."""
    length = min(a.shape[1], b.shape[1])
    return (a[:, :length] == b[:, :length]).cumprod(1).sum(1)


class Prefix:
    """`tokens` is `[batch, length]` on the CPU, with `PADDING` where the mask was 0."""

    def __init__(self, cache: PluginCache) -> None:
        self.cache = cache
        self.tokens = torch.empty(0, 0, dtype=torch.long, device="cpu")
        self.checkpoints: dict[int, Checkpoint] = {}
        self.needs_checkpoints = any(
            layer.parts or layer.retention not in (None, Window()) for layer in cache.plan.layers
        )
        self._refills = cache.refills
        # What an exception interrupted, if anything.
        self._busy: Literal["feeding", "rearranging"] | None = None

    def __len__(self) -> int:
        return self.tokens.shape[1]

    def nbytes(self, on_disk: bool) -> int:
        """Of the cache and its checkpoints, counting once what they share."""
        allocations = [x for checkpoint in self.checkpoints.values() for x in checkpoint.allocations(on_disk)]
        others = 0
        for _, part in self.cache.named_parts():
            if type(part) is Engine:
                allocations += part.allocations(on_disk)
            else:
                others += part.disk_nbytes if on_disk else part.nbytes
        return storage_bytes(allocations) + others

    def fork(self) -> "Prefix":
        twin = copy.copy(self)
        twin.cache, twin.checkpoints = copy.deepcopy(self.cache), dict(self.checkpoints)  # checkpoints never change
        return twin

    @contextmanager
    def doing(self, work: Literal["feeding", "rearranging"]) -> Iterator[None]:
        """Leave a mark for `recover` unless the work finishes. With no handler, a second Ctrl-C is safe too."""
        self._busy = work
        yield
        self._busy = None

    def recover(self) -> None:
        """Undo what an exception left half done, keeping as much of the prefix as is certain."""
        if self._busy is None:
            return
        is_intact = self._busy == "feeding" and not self.cache.torn and self.cache.refills == self._refills
        length = max(self.checkpoints, default=0) if self.needs_checkpoints else len(self)
        with self.doing("rearranging"):
            self._rewind(length if is_intact else 0)
            self._refills = self.cache.refills

    def fed(self, tokens: Tensor) -> bool:
        """Note that the cache now holds `tokens`. Return whether the model computed them all again to get there."""
        self.tokens = tokens.clone()
        refilled, self._refills = self.cache.refills != self._refills, self.cache.refills
        if refilled:
            self.checkpoints.clear()
        return refilled

    def mark(self) -> None:
        """Take a checkpoint here. The first one stays, since it is usually a system prompt or a document."""
        if self.needs_checkpoints and len(self) and len(self) not in self.checkpoints:
            self.checkpoints[len(self)] = Checkpoint.of(self.cache)
            if len(self.checkpoints) > MAX_CHECKPOINTS:
                del self.checkpoints[sorted(self.checkpoints)[1]]

    def match(self, tokens: Tensor) -> tuple[Tensor, int]:
        """The held row that best matches each row of `tokens`, and how many columns match in all of them."""
        if not len(self):
            return torch.zeros(len(tokens), dtype=torch.long, device="cpu"), 0
        lengths = torch.stack([common_length(self.tokens, row.unsqueeze(0)) for row in tokens])
        common = int(lengths.amax(1).min())
        if len(tokens) == len(self.tokens) and int(lengths.diagonal().min()) == common:
            return torch.arange(len(tokens), device="cpu"), common
        return lengths.argmax(1), common

    def roll_back(self, length: int) -> None:
        """Go back to `length` tokens, or to the nearest checkpoint before."""
        if length == len(self):
            return
        with self.doing("rearranging"):
            if length and self.cache.can_crop(len(self) - length):
                self.cache.crop(length - len(self))
                self._forget_after(length)
            else:
                self._rewind(max((at for at in self.checkpoints if at <= length), default=0))

    def select(self, rows: Tensor) -> None:
        if not len(self) or rows.tolist() == list(range(len(self.tokens))):
            return
        with self.doing("rearranging"):
            self.cache.batch_select_indices(rows)
            self.tokens = self.tokens[rows]
            self.checkpoints = {at: checkpoint.selected(rows) for at, checkpoint in self.checkpoints.items()}

    def _rewind(self, length: int) -> None:
        if length in self.checkpoints:
            self.checkpoints[length].restore(self.cache, length)
        elif length:
            self.cache.rewind(length, {})
        else:
            self.cache.reset()
        self._forget_after(length)

    def _forget_after(self, length: int) -> None:
        self.tokens = self.tokens[:, :length]
        self.checkpoints = {at: checkpoint for at, checkpoint in self.checkpoints.items() if at <= length}
