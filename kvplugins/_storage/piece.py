"""A segment as the host holds it: a run of the entries of a buffer."""

from collections.abc import Sequence

from .._policy import Segment
from .buffer import Buffer, Home
from .entries import Entries, concatenated, of_role, tracks_gradients, with_rows
from .transfer import Fetch
from .uneven import UnevenBuffer


class Piece:
    """Entries `start` to `start + length` of a buffer. It never changes.

    `rows` names the stored row that each row of the batch reads, or is None if each reads its own.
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
            self._stored = self.buffer.view(self.start, self.length)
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
        return self.buffer.rows if self.rows is None else len(set(self.rows))

    def segment(self, sealed: bool, with_starts: bool) -> Segment:
        """The piece as a codec sees it. It gets a copy of uneven heads, unless `starts` can describe them to it."""
        if isinstance(self.buffer, UnevenBuffer) and (self.buffer.owners or not with_starts):
            return Piece.around(self.stored, self.rows).segment(sealed, with_starts)
        if self._segment is None:
            if isinstance(self.buffer, UnevenBuffer):
                tensors, starts, length = self.buffer.tensors, self.buffer.starts + self.start, self.length
            else:
                tensors, starts, length = self.stored, None, 0
            keys, values = of_role("keys", tensors), of_role("values", tensors)
            self._segment = Segment(
                keys=keys, values=values, sealed=sealed, rows=self.rows, starts=starts, length=length
            )
        return self._segment

    def fetched(self) -> "Piece":
        """On the layer's device."""
        return self.arrived(self.start_fetching()) if self.buffer.link else self

    def start_fetching(self) -> dict[str, Fetch]:
        """Begin the copies to the layer's device, if the piece lives elsewhere."""
        link = self.buffer.link
        return {name: link.fetch(x) for name, x in self.stored.items()} if link else {}

    def arrived(self, copies: dict[str, Fetch]) -> "Piece":
        """On the layer's device, given what `start_fetching` returned."""
        if self.buffer.link is None:
            return self
        return Piece.around({name: claim() for name, claim in copies.items()}, self.rows)

    def narrowed(self, front: int, back: int) -> "Piece":
        return Piece(self.buffer, self.start + front, self.length - front - back, self.rows)

    def selected(self, rows: Sequence[int]) -> "Piece":
        """For a batch that keeps these rows. Nothing is copied."""
        sources = tuple(self.sources[row] for row in rows)
        if sources == tuple(self.sources):
            return self
        is_identity = sources == tuple(range(self.buffer.rows))
        return Piece(self.buffer, self.start, self.length, None if is_identity else sources)


def without(pieces: Sequence[Piece], front: int = 0, back: int = 0) -> list[Piece]:
    """What is left of `pieces` without so many entries at each end."""
    left = list(pieces)
    while front:
        dropped = min(front, left[0].length)
        front -= dropped
        if dropped < left[0].length or len(left) == 1:  # the last piece stays, even empty, since it may have room
            left[0] = left[0].narrowed(dropped, 0)
        else:
            del left[0]
    while back:
        dropped = min(back, left[-1].length)
        back -= dropped
        if dropped < left[-1].length:
            left[-1] = left[-1].narrowed(0, dropped)
        else:
            del left[-1]
    return left


def merged(pieces: Sequence[Piece], home: Home, room: int | None) -> Piece:
    """Copy `pieces` into one new buffer.

    With `room`, which may be 0, each row of the batch gets a stored row of its own, so that it can be appended to.
    With None, rows that share all of these pieces go on sharing.
    """
    if any(tracks_gradients(piece.stored) for piece in pieces):
        return Piece.around({name: x.clone() for name, x in concatenated([p.entries for p in pieces]).items()})
    ancestries = list(zip(*(piece.sources for piece in pieces)))  # for each row, its stored row in each piece
    kept = ancestries if room is not None else list(dict.fromkeys(ancestries))
    length, first = sum(piece.length for piece in pieces), pieces[0]
    buffer: Buffer
    if len(pieces) == 1 and room is None and isinstance(first.buffer, UnevenBuffer):
        buffer = first.buffer.excerpt([row for (row,) in kept], first.start, length, home)
    else:
        buffer = Buffer.allocate(first.stored, len(kept), length + (room or 0), home)
        for piece, sources in zip(pieces, zip(*kept)):
            if piece.buffer.link:
                piece.buffer.link.drain()
            is_identity = sources == tuple(range(piece.buffer.rows))
            rows = None if is_identity else sources
            buffer.write({name: with_rows(x, rows) for name, x in piece.stored.items()}, piece.length)
    if len(kept) == len(ancestries):
        return Piece(buffer, 0, length)
    places = {ancestry: place for place, ancestry in enumerate(kept)}
    return Piece(buffer, 0, length, tuple(places[ancestry] for ancestry in ancestries))
