"""Finds the directions in which each head's keys and values vary, and how much an error in each one costs.

For the roles `keys` and `values`, a layer's calibration has:

    <role>.basis    [heads, dim, dim]   a token is its coordinates times this. An error costs the same in each of them.
    <role>.mean     [heads, dim]        the mean coordinates
    <role>.worth    [heads, dim]        each coordinate's variance, in units that compare across heads and layers

and the scalars `window`, which is 0 without one, and `turns`, for whether its keys are turned back.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

import kvplugins

from ..kernels.turning import BLOCK, turning_of

# Neither the first tokens nor the latest are ever encoded, and they draw much of the attention.
_FIRST, _LATEST = 4, 64
# The Fisher matrix comes from few tokens, so each direction gets this share of the mean weight on top.
_DAMPING = 0.4
# A head that is idle on this text may be busy on another, so importance counts only to this power.
_TEMPERING = 0.6
# The Fisher matrix treats tokens one by one, but what values lose adds up over many. Keys also cost more to rebuild.
_WEIGHTS = {"keys": 1.0, "values": 2.0}
_TINY = 1e-30


def measure(sample: kvplugins.Sample) -> dict[str, Tensor]:
    assert sample.key_gradients is not None and sample.value_gradients is not None
    tokens = sample.keys.shape[1]
    keys, key_gradients = sample.keys, sample.key_gradients
    if turning := turning_of(sample.layer.rotation, keys.device):
        positions = torch.arange(tokens, device=keys.device)
        middles = positions // BLOCK * BLOCK + BLOCK // 2
        keys, key_gradients = (turning.turned(x.mT, -positions, -middles).mT for x in (keys, key_gradients))
    first, end = min(_FIRST, tokens // 4), tokens - min(_LATEST, tokens // 4)
    sums = {"tokens": torch.tensor(tokens - first)}
    for role, x, gradients in (("keys", keys, key_gradients), ("values", sample.values, sample.value_gradients)):
        x, gradients = x[:, first:].double(), gradients[:, first:end].double()
        sums |= {f"{role}.sum": x.sum(1), f"{role}.products": x.mT @ x, f"{role}.fisher": gradients.mT @ gradients}
    return sums


def conclude(sums: Mapping[str, Tensor], layer: kvplugins.Layer) -> dict[str, Tensor]:
    turns = layer.rotation is not None and bool(layer.rotation.frequencies)
    found = {"window": torch.tensor(layer.window or 0), "turns": torch.tensor(turns)}
    for role in ("keys", "values"):
        mean = (sums[f"{role}.sum"] / sums["tokens"]).unsqueeze(1)
        covariance = sums[f"{role}.products"] / sums["tokens"] - mean.mT @ mean
        analysis, worth = _components(covariance, sums[f"{role}.fisher"] / sums["tokens"])
        tensors = {
            "basis": torch.linalg.inv(analysis),
            "mean": (mean @ analysis)[:, 0],
            "worth": worth * _WEIGHTS[role],
        }
        found |= {f"{role}.{name}": x.float() for name, x in tensors.items()}
    return found


def _components(covariance: Tensor, fisher: Tensor) -> tuple[Tensor, Tensor]:
    """The principal components under the metric `fisher`: the matrix from tokens to coordinates, and their worth."""
    weights, axes = torch.linalg.eigh(fisher)
    weight = weights.mean(1, keepdim=True).clamp_min(_TINY)
    root = (axes * (weights / weight + _DAMPING).sqrt().unsqueeze(1)) @ axes.mT
    variances, components = torch.linalg.eigh(root @ covariance @ root)
    variances, components = variances.flip(1).clamp_min(_TINY), components.flip(2)
    total = variances.sum(1, keepdim=True)
    return root @ components, variances / total * (total * weight).clamp_min(_TINY) ** _TEMPERING
