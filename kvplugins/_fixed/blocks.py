"""The sealed blocks of a fixed-shape layer, and all that sealing must know of its rows."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._storage.entries import KEYS, VALUES, Entries, count_of, its_heads, take
from . import ops
from .coder import Coder
from .counter import Count, Counter, at_least
from .memory import assigned, written, zeros
from .rings import STEP, Rings, Span
from .step import FixedStep

LABELS = "labels"
"""In the tail, `[batch, 1, slots]`: each token's position id, or -1 for padding and first tokens."""


class Marks(NamedTuple):
    """What a caller has said about the tokens of an update. Each is `[batch, tokens]`."""

    real: Tensor | None
    position_ids: Tensor | None


class Blocks:
    def __init__(self, rings: Rings, coder: Coder, keys: Tensor, values: Tensor) -> None:
        """Empty, for tokens like these."""
        self._rings, self._coder = rings, coder
        self.sealed = Counter(keys)
        """The position after the last sealed token."""
        self.tensors = [
            zeros(x, (*x.shape[:2], rings.block_slots + 1, *x.shape[3:])).copy_(x) for x in self._blank(keys, values)
        ]
        rows, heads, count = keys.shape[0], keys.shape[1], coder.codec.exact_first
        self.by_row = {
            "first.keys": zeros(keys, (rows, heads, count, keys.shape[3])),
            "first.values": zeros(values, (rows, heads, count, values.shape[3])),
            "first.positions": zeros(keys, (rows, 1, count), torch.int64).fill_(-1),  # -1 until they come
            "skew": zeros(keys, (rows, 1), torch.int64),  # the latest token's id less its position
        }

    @property
    def first(self) -> list[Tensor]:
        """As a step takes them."""
        first = [self.by_row[f"first.{name}"] for name in ("keys", "values", "positions")]
        return first if self._coder.codec.exact_first else []

    def label(self, new: Entries, positions: Tensor, marks: Marks) -> Tensor:
        """Set aside any first tokens among the new ones, and return the labels of all."""
        real, ids = marks
        if real is None:
            real = positions.new_ones((len(new[KEYS]), len(positions)), dtype=torch.bool)
        if ids is None:
            ids = positions + self.by_row["skew"] - (~real).cumsum(1)
        self._assign("skew", ids[:, -1:] - positions[-1])
        is_usable = real & ~self._set_aside(new, positions, real) if self.first else real
        return torch.where(is_usable, ids.clamp_min(0), -1).unsqueeze(1)

    def _set_aside(self, new: Entries, positions: Tensor, real: Tensor) -> Tensor:
        """Returns `[batch, new tokens]`: whether each comes no later than its row's last first token."""
        known, count = self.by_row["first.positions"], len(positions)
        totals = (known >= 0).sum(2) + real.cumsum(1)  # of real tokens; it matters only up to the first ones
        wanted = torch.arange(1, known.shape[2] + 1, device=known.device).expand(len(known), -1)
        if count <= STEP:  # which a compiler can fuse
            places = (totals.unsqueeze(1) < wanted.unsqueeze(2)).sum(2).unsqueeze(1)
        else:
            places = torch.searchsorted(totals, wanted.contiguous()).unsqueeze(1)
        is_here = (known < 0) & (places < count)
        for role in ("keys", "values"):
            tokens = take(new[f"{role}.tokens"].detach(), places.clamp_max(count - 1))
            self._assign(f"first.{role}", tokens.where(is_here.unsqueeze(3), self.by_row[f"first.{role}"]))
        self._assign("first.positions", torch.where(is_here, places + positions[0], known))
        return totals <= known.shape[2]

    def seal(self, tail: Entries, new: Entries | None, seen: Count, count: int) -> bool:
        """Encode what is due once `count` tokens follow `seen`. They are `new`, or else in the tail already.

        Returns whether any block may have been.
        """
        rings, size = self._rings, self._rings.block_tokens
        sealed = at_least(self.sealed.get_like(seen), rings.window.start(seen + count))  # skipping what a window left
        due = at_least(seen + count - sealed - rings.residual, 0) // size
        self.sealed.set(sealed + due * size)
        # A graph does the same work in every step: it encodes as many blocks as could be due.
        blocks = min((count + size - 1) // size, rings.block_slots) if isinstance(due, Tensor) else due
        if not blocks:
            return False

        positions = torch.arange(blocks * size, device=tail[KEYS].device) + sealed
        slots = positions % rings.tail_slots
        if new is not None:
            tail = {name: torch.cat([x.detach(), new[name].detach()], 2) for name, x in tail.items()}
            slots = torch.where(positions < seen, slots, rings.tail_slots + (positions - seen).clamp_max(count - 1))
        sources = [tail[name].detach() for name in (KEYS, VALUES, LABELS)]
        targets = rings.slots_of_blocks(positions[::size])
        if isinstance(due, Tensor):
            is_due = torch.arange(blocks, device=due.device) < due
            encoded = ops.encode(self._coder.number, *sources, slots, is_due)
            self._write(torch.where(is_due, targets, rings.block_slots), encoded)
            return True
        for slab in self._coder.slabs(*(x.index_select(2, slots) for x in sources)):
            self._write(targets[: count_of(slab)], list(slab.values()))
            targets = targets[count_of(slab) :]
        return True

    # Outside graphs

    def go_back(self, length: int, sealed: int, tail: Entries) -> None:
        """Forget the tokens from `length` on, and the blocks from the position `sealed` on."""
        rings, positions = self._rings, self.by_row["first.positions"]
        firsts = torch.arange(sealed, self.sealed.get(), rings.block_tokens, device=positions.device)
        self.blank_out(rings.slots_of_blocks(firsts), tail)
        self.sealed.set(sealed)
        for name in ("first.keys", "first.values"):
            self.by_row[name].masked_fill_((positions >= length).unsqueeze(3), 0)
        positions.masked_fill_(positions >= length, -1)
        self.by_row["skew"].clamp_(min=-length)

    def blank_out(self, slots: Tensor, tail: Entries) -> None:
        """Hidden columns are still multiplied by 0, so they must be finite."""
        if len(slots):
            blank = self._blank(tail[KEYS], tail[VALUES])
            self._write(slots, [x.expand(-1, -1, len(slots), *x.shape[3:]) for x in blank])

    def labels_of(self, positions: Tensor) -> Tensor:
        """For tokens that were sealed, whose own labels are gone. Padding is taken to lie before the first tokens."""
        after = self.by_row["first.positions"].amax(2) if self.first else -1
        ids = positions + self.by_row["skew"]
        return torch.where((positions > after) & (ids >= 0), ids, -1).unsqueeze(1)

    def overwrite(self, step: FixedStep, before: Entries, after: Entries) -> None:
        """Hold `after` in place of the stored columns, which decode to `before`. Equal blocks keep their codes."""
        size, columns = self._rings.block_tokens, self._rings.block_columns
        labels = self.labels_of(step.span.positions()[:columns])
        keys, values = (after[name].detach()[:, :, :columns] for name in (KEYS, VALUES))
        fresh = list(self._coder.slabs(keys, values, labels))
        for name, old in zip(fresh[0], self.tensors):
            source = KEYS if name.startswith("keys.") else VALUES
            differs = (after[source] != before[source])[:, :, :columns].unflatten(2, (-1, size))
            is_changed = its_heads(differs.any(4).any(3), name, old)
            is_changed = is_changed.view(*is_changed.shape, *[1] * (old.ndim - 3))
            old.copy_(torch.cat([slab[name] for slab in fresh], 2).where(is_changed, old))
        positions = self.by_row["first.positions"]
        for role in ("keys", "values") if self.first else ():
            tokens = take(after[f"{role}.tokens"].detach(), step.span.columns_of(positions))
            is_held = (positions >= step.span.start).unsqueeze(3)
            self._assign(f"first.{role}", tokens.where(is_held, self.by_row[f"first.{role}"]))

    def select(self, rows: Tensor) -> None:
        self.tensors = [assigned(x, x.index_select(0, rows)) for x in self.tensors]
        self.by_row = {name: assigned(x, x.index_select(0, rows)) for name, x in self.by_row.items()}

    def live(self, span: Span, tail: Entries) -> Entries:
        """Copies of the blocks that have any of these tokens, oldest first."""
        slots = self._live_slots(span)
        return self._coder.form(tail[KEYS], tail[VALUES]).named([x.index_select(2, slots) for x in self.tensors])

    def restore(self, span: Span, blocks: Entries, by_row: Mapping[str, Tensor]) -> None:
        """Invert `live`, into empty buffers."""
        self.sealed.set(span.sealed)
        self._write(self._live_slots(span), list(blocks.values()))
        for name, x in by_row.items():
            self._assign(name, x)

    def _live_slots(self, span: Span) -> Tensor:
        size = self._rings.block_tokens
        count = max(span.sealed - span.start + size - 1, 0) // size
        return self._rings.slots_of_blocks(span.sealed + size * torch.arange(-count, 0, device=span.device))

    def _blank(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        """One block for each row."""
        if not torch.compiler.is_compiling():
            return [x.expand(len(keys), *x.shape[1:]) for x in self._coder.form(keys, values).blank.values()]
        slots = keys.new_zeros(self._rings.block_tokens, dtype=torch.int64)
        labels, is_due = slots.expand(len(keys), 1, -1), keys.new_zeros(1, dtype=torch.bool)
        return ops.encode(self._coder.number, keys.detach(), values.detach(), labels, slots, is_due)

    def _write(self, slots: Tensor, blocks: list[Tensor]) -> None:
        self.tensors = [written(held, slots, new) for held, new in zip(self.tensors, blocks)]

    def _assign(self, name: str, x: Tensor) -> None:
        self.by_row[name] = assigned(self.by_row[name], x)
