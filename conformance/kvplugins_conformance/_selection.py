"""Which tokens a step should read under a `Selection`, by the ranks that each row has alone."""

from itertools import combinations, islice
from typing import Any

import torch
from torch import Tensor

from ._attention import check_output, errors
from ._model import Answer
from ._oracle import Format, Rows, mask_of, padding_of
from ._subject import sealing
from ._verdicts import expect, rounding

_MOST_TIES = 20  # choices among equal ranks that are tried
_HINT = "Do summarize and rank treat each block and row on its own?"


def check_reads(layer: Any, part: Any, answer: Answer, earlier: Rows, new: Rows, form: Format) -> int:
    """Check one update's attention. Return how many rows had to choose."""
    is_real = mask_of(earlier, new)
    count = len(new[0])
    heads = form.heads
    columns = torch.arange(is_real.shape[1])
    is_causal = columns <= columns[-count:, None]
    visible = (is_real[:, None, None] & is_causal).repeat(1, heads, 1, 1)
    choosing = []
    if count == 1:  # a longer update reads every token
        choosing = [row for row in range(len(new)) if int(is_real[row].sum()) > layer.selection.budget]
    for row in choosing:
        padding = padding_of(earlier[row])
        ranks = _ranks(layer, part, answer, row, padding)
        expect(not ranks.isnan().any(), "the ranks of blocks", "numbers", "NaN")
        for head in range(heads):
            options = _right_reads(layer.selection, ranks[head], len(columns) - padding, rounding(form))
            if not _show_what_was_read(answer, visible, row, head, options) and len(options) > _MOST_TIES:
                return len(choosing)  # so many blocks are equal that nothing can be said
    check_output(answer, visible, new, _HINT if choosing else "")
    return len(choosing)


def _show_what_was_read(answer: Answer, visible: Tensor, row: int, head: int, options: list[Tensor]) -> bool:
    """Write into `visible` the option that explains this head's output, or else the last. Return whether one does."""
    for option in options:
        visible[row, head, 0, -len(option) :] = option
        if len(options) == 1 or errors(answer, visible)[row, head, 0] <= 1:
            return True
    return False


def _ranks(layer: Any, part: Any, answer: Answer, row: int, padding: int) -> Tensor:
    """`[heads, blocks]`, for the blocks of a row that precede its last whole one."""
    assert answer.query is not None
    selection, size = layer.selection, layer.selection.block_tokens
    keys = answer.plain()[0][row : row + 1, :, padding:].to(answer.query.device)
    blocks = keys.shape[2] // size - 1
    with torch.no_grad():
        if sealing(layer):  # a block was summed up before or after it was sealed, so only the host knows from what
            first = padding // size
            summaries = {
                name.removeprefix("summaries."): x[row : row + 1, :, first : first + blocks]
                for name, x in part.state().items()
                if name.startswith("summaries.")
            }
        else:
            summaries = selection.summarize(keys[:, :, : blocks * size].unflatten(2, (blocks, size)).clone())
        query = answer.query[row : row + 1, :, 0].unflatten(1, (keys.shape[1], -1))
        return selection.rank(query.clone(), summaries)[0].float().cpu().clamp(-1e30, 1e30)


def _right_reads(selection: Any, ranks: Tensor, tokens: int, noise: float) -> list[Tensor]:
    """Booleans `[tokens]` for the first block, the latest tokens and the best others. Several, if ranks are equal."""
    size = selection.block_tokens
    others = dict(enumerate(ranks.tolist()[1:], 1))  # the rank of each block but the first
    latest = tokens - len(ranks) * size
    room = (selection.budget - latest) // size - 1  # for so many of those
    better, tied = [], []
    if room:
        cut = sorted(others.values())[-room]
        margin = noise * max(abs(cut), float(ranks.abs().median()))
        better = [block for block, rank in others.items() if rank > cut + margin]
        tied = [block for block, rank in others.items() if abs(rank - cut) <= margin]
    reads = []
    for winners in islice(combinations(tied, room - len(better)), _MOST_TIES + 1):
        is_read = torch.zeros(len(ranks), dtype=torch.bool)
        is_read[[0, *better, *winners]] = True
        reads.append(torch.cat([is_read.repeat_interleave(size), torch.ones(latest, dtype=torch.bool)]))
    return reads
