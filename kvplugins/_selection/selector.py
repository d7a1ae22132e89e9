"""Chooses the tokens that one query reads, and copies just those from where they lie."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._policy import Selection
from .._storage.entries import KEYS, Entries, picked, take
from .._storage.first import columns_among
from .._storage.holes import right_aligned
from .._storage.piece import Piece
from .._storage.snapshot import Snapshot

_LARGEST_RANK = 1e30


@dataclass(frozen=True)
class Selector:
    """A layer's summaries at one step. `paddings` has the length of each row's."""

    rule: Selection
    summaries: list[Piece]
    paddings: list[int]

    def narrowed(self, snapshot: Snapshot, query: Tensor) -> Snapshot:
        """The part of `snapshot`, which has all tokens, that `query` reads."""
        heads = snapshot.exact[-1].stored[KEYS].shape[1]
        positions = self._positions(query.detach()[:, :, 0].unflatten(1, (heads, -1)), snapshot.seen)
        if snapshot.sealed:
            exact = snapshot.exact
            sealed, positions = _whole_blocks(snapshot, positions)
        else:
            sealed, exact = [], [Piece.around(_gathered(snapshot.exact, positions.clamp_min(0)))]
        return replace(
            snapshot,
            sealed=sealed,
            exact=exact,
            length=positions.shape[2],
            first_columns=columns_among(snapshot.first, positions) if snapshot.first and sealed else None,
            chosen_positions=positions,
            has_holes=bool(snapshot.sealed) or any(self.paddings),
        )

    def _positions(self, query: Tensor, seen: int) -> Tensor:
        """`[batch, heads, tokens]`, in order, with -1 where a row reads fewer than another."""
        size, budget, device = self.rule.block_tokens, self.rule.budget, query.device
        rows = []
        for padding in self.paddings:
            first_block, offset = divmod(padding, size)
            end_block = max((seen - offset) // size - 1, first_block)  # one block or more is left as the latest tokens
            latest = seen - offset - end_block * size
            blocks = end_block - first_block if seen - padding <= budget else (budget - latest) // size
            rows.append((offset, first_block, end_block, blocks, latest))
        most_blocks, most_latest = max(row[3] for row in rows), max(row[4] for row in rows)
        offset, first_block, end_block, blocks, latest = torch.tensor(rows, device=device).T[:, :, None, None]

        ranks = torch.cat([self._ranks(query, piece.entries) for piece in self.summaries], 2)
        index = torch.arange(ranks.shape[2], device=device)
        ranks = ranks.masked_fill(index == first_block, torch.inf)
        ranks = ranks.masked_fill((index < first_block) | (index >= end_block), -torch.inf)
        if bool(ranks.isnan().any()):
            raise KVPluginsError(
                f"{type(self.rule).__name__}.rank gave a block NaN. Are the keys and the query finite?"
            )
        best = _in_order_of_rank(ranks, index).topk(most_blocks).indices
        best = best.masked_fill(index[:most_blocks] >= blocks, -2).sort().values
        in_blocks = (best * size + offset).unsqueeze(3) + torch.arange(size, device=device)
        at_end = torch.arange(seen - most_latest, seen, device=device)
        at_end = at_end.where(at_end >= seen - latest, -1).expand(*ranks.shape[:2], -1)
        return torch.cat([in_blocks.flatten(2).clamp_min(-1), at_end], 2)

    def _ranks(self, query: Tensor, summaries: Entries) -> Tensor:
        with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
            ranks = self.rule.rank(query.clone(), summaries)
        shape = next(iter(summaries.values())).shape[:3]
        if not isinstance(ranks, Tensor) or ranks.shape != shape:
            found = tuple(ranks.shape) if isinstance(ranks, Tensor) else type(ranks).__name__
            raise KVPluginsError(
                f"{type(self.rule).__name__}.rank must return [batch, heads, blocks] = {tuple(shape)}, not {found}."
            )
        return ranks.float().clamp(-_LARGEST_RANK, _LARGEST_RANK)


def _in_order_of_rank(ranks: Tensor, index: Tensor) -> Tensor:
    """Integers that are ordered as the float32 `ranks`, and among equals as `index`: `topk` has no rule for ties."""
    magnitudes = ranks.abs().view(torch.int32)
    return magnitudes.where(ranks >= 0, -magnitudes).long() * 2**32 + index


def _whole_blocks(snapshot: Snapshot, positions: Tensor) -> tuple[list[Piece], Tensor]:
    """The sealed blocks that have any of `positions`; and the positions of their tokens and of all exact ones.

    Those that are not read are holes.
    """
    assert snapshot.codec is not None
    size, length = snapshot.codec.block_tokens, snapshot.length
    sealed = sum(piece.length for piece in snapshot.sealed) * size
    is_read = positions.new_zeros((*positions.shape[:2], length + 1), dtype=torch.bool)
    is_read.scatter_(2, positions.where(positions >= 0, length), True)
    blocks = right_aligned(is_read[..., :sealed].unflatten(2, (-1, size)).any(3))
    pieces = [Piece.around(_gathered(snapshot.sealed, blocks.sources))] if blocks.sources.shape[2] else []
    columns = blocks.of_tokens(size, range(sealed, length))
    return pieces, columns.sources.where(take(is_read, columns.sources) & columns.is_filled, -1)


def _gathered(pieces: list[Piece], index: Tensor) -> Entries:
    """The entries `[batch, heads, picks]` of `pieces`, on the device of `index`. No others move."""
    found: Entries = {}
    start = 0
    for piece in pieces:
        stored = piece.stored
        home = next(iter(stored.values())).device
        if piece.buffer.link:
            piece.buffer.link.drain()
        at = ((index >= start) & (index < start + piece.length)).nonzero(as_tuple=True)
        rows = at[0] if piece.rows is None else torch.tensor(piece.rows, device=index.device)[at[0]]
        where = rows.to(home), at[1].to(home), (index[at] - start).to(home)
        flat = (at[0] * index.shape[1] + at[1]) * index.shape[2] + at[2]
        for name, x in stored.items():
            entries = picked(x, *where).to(index.device)
            if len(entries) == index.numel():
                found[name] = entries
            else:
                found.setdefault(name, entries.new_empty(index.numel(), *x.shape[3:])).index_copy_(0, flat, entries)
        start += piece.length
        if len(flat) == index.numel():
            break
    return {name: x.unflatten(0, index.shape) for name, x in found.items()}
