"""Copies chosen entries from where they lie. No others move."""

import numpy as np
import torch
from numpy.typing import NDArray

from .._storage.entries import Entries, head_of, movable, picked
from .._storage.piece import Piece

Indices = NDArray[np.int64]


def gathered(pieces: list[Piece], index: Indices, device: torch.device) -> Entries:
    """The entries `[batch, heads, picks]` of `pieces`, on `device`."""
    stored = [piece.stored for piece in pieces]
    for piece in pieces:
        if piece.buffer.link:
            piece.buffer.link.drain()
    owners = {name: head_of(name, x) for name, x in stored[0].items()}
    found: Entries = {}
    for head in set(owners.values()):
        alike = [{name: x for name, x in entries.items() if owners[name] == head} for entries in stored]
        found |= _gathered_alike(pieces, alike, index if head is None else index[:, head : head + 1], device)
    return found


def _gathered_alike(pieces: list[Piece], stored: list[Entries], index: Indices, device: torch.device) -> Entries:
    """The same for some tensors of each piece, which have as many heads as `index`."""
    found: Entries = {}
    start = 0
    for piece, tensors in zip(pieces, stored):
        is_here = (index >= start) & (index < start + piece.length)
        rows, heads, _ = is_here.nonzero()
        if len(rows):
            where = np.array(piece.sources)[rows], heads, index[is_here] - start
            for name, x in tensors.items():
                entries = picked(x, *where).to(device)
                if len(rows) < index.size:
                    whole = found[name] if name in found else entries.new_empty(index.size, *x.shape[3:])
                    places = torch.from_numpy(np.flatnonzero(is_here)).to(device)
                    movable(whole).index_copy_(0, places, movable(entries))
                    entries = whole
                found[name] = entries
        start += piece.length
    return {name: x.unflatten(0, index.shape) for name, x in found.items()}
