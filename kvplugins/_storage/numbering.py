"""The position ids that the model gave a layer's tokens, for a codec that asks for them.

They are stored as *shifts*: a token's id less its rank. Under `generate` all shifts are 0, so nothing is stored. To
find that out, the host must look at the ids, which waits for the device. So a step only notes them as *pending*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .padding import Padding

_MAX_PENDING = 256


class _Run(NamedTuple):
    """The ids `[batch, tokens]` of the tokens from the position `start` on."""

    start: int
    ids: Tensor

    @property
    def end(self) -> int:
        return self.start + self.ids.shape[1]


@dataclass(frozen=True)
class Numbering:
    shifts: Tensor | None = None
    """`[batch, positions]` on the CPU, up to the last change; later tokens have the last column's. None is all 0."""
    pending: tuple[_Run, ...] = ()
    """The ids of the latest updates. All layers share these tensors, until there are so many that they are joined."""

    def extended(self, seen: int, ids: Tensor, padding: Padding) -> "Numbering":
        """With the ids `[batch, tokens]` of new tokens that follow `seen` earlier ones."""
        extended = Numbering(self.shifts, (*self.pending, _Run(seen, ids)))
        if len(extended.pending) <= _MAX_PENDING:
            return extended
        if not extended.can_stay_pending(seen + ids.shape[1]):
            return extended.settled(padding)
        prompt, *later = extended.pending
        return Numbering(self.shifts, (prompt, _Run(later[0].start, _joined_ids(later))))

    def can_stay_pending(self, seen: int) -> bool:
        """Whether the pending ids lie on an accelerator, and leave out no token from their first up to `seen`."""
        if not self.pending or any(run.ids.is_cpu for run in self.pending):
            return False
        return self.pending[0].start + sum(run.ids.shape[1] for run in self.pending) == seen

    def settled(self, padding: Padding) -> "Numbering":
        """With the pending ids turned into shifts, as `cropped` and `selected` need it."""
        if not self.pending:
            return self
        ids = _joined_ids(self.pending).cpu()
        columns = torch.tensor([at for run in self.pending for at in range(run.start, run.end)], dtype=torch.long)
        on_cpu = Padding(None if padding.real is None else padding.real.cpu())
        ranks = on_cpu.ranks(columns.view(1, 1, -1))[:, 0]
        earlier = ids.new_zeros(len(ids), 1) if self.shifts is None else self.shifts
        is_real = (ranks >= 0).expand_as(ids)
        has_last_shift = ids - ranks == earlier[:, -1:]
        if bool((has_last_shift | ~is_real).all()):
            return Numbering(self.shifts)

        # Padding, and tokens that came without ids, go on with the shift before them. `sources` has the column that
        # each takes its shift from: a real token's own, and for the others the running maximum of those.
        width = max(int(columns[-1]) + 1, earlier.shape[1])
        shifts = torch.nn.functional.pad(earlier, (0, width - earlier.shape[1]))
        sources = torch.arange(width).clamp_max(earlier.shape[1] - 1).repeat(len(ids), 1)
        shifts[:, columns] = ids - ranks
        sources[:, columns] = columns.where(is_real, 0)
        return Numbering(_trimmed(shifts.gather(1, sources.cummax(1).values)))

    def of(self, positions: Tensor, ranks: Tensor, earliest: int) -> Tensor:
        """The ids of the tokens at `positions`, from `earliest` on, which have these `ranks`. One below 0 counts as 0.

        Nothing may be pending, unless it `can_stay_pending`.
        """
        if not self.pending:
            return self._shifted(positions, ranks)
        needed = [run for run in self.pending if run.end > earliest]
        start = needed[0].start
        ids = _joined_ids(needed).to(ranks.device)
        columns = (positions - start).clamp_min(0).expand(len(ids), -1, -1)
        given = ids.gather(1, columns.flatten(1)).view(columns.shape).clamp_min(0)
        if start <= earliest:
            return given
        return given.where(positions >= start, self._shifted(positions, ranks))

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


def _joined_ids(runs: Sequence[_Run]) -> Tensor:
    return torch.cat([run.ids for run in runs], 1)


def _trimmed(shifts: Tensor) -> Tensor:
    """A copy that ends with the last change."""
    changes = (shifts[:, 1:] != shifts[:, :-1]).any(0).nonzero()
    last_change = int(changes[-1]) + 1 if len(changes) else 0
    return shifts[:, : last_change + 1].clone()
