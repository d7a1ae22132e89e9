"""A history as a short list of pieces that nothing writes twice, so that forks and rows can share them."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .buffer import Buffer, Home
from .entries import Entries, concatenated, count_of, tracks_gradients
from .piece import Piece, merged, without
from .transfer import Fetch
from .uneven import UnevenBuffer

MAX_PIECES = 16
_SHORT_TOKENS = 64  # copying so many costs less than one more piece would


class Chain:
    """Entries that grow at one end and shrink at both, at amortized constant cost.

    New entries go to the room after the last piece. Only one chain may fill a buffer, and only while its last piece
    ends where the buffer's writing ended. So after a crop or a fork, new entries start a new buffer.
    """

    def __init__(self, like: Entries, home: Home) -> None:
        self._home = home
        self.empty = {name: x.new_empty((*x.shape[:2], 0, *x.shape[3:])) for name, x in like.items()}
        """No entries, with the rows, heads and dtypes of all, on the layer's device."""
        self._short = max(_SHORT_TOKENS // home.tokens_per_entry, 1)
        self.pieces: list[Piece] = []
        self.length = 0
        self._open: Buffer | None = None
        """The buffer of the last piece, if this chain may fill its room."""
        self._promised = 0
        """Room that was reserved and is not used yet."""
        self._fetched: list[tuple[Piece, dict[str, Fetch]]] | None = None

    @property
    def rows(self) -> int:
        return next(iter(self.empty.values())).shape[0]

    @property
    def in_graph(self) -> bool:
        """Whether autograd tracks the entries. They are one piece then."""
        return bool(self.pieces) and self.pieces[0].buffer.in_graph

    @property
    def is_lent(self) -> bool:
        """Whether a caller may write to the entries. They are one piece then, which the next append leaves to it."""
        return bool(self.pieces) and self.pieces[0].buffer.is_lent

    @property
    def _first_even(self) -> int:
        """1 if the first piece has uneven heads, and else 0. Such a piece stays apart, or it would take more room."""
        return int(bool(self.pieces) and self.pieces[0].buffer.is_uneven)

    def fork(self) -> "Chain":
        """An independent chain that shares the pieces, outside any autograd graph."""
        twin = copy.copy(self)
        twin.pieces, twin._open, twin._fetched = [], None, None
        if self.is_lent:
            twin.replace({name: x.detach() for name, x in self.read().items()})
            return twin
        if 0 < self.length <= self._short and not (self.in_graph or self._home.placement or self._first_even):
            twin.pieces = [merged(self.pieces, self._home, room=None)]  # sharing would keep as much room alive
            return twin
        for piece in self.in_place():
            piece.buffer.is_shared = True
            twin.pieces.append(_detached(piece) if piece.buffer.in_graph else piece)
        return twin

    def lend(self, entries: Entries | None = None) -> None:
        """Hold `entries` themselves, or dense copies of the present ones, as tensors that a caller may write to."""
        if entries is None:
            with torch.inference_mode(False), torch.set_grad_enabled(self.in_graph):  # looking must not cut the graph
                entries = self.copy()
        self._hold(Piece.around(entries))
        self.pieces[0].buffer.is_lent = True

    # Reading

    def prefetch(self) -> None:
        """Start bringing the entries to the layer's device, if they live elsewhere."""
        if self._fetched is None and any(piece.buffer.link for piece in self.pieces):
            self._fetched = [(piece, piece.start_fetching()) for piece in self.in_place()]

    def in_place(self) -> list[Piece]:
        """The pieces that have entries, wherever they live."""
        return [piece for piece in self.pieces if piece.length]

    def on_device(self) -> list[Piece]:
        """The pieces that have entries, on the layer's device."""
        if self._home.placement:
            self.prefetch()
        if self._fetched is None:
            return self.in_place()
        fetched, self._fetched = self._fetched, None
        return [piece.arrived(copies) for piece, copies in fetched]

    def read(self) -> Entries:
        """All entries on the layer's device: views if they are one piece there, and otherwise a copy."""
        return concatenated([piece.entries for piece in self.on_device()] or [self.empty])

    def copy(self) -> Entries:
        """All entries as new tensors, on the device where they are stored."""
        for piece in self.pieces:
            if piece.buffer.link:
                piece.buffer.link.drain()
        runs = [piece.entries for piece in self.pieces] or [self.empty]
        return {name: torch.cat([run[name].to(runs[0][name].device) for run in runs], 2) for name in self.empty}

    # Growing

    def reserve(self, count: int) -> None:
        """Make room to append `count` entries."""
        self._promised = count
        if count <= self._room() or (self.in_graph and torch.is_grad_enabled()):
            return
        # Without grad, the old entries leave the graph too.
        first = 0 if self.in_graph or self.is_lent else self._short_end()
        self._reopen(first, count)
        self._tidy(first - 1)
        self._limit_pieces()

    def join(self, count: int = 0) -> None:
        """Become one piece that no fork shares, with room for `count` entries, for readers that need one tensor."""
        if not self.length or (torch.is_grad_enabled() and self.in_graph):
            self.reserve(count)
            return
        pieces = self.pieces[self._first_even :]
        if len(pieces) != 1 or pieces[0].rows is not None or pieces[0].buffer.is_shared or count > self._room():
            self._reopen(self._first_even, count)

    def append(self, entries: Entries) -> None:
        count = count_of(entries)
        if torch.is_grad_enabled() and (self.in_graph or tracks_gradients(entries)):
            self._hold(Piece.around(concatenated([self.read(), entries])))
        elif count:
            self.reserve(count)
            self._write(entries, count)

    def extend(self, entries: Entries) -> list[Piece]:
        """Append, and return all pieces on the layer's device. The new entries do not travel away and back."""
        if self._open is None or self._open.link is None:
            self.append(entries)
            return self.on_device()
        earlier = self.on_device()
        self.append(entries)
        return [*earlier, Piece.around(entries)]

    def extend_in_place(self, entries: Entries, count: int) -> list[Piece] | None:
        """`extend` in the common case: a private last piece with room, in ordinary memory. None in any other."""
        buffer = self._open
        if buffer is None or buffer.is_shared or self._home.placement or count > buffer.room:
            return None
        if torch.is_grad_enabled() and tracks_gradients(entries):
            return None
        self._write(entries, count)
        return self.pieces[:] if len(self.pieces) == 1 else self.in_place()

    def _write(self, entries: Entries, count: int) -> None:
        last = self.pieces[-1]
        last.buffer.write(entries, count)
        self.pieces[-1] = Piece(last.buffer, last.start, last.length + count)
        self.length += count
        self._promised, self._fetched = 0, None

    # Shrinking and rearranging

    def drop(self, front: int = 0, back: int = 0) -> None:
        self.pieces = without(self.pieces, front, back)
        self.length -= front + back
        self._fetched = None
        if back:
            self._open = None
            self._leave_graph_without_grad()
            self._tidy(len(self.pieces) - 1)
        if front:
            self._tidy(0)

    def replace(self, entries: Entries) -> None:
        """Hold a copy of `entries` instead. On a full disk they stay in memory, and the next `reserve` says so."""
        piece = Piece.around(entries)
        try:
            self._hold(merged([piece], self._home, self._home.spare_for(piece.length)))
        except KVPluginsError:
            self._hold(merged([piece], replace(self._home, placement=None), room=0))

    def free_holes(self, holes: Tensor) -> None:
        """Stop storing each head's first entries, of which `holes` gives the number as `[batch, heads]`."""
        if self.length and not self.in_graph and bool(holes.any()):
            with suppress(KVPluginsError):  # a full disk only costs memory
                self._hold(Piece(UnevenBuffer.without_holes(self.read(), holes, self._home), 0, self.length))
                self._open = None

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows. Repeated ones share what is stored so far."""
        if self.is_lent:
            self._reopen(0, 0)
        self.empty = {name: x.new_empty((len(rows), *x.shape[1:])) for name, x in self.empty.items()}
        self.pieces = [piece.selected(rows) for piece in self.pieces]
        self._fetched = None
        if self.pieces and self.pieces[-1].rows is not None:
            self._open = None
        self._leave_graph_without_grad()
        for index in range(self._short_end()):  # the next append copies the short end anyway
            self._tidy(index)

    # Keeping the pieces few, and their buffers well used

    def rest_on(self, earlier: "Chain") -> None:
        """Read the first entries from `earlier`, which has the same ones, if this chain has made a copy of them."""
        theirs = {piece.buffer for piece in earlier.pieces}
        copied = earlier.length - sum(piece.length for piece in self.pieces if piece.buffer in theirs)
        if copied <= self._short or earlier.length > self.length:
            return
        with suppress(KVPluginsError):  # a full disk only costs memory
            rest = [piece for piece in without(self.pieces, front=earlier.length) if piece.length]
            own = [merged(rest, self._home, room=None)] if rest else []
            self.pieces, self._open, self._fetched = earlier.fork().pieces + own, None, None
        self._limit_pieces()

    def trim(self) -> None:
        """Copy the last piece out of its buffer, if that has more room than a long history is given."""
        if self.pieces and 8 * (last := self.pieces[-1]).buffer.room > last.length:
            with suppress(KVPluginsError):
                self.pieces[-1], self._open, self._fetched = merged([last], self._home, room=None), None, None

    def _room(self) -> int:
        return self._open.room if self._open else 0

    def _leave_graph_without_grad(self) -> None:
        """A change under `no_grad` cuts the entries off from their gradients, as it does in a stock cache."""
        if self.in_graph and not torch.is_grad_enabled():
            self.pieces, self._open = [_detached(piece) for piece in self.pieces], None

    def _hold(self, piece: Piece) -> None:
        self.pieces, self.length, self._open, self._fetched = [piece], piece.length, piece.buffer, None
        self._promised = 0

    def _short_end(self) -> int:
        """The index from which the pieces are few enough entries to be copied rather than kept."""
        index, length = len(self.pieces), 0
        while index > self._first_even and length + self.pieces[index - 1].length <= self._short:
            index -= 1
            length += self.pieces[index].length
        return index

    def _reopen(self, first: int, count: int) -> None:
        """Copy the pieces from `first` on into a new buffer, with room for `count` entries and some more."""
        kept, copied = self.pieces[:first], self.pieces[first:]
        # Spare room follows what the chain has for itself, so that a fork or a beam does not pay for a shared past.
        own = sum(piece.length * piece.used_rows for piece in kept if not piece.buffer.is_shared) // self.rows
        own += sum(piece.length for piece in copied) + count
        spare = self._home.spare_for(max(own, min(self.length, self._short)))
        last = merged(copied or [Piece.around(self.empty)], self._home, max(count + spare, self._promised))
        self.pieces, self._open = [*kept, last], last.buffer

    def _tidy(self, index: int) -> None:
        """Copy a piece out of its buffer if much of that is unused."""
        if index < 0 or self.is_lent:
            return
        piece = self.pieces[index]
        buffer, is_last = piece.buffer, index == len(self.pieces) - 1
        used = piece.used_rows * piece.length
        unused = buffer.rows * (buffer.capacity - (self._room() if is_last else 0)) - used
        allowed = 2 * piece.used_rows * self._home.spare_for(piece.length)
        if buffer.is_shared:  # a copy frees nothing while a fork lives
            allowed = max(allowed, used)
        if unused <= allowed:
            return
        with suppress(KVPluginsError):  # a full disk only postpones it
            if is_last and piece.rows is None and not buffer.is_uneven:
                self._reopen(index, 0)
            else:
                self.pieces[index] = merged([piece], self._home, room=None)

    def _limit_pieces(self) -> None:
        """Merge the smallest neighbours. They are at most about an eighth of the history, so no step is slow."""
        with suppress(KVPluginsError):
            while len(self.pieces) > MAX_PIECES:
                sizes = [piece.length * piece.used_rows for piece in self.pieces[:-1]]
                at = min(range(self._first_even, len(sizes) - 1), key=lambda index: sizes[index] + sizes[index + 1])
                self.pieces[at : at + 2] = [merged(self.pieces[at : at + 2], self._home, room=None)]


def _detached(piece: Piece) -> Piece:
    """The same memory, outside the graph."""
    detached = Piece.around({name: x.detach() for name, x in piece.stored.items()}, piece.rows)
    detached.buffer.is_lent = piece.buffer.is_lent
    detached.buffer.is_shared = not piece.buffer.is_lent
    return detached
