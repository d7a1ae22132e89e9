"""The sealed blocks of a fixed-shape layer, and all that sealing must know of its rows.

Padding and position ids come with an update, but are needed when its tokens are sealed, in a later one. So each exact
token has a *label* beside it in the tail: its position id, or -1 if it must not shape an encoding.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._storage.coding import fresh_where_changed
from .._storage.entries import KEYS, VALUES, Entries, concatenated, count_of, take
from . import ops
from .coder import Coder
from .counter import Count, Counter, at_least
from .memory import assigned, written, zeros
from .rings import STEP, Rings, Span
from .step import First

LABELS = "labels"
"""In the tail, `[batch, 1, slots]`: each token's position id, or -1 for padding and first tokens."""

# The names in `Blocks.by_row`, which are those in a file too.
_FIRST_KEYS, _FIRST_VALUES = "first.keys", "first.values"
_FIRST_POSITIONS = "first.positions"  # -1 until they come
_SKEW = "skew"  # the latest token's position id less its position


class Marks(NamedTuple):
    """What a caller has said about the tokens of an update. Each is `[batch, tokens]`."""

    real: Tensor | None
    position_ids: Tensor | None

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Marks":
        real = None if self.real is None else change(self.real)
        position_ids = None if self.position_ids is None else change(self.position_ids)
        return Marks(real, position_ids)


class Blocks:
    def __init__(self, rings: Rings, coder: Coder, keys: Tensor, values: Tensor) -> None:
        """Empty, for tokens like these."""
        self._rings = rings
        self._coder = coder
        self.sealed = Counter(keys)
        """The position after the last sealed token."""
        self.tensors = [
            zeros(x, (*x.shape[:2], rings.block_slots + 1, *x.shape[3:])).copy_(x) for x in self._blank(keys, values)
        ]
        """The codec's tensors in the order of `Form.blank`, each `[batch, heads, block slots and the scratch, ...]`."""
        rows, heads = keys.shape[:2]
        count = coder.codec.exact_first
        self.by_row = {
            _FIRST_KEYS: zeros(keys, (rows, heads, count, keys.shape[3])),
            _FIRST_VALUES: zeros(values, (rows, heads, count, values.shape[3])),
            _FIRST_POSITIONS: zeros(keys, (rows, 1, count), torch.int64).fill_(-1),
            _SKEW: zeros(keys, (rows, 1), torch.int64),
        }

    @property
    def first(self) -> First | None:
        """None if the codec keeps no first tokens exact."""
        if not self._coder.codec.exact_first:
            return None
        return First(self.by_row[_FIRST_KEYS], self.by_row[_FIRST_VALUES], self.by_row[_FIRST_POSITIONS])

    def label(self, new: Entries, positions: Tensor, marks: Marks) -> Tensor:
        """Set aside any first tokens among the new ones, and return the labels of all."""
        real, ids = marks
        if real is None:
            real = positions.new_ones((len(new[KEYS]), len(positions)), dtype=torch.bool)
        if ids is None:
            ids = positions + self.by_row[_SKEW] - (~real).cumsum(1)
        self._assign(_SKEW, ids[:, -1:] - positions[-1])
        is_usable = real
        if self._coder.codec.exact_first:
            is_usable = real & ~self._set_aside(new, positions, real)
        return torch.where(is_usable, ids.clamp_min(0), -1).unsqueeze(1)

    def _set_aside(self, new: Entries, positions: Tensor, real: Tensor) -> Tensor:
        """Returns `[batch, new tokens]`: whether each comes no later than its row's last first token."""
        known = self.by_row[_FIRST_POSITIONS]
        count = len(positions)
        # First token i is the one at which its row's total of real tokens reaches i + 1.
        totals = (known >= 0).sum(2) + real.cumsum(1)  # it is right only up to the first tokens, which is enough
        wanted = torch.arange(1, known.shape[2] + 1, device=known.device).expand(len(known), -1)
        if count <= STEP:  # the same search, in a form that a compiler can fuse
            places = (totals.unsqueeze(1) < wanted.unsqueeze(2)).sum(2).unsqueeze(1)
        else:
            places = torch.searchsorted(totals, wanted.contiguous()).unsqueeze(1)
        is_here = (known < 0) & (places < count)
        self._take_first(new, places.clamp_max(count - 1), is_here)
        self._assign(_FIRST_POSITIONS, torch.where(is_here, places + positions[0], known))
        return totals <= known.shape[2]

    def _take_first(self, tokens: Entries, columns: Tensor, is_taken: Tensor) -> None:
        """Copy the first tokens that `is_taken` marks from their `columns`. Both are `[batch, 1, first tokens]`."""
        for name, source in ((_FIRST_KEYS, KEYS), (_FIRST_VALUES, VALUES)):
            taken = take(tokens[source].detach(), columns)
            self._assign(name, taken.where(is_taken.unsqueeze(3), self.by_row[name]))

    def seal(self, tail: Entries, new: Entries | None, seen: Count, count: int) -> bool:
        """Encode what is due once `count` tokens follow `seen`. They are `new`, or else in the tail already.

        Returns whether any block may have been encoded.
        """
        rings, size = self._rings, self._rings.block_tokens
        sealed = at_least(self.sealed.get_like(seen), rings.window.start(seen + count))  # skipping what a window left
        due = at_least(seen + count - sealed - rings.residual, 0) // size
        self.sealed.set(sealed + due * size)
        blocks = due
        if isinstance(due, Tensor):  # a graph does the same work in every step: it encodes as many as could be due
            blocks = min((count + size - 1) // size, rings.block_slots)
        if not blocks:
            return False

        positions = torch.arange(blocks * size, device=tail[KEYS].device) + sealed
        slots = positions % rings.tail_slots
        if new is not None:  # they follow the tail's slots
            tail = {name: torch.cat([x.detach(), new[name].detach()], 2) for name, x in tail.items()}
            slots = torch.where(positions < seen, slots, rings.tail_slots + (positions - seen).clamp_max(count - 1))
        sources = [tail[name].detach() for name in (KEYS, VALUES, LABELS)]
        targets = rings.slots_of_blocks(positions[::size])
        if isinstance(due, Tensor):
            is_due = torch.arange(blocks, device=due.device) < due
            encoded = ops.encode(self._coder.number, *sources, slots, is_due)
            self._write(torch.where(is_due, targets, rings.block_slots), encoded)  # the others go to the scratch
            return True
        for slab in self._coder.slabs(*(x.index_select(2, slots) for x in sources)):
            self._write(targets[: count_of(slab)], list(slab.values()))
            targets = targets[count_of(slab) :]
        return True

    # Outside graphs

    def go_back(self, length: int, sealed: int, tail: Entries) -> None:
        """Forget the tokens from `length` on, and the blocks from the position `sealed` on."""
        positions = self.by_row[_FIRST_POSITIONS]
        block_starts = torch.arange(sealed, self.sealed.get(), self._rings.block_tokens, device=positions.device)
        self._blank_out(self._rings.slots_of_blocks(block_starts), tail)
        self.sealed.set(sealed)
        for name in (_FIRST_KEYS, _FIRST_VALUES):
            self.by_row[name].masked_fill_((positions >= length).unsqueeze(3), 0)
        positions.masked_fill_(positions >= length, -1)
        self.by_row[_SKEW].clamp_(min=-length)

    def clear(self, tail: Entries) -> None:
        self.sealed.set(0)
        self.go_back(length=0, sealed=0, tail=tail)
        self.by_row[_SKEW].zero_()
        self._blank_out(torch.arange(self._rings.block_slots + 1, device=tail[KEYS].device), tail)

    def _blank_out(self, slots: Tensor, tail: Entries) -> None:
        """Hidden columns are still multiplied by 0, so they must be finite."""
        if len(slots):
            blank = self._blank(tail[KEYS], tail[VALUES])
            self._write(slots, [x.expand(-1, -1, len(slots), *x.shape[3:]) for x in blank])

    def labels_of(self, positions: Tensor) -> Tensor:
        """For tokens that were sealed, whose own labels are gone. Padding is taken to lie before the first tokens."""
        last_first = self.first.positions.amax(2) if self.first else -1
        ids = positions + self.by_row[_SKEW]
        return torch.where((positions > last_first) & (ids >= 0), ids, -1).unsqueeze(1)

    def overwrite(self, span: Span, before: Entries, after: Entries) -> None:
        """Hold `after` in place of the stored columns, which decode to `before`. Equal blocks keep their codes."""
        columns = self._rings.block_columns
        labels = self.labels_of(span.positions()[:columns])
        was = {name: x[:, :, :columns] for name, x in before.items()}
        now = {name: x.detach()[:, :, :columns] for name, x in after.items()}
        fresh = concatenated(list(self._coder.slabs(now[KEYS], now[VALUES], labels)))
        old = dict(zip(fresh, self.tensors))
        for name, x in fresh_where_changed(old, fresh, was, now, self._rings.block_tokens).items():
            old[name].copy_(x)
        if first := self.first:
            self._take_first(after, span.columns_of(first.positions), is_taken=first.positions >= span.start)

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
