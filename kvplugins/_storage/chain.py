"""A layer's blocks, or its exact tokens, as a short list of pieces.

Nothing writes a piece twice, so forks and rows can share them. `room.py` has the limits on their number and on the
memory that they leave unused.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .buffer import Buffer, Home
from .entries import Entries, concatenated, count_of, tracks_gradients
from .piece import Piece, merged, merged_to_grow, without
from .room import MAX_PIECES, WASTE_PER_SPARE, short_length
from .transfer import Fetch
from .uneven import UnevenBuffer


class Chain:
    """Entries that grow at one end and shrink at both, at amortized constant cost.

    New entries go to the room after the last piece. Only one chain may fill a buffer, and only while its last piece
    ends where the buffer's writing ended. So after a crop or a fork, new entries start a new buffer.
    """

    def __init__(self, like: Entries, home: Home) -> None:
        self._home = home
        self.empty = {name: x.new_empty((*x.shape[:2], 0, *x.shape[3:])) for name, x in like.items()}
        """No entries, with the rows, heads and dtypes of all, on the layer's device."""
        self._short_length = short_length(home.tokens_per_entry)
        self.pieces: list[Piece] = []
        self.length = 0
        self._open: Buffer | None = None
        """The buffer of the last piece, if this chain may fill its room."""
        self._promised = 0
        """Room that was reserved and is not used yet."""
        self._fetched: list[tuple[Piece, dict[str, Fetch]]] | None = None
        """The copies that `prefetch` began. Any change of the pieces makes them stale."""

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
    def _first_mergeable(self) -> int:
        """The index of the first piece that may be merged with others.

        Only piece 0 can have uneven heads. It stays apart then, since a merge would store its holes.
        """
        if self.pieces and self.pieces[0].buffer.is_uneven:
            return 1
        return 0

    def fork(self) -> "Chain":
        """An independent chain that shares the pieces, outside any autograd graph."""
        twin = copy.copy(self)
        twin._set_closed([])
        if self.is_lent:
            twin.replace({name: x.detach() for name, x in self.read().items()})
            return twin
        is_short = 0 < self.length <= self._short_length
        if is_short and not (self.in_graph or self._home.placement or self._first_mergeable):
            twin.pieces = [merged(self.pieces, self._home)]  # to share so few would keep as much spare room alive
            return twin
        for piece in self.as_stored():
            piece.buffer.is_shared = True
            twin.pieces.append(piece.detached() if piece.buffer.in_graph else piece)
        return twin

    def lend(self, entries: Entries) -> None:
        """Hold `entries` themselves instead, as tensors that a caller may write to."""
        piece = Piece.around(entries)
        piece.buffer.is_lent = True
        self._hold(piece)

    # Reading

    def prefetch(self) -> None:
        """Start bringing the entries to the layer's device, if they live elsewhere."""
        if self._fetched is None and any(piece.buffer.link for piece in self.pieces):
            self._fetched = [(piece, piece.start_fetching()) for piece in self.as_stored()]

    def as_stored(self) -> list[Piece]:
        """The pieces that have entries, wherever they live."""
        return [piece for piece in self.pieces if piece.length]

    def on_device(self) -> list[Piece]:
        """The pieces that have entries, on the layer's device."""
        if self._home.placement:
            self.prefetch()
        if self._fetched is None:
            return self.as_stored()
        fetched, self._fetched = self._fetched, None
        return [piece.arrived(copies) for piece, copies in fetched]

    def read(self) -> Entries:
        """All entries on the layer's device: views if they are one piece there, and otherwise a copy."""
        runs = [piece.entries for piece in self.on_device()]
        return concatenated(runs) if runs else self.empty

    def copy(self) -> Entries:
        """All entries as new tensors, on the device where they are stored."""
        for piece in self.pieces:
            if piece.buffer.link:
                piece.buffer.link.drain()
        runs = [piece.entries for piece in self.pieces] if self.pieces else [self.empty]
        copies = {}
        for name in self.empty:
            device = runs[0][name].device
            copies[name] = torch.cat([run[name].to(device) for run in runs], 2)
        return copies

    # Growing

    def reserve(self, count: int) -> None:
        """Make room to append `count` entries."""
        self._promised = count
        if count <= self._room():
            return
        if self.in_graph and torch.is_grad_enabled():  # `append` will concatenate, which needs no room
            return
        # Lent entries must be copied whole. So must tracked ones, which leave the graph when grad is off.
        first_copied = 0 if self.in_graph or self.is_lent else self._start_of_short_end()
        self._open_new_buffer(first_copied, count)
        if first_copied > 0:
            self._free_unused(first_copied - 1)  # the room that was too small
        self._limit_pieces()

    def join(self, count: int = 0) -> None:
        """Become one piece that no fork shares, with room for `count` entries, for readers that need one tensor."""
        if not self.length or (torch.is_grad_enabled() and self.in_graph):
            self.reserve(count)
            return
        pieces = self.pieces[self._first_mergeable :]
        is_joined = len(pieces) == 1 and pieces[0].rows is None and not pieces[0].buffer.is_shared
        if not is_joined or count > self._room():
            self._open_new_buffer(self._first_mergeable, count)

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
        if len(self.pieces) == 1:
            return self.pieces.copy()
        return self.as_stored()

    def _write(self, entries: Entries, count: int) -> None:
        last = self.pieces[-1]
        last.buffer.write(entries, count)
        self.pieces[-1] = Piece(last.buffer, last.start, last.length + count)
        self.length += count
        self._promised = 0
        self._fetched = None

    # Shrinking and rearranging

    def drop(self, front: int = 0, back: int = 0) -> None:
        """Remove so many entries at each end."""
        self.pieces = without(self.pieces, front, back)
        self.length -= front + back
        self._fetched = None
        if back:
            self._open = None
            self._leave_graph_without_grad()
            if self.pieces:
                self._free_unused(len(self.pieces) - 1)
        if front:
            self._free_unused(0)

    def replace(self, entries: Entries) -> None:
        """Hold a copy of `entries` instead. On a full disk they stay in memory, and the next `reserve` says so."""
        piece = Piece.around(entries)
        try:
            self._hold(merged_to_grow([piece], self._home, room=self._home.spare_for(piece.length)))
        except KVPluginsError:
            self._hold(merged_to_grow([piece], replace(self._home, placement=None), room=0))

    def free_holes(self, holes: Tensor) -> None:
        """Stop storing each head's first entries, of which `holes` gives the number as `[batch, heads]`."""
        if self.length and not self.in_graph and bool(holes.any()):
            with suppress(KVPluginsError):  # a full disk only costs memory
                buffer = UnevenBuffer.without_holes(self.read(), holes, self._home)
                self._hold(Piece(buffer, 0, self.length))
                self._open = None

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows. Repeated ones share what is stored so far."""
        if self.is_lent:
            self._open_new_buffer(first_copied=0, count=0)
        self.empty = {name: x.new_empty((len(rows), *x.shape[1:])) for name, x in self.empty.items()}
        self.pieces = [piece.selected(rows) for piece in self.pieces]
        self._fetched = None
        if self.pieces and self.pieces[-1].rows is not None:
            self._open = None
        self._leave_graph_without_grad()
        for index in range(self._start_of_short_end()):  # the next append copies the short end anyway
            self._free_unused(index)

    # Keeping the pieces few, and their buffers well used

    def share_start_with(self, earlier: "Chain") -> None:
        """Read the first entries from `earlier`, which has the same ones, if this chain has made a copy of them."""
        theirs = {piece.buffer for piece in earlier.pieces}
        shared = sum(piece.length for piece in self.pieces if piece.buffer in theirs)
        if earlier.length - shared <= self._short_length or earlier.length > self.length:
            return
        with suppress(KVPluginsError):  # a full disk only costs memory
            rest = [piece for piece in without(self.pieces, front=earlier.length) if piece.length]
            own = [merged(rest, self._home)] if rest else []
            self._set_closed(earlier.fork().pieces + own)
        self._limit_pieces()

    def free_room(self) -> None:
        """Copy the last piece out of its buffer, if the room there is over an eighth of the piece."""
        if not self.pieces:
            return
        *earlier, last = self.pieces
        if 8 * last.buffer.room > last.length:
            with suppress(KVPluginsError):  # a full disk only costs memory
                self._set_closed([*earlier, merged([last], self._home)])

    def _room(self) -> int:
        return self._open.room if self._open else 0

    def _leave_graph_without_grad(self) -> None:
        """A change under `no_grad` cuts the entries off from their gradients, as it does in a stock cache."""
        if self.in_graph and not torch.is_grad_enabled():
            self._set_closed([piece.detached() for piece in self.pieces])

    def _set_closed(self, pieces: list[Piece]) -> None:
        """Have the same entries in other pieces, whose buffers this chain may not fill."""
        self.pieces = pieces
        self._open = None
        self._fetched = None

    def _hold(self, piece: Piece) -> None:
        """Have this piece alone."""
        self.pieces = [piece]
        self.length = piece.length
        self._open = piece.buffer
        self._promised = 0
        self._fetched = None

    def _start_of_short_end(self) -> int:
        """The index from which the pieces together are so short that a new buffer should take them in."""
        index = len(self.pieces)
        length = 0
        while index > self._first_mergeable and length + self.pieces[index - 1].length <= self._short_length:
            index -= 1
            length += self.pieces[index].length
        return index

    def _open_new_buffer(self, first_copied: int, count: int) -> None:
        """Copy the pieces from that index on into a new buffer, with room for `count` entries and some more."""
        kept, copied = self.pieces[:first_copied], self.pieces[first_copied:]
        # Spare room follows what the chain has for itself, so that a fork or a beam does not pay for a shared past.
        own = sum(piece.length * piece.used_rows for piece in kept if not piece.buffer.is_shared) // self.rows
        own += sum(piece.length for piece in copied) + count
        spare = self._home.spare_for(max(own, min(self.length, self._short_length)))
        if not copied:
            copied = [Piece.around(self.empty)]  # it gives the shapes
        last = merged_to_grow(copied, self._home, room=max(count + spare, self._promised))
        self.pieces = [*kept, last]
        self._open = last.buffer

    def _free_unused(self, index: int) -> None:
        """Copy a piece out of its buffer if much of that is unused."""
        if self.is_lent:
            return
        piece = self.pieces[index]
        buffer = piece.buffer
        is_last = index == len(self.pieces) - 1
        room = self._room() if is_last else 0
        used = piece.used_rows * piece.length
        unused = buffer.rows * (buffer.capacity - room) - used
        allowed = WASTE_PER_SPARE * piece.used_rows * self._home.spare_for(piece.length)
        if buffer.is_shared:  # a copy frees nothing while a fork lives
            allowed = max(allowed, used)
        if unused <= allowed:
            return
        with suppress(KVPluginsError):  # a full disk only postpones it
            if is_last and piece.rows is None and not buffer.is_uneven:
                self._open_new_buffer(index, count=0)
            else:
                self.pieces[index] = merged([piece], self._home)

    def _limit_pieces(self) -> None:
        """Merge the smallest neighbours. They are at most about an eighth of the history, so no step is slow."""
        with suppress(KVPluginsError):  # a full disk only postpones it
            while len(self.pieces) > MAX_PIECES:
                sizes = [piece.length * piece.used_rows for piece in self.pieces[:-1]]  # the last one has the room
                pair_sizes = [size + following for size, following in pairwise(sizes)]
                at = min(range(self._first_mergeable, len(pair_sizes)), key=pair_sizes.__getitem__)
                self.pieces[at : at + 2] = [merged(self.pieces[at : at + 2], self._home)]
