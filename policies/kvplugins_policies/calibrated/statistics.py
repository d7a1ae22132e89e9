"""Finds the directions in which each head's keys and values vary, and how much an error in each one costs.

For the roles `keys` and `values`, a layer's calibration has:

    <role>.basis    [heads, dim, dim]   a token is its coordinates times this. An error costs the same in each of them.
    <role>.mean     [heads, dim]        the mean coordinates
    <role>.worth    [heads, dim]        each coordinate's variance, in units that compare across heads and layers

and the scalars `window`, which is 0 without one, and `turns`, for whether its keys' rotation is undone first.

The cost of an error comes from the *Fisher matrix*: the mean outer product of the loss's gradient at each token.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

import kvplugins

from ..kernels.turning import BLOCK, turning_of

# Neither the first tokens nor the latest are ever encoded, and they draw much of the attention.
_FIRST_TOKENS = 4
_LATEST_TOKENS = 64
# The Fisher matrix comes from few tokens, so each direction gets this share of the mean weight on top.
_DAMPING = 0.4
# A head that is idle on this text may be busy on another, so importance counts only to this power.
_TEMPERING = 0.6
# The Fisher matrix treats tokens one by one, but what values lose adds up over many. Keys also cost more to rebuild.
_WEIGHTS = {"keys": 1.0, "values": 2.0}
_TINY = 1e-30


def measure(sample: kvplugins.Sample) -> dict[str, Tensor]:
    """The sums over one passage from which `conclude` gets each head's mean, covariance and Fisher matrix."""
    assert sample.key_gradients is not None and sample.value_gradients is not None
    tokens = sample.keys.shape[1]
    keys, key_gradients = sample.keys, sample.key_gradients
    turning = turning_of(sample.layer.rotation, keys.device)
    if turning:  # undo the rotation, as encoding does
        positions = torch.arange(tokens, device=keys.device)
        block_middles = positions // BLOCK * BLOCK + BLOCK // 2
        keys = turning.turned(keys.mT, -positions, -block_middles).mT
        key_gradients = turning.turned(key_gradients.mT, -positions, -block_middles).mT

    start = min(_FIRST_TOKENS, tokens // 4)
    end = tokens - min(_LATEST_TOKENS, tokens // 4)
    sums = {"tokens": torch.tensor(tokens - start)}
    for role, x, gradients in (("keys", keys, key_gradients), ("values", sample.values, sample.value_gradients)):
        x = x[:, start:].double()
        gradients = gradients[:, start:end].double()
        sums[f"{role}.sum"] = x.sum(1)
        sums[f"{role}.products"] = x.mT @ x
        sums[f"{role}.fisher"] = gradients.mT @ gradients
    return sums


def conclude(sums: Mapping[str, Tensor], layer: kvplugins.Layer) -> dict[str, Tensor]:
    turns = layer.rotation is not None and bool(layer.rotation.frequencies)
    found = {"window": torch.tensor(layer.window or 0), "turns": torch.tensor(turns)}
    for role in ("keys", "values"):
        mean = (sums[f"{role}.sum"] / sums["tokens"]).unsqueeze(1)
        covariance = sums[f"{role}.products"] / sums["tokens"] - mean.mT @ mean
        analysis, worth = _components(covariance, sums[f"{role}.fisher"] / sums["tokens"])
        found[f"{role}.basis"] = torch.linalg.inv(analysis).float()
        found[f"{role}.mean"] = (mean @ analysis)[:, 0].float()
        found[f"{role}.worth"] = (worth * _WEIGHTS[role]).float()
    return found


def _components(covariance: Tensor, fisher: Tensor) -> tuple[Tensor, Tensor]:
    """The principal components under the metric `fisher`: the matrix from tokens to coordinates, and their worth."""
    weights, axes = torch.linalg.eigh(fisher)
    mean_weight = weights.mean(1, keepdim=True).clamp_min(_TINY)
    # The square root of the damped metric. After it, an error costs the same in every direction.
    root = (axes * (weights / mean_weight + _DAMPING).sqrt().unsqueeze(1)) @ axes.mT
    variances, components = torch.linalg.eigh(root @ covariance @ root)
    variances, components = variances.flip(1).clamp_min(_TINY), components.flip(2)  # the largest first
    total = variances.sum(1, keepdim=True)
    importance = (total * mean_weight).clamp_min(_TINY) ** _TEMPERING  # of the whole head
    return root @ components, variances / total * importance
