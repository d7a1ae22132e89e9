"""Judges the tokens that the host has kept of one row, by the scores that the row has alone.

Any choice among scores that differ only by rounding is right.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import kvplugins

from ._alone import Offer
from ._counts import GUARANTEED_SHARE, least_count
from ._verdicts import expect

_HINT = "Does it depend on padding, columns, other rows or earlier calls?"


class Choice(NamedTuple):
    """What one layer did with one row."""

    score: kvplugins.Score
    offer: Offer
    stays: Tensor
    """Boolean `[heads, tokens]`."""
    blocks: Tensor
    """`[heads, sealed blocks, block_tokens]`: the positions in each, or -1."""
    noise: float
    """The relative error that rounding may give a score."""

    @property
    def slack(self) -> int:
        """How far the count of a head may be off."""
        return self.blocks.shape[2] if bool((self.blocks >= 0).any()) else 0

    @property
    def available(self) -> list[int]:
        return (self.offer.scores > -torch.inf).sum(1).tolist()


def check_layer(choice: Choice) -> None:
    scores, stays = choice.offer.scores, choice.stays
    if len(lost := (scores.isposinf() & ~stays).nonzero()):
        expect(False, f"position {int(lost[0, 1])}, of the window or the sinks", "that it stays", "an eviction")
    _check_counts(choice)
    for head in range(len(scores)):
        is_exact = scores[head] > -torch.inf
        if choice.slack:
            blocks = choice.blocks[head]
            is_exact[blocks[blocks >= 0]] = False
            _check_blocks(choice, head)
        what = f"the tokens that head {head} keeps"
        _expect_best(what, scores[head, is_exact & stays[head]], scores[head, is_exact & ~stays[head]], choice)
    if choice.score.per_head == "adaptive" and not choice.slack:
        guaranteed = -(-int(stays.sum()) // len(stays)) // GUARANTEED_SHARE
        won = torch.cat([own[kept].sort(descending=True).values[guaranteed:] for own, kept in zip(scores, stays)])
        _expect_best("the tokens that the heads compete for", won, scores[~stays], choice)


def _check_counts(choice: Choice) -> None:
    score, kept, counts, available = choice.score, choice.stays.sum(1).tolist(), choice.offer.counts, choice.available
    if score.per_layer == "adaptive":
        guaranteed = max(counts[0] // GUARANTEED_SHARE, least_count(score))
        share = max(kept) if score.per_head == "uniform" else -(-sum(kept) // len(kept))
        counts = [max(share, guaranteed)] * len(kept)
    if score.per_head == "uniform":
        expected = [min(pair) for pair in zip(counts, available)]
        is_right = all(abs(a - b) <= choice.slack for a, b in zip(expected, kept))
        expect(is_right, "how many tokens each head keeps, as for this row alone", expected, kept)
        return
    total = min(sum(counts), sum(available))
    expect(abs(sum(kept) - total) <= choice.slack * len(kept), "how many tokens all heads keep", total, sum(kept))
    for count, has, keeps in zip(counts, available, kept):
        least = min(count // GUARANTEED_SHARE, has) - choice.slack
        expect(keeps >= least, "how many tokens a head keeps", f"at least its fifth, {least}", keeps)


def _check_blocks(choice: Choice, head: int) -> None:
    kept: list[float] = []
    gone: list[float] = []
    for block in choice.blocks[head]:
        if len(positions := block[block >= 0]):
            stays = choice.stays[head, positions]
            expect(stays.all() or not stays.any(), "a sealed block", "that it stays or goes whole", stays.tolist())
            (kept if stays.all() else gone).append(float(choice.offer.scores[head, positions].mean()))
    _expect_best(f"the blocks that head {head} keeps", torch.tensor(kept), torch.tensor(gone), choice)


def check_shares(choices: list[Choice]) -> None:
    """Of the layers that share an adaptive budget."""
    heads = len(choices[0].stays)
    kept = sum(int(choice.stays.sum()) for choice in choices)
    total = min(sum(sum(choice.offer.counts) for choice in choices), sum(sum(choice.available) for choice in choices))
    slack = heads * sum(choice.slack for choice in choices)
    if choices[0].score.per_head == "adaptive":  # a layer's share is a whole number for each head
        slack += (heads - 1) * len(choices)
    expect(abs(kept - total) <= slack, "how many tokens all layers keep", total, kept)
    if any(choice.slack for choice in choices):
        return
    last_won, first_lost = [], []  # what a layer's last token in every head is worth, and what one more would be
    for choice in choices:
        ranked = choice.offer.scores.flatten().sort(descending=True).values[::heads]
        share = -(-int(choice.stays.sum()) // heads)
        if share > max(choice.offer.counts[0] // GUARANTEED_SHARE, least_count(choice.score)):
            last_won.append(float(ranked[share - 1]))
        first_lost += ranked[share : share + 1].tolist()
    _expect_best("the tokens that the layers compete for", torch.tensor(last_won), torch.tensor(first_lost), choices[0])


def _expect_best(what: str, kept: Tensor, gone: Tensor, choice: Choice) -> None:
    if not (len(kept) and len(gone)) or (worst := float(kept.min())) >= (best := float(gone.max())):
        return
    scores = choice.offer.scores
    typical = float(scores[scores.isfinite()].abs().median())
    if best - worst > choice.noise * max(abs(best), abs(worst), typical) + 1e-12:
        raise AssertionError(
            f"{what}: expected the best by the scores of this row alone, "
            f"got one of {worst:.6g} while one of {best:.6g} went. {_HINT}"
        )
