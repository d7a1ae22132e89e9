"""Finds, for each row of a batch, the held row that shares most of its beginning. Rows are `[batch, tokens]`."""

from bisect import bisect_left

import torch
from torch import Tensor


def common_length(a: Tensor, b: Tensor) -> Tensor:
    """For each pair of rows, how many leading tokens they share."""
    length = min(a.shape[1], b.shape[1])
    return (a[:, :length] == b[:, :length]).cumprod(1).sum(1)


def best_rows(held: Tensor, tokens: Tensor) -> tuple[Tensor, int]:
    """The best row of `held` for each row of `tokens`, and how many columns match in all of them.

    Rows stay in their places unless moving them gains something.
    """
    length = min(held.shape[1], tokens.shape[1])
    if len(held) != len(tokens):
        return _search(held[:, :length], tokens[:, :length])
    common_in_place = int(common_length(held, tokens).min())
    if common_in_place < length:
        rows, common = _search(held[:, :length], tokens[:, :length])
        if common > common_in_place:
            return rows, common
    return torch.arange(len(tokens), device="cpu"), common_in_place


def _search(held: Tensor, tokens: Tensor) -> tuple[Tensor, int]:
    """Among sorted rows, the best match is next to the place where the wanted row would go."""
    held_bytes = [row.tobytes() for row in held.numpy()]
    order = sorted(range(len(held)), key=lambda row: held_bytes[row])
    sorted_bytes = [held_bytes[row] for row in order]
    places = [bisect_left(sorted_bytes, row.tobytes()) for row in tokens.numpy()]
    before = torch.tensor([order[max(place - 1, 0)] for place in places], device="cpu")
    after = torch.tensor([order[min(place, len(order) - 1)] for place in places], device="cpu")
    with_before, with_after = common_length(held[before], tokens), common_length(held[after], tokens)
    return torch.where(with_before > with_after, before, after), int(with_before.maximum(with_after).min())
