"""Chooses the tokens that one query reads.

The indices are few, so NumPy works them out: its calls cost far less than torch's, and a device is waited for once.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._errors import KVPluginsError
from .._policy import Selection
from .._storage.chosen import Chosen
from .._storage.entries import Entries
from .._storage.first import columns_among
from .._storage.piece import Piece
from .._storage.snapshot import Snapshot
from .gather import Indices, gathered


@dataclass(frozen=True)
class Selector:
    """A layer's summaries at one step."""

    rule: Selection
    summaries: list[Piece]
    paddings: list[int]
    """How much padding each row has."""

    def narrowed(self, snapshot: Snapshot, query: Tensor) -> Snapshot:
        """The part of `snapshot`, which has all tokens, that `query` reads."""
        heads = snapshot.sites.heads
        device = query.device
        grouped = query.detach().reshape(len(query), heads, -1, query.shape[3])
        ranks = np.concatenate([self._ranks(grouped, piece.entries) for piece in self.summaries], 2)
        rows = [self._positions(own, padding, snapshot.seen) for own, padding in zip(ranks, self.paddings)]
        positions = _right_aligned([head for row in rows for head in row]).reshape(len(rows), heads, -1)
        if snapshot.sealed:
            blocks, positions = _in_whole_blocks(snapshot, positions)
            sealed = [Piece.around(gathered(snapshot.sealed, blocks, device))] if blocks.size else []
            exact = snapshot.exact
        else:
            sealed = []
            exact = [Piece.around(gathered(snapshot.exact, positions.clip(0), device))]
        chosen = torch.from_numpy(positions).to(device)
        return replace(
            snapshot,
            sealed=sealed,
            exact=exact,
            length=positions.shape[2],
            first_columns=columns_among(snapshot.first, chosen) if snapshot.first and sealed else None,
            chosen=Chosen(chosen),
            has_holes=bool(snapshot.sealed) or any(self.paddings),
        )

    def _ranks(self, query: Tensor, summaries: Entries) -> NDArray[np.float32]:
        with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
            ranks = self.rule.rank(query.clone(), summaries)
        shape = next(iter(summaries.values())).shape[:3]
        if not isinstance(ranks, Tensor) or ranks.shape != shape:
            found = tuple(ranks.shape) if isinstance(ranks, Tensor) else type(ranks).__name__
            raise KVPluginsError(
                f"{type(self.rule).__name__}.rank must return [batch, heads, blocks] = {tuple(shape)}, not {found}."
            )
        return ranks.detach().to("cpu", torch.float32).numpy()

    def _positions(self, ranks: NDArray[np.float32], padding: int, seen: int) -> Indices:
        """`[heads, tokens]` for one row: its first block, the best by `ranks` `[heads, blocks]`, and the latest."""
        size, budget = self.rule.block_tokens, self.rule.budget
        heads = len(ranks)
        if seen - padding <= budget:
            return np.tile(np.arange(padding, seen), (heads, 1))
        first_block, offset = divmod(padding, size)
        latest_block = (seen - offset) // size - 1  # the last whole one
        latest = np.arange(offset + latest_block * size, seen)
        between = ranks[:, first_block + 1 : latest_block]
        if np.isnan(between).any():
            raise KVPluginsError(f"{type(self.rule).__name__}.rank gave a block NaN. Are keys and query finite?")
        count = (budget - len(latest)) // size - 1  # the first block takes one place
        best = _best(between, count) + 1  # counted from the first block
        starts = padding + size * np.concatenate([np.zeros((heads, 1), np.int64), best], 1)
        in_blocks = (starts[:, :, None] + np.arange(size)).reshape(heads, -1)
        return np.concatenate([in_blocks, np.tile(latest, (heads, 1))], 1)


def _best(ranks: NDArray[np.float32], count: int) -> Indices:
    """The columns of each row's `count` highest ranks, in order. Among equals, the later win."""
    rest = ranks.shape[1] - count
    # One integer for each, with the rank in its high half and the column in its low half, so that none are equal.
    # The bits of floats that are not negative have the same order as the floats.
    magnitudes = np.abs(ranks).view(np.int32).astype(np.int64)
    ordered = np.where(ranks < 0, -magnitudes, magnitudes) * 2**32 + np.arange(ranks.shape[1])
    return np.sort(np.partition(ordered, max(rest - 1, 0))[:, rest:] % 2**32)


def _right_aligned(runs: list[Indices]) -> Indices:
    """One row for each run, with -1 on the left of the shorter ones."""
    width = max(map(len, runs))
    aligned = np.full((len(runs), width), -1, np.int64)
    for row, run in zip(aligned, runs):
        row[width - len(run) :] = run
    return aligned


def _in_whole_blocks(snapshot: Snapshot, positions: Indices) -> tuple[Indices, Indices]:
    """The sealed blocks that have any of `positions`; and the positions of their tokens and of all exact ones.

    A sealed block can only be fetched whole, so the tokens that were not chosen get the position -1, which hides them.
    """
    assert snapshot.codec is not None
    size = snapshot.codec.block_tokens
    rows, heads, _ = positions.shape
    sealed = sum(piece.length for piece in snapshot.sealed) * size
    by_head = [own[own >= 0] for own in positions.reshape(rows * heads, -1)]
    blocks = _right_aligned([np.unique(own[own < sealed] // size) for own in by_head])
    found = np.full((rows * heads, blocks.shape[1] * size + snapshot.length - sealed), -1, np.int64)
    for row, own, own_blocks in zip(found, by_head, blocks):
        in_blocks = np.searchsorted(own_blocks, own // size) * size + own % size
        in_exact = own - sealed + len(own_blocks) * size
        row[np.where(own < sealed, in_blocks, in_exact)] = own
    return blocks.clip(0).reshape(rows, heads, blocks.shape[1]), found.reshape(rows, heads, -1)
