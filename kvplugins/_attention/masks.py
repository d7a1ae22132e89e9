"""Makes a layer's own mask from the model's, where the layer does not hold all the tokens that it covers."""

from torch import Tensor

from .._storage.snapshot import Snapshot


def for_layer(mask: Tensor, snapshot: Snapshot, query_heads: int) -> Tensor:
    """The columns of `mask` that belong to the tokens that the layer holds.

    `mask` is `[batch or 1, query heads or 1, queries or 1, positions]`, boolean or additive, and its last column is the
    latest token's. One that already has a column for each held token is taken as it is.
    """
    width = mask.shape[-1]
    if not snapshot.length < width <= snapshot.seen:
        return mask
    positions = snapshot.positions()
    if positions is None:
        return mask[..., -snapshot.length :]
    if width < snapshot.seen or mask.ndim != 4:  # it lacks the oldest positions; attention will refuse its shape
        return mask
    if (heads := positions.shape[1]) > 1:
        positions = positions.repeat_interleave(query_heads // heads, 1)
    rows, heads = max(len(mask), len(positions)), max(mask.shape[1], positions.shape[1])
    index = positions.to(mask.device).unsqueeze(2).expand(rows, heads, mask.shape[2], -1)
    return mask.expand(rows, heads, -1, -1).gather(3, index)
