"""Judges the tokens that the host has kept of one row, by the scores that the row has alone.

Any choice among scores that differ only by rounding is right.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import kvplugins

from ._alone import Offer
from ._counts import GUARANTEED_SHARE, least_count
from ._verdicts import expect, fail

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
        """How far the count of a head may be off: by a block, if any is sealed, since those stay or go whole."""
        return self.blocks.shape[2] if self.has_blocks else 0

    @property
    def has_blocks(self) -> bool:
        return bool((self.blocks >= 0).any())

    @property
    def mean_kept(self) -> int:
        """The tokens that a head keeps on average, rounded up."""
        return math.ceil(int(self.stays.sum()) / len(self.stays))

    @property
    def guaranteed_to_layer(self) -> int:
        """What a head keeps on average, at least, if layers compete for the tokens."""
        return max(self.offer.counts[0] // GUARANTEED_SHARE, least_count(self.score))

    @property
    def available(self) -> list[int]:
        """The tokens that each head held before."""
        return (self.offer.scores > -torch.inf).sum(1).tolist()


def check_layer(choice: Choice) -> None:
    """The window and the sinks stay, the counts are right, and no token goes while a worse one stays."""
    scores, stays = choice.offer.scores, choice.stays
    lost = (scores.isposinf() & ~stays).nonzero()
    if len(lost):
        _, position = lost[0].tolist()
        fail(f"position {position}, of the window or the sinks", "that it stays", "an eviction")
    _check_counts(choice)
    for head in range(len(scores)):
        is_exact = scores[head] > -torch.inf
        if choice.has_blocks:
            blocks = choice.blocks[head]
            is_exact[blocks[blocks >= 0]] = False
            _check_blocks(choice, head)
        what = f"the tokens that head {head} keeps"
        _expect_best(what, scores[head, is_exact & stays[head]], scores[head, is_exact & ~stays[head]], choice)
    if choice.score.per_head == "adaptive" and not choice.has_blocks:
        guaranteed = choice.mean_kept // GUARANTEED_SHARE
        won = torch.cat([own[kept].sort(descending=True).values[guaranteed:] for own, kept in zip(scores, stays)])
        _expect_best("the tokens that the heads compete for", won, scores[~stays], choice)


def _check_counts(choice: Choice) -> None:
    score, available = choice.score, choice.available
    kept = choice.stays.sum(1).tolist()
    counts = choice.offer.counts
    if score.per_layer == "adaptive":  # take the layer's share as it is; `check_shares` judges that
        share = max(kept) if score.per_head == "uniform" else choice.mean_kept
        counts = [max(share, choice.guaranteed_to_layer)] * len(kept)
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
    """A sealed block stays or goes whole, by the mean score of its tokens."""
    kept: list[float] = []
    gone: list[float] = []
    for block in choice.blocks[head]:
        positions = block[block >= 0]
        if not len(positions):
            continue
        stays = choice.stays[head, positions]
        expect(stays.all() or not stays.any(), "a sealed block", "that it stays or goes whole", stays.tolist())
        mean_score = float(choice.offer.scores[head, positions].mean())
        if stays.all():
            kept.append(mean_score)
        else:
            gone.append(mean_score)
    _expect_best(f"the blocks that head {head} keeps", torch.tensor(kept), torch.tensor(gone), choice)


def check_shares(choices: list[Choice]) -> None:
    """The layers that share an adaptive budget keep as many tokens as it allows, and those with the best get more."""
    heads = len(choices[0].stays)
    kept = sum(int(choice.stays.sum()) for choice in choices)
    allowed = sum(sum(choice.offer.counts) for choice in choices)
    total = min(allowed, sum(sum(choice.available) for choice in choices))
    slack = heads * sum(choice.slack for choice in choices)
    if choices[0].score.per_head == "adaptive":  # a layer's share is a whole number for each head
        slack += (heads - 1) * len(choices)
    expect(abs(kept - total) <= slack, "how many tokens all layers keep", total, kept)
    if any(choice.has_blocks for choice in choices):
        return
    last_won, first_lost = [], []  # what a layer's last token in every head is worth, and what one more would be
    for choice in choices:
        ranked = choice.offer.scores.flatten().sort(descending=True).values[::heads]
        share = choice.mean_kept
        if share > choice.guaranteed_to_layer:
            last_won.append(float(ranked[share - 1]))
        first_lost += ranked[share : share + 1].tolist()
    _expect_best("the tokens that the layers compete for", torch.tensor(last_won), torch.tensor(first_lost), choices[0])


def _expect_best(what: str, kept: Tensor, gone: Tensor, choice: Choice) -> None:
    """No score in `gone` is better than one in `kept`, but for rounding."""
    if not (len(kept) and len(gone)):
        return
    worst, best = float(kept.min()), float(gone.max())
    if worst >= best:
        return
    scores = choice.offer.scores
    typical = float(scores[scores.isfinite()].abs().median())
    if best - worst > choice.noise * max(abs(best), abs(worst), typical) + 1e-12:
        raise AssertionError(
            f"{what}: expected the best by the scores of this row alone, "
            f"got one of {worst:.6g} while one of {best:.6g} went. {_HINT}"
        )
