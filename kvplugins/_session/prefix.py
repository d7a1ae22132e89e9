"""A cache together with the tokens that it holds, and the ways back to an earlier point.

There are two ways back. A layer that keeps all its tokens is cropped. Recurrent state, and a layer that has evicted
tokens, can only return to a checkpoint.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Literal, NamedTuple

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
# Checkpoints keep evicted tokens alive. So the older ones go while all keys and values together take more than
# `_MAX_GROWTH` times the cache's own. The latest are spared, and so are those near the end.
_MAX_GROWTH = 1.5
_SPARED_CHECKPOINTS = 3  # enough to edit the last prompt, or to redo its reply
_SPARED_TOKENS = 64

Work = Literal["feeding", "rearranging"]


class Allocations(NamedTuple):
    shareable: list[Tensor]
    """The tensors that forks may have too."""
    own_bytes: int
    """Of the parts that each fork copies."""


class Prefix:
    """A session has one, and a pool many."""

    def __init__(self, cache: PluginCache) -> None:
        self.cache = cache
        self.tokens = torch.empty(0, 0, dtype=torch.long, device="cpu")
        """`[batch, length]` on the CPU, as a `Prompt` has them."""
        self.checkpoints: dict[int, Checkpoint] = {}
        """By the length at which each was taken."""
        evicts = any(layer.retention not in (None, Window()) for layer in cache.plan.layers)
        has_other_parts = any(type(part) not in (Engine, FixedKV) for _, part in cache.named_parts())
        self.needs_checkpoints = evicts or has_other_parts
        self.reused = 0
        """The columns that the last turn did not compute again."""
        self._refills = cache.refills
        """How often the model had emptied the cache to compute all tokens again, when that was last noted."""
        self._busy: Work | None = None
        """The work in progress. Between calls, that which an exception has interrupted."""

    def __len__(self) -> int:
        return self.tokens.shape[1]

    def nbytes(self, on_disk: bool) -> int:
        """Of the cache and its checkpoints, counting once what they share."""
        allocations = self.allocations(on_disk)
        return storage_bytes(allocations.shareable) + allocations.own_bytes

    def allocations(self, on_disk: bool) -> Allocations:
        shareable = [x for checkpoint in self.checkpoints.values() for x in checkpoint.allocations(on_disk)]
        own_bytes = 0
        for _, part in self.cache.named_parts():
            if type(part) is Engine:
                shareable += part.allocations(on_disk)
            else:
                own_bytes += part.disk_nbytes if on_disk else part.nbytes
        return Allocations(shareable, own_bytes)

    def fork(self) -> "Prefix":
        twin = copy.copy(self)
        twin.cache = copy.deepcopy(self.cache)
        twin.checkpoints = dict(self.checkpoints)  # each of them never changes
        twin._busy = None
        return twin

    def to_saved(self, identity: Identity) -> Saved:
        """What a session file holds. `identity` is that of the model that made the keys."""
        plan = self.cache.plan
        return Saved(
            spec=plan.spec,
            overrides=plan.overrides,
            tokens=self.tokens,
            cache=self.cache.state(),
            checkpoints={length: checkpoint.to_tensors() for length, checkpoint in self.checkpoints.items()},
            identity=identity,
            calibrations=tuple(plan.calibrations.values()),
        )

    def put_away(self, earlier: "Prefix | None") -> None:
        """Take as little memory as can be, for a stay in a pool.

        `earlier` has the very same keys and values for its own tokens, so the two will share those.
        """
        earlier_engines = {}
        if earlier and earlier._refills == self._refills:
            earlier_engines = {name: part for name, part in earlier.cache.named_parts() if isinstance(part, Engine)}
        for name, part in self.cache.named_parts():
            if type(part) is Engine:
                part.put_away(earlier_engines.get(name))

    @contextmanager
    def doing(self, work: Work) -> Iterator[None]:
        """Leave a mark for `recover` unless the work finishes. With no handler, a second Ctrl-C is safe too."""
        self._busy = work
        yield
        self._busy = None

    def recover(self) -> None:
        """Undo what an exception left half done, keeping as much of the prefix as is certain."""
        if self._busy is None:
            return
        is_intact = self._busy == "feeding" and not self.cache.torn and self.cache.refills == self._refills
        if not is_intact:
            length = 0
        elif self.needs_checkpoints:
            length = max(self.checkpoints, default=0)
        else:
            length = len(self)
        with self.doing("rearranging"):
            self._rewind(length)
            self._refills = self.cache.refills

    def fed(self, tokens: Tensor) -> None:
        """Note that the cache now holds `tokens`."""
        self.tokens = tokens.clone()
        if self.cache.refills != self._refills:  # the model computed them all again to get there
            self._refills = self.cache.refills
            self.reused = 0
            self.checkpoints.clear()

    def take_checkpoint(self) -> None:
        """Take one here, if it is needed. The first one stays, since it is usually a system prompt or a document."""
        if self.cache.awaits_prompt_end and not self.cache.scores_whole_prompts:
            return  # it would keep alive all that is about to be evicted
        if self.needs_checkpoints and len(self) and len(self) not in self.checkpoints:
            self.checkpoints[len(self)] = Checkpoint.of(self.cache)
            if len(self.checkpoints) > MAX_CHECKPOINTS:
                del self.checkpoints[sorted(self.checkpoints)[1]]
            self._thin_checkpoints()

    def _thin_checkpoints(self) -> None:
        """Drop older checkpoints, oldest first, while they keep too many evicted tokens alive."""
        candidates = sorted(self.checkpoints)[1:-_SPARED_CHECKPOINTS]
        older = [length for length in candidates if length < len(self) - _SPARED_TOKENS]
        if not (older and self.checkpoints[len(self)].engines):
            return
        own = _allocations(part for _, part in self.cache.named_parts() if type(part) is Engine)
        held = {length: _allocations(checkpoint.engines.values()) for length, checkpoint in self.checkpoints.items()}
        limit = _MAX_GROWTH * storage_bytes(own)
        for length in older:
            if storage_bytes([*own, *chain.from_iterable(held.values())]) <= limit:
                return
            del self.checkpoints[length], held[length]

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
        """Keep these rows, in this order. One may come several times."""
        if not len(self) or rows.tolist() == list(range(len(self.tokens))):
            return
        with self.doing("rearranging"):
            self.cache.batch_select_indices(rows)
            self.tokens = self.tokens[rows]
            self.checkpoints = {at: checkpoint.selected(rows) for at, checkpoint in self.checkpoints.items()}

    def _rewind(self, length: int) -> None:
        """Unlike a crop, this works when an interrupted pass has left the layers at different lengths."""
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
