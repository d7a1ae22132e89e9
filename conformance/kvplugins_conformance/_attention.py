"""Holds what attention gave through the host against plain attention over the tokens that should be visible."""

import torch
from torch import Tensor

from ._model import Answer
from ._oracle import Rows, scale_of
from ._verdicts import expect

_LATEST_QUERIES = 256  # of a longer update, only these are compared


def errors(answer: Answer, visible: Tensor) -> Tensor:
    """`[batch, heads, queries]`: how far the output is off, where 1 is as far as rounding can take it.

    `visible` is a boolean `[batch, heads, queries, columns]`, for the latest queries.
    """
    assert answer.query is not None and answer.output is not None
    keys, values = answer.plain()
    is_used = visible.any(2).unsqueeze(3)  # a column that nobody sees may hold anything
    keys, values = keys.float().where(is_used, 0), values.float().where(is_used, 0)
    _, heads, queries, _ = visible.shape

    def latest(x: Tensor) -> Tensor:
        """`[batch, heads, query heads that share one, queries, dim]`."""
        return x.detach()[:, :, -queries:].cpu().float().unflatten(1, (heads, -1))

    query, output = latest(answer.query), latest(answer.output)
    attend = torch.nn.functional.scaled_dot_product_attention
    truth = torch.stack([attend(one, keys, values, visible, scale=scale_of(keys)) for one in query.unbind(2)], 2)
    tolerance = 2e-4 if answer.output.dtype == torch.float32 else 2e-2
    largest = values.abs().amax((2, 3)).unsqueeze(2)
    return (output - truth).abs().amax((2, 4)) / (tolerance * largest + 1e-6)


def check_output(answer: Answer, visible: Tensor, new: Rows, hint: str = "") -> None:
    assert answer.query is not None and answer.output is not None
    expect(answer.output.dtype == answer.query.dtype, "the dtype of attention", answer.query.dtype, answer.output.dtype)
    expect(answer.output.isfinite().all(), "attention", "finite numbers", "NaN or infinity")
    visible = visible[:, :, -_LATEST_QUERIES:]
    is_real = torch.tensor([[token.real for token in row[-_LATEST_QUERIES:]] for row in new]).unsqueeze(1)
    off = errors(answer, visible).where(is_real, 0)
    wrong = (off > 1).nonzero()
    if len(wrong):
        row, head, query = wrong[0].tolist()
        columns = visible[row, head, query].nonzero().flatten().tolist()
        raise AssertionError(
            f"row {row}, head {head}, query {query + len(new[0]) - visible.shape[2]}: "
            f"expected plain attention over the columns {columns!s:.200}, "
            f"got {float(off[row, head, query]):.0f} times the error of rounding. {hint}".strip()
        )
