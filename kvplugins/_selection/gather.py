"""Copies chosen entries from where they lie, so that of an offloaded layer only those travel to the device."""

import numpy as np
import torch
from numpy.typing import NDArray

from .._storage.entries import Entries, head_of, movable, picked
from .._storage.piece import Piece

Indices = NDArray[np.int64]


def gathered(pieces: list[Piece], index: Indices, device: torch.device) -> Entries:
    """The entries of `pieces` that `index` names as `[batch, heads, picks]`, on `device`."""
    stored = [piece.stored for piece in pieces]
    for piece in pieces:
        if piece.buffer.link:
            piece.buffer.link.drain()
    owners = {name: head_of(name, x) for name, x in stored[0].items()}  # None for a tensor that has all heads
    found: Entries = {}
    for head in set(owners.values()):
        alike = [{name: x for name, x in entries.items() if owners[name] == head} for entries in stored]
        own_index = index if head is None else index[:, head : head + 1]
        found |= _gathered_alike(pieces, alike, own_index, device)
    return found


def _gathered_alike(pieces: list[Piece], stored: list[Entries], index: Indices, device: torch.device) -> Entries:
    """The same for some tensors of each piece, which have as many heads as `index`."""
    found: Entries = {}
    end = 0
    for piece, tensors in zip(pieces, stored):
        start, end = end, end + piece.length
        is_here = (index >= start) & (index < end)
        rows, heads, _ = is_here.nonzero()
        if not len(rows):
            continue
        stored_rows = np.array(piece.sources)[rows]
        in_piece = index[is_here] - start
        for name, x in tensors.items():
            entries = picked(x, stored_rows, heads, in_piece).to(device)
            if len(rows) == index.size:  # all lie in this piece
                found[name] = entries
                continue
            if name not in found:
                found[name] = entries.new_empty(index.size, *x.shape[3:])
            places = torch.from_numpy(np.flatnonzero(is_here)).to(device)
            movable(found[name]).index_copy_(0, places, movable(entries))
    return {name: x.unflatten(0, index.shape) for name, x in found.items()}
