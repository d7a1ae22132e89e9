"""Fits the header of each block of `calibrated`, and finds its codes, in plain torch. `transform` has the layout.

The kernels are tested against this, and it serves where they cannot.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from . import transform, trellis
from .transform import LOWEST_NOTCH, MAX_WIDTH, NOTCHES_PER_OCTAVE, Coder

ERRORS = (1.0, 0.33, 0.093, 0.0255, 0.007, 0.0019, 0.0005, 0.00014)
"""The share of a coordinate's variance that is lost with 0 to 7 bits."""
# By width: the largest level of a Gaussian coordinate, in standard deviations; and how far it follows the block's
# largest number instead. Few levels serve the many typical tokens best, and many must reach the outliers.
REACH = (1.0, 1.2, 1.9, 2.4, 2.8, 3.2, 3.4, 3.5)
FOLLOWS_LARGEST = (0.0, 0.0, 0.2, 0.5, 0.8, 1.0, 1.0, 1.0)
GAUSSIAN_LARGEST = 2.75  # of 128, in standard deviations
MUST_NOT_CLIP = 4  # the width from which a scale is rounded up
TINY = 2.0**-60


class Tables(NamedTuple):
    """The constants above, by width."""

    gains: Tensor
    """The share of the variance that one more bit saves."""
    reach: Tensor
    follows_largest: Tensor


@cache
def tables_on(device: torch.device, dtype: torch.dtype) -> Tables:
    """Made once, since a copy to a device waits for it, and cannot be part of a CUDA graph."""
    with torch.inference_mode(False):
        errors = torch.tensor(ERRORS, dtype=dtype, device=device)
        return Tables(
            gains=errors[:-1] - errors[1:],
            reach=torch.tensor(REACH, dtype=dtype, device=device),
            follows_largest=torch.tensor(FOLLOWS_LARGEST, dtype=dtype, device=device),
        )


def fit(coordinates: Tensor, is_usable: Tensor, coder: Coder) -> tuple[Tensor, Tensor]:
    """The header and the codes of float32 `[batch, heads, blocks, dim, tokens]`.

    A token that only fills a place is not usable, and has no say. The codes of all heads are as long as the longest.
    """
    usable = is_usable.unsqueeze(3)
    count = usable.sum(4).clamp_min(1)
    coordinates = coordinates.where(usable, 0)

    # Most of a block's mean is some share of the calibration's.
    means = coordinates.sum(4) / count
    usual = coder.mean.unsqueeze(1)
    share = ((means * usual).sum(3, keepdim=True) / usual.square().sum(2, keepdim=True).clamp_min(TINY)).bfloat16()
    expected = share.float() * usual

    # From here on, all is in units of the top, which no coordinate's distance from its mean exceeds.
    largest = coordinates.abs().amax(4) + expected.abs()
    top = (2 * largest.amax(3, keepdim=True)).clamp_min(TINY).bfloat16()
    rest_of_mean = (means - expected) / top
    mean_notches, is_negative = _notches(rest_of_mean.abs()).round(), rest_of_mean < 0
    stored_means = expected + transform.mean_of(mean_notches, is_negative) * top
    centred = ((coordinates - stored_means.unsqueeze(4)) / top.unsqueeze(4)).where(usable, 0).nan_to_num(0, 0, 0)

    # Each coordinate gets its bits and its scale, and then each token its codes.
    energy = centred.square().sum(4)
    widths = _widths(energy, coder.head_bits.view(-1, 1, 1))
    notches = _scale_notches((energy / count).sqrt(), centred.abs().amax(4), widths)
    codes = trellis.search(centred, transform.magnitude_of(notches), widths, max(coder.head_bytes))

    # The nearest levels are shrunk towards the mean. Attention sums over many tokens, in which noise cancels and
    # shrinking does not, so the scale becomes the one that is right on average.
    matches = (trellis.levels(codes, widths) * centred).sum(4)
    notches = torch.where(matches > 0, _notches(energy / matches).round(), notches)
    return transform.header_of(widths, notches, mean_notches, is_negative, share, top), codes


def gains(variances: Tensor) -> Tensor:
    """`[..., dim * MAX_WIDTH]`: the error that each further bit of each coordinate removes."""
    return (variances.unsqueeze(-1) * tables_on(variances.device, variances.dtype).gains).flatten(-2)


def _widths(variances: Tensor, bits: Tensor) -> Tensor:
    """The bits of each coordinate, `[..., dim]`, each where it removes the most error. They add up to `bits`."""
    order = gains(variances).argsort(dim=-1, descending=True, stable=True)
    is_spent = (torch.arange(order.shape[-1], device=order.device) < bits).expand_as(order)
    return torch.zeros_like(variances, dtype=torch.int64).scatter_add_(-1, order // MAX_WIDTH, is_spent.long())


def _notches(magnitudes: Tensor) -> Tensor:
    """Invert `magnitude_of`, without rounding."""
    return (-NOTCHES_PER_OCTAVE * magnitudes.log2()).nan_to_num(LOWEST_NOTCH).clamp(0, LOWEST_NOTCH)


def _scale_notches(deviations: Tensor, largest: Tensor, widths: Tensor) -> Tensor:
    """A first scale for each coordinate, from its standard deviation and its largest number. See `REACH`."""
    tables = tables_on(deviations.device, deviations.dtype)
    reach, follows = tables.reach[widths], tables.follows_largest[widths]
    spread = deviations ** (1 - follows) * (largest / GAUSSIAN_LARGEST) ** follows
    notches = _notches((reach * spread).minimum(largest))
    return torch.where(widths >= MUST_NOT_CLIP, notches.floor(), notches.round())
