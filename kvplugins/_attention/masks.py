"""Makes a layer's own mask from the model's, where the layer does not hold all the tokens that it covers."""

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._storage.snapshot import Snapshot


def for_layer(mask: Tensor, snapshot: Snapshot, query_heads: int) -> Tensor:
    """The columns of `mask` that belong to the tokens that the layer holds.

    `mask` is `[batch or 1, query heads or 1, queries or 1, positions]`, boolean or additive, and its last column is the
    latest token's. One that already has a column for each held token is taken as it is.
    """
    width = mask.shape[-1]
    if width == 1:
        return mask
    # Holes may make a layer as wide as its sequence, though its columns are not those of the positions.
    if width == snapshot.length and (width != snapshot.seen or snapshot.is_whole):
        return mask
    positions = snapshot.positions()
    if positions is None and snapshot.length < width <= snapshot.seen:
        return mask[..., -snapshot.length :]
    if positions is None or width != snapshot.seen or mask.ndim != 4:
        raise KVPluginsError(
            f"A mask of {tuple(mask.shape)} does not fit a layer that attends to {snapshot.length} of {snapshot.seen} "
            "tokens. Give it a column for every token of the sequence, or size it with cache.get_mask_sizes."
        )
    if snapshot.length <= width and _shows_the_whole_past(mask):
        return mask[..., -snapshot.length :]
    positions = positions.clamp_min(0)  # a hole gets any column; `without_holes` hides it
    if positions.shape[1] > 1:
        positions = positions.repeat_interleave(query_heads // positions.shape[1], 1)
    rows, heads = max(len(mask), len(positions)), max(mask.shape[1], positions.shape[1])
    index = positions.to(mask.device).unsqueeze(2).expand(rows, heads, mask.shape[2], -1)
    return mask.expand(rows, heads, -1, -1).gather(3, index)


def _shows_the_whole_past(mask: Tensor) -> bool:
    """Whether the queries of a chunk see all earlier tokens. Any columns do then, which spares a mask for each head."""
    queries = mask.shape[2]
    if queries == 1:  # its mask is small, and to look would wait for the device
        return False
    past = mask[..., :-queries]
    if mask.dtype == torch.bool:
        return bool(past.all())
    return not bool(past.any())


def without_holes(mask: Tensor | None, snapshot: Snapshot, query: Tensor) -> Tensor:
    """A layer's `mask`, which also hides its holes, and padding in the blocks that a score has kept."""
    if snapshot.has_holes:
        assert snapshot.chosen is not None
        is_real = torch.nn.functional.pad(snapshot.chosen.listed >= 0, (0, len(snapshot.chosen.latest)), value=True)
    else:
        positions = snapshot.positions()
        assert positions is not None
        is_real = snapshot.padding.ranks(positions) >= 0
    is_real = is_real.repeat_interleave(query.shape[1] // is_real.shape[1], 1).unsqueeze(2).to(query.device)
    if mask is None:
        return is_real
    if mask.dtype == torch.bool:
        return mask & is_real
    return mask.where(is_real, torch.finfo(mask.dtype).min)
