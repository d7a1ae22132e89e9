"""How many tokens stay in a layer and in a head. Scores are `[batch, heads, tokens]`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._policy import Score
from .._storage.choices import Depth

_PYRAMID_SLOPE = 20  # the last layer keeps a twentieth of the mean
_GUARANTEED_SHARE = 5  # under an adaptive budget, each head or layer keeps a fifth of the mean, however it scores
_TIE = 1e-6  # repeats of a token often have one score but for float noise, which differs from batch to batch


def least_count(score: Score) -> int:
    return max(score.window + score.sinks, 1)


def layer_count(score: Score, depth: Depth, tokens: int) -> int:
    """What a head keeps of a row's real `tokens`, before any adaptive budget moves it."""
    mean: float
    if score.budget is not None:
        mean = score.budget
    else:
        assert score.keep is not None
        mean = score.keep * tokens
    count = _in_pyramid(mean, tokens, score.window, depth) if score.per_layer == "pyramid" else int(mean)
    return max(count, least_count(score))


def _in_pyramid(mean: float, tokens: int, window: int, depth: Depth) -> int:
    """The count falls evenly from the first layer to the last. PyramidKV (Cai et al., 2024, arXiv 2406.02069)."""
    last = mean / _PYRAMID_SLOPE
    first = 2 * mean - last
    if first >= tokens - window:
        first = tokens - window
        last = 2 * mean - first
    if depth.layers == 1 or not first >= last >= window:
        return round(mean)
    return round(first - depth.rank * ((first - last) / (depth.layers - 1)))


def among_best(scores: Tensor, counts: Tensor) -> Tensor:
    """Which scores are among the `counts` highest of their head. Among equals the later win; minus infinity never."""
    tokens = scores.shape[2]
    if not tokens:
        return torch.zeros_like(scores, dtype=torch.bool)
    counts = counts.expand(*scores.shape[:2], 1)
    cut = scores.sort(2).values.gather(2, (tokens - counts).clamp(0, tokens - 1))
    is_tied = torch.isclose(scores, cut, rtol=_TIE, atol=0)
    is_above = (scores > cut) & ~is_tied
    ties_from_here = is_tied.flip(2).cumsum(2).flip(2)
    wins_tie = is_tied & (ties_from_here <= counts - is_above.sum(2, keepdim=True))
    return (is_above | wins_tie) & (scores > -torch.inf)


def shared_by_heads(scores: Tensor, counts: Tensor) -> Tensor:
    """`[batch, heads, 1]`: what each head gets of a mean of `counts`. Ada-KV (Feng et al., 2024, arXiv 2407.11550)."""
    rows, heads, tokens = scores.shape
    scores = scores.masked_fill(among_best(scores, counts // _GUARANTEED_SHARE), torch.inf)
    by_age = scores.mT.reshape(rows, 1, tokens * heads)  # all heads as one, so that a later token still wins a tie
    return among_best(by_age, counts * heads).view(rows, tokens, heads).sum(1).unsqueeze(2)


def shared_by_layers(scores: Sequence[Tensor], counts: Sequence[Tensor], least: int) -> list[Tensor]:
    """For each layer, `[batch, 1, 1]`: what each of its heads gets of all the `counts`, which have that shape."""
    total = torch.stack([count.to(counts[0].device) for count in counts]).sum(0)
    guaranteed = (total // len(counts) // _GUARANTEED_SHARE).clamp_min(least)
    gains = []  # for each layer: the best score that one more token in each of its heads would add
    for layer in scores:
        rows, heads, tokens = layer.shape
        ranked = layer.flatten(1).sort(1, descending=True).values
        gain = ranked.view(rows, 1, tokens, heads).amax(3).to(total.device)
        is_guaranteed = (torch.arange(tokens, device=total.device) < guaranteed) & (gain > -torch.inf)
        gains.append(gain.masked_fill(is_guaranteed, torch.inf))
    won = among_best(torch.cat(gains, 2), total).split([gain.shape[2] for gain in gains], 2)
    return [wins.sum(2, keepdim=True).to(layer.device) for wins, layer in zip(won, scores)]
