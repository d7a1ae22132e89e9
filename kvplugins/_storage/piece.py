"""A piece is a segment as the host holds it: a run of the entries of a buffer, and the rows that read it."""

from collections.abc import Sequence

from .._policy import Segment
from .buffer import Buffer, Home
from .entries import Entries, Role, concatenated, named, of_role, tracks_gradients, with_rows
from .transfer import Fetch
from .uneven import UnevenBuffer


class Piece:
    """Entries `start` to `start + length` of a buffer. It never changes.

    `rows` names the stored row that each row of the batch reads, or is None if each reads its own. Three beams that
    share one stored prompt have `(0, 0, 0)`.
    """

    __slots__ = ("_segment", "_stored", "buffer", "length", "rows", "start")

    def __init__(self, buffer: Buffer, start: int, length: int, rows: tuple[int, ...] | None = None) -> None:
        self.buffer, self.start, self.length, self.rows = buffer, start, length, rows
        self._stored: Entries | None = None
        self._segment: Segment | None = None

    @classmethod
    def around(cls, entries: Entries, rows: tuple[int, ...] | None = None) -> "Piece":
        """All of `entries`, without a copy."""
        buffer = Buffer(entries)
        return cls(buffer, 0, buffer.capacity, rows)

    @property
    def stored(self) -> Entries:
        """Views of the stored rows, where they lie."""
        buffer = self.buffer
        # Kept from a call under no_grad, a view would cut the gradients of later ones. Uneven heads give a copy.
        if buffer.is_lent or buffer.in_graph or buffer.is_uneven:
            return buffer.view(self.start, self.length)
        if self._stored is None:
            self._stored = buffer.view(self.start, self.length)
        return self._stored

    @property
    def entries(self) -> Entries:
        """With a row for each row of the batch."""
        if self.rows is None:
            return self.stored
        return {name: with_rows(x, self.rows) for name, x in self.stored.items()}

    @property
    def sources(self) -> Sequence[int]:
        """The stored row of each row of the batch."""
        return range(self.buffer.rows) if self.rows is None else self.rows

    @property
    def used_rows(self) -> int:
        """How many stored rows are read."""
        return self.buffer.rows if self.rows is None else len(set(self.rows))

    def segment(self, sealed: bool, with_starts: bool) -> Segment:
        """The piece as a codec sees it. It gets a copy of uneven heads, unless `starts` can describe them to it."""
        buffer = self.buffer
        if isinstance(buffer, UnevenBuffer) and (buffer.owners or not with_starts):
            return Piece.around(self.stored, self.rows).segment(sealed, with_starts)
        if self._segment is None:
            self._segment = self._new_segment(sealed)
        return self._segment

    def _new_segment(self, sealed: bool) -> Segment:
        buffer = self.buffer
        if isinstance(buffer, UnevenBuffer):
            keys, values = of_role("keys", buffer.tensors), of_role("values", buffer.tensors)
            starts = buffer.starts + self.start
            return Segment(keys=keys, values=values, sealed=sealed, rows=self.rows, starts=starts, length=self.length)
        keys, values = of_role("keys", self.stored), of_role("values", self.stored)
        return Segment(keys=keys, values=values, sealed=sealed, rows=self.rows)

    def fetched(self, role: Role) -> "Piece":
        """A piece that has the tensors of this role on the layer's device. Those of the other role are not copied."""
        link = self.buffer.link
        if link is None:
            return self
        wanted = named(role, of_role(role, self.stored))
        return self.arrived({name: link.fetch(x) for name, x in wanted.items()})

    def start_fetching(self) -> dict[str, Fetch]:
        """Begin the copies to the layer's device, if the piece lives elsewhere."""
        link = self.buffer.link
        return {name: link.fetch(x) for name, x in self.stored.items()} if link else {}

    def arrived(self, copies: dict[str, Fetch]) -> "Piece":
        """On the layer's device, given what `start_fetching` returned."""
        if self.buffer.link is None:
            return self
        return Piece.around({name: claim() for name, claim in copies.items()}, self.rows)

    def narrowed(self, front: int = 0, back: int = 0) -> "Piece":
        """Without so many entries at each end."""
        return Piece(self.buffer, self.start + front, self.length - front - back, self.rows)

    def selected(self, rows: Sequence[int]) -> "Piece":
        """For a batch that keeps these rows. Nothing is copied."""
        sources = tuple(self.sources[row] for row in rows)
        if sources == tuple(self.sources):
            return self
        return Piece(self.buffer, self.start, self.length, _unless_all_in_order(sources, self.buffer))

    def detached(self) -> "Piece":
        """The same memory, outside the autograd graph."""
        twin = Piece.around({name: x.detach() for name, x in self.stored.items()}, self.rows)
        twin.buffer.is_lent = self.buffer.is_lent
        twin.buffer.is_shared = not self.buffer.is_lent
        return twin


def without(pieces: Sequence[Piece], front: int = 0, back: int = 0) -> list[Piece]:
    """What is left of `pieces` without so many entries at each end."""
    left = list(pieces)
    while front:
        dropped = min(front, left[0].length)
        front -= dropped
        if dropped < left[0].length or len(left) == 1:  # the last piece stays, even empty, since it may have room
            left[0] = left[0].narrowed(front=dropped)
        else:
            del left[0]
    while back:
        dropped = min(back, left[-1].length)
        back -= dropped
        if dropped < left[-1].length:
            left[-1] = left[-1].narrowed(back=dropped)
        else:
            del left[-1]
    return left


def merged(pieces: Sequence[Piece], home: Home) -> Piece:
    """Copy `pieces` into one new buffer with no room. Rows that share all of these pieces go on sharing."""
    if any(tracks_gradients(piece.stored) for piece in pieces):
        return _merged_in_graph(pieces)
    paths = _paths(pieces)
    distinct = list(dict.fromkeys(paths))
    length = sum(piece.length for piece in pieces)
    first = pieces[0]
    buffer: Buffer
    if len(pieces) == 1 and isinstance(first.buffer, UnevenBuffer):
        buffer = first.buffer.excerpt([row for (row,) in distinct], first.start, length, home)
    else:
        buffer = _copied(pieces, distinct, length, home)
    stored_row = {path: row for row, path in enumerate(distinct)}
    sources = tuple(stored_row[path] for path in paths)
    return Piece(buffer, 0, length, _unless_all_in_order(sources, buffer))


def merged_to_grow(pieces: Sequence[Piece], home: Home, room: int) -> Piece:
    """Copy `pieces` into one new buffer that can be appended to: it has `room`, and a stored row for each row."""
    if any(tracks_gradients(piece.stored) for piece in pieces):
        return _merged_in_graph(pieces)
    length = sum(piece.length for piece in pieces)
    return Piece(_copied(pieces, _paths(pieces), length + room, home), 0, length)


def _merged_in_graph(pieces: Sequence[Piece]) -> Piece:
    joined = concatenated([piece.entries for piece in pieces])
    return Piece.around({name: x.clone() for name, x in joined.items()})


def _paths(pieces: Sequence[Piece]) -> list[tuple[int, ...]]:
    """For each row of the batch, the stored row that it reads in each piece."""
    return list(zip(*(piece.sources for piece in pieces)))


def _copied(pieces: Sequence[Piece], paths: list[tuple[int, ...]], capacity: int, home: Home) -> Buffer:
    """A new buffer with one stored row for each of `paths`."""
    buffer = Buffer.allocate(pieces[0].stored, len(paths), capacity, home)
    for piece, sources in zip(pieces, zip(*paths)):
        if piece.buffer.link:
            piece.buffer.link.drain()
        rows = _unless_all_in_order(sources, piece.buffer)
        buffer.write({name: with_rows(x, rows) for name, x in piece.stored.items()}, piece.length)
    return buffer


def _unless_all_in_order(rows: tuple[int, ...], buffer: Buffer) -> tuple[int, ...] | None:
    return None if rows == tuple(range(buffer.rows)) else rows
