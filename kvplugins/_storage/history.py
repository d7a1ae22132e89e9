"""The tokens of a layer together with their positions: which are held, and where each row begins.

The engine appends to the store and calls `note_appended`, takes a snapshot for attention, and calls `settle`.
`_eviction/` and `_selection/` each have a subclass.
"""

import copy
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._errors import KVPluginsError, UnfinishedError
from .._format import layer as layer_format
from .._policy import Retention, Window
from .chain import Chain
from .choices import Choices
from .coding import sealable_blocks
from .encoder import Origins
from .entries import KEYS, VALUES, Entries
from .first import FirstTokens, first_count
from .keepers import keeper_for
from .numbering import Numbering
from .padding import Padding
from .piece import Piece, without
from .scores import score_tokens
from .snapshot import Snapshot
from .store import Store


class Marks(NamedTuple):
    """What a caller has said about the tokens of the coming update."""

    real: Tensor | None = None
    """`[batch, tokens]`: False for padding."""
    position_ids: Tensor | None = None
    """`[batch, tokens]`: what the model was given."""
    prompt_end: int = 0
    """Where the prompt ends that they belong to, or 0."""
    is_scored_whole: bool = False
    """Whether no score may evict before that end."""


class History:
    """It starts empty, for tokens of the shapes, dtypes and device of `like`.

    The `store` holds the tokens, the `keeper` chooses which stay, and `padding` and `first` know the rows' beginnings.
    """

    def __init__(self, like: Entries, choices: Choices) -> None:
        self._layer = choices.layer
        self._codec = choices.codec
        self._retention = choices.retention
        self._device = like[KEYS].device
        self._first_count = first_count(choices.codec, choices.retention)
        self.store = Store(like, choices)
        self.keeper = keeper_for(choices.retention)
        self.seen = 0
        self.first: FirstTokens | None = None
        self.numbering: Numbering | None = None
        if self.store.codec and self.store.codec.needs_positions:
            self.numbering = Numbering()
        self._set_padding(Padding())

    @property
    def held(self) -> int:
        if self.keeper.evicts:
            return self.keeper.held(self.seen, self.store.length)
        return self.seen

    @property
    def has_evicted(self) -> bool:
        return self.held < self.seen or self.keeper.evicted_at > 0

    @property
    def awaits_queries(self) -> bool:
        """Whether it needs the queries of the latest tokens before it can settle."""
        return False

    # A step

    def note_appended(self, tokens: Entries, count: int, marks: Marks) -> None:
        """Give positions to the `count` tokens that the store has just got."""
        if marks.real is not None:
            self._set_padding(self.padding.extended(self.seen, marks.real.to(self._device)))
        if self.numbering and marks.position_ids is not None:
            self.numbering = self.numbering.extended(self.seen, marks.position_ids, self.padding)
        if self.first and self.seen < self.first.end and count:
            self.first = self.first.after_update(tokens, self.seen)
        self.keeper.appended(self.seen, tokens[KEYS])
        self.seen += count

    def snapshot(
        self, length: int, exact: list[Piece] | None = None, with_sinks: bool = True, fetch: bool = True
    ) -> Snapshot:
        """The latest `length` stored tokens. `exact` are the exact pieces, if they are on the device already.

        Without `with_sinks`, the columns of the sinks show the tokens that are stored there. Without `fetch`, offloaded
        pieces stay where they lie until they are decoded.
        """
        store, keeper = self.store, self.keeper
        pieces_of = Chain.on_device if fetch else Chain.as_stored
        if not exact:
            exact = pieces_of(store.exact)
        if not exact:
            exact = [Piece.around(store.exact.empty)]
        sealed = []
        skip = 0
        if length > store.exact.length:
            passed, skip = divmod(store.length - length, store.block_tokens)
            sealed = pieces_of(store.sealed)
            if passed:
                sealed = without(sealed, front=passed)
        elif length < store.exact.length:
            exact = without(exact, front=store.exact.length - length)
        has_sinks = with_sinks and keeper.sinks > 0 and length < self.seen
        first_columns = None
        if self.first and (sealed or has_sinks):
            first_columns = keeper.first_columns(self.first, self.seen, length, has_sinks)
        return Snapshot(  # by position, since so many keywords would double the cost of this method
            self._codec,
            store.sites,
            sealed,
            exact,
            skip,
            length,
            self.seen,
            self.first,
            first_columns,
            has_sinks,
            keeper.chosen,
            keeper.has_holes,
            self.padding,
        )

    def snapshot_for_step(self, length: int, exact: list[Piece]) -> Snapshot:
        """What the queries of an update see: a window that repositions its sinks has them rotated."""
        snapshot = self.snapshot(length, exact)
        if snapshot.has_sinks and isinstance(self._retention, Window) and self._retention.reposition:
            assert self.first and snapshot.first_columns is not None and self._layer.rotation
            snapshot.first = self.first.moved_to(snapshot.first_columns + (self.seen - length), self._layer.rotation)
        return snapshot

    def settle(self) -> None:
        """Evict and seal."""
        store, keeper = self.store, self.keeper
        try:
            if keeper.evicts:
                keeper.evict_before_sealing(store, self.seen, self._score)
            if store.codec:
                blocks = sealable_blocks(store.codec, store.exact.length)
                if blocks:
                    self._seal(blocks)
            if keeper.evicts:
                keeper.evict_after_sealing(store, self.seen, self._score)
        except KVPluginsError as error:
            raise UnfinishedError(*error.args) from error

    def _score(self, rule: Retention, positions: Tensor) -> Tensor:
        """What a keeper calls to score the stored tokens."""
        stored = self.snapshot(positions.shape[2]).tokens()
        return score_tokens(rule, self._layer, stored[KEYS], stored[VALUES], self.padding.ranks(positions.long()))

    def _seal(self, blocks: int) -> None:
        """Neither padding nor first tokens may shape an encoding.

        `_origins` says so in any case. The other branches say the same with fewer GPU launches.
        """
        store = self.store
        count = blocks * store.block_tokens
        start = self.seen - store.exact.length
        all_usable_from = self.first.end if self.first else self.padding.end
        if self.keeper.chosen or self.numbering:
            positions = self._positions(store.exact.length)[..., :count]
            store.seal(blocks, self._origins(positions, earliest=0 if self.keeper.chosen else start))
        elif start >= all_usable_from:
            store.seal(blocks, Origins())
        elif self.padding.real is None:
            store.seal(blocks, Origins(), unusable=self._first_count - start)
        else:
            usable = self.padding.between(start, start + count)
            if self.first:
                positions = torch.arange(start, start + count, device=self._device)
                usable = usable & (positions > self.first.positions[..., -1:])
            store.seal(blocks, Origins(usable))

    # Going back and editing

    def can_return_to(self, length: int) -> bool:
        return self.keeper.can_return_to(length, self.seen, self.store.length)

    def take_back(self, tokens: int, was_recorded: bool) -> None:
        """Remove the latest tokens, but not all. `was_recorded` says that they came while the cache was recording."""
        store = self.store
        if tokens <= store.exact.length:
            store.exact.drop(back=tokens)
        else:  # what survives of the block that is cut becomes exact tokens again
            blocks, survivors = divmod(store.length - tokens, store.block_tokens)
            rest = self.snapshot(store.length - blocks * store.block_tokens, with_sinks=False)
            rest.sealed = without(rest.sealed, back=store.blocks - blocks - 1)
            store.cut(blocks, {name: x[:, :, :survivors] for name, x in rest.tokens().items()})
        self.seen -= tokens
        self.keeper.cropped(tokens)
        if self.numbering:
            self.numbering = self.numbering.settled(self.padding).cropped(self.seen)
        if self.padding.end > self.seen:
            self._set_padding(self.padding.cropped(self.seen))

    def overwrite(self, tokens: Entries) -> None:
        """Give the held tokens other numbers. A lent tensor that is among them stays the storage."""
        store = self.store
        held = self.snapshot(self.held)
        before = self.snapshot(store.length, with_sinks=False).tokens()
        passed = store.length - self.held  # by a window, though they are still stored
        after = {name: torch.cat([before[name][:, :, :passed], x], 2) for name, x in tokens.items()}
        if store.exact.is_lent:
            views = {name: before[name] for name, x in held.tokens().items() if _is_same(tokens[name], x)}
            store.exact.lend(after | views)
            return
        store.overwrite(before, after, self._origins(self._positions(store.length)))
        if self.first:
            columns = self.keeper.first_columns(self.first, self.seen, self.held, held.has_sinks)
            if columns is not None:
                self.first = self.first.with_tokens(tokens, columns)

    def lend(self) -> None:
        """Make the exact tokens tensors that a caller may write to."""
        exact = self.store.exact
        if exact.in_graph and not self.keeper.evicts:
            (piece,) = exact.pieces
            if piece.length == piece.buffer.capacity and piece.rows is None and not piece.buffer.is_shared:
                exact.lend(piece.buffer.tensors)  # as in a stock layer, a hook on them sees the last pass too
                return
        with torch.inference_mode(False), torch.set_grad_enabled(exact.in_graph):  # looking must not cut the graph
            copies = exact.copy()
        exact.lend(copies)

    def real_tokens(self) -> Tensor | None:
        """Boolean `[batch, held tokens]`: False for padding, in any head. None if there never was any."""
        if self.padding.real is None:
            return None
        positions = self.snapshot(self.held).positions()
        if positions is None:
            positions = self._positions(self.held)
        return (self.padding.ranks(positions) >= 0).all(1)

    # Rows, copies and files

    def select(self, rows: Tensor) -> None:
        self.store.select(rows.tolist())
        self.keeper.select(rows)
        if self.numbering:
            self.numbering = self.numbering.settled(self.padding).selected(rows)
        self._set_first_tokens({name: x.index_select(0, rows.to(x.device)) for name, x in self._first_tokens.items()})
        self._set_padding(self.padding.selected(rows))

    def fork(self) -> Self:
        """An independent history that shares the stored tokens, outside any autograd graph."""
        twin = copy.copy(self)
        twin.store = self.store.fork()
        twin.keeper = copy.copy(self.keeper)
        twin._set_first_tokens({name: x.detach() for name, x in self._first_tokens.items()})
        return twin

    def record(self) -> layer_format.Record:
        """All that a file stores. Its tensors are copies, since forks may share the storage."""
        return layer_format.Record(
            seen=self.seen,
            evicted_at=self.keeper.evicted_at,
            sealed=self.store.sealed.copy() if self.store.codec else {},
            exact=self.store.exact.copy(),
            first={name: x.clone() for name, x in self._first_tokens.items()},
            real=_clone(self.padding.real),
            positions=_clone(self.keeper.positions),
            shifts=_clone(self.numbering.settled(self.padding).shifts) if self.numbering else None,
            frequencies=layer_format.frequencies_of(self._layer, self.store.codec, self.store.exact.rows),
            calibration=layer_format.calibration_mark(self.store.codec),
        )

    def restore(self, record: layer_format.Record) -> None:
        """Fill an empty history with copies, after checking that they fit it."""
        store = self.store
        layer_format.check_coding(record, self._layer, store.codec)
        layer_format.check(
            record,
            empty_blocks=store.sealed.read() if store.codec else {},
            first_tokens=self._first_count,
            retention=self._retention,
            codec=store.codec,
        )
        store.exact.append(record.exact)
        if record.blocks:
            store.sealed.append(record.sealed)
        self.seen = record.seen
        self.keeper.restore(record.positions, record.evicted_at)
        self._set_padding(Padding(_clone(record.real)))
        if record.shifts is not None:
            self.numbering = Numbering(record.shifts.to("cpu", copy=True))
        self._set_first_tokens({name: x.clone() for name, x in record.first.items()})

    def allocations(self, on_disk: bool) -> list[Tensor]:
        """The tensors that it keeps alive on disk, or those in memory."""
        found = [x for buffer in self.store.buffers() if buffer.on_disk == on_disk for x in buffer.tensors.values()]
        if on_disk:
            return found
        found += self._first_tokens.values()
        if self.padding.real is not None:
            found.append(self.padding.real)
        if self.keeper.chosen:
            found.append(self.keeper.chosen.listed)
        if self.first:
            found.append(self.first.positions)
        if self.numbering and self.numbering.shifts is not None:
            found.append(self.numbering.shifts)
        return found

    # First tokens, padding and positions

    @property
    def _first_tokens(self) -> Entries:
        if self.first and self.first.tokens:
            return self.first.tokens
        return {}

    def _set_first_tokens(self, tokens: Entries) -> None:
        if self.first and tokens:
            self.first = replace(self.first, tokens=tokens)

    def _set_padding(self, padding: Padding) -> None:
        self.padding = padding
        if self._first_count:
            tokens = self.first.tokens if self.first else None
            self.first = FirstTokens.under(padding, self._first_count, self._device, tokens)

    def _positions(self, count: int) -> Tensor:
        """`[batch or 1, heads or 1, count]`: those of the latest stored tokens."""
        chosen = self.keeper.positions
        if chosen is not None:
            return chosen.narrow(2, chosen.shape[2] - count, count).long()
        return torch.arange(self.seen - count, self.seen, device=self._device).view(1, 1, -1)

    def _origins(self, positions: Tensor, earliest: int = 0) -> Origins:
        """What the encoder must know of the tokens at these positions, none of which lies before `earliest`."""
        ranks = self.padding.ranks(positions)
        position_ids = None
        if self.numbering:
            if not self.numbering.can_stay_pending(self.seen):
                self.numbering = self.numbering.settled(self.padding)
            position_ids = self.numbering.of(positions, ranks, earliest)
        return Origins(usable=ranks >= self._first_count, positions=position_ids)


def _is_same(x: Tensor, stored: Tensor) -> bool:
    """Whether they are one tensor, or one view of the same memory with no gradients to tell them apart."""
    if x is stored:
        return True
    return x.is_set_to(stored) and not (x.requires_grad or stored.requires_grad)


def _clone(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.clone()
