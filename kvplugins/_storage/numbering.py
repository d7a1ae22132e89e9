"""The position ids that the model gave a layer's tokens, for a codec that asks for them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .padding import Padding

_MAX_PENDING = 256


@dataclass(frozen=True)
class Numbering:
    """A token's id is its rank among the real tokens of its row, plus a shift. Under `generate` all shifts are 0."""

    shifts: Tensor | None = None
    """`[batch, positions]` on the CPU, up to the last change. Later tokens have the last column's."""
    pending: tuple[tuple[int, Tensor], ...] = ()
    """The first position and the ids of the latest updates. Looking at them waits for a device, so no step does.

    All layers share these tensors, until there are so many that they are joined.
    """

    def extended(self, seen: int, ids: Tensor, padding: Padding) -> "Numbering":
        """With the ids `[batch, tokens]` of new tokens that follow `seen` earlier ones."""
        extended = Numbering(self.shifts, (*self.pending, (seen, ids)))
        if len(extended.pending) <= _MAX_PENDING:
            return extended
        if not extended.can_stay_pending(seen + ids.shape[1]):
            return extended.settled(padding)
        prompt, *later = extended.pending
        return Numbering(self.shifts, (prompt, (later[0][0], torch.cat([ids for _, ids in later], 1))))

    def can_stay_pending(self, seen: int) -> bool:
        """Whether the pending ids lie on an accelerator, and leave out no token from their first up to `seen`."""
        if not self.pending or any(ids.is_cpu for _, ids in self.pending):
            return False
        return self.pending[0][0] + sum(ids.shape[1] for _, ids in self.pending) == seen

    def settled(self, padding: Padding) -> "Numbering":
        """With nothing pending, as `cropped` and `selected` need it."""
        if not self.pending:
            return self
        ids = torch.cat([ids for _, ids in self.pending], 1).cpu()
        columns = torch.tensor(
            [at for start, some in self.pending for at in range(start, start + some.shape[1])]
        ).long()
        on_cpu = Padding(None if padding.real is None else padding.real.cpu())
        ranks = on_cpu.ranks(columns.view(1, 1, -1))[:, 0]
        earlier = ids.new_zeros(len(ids), 1) if self.shifts is None else self.shifts
        is_known = (ranks >= 0).expand_as(ids)
        if bool(((ids - ranks == earlier[:, -1:]) | ~is_known).all()):
            return Numbering(self.shifts)

        # Padding, and tokens that came without ids, go on with the shift before them.
        width = max(int(columns[-1]) + 1, earlier.shape[1])
        shifts = torch.nn.functional.pad(earlier, (0, width - earlier.shape[1]))
        sources = torch.arange(width).clamp_max(earlier.shape[1] - 1).repeat(len(ids), 1)
        shifts[:, columns] = ids - ranks
        sources[:, columns] = columns.where(is_known, 0)
        return Numbering(_trimmed(shifts.gather(1, sources.cummax(1).values)))

    def of(self, positions: Tensor, ranks: Tensor, earliest: int) -> Tensor:
        """The ids of the tokens at `positions`, from `earliest` on, which have these `ranks`. One below 0 counts as 0.

        Nothing may be pending, unless it `can_stay_pending`.
        """
        if not self.pending:
            return self._shifted(positions, ranks)
        needed = [(start, ids) for start, ids in self.pending if start + ids.shape[1] > earliest]
        start, ids = needed[0][0], torch.cat([ids for _, ids in needed], 1).to(ranks.device)
        columns = (positions - start).clamp_min(0).expand(len(ids), -1, -1)
        given = ids.gather(1, columns.flatten(1)).view(columns.shape).clamp_min(0)
        return given if start <= earliest else given.where(positions >= start, self._shifted(positions, ranks))

    def _shifted(self, positions: Tensor, ranks: Tensor) -> Tensor:
        if self.shifts is None:
            return ranks
        if ranks.device.type == "cuda":  # a copy from pinned memory does not wait
            shifts = self.shifts.pin_memory().to(ranks.device, non_blocking=True)
        else:
            shifts = self.shifts.to(ranks.device)
        columns = positions.clamp(0, shifts.shape[1] - 1).expand(len(shifts), -1, -1)
        return (ranks + shifts.gather(1, columns.flatten(1)).view(columns.shape)).clamp_min(0)

    def cropped(self, seen: int) -> "Numbering":
        return self if self.shifts is None else Numbering(_trimmed(self.shifts[:, :seen]))

    def selected(self, rows: Tensor) -> "Numbering":
        return self if self.shifts is None else Numbering(self.shifts[rows.cpu()])


def _trimmed(shifts: Tensor) -> Tensor:
    """A copy that ends with the last change."""
    changes = (shifts[:, 1:] != shifts[:, :-1]).any(0).nonzero()
    return shifts[:, : int(changes[-1]) + 2 if len(changes) else 1].clone()
