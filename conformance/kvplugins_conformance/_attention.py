"""Holds what attention gave through the host against plain attention over the tokens that should be visible."""

import torch
from torch import Tensor

from ._model import Answer
from ._oracle import Token, scale_of
from ._verdicts import expect

_LATEST_QUERIES = 256  # of a longer update, only these are compared


def errors(answer: Answer, visible: Tensor) -> Tensor:
    """`[batch, heads, queries]`: how far the output is off, where 1 is as far as rounding can take it.

    `visible` is a boolean `[batch, heads, queries, columns]`, for the latest queries.
    """
    assert answer.query is not None and answer.output is not None
    keys, values = (x.float() for x in answer.plain())
    is_used = visible.any(2).unsqueeze(3)
    keys, values = keys.where(is_used, 0), values.where(is_used, 0)
    latest = (x.detach()[:, :, -visible.shape[2] :] for x in (answer.query, answer.output))
    query, output = (x.cpu().float().unflatten(1, (keys.shape[1], -1)) for x in latest)
    attend = torch.nn.functional.scaled_dot_product_attention
    truth = torch.stack([attend(one, keys, values, visible, scale=scale_of(keys)) for one in query.unbind(2)], 2)
    tolerance = 2e-4 if answer.output.dtype == torch.float32 else 2e-2
    largest = values.abs().amax((2, 3)).unsqueeze(2)
    return (output - truth).abs().amax((2, 4)) / (tolerance * largest + 1e-6)


def check_output(answer: Answer, visible: Tensor, new: list[list[Token]], hint: str = "") -> None:
    assert answer.query is not None and answer.output is not None
    expect(answer.output.dtype == answer.query.dtype, "the dtype of attention", answer.query.dtype, answer.output.dtype)
    expect(answer.output.isfinite().all(), "attention", "finite numbers", "NaN or infinity")
    visible = visible[:, :, -_LATEST_QUERIES:]
    is_real = torch.tensor([[token.real for token in row[-_LATEST_QUERIES:]] for row in new]).unsqueeze(1)
    off = errors(answer, visible).where(is_real, 0)
    if len(wrong := (off > 1).nonzero()):
        row, head, query = wrong[0].tolist()
        columns = visible[row, head, query].nonzero().flatten().tolist()
        raise AssertionError(
            f"row {row}, head {head}, query {query + len(new[0]) - visible.shape[2]}: "
            f"expected plain attention over the columns {columns!s:.200}, "
            f"got {float(off[row, head, query]):.0f} times the error of rounding. {hint}".strip()
        )


def check_twins(what: str, ours: Tensor, theirs: Tensor, new: list[list[Token]]) -> None:
    """Two outputs for the tokens `new`. Other shapes may round otherwise."""
    is_real = torch.tensor([[token.real for token in row] for row in new])
    ours, theirs = (x.detach().cpu().transpose(1, 2)[is_real] for x in (ours, theirs))
    if len(ours):
        difference, limit = float((ours - theirs).abs().max()), 1e-3 * float(theirs.abs().max())
        expect(difference <= limit, f"attention, {what}", f"a difference of at most {limit:.2g}", f"{difference:.3g}")
