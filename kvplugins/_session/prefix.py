"""A cache together with the tokens that it holds, and the ways back to an earlier point."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Literal

import torch
from torch import Tensor

from .._fixed.part import FixedKV
from .._format.session import Saved
from .._identity.value import Identity
from .._parts import storage_bytes
from .._policy import Window
from .._storage.engine import Engine
from ..hf.cache import PluginCache
from .checkpoint import Checkpoint
from .matching import best_rows

MAX_CHECKPOINTS = 8
_SPARED_CHECKPOINTS = 3  # the latest: enough to edit the last prompt, or to redo its reply
_SPARED_TOKENS = 64  # nor does a checkpoint so near the end go for its size
_MAX_GROWTH = 1.5  # of the cache's keys and values, by those that only checkpoints hold


class Prefix:
    """`tokens` is `[batch, length]` on the CPU, as a `Prompt` has them."""

    def __init__(self, cache: PluginCache) -> None:
        self.cache = cache
        self.tokens = torch.empty(0, 0, dtype=torch.long, device="cpu")
        self.checkpoints: dict[int, Checkpoint] = {}
        evicts = any(layer.retention not in (None, Window()) for layer in cache.plan.layers)
        self.needs_checkpoints = evicts or any(type(part) not in (Engine, FixedKV) for _, part in cache.named_parts())
        self.reused = 0
        """The columns that the last turn did not compute again."""
        self._refills = cache.refills
        # What an exception interrupted, if anything.
        self._busy: Literal["feeding", "rearranging"] | None = None

    def __len__(self) -> int:
        return self.tokens.shape[1]

    def nbytes(self, on_disk: bool) -> int:
        """Of the cache and its checkpoints, counting once what they share."""
        allocations, others = self.allocations(on_disk)
        return storage_bytes(allocations) + others

    def allocations(self, on_disk: bool) -> tuple[list[Tensor], int]:
        """The tensors that forks may share, and the bytes of the parts that each fork copies."""
        allocations = [x for checkpoint in self.checkpoints.values() for x in checkpoint.allocations(on_disk)]
        others = 0
        for _, part in self.cache.named_parts():
            if type(part) is Engine:
                allocations += part.allocations(on_disk)
            else:
                others += part.disk_nbytes if on_disk else part.nbytes
        return allocations, others

    def fork(self) -> "Prefix":
        twin = copy.copy(self)
        twin.cache, twin.checkpoints = copy.deepcopy(self.cache), dict(self.checkpoints)  # checkpoints never change
        twin._busy = None
        return twin

    def to_saved(self, identity: Identity) -> Saved:
        plan, checkpoints = self.cache.plan, {at: point.to_tensors() for at, point in self.checkpoints.items()}
        calibrations = tuple(plan.calibrations.values())
        return Saved(plan.spec, plan.overrides, self.tokens, self.cache.state(), checkpoints, identity, calibrations)

    def put_away(self, earlier: "Prefix | None") -> None:
        """Take as little memory as can be. `earlier` holds the same numbers for its tokens, and will share them."""
        others = dict(earlier.cache.named_parts()) if earlier and earlier._refills == self._refills else {}
        for at, part in self.cache.named_parts():
            if type(part) is Engine:
                part.put_away(other if isinstance(other := others.get(at), Engine) else None)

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

    def fed(self, tokens: Tensor) -> None:
        """Note that the cache now holds `tokens`."""
        self.tokens = tokens.clone()
        if self.cache.refills != self._refills:  # the model computed them all again to get there
            self._refills, self.reused = self.cache.refills, 0
            self.checkpoints.clear()

    def mark(self) -> None:
        """Take a checkpoint here. The first one stays, since it is usually a system prompt or a document."""
        if self.cache.awaits_prompt_end and not self.cache.scores_whole_prompts:
            return  # it would keep alive all that is about to be evicted
        if self.needs_checkpoints and len(self) and len(self) not in self.checkpoints:
            self.checkpoints[len(self)] = Checkpoint.of(self.cache)
            if len(self.checkpoints) > MAX_CHECKPOINTS:
                del self.checkpoints[sorted(self.checkpoints)[1]]
            self._thin_checkpoints()

    def _thin_checkpoints(self) -> None:
        """Drop older checkpoints, oldest first, while they keep too many evicted tokens alive."""
        older = [at for at in sorted(self.checkpoints)[1:-_SPARED_CHECKPOINTS] if at < len(self) - _SPARED_TOKENS]
        if not (older and self.checkpoints[len(self)].engines):
            return
        own = _allocations(part for _, part in self.cache.named_parts() if type(part) is Engine)
        held = {at: _allocations(checkpoint.engines.values()) for at, checkpoint in self.checkpoints.items()}
        limit = _MAX_GROWTH * storage_bytes(own)
        for at in older:
            if storage_bytes([*own, *chain.from_iterable(held.values())]) <= limit:
                return
            del self.checkpoints[at], held[at]

    def match(self, tokens: Tensor) -> tuple[Tensor, int]:
        """The held row that best matches each row of `tokens`, and how many columns match in all of them."""
        if not len(self):
            return torch.zeros(len(tokens), dtype=torch.long, device="cpu"), 0
        return best_rows(self.tokens, tokens)

    def can_return_to(self, length: int) -> bool:
        return length in self.checkpoints or self.cache.can_crop(len(self) - length)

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


def _allocations(engines: Iterable[Engine]) -> list[Tensor]:
    return [x for engine in engines for on_disk in (False, True) for x in engine.allocations(on_disk)]
