"""Encodes blocks: fits each one's header, and has the trellis search find its codes. `transform` has the layout."""

import warnings

import torch
from torch import Tensor

import kvplugins

from .. import kernels
from ..kernels import transform
from ..kernels.transform import LOWEST_NOTCH, NOTCHES_PER_OCTAVE, RUNS, Coder
from ..kernels.turning import BLOCK
from . import allocation

# By width: the largest level of a Gaussian coordinate, in standard deviations; and how far it follows the block's
# largest number instead. Few levels serve the many typical tokens best, and many must reach the outliers.
_REACH = (1.0, 1.2, 1.9, 2.4, 2.8, 3.2, 3.4, 3.5)
_FOLLOWS_LARGEST = (0.0, 0.0, 0.2, 0.5, 0.8, 1.0, 1.0, 1.0)
_GAUSSIAN_LARGEST = 2.75  # of 128, in standard deviations
_MUST_NOT_CLIP = 4  # the width from which a scale is rounded up
_TINY = 2.0**-60


def encode(x: Tensor, site: kvplugins.Site, coder: Coder) -> dict[str, Tensor]:
    assert site.positions is not None
    with torch.autocast(x.device.type, enabled=False):
        parts, channels = {}, x.float().mT
        if coder.turning:
            parts["runs"] = _runs(site.positions, BLOCK if site.scattered else RUNS)
            positions, slow_positions = transform.positions_of(parts["runs"])
            channels = coder.turning.turned(channels, -positions, -slow_positions)
        parts["header"], codes = _quantized(coder.analysis.unsqueeze(1) @ channels, site.positions >= 0, coder)
    return parts | {f"codes@{head}": codes[:, head : head + 1, :, :n] for head, n in enumerate(coder.head_bytes)}


def _runs(positions: Tensor, count: int) -> Tensor:
    """`[..., count]`: the runs of consecutive positions in each block. A token at -1 joins the run before it."""
    places, is_known = torch.arange(BLOCK, device=positions.device), positions >= 0
    first_known = is_known.to(torch.uint8).argmax(-1, keepdim=True)
    offsets = (positions - places).gather(-1, places.where(is_known, first_known).cummax(-1).values)
    run_of = offsets.diff(dim=-1, prepend=offsets[..., :1]).ne(0).cumsum(-1)
    last = run_of[..., -1:]
    if count < BLOCK and bool((last >= count).any()):
        warnings.warn(
            f"The positions of {BLOCK} tokens in a row have more than {count - 1} gaps or jumps, so calibrated cannot "
            "undo the rotation of all their keys, and those lose more. kivi does not depend on positions.",
            stacklevel=1,
        )
    starts = torch.searchsorted(run_of, places[:count].minimum(last))
    return (offsets.gather(-1, starts) * BLOCK + starts).to(torch.int32)


def _quantized(coordinates: Tensor, is_usable: Tensor, coder: Coder) -> tuple[Tensor, Tensor]:
    """The header and the codes of `[batch, heads, blocks, dim, tokens]`, which is overwritten."""
    usable = is_usable.unsqueeze(3).float()
    count = usable.sum(4).clamp_min(1)
    means = coordinates.mul_(usable).sum(4) / count
    usual = coder.mean.unsqueeze(1)
    share = ((means * usual).sum(3, keepdim=True) / usual.square().sum(2, keepdim=True).clamp_min(_TINY)).bfloat16()
    expected = share.float() * usual

    largest = _largest(coordinates) + expected.abs()
    top = (2 * largest.amax(3, keepdim=True)).clamp_min(_TINY).bfloat16()
    own = (means - expected) / top  # from here on, all is in units of the top
    mean_notches = _notches(own.abs()).round()
    means = expected + transform.mean_of(mean_notches, own < 0) * top
    centred = coordinates.sub_(means.unsqueeze(4)).mul_(usable / top.unsqueeze(4)).nan_to_num_(0, 0, 0)

    energy = torch.linalg.vector_norm(centred, dim=4).square()
    bits = 8 * torch.tensor(coder.head_bytes, device=centred.device).view(-1, 1, 1)
    widths = allocation.widths(energy, bits)
    notches = _scale_notches((energy / count).sqrt(), _largest(centred), widths)
    scales = transform.magnitude_of(notches)
    codes, matches = kernels.search(centred, scales, widths, max(coder.head_bytes))

    # The nearest levels are shrunk towards the mean. Attention sums over many tokens, in which noise cancels and
    # shrinking does not, so the scale becomes the one that is right on average.
    notches = torch.where(matches > 0, _notches(energy / matches).round(), notches)
    return transform.header_of(widths, notches, mean_notches, own < 0, share, top), codes


def _largest(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(-1), -x.amin(-1))


def _notches(magnitudes: Tensor) -> Tensor:
    """Invert `magnitude_of`, without rounding."""
    return (-NOTCHES_PER_OCTAVE * magnitudes.log2()).nan_to_num(LOWEST_NOTCH).clamp(0, LOWEST_NOTCH)


def _scale_notches(deviations: Tensor, largest: Tensor, widths: Tensor) -> Tensor:
    reach, follows = (deviations.new_tensor(table)[widths] for table in (_REACH, _FOLLOWS_LARGEST))
    spread = deviations ** (1 - follows) * (largest / _GAUSSIAN_LARGEST) ** follows
    notches = _notches((reach * spread).minimum(largest))
    return torch.where(widths >= _MUST_NOT_CLIP, notches.floor(), notches.round())
