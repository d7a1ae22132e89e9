"""Copies chosen entries from where they lie. No others move."""

import numpy as np
import torch
from numpy.typing import NDArray

from .._storage.entries import Entries, picked
from .._storage.piece import Piece

Indices = NDArray[np.int64]


def gathered(pieces: list[Piece], index: Indices, device: torch.device) -> Entries:
    """The entries `[batch, heads, picks]` of `pieces`, on `device`."""
    found: Entries = {}
    start = 0
    for piece in pieces:
        is_here = (index >= start) & (index < start + piece.length)
        rows, heads, _ = is_here.nonzero()
        if len(rows):
            if piece.buffer.link:
                piece.buffer.link.drain()
            where = np.array(piece.sources)[rows], heads, index[is_here] - start
            for name, x in piece.stored.items():
                entries = picked(x, *where).to(device)
                if len(rows) < index.size:
                    whole = found[name] if name in found else entries.new_empty(index.size, *x.shape[3:])
                    entries = whole.index_copy_(0, torch.from_numpy(np.flatnonzero(is_here)).to(device), entries)
                found[name] = entries
        start += piece.length
    return {name: x.unflatten(0, index.shape) for name, x in found.items()}
