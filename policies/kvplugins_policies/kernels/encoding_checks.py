"""Tries an encoder on a few random blocks that are laid out as a real call's, and raises if the reference disagrees.

Each function takes the encoder, and then the arguments of that call. None touches the global random state.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import analysis, fitting, reference
from .analysis import Analysed
from .transform import Coder
from .turning import BLOCK

_ALIGNMENT = 16  # bytes
_LEAST_AGREEMENT = 0.9  # sums in another order turn near ties, and one turned tie changes its neighbours' codes too
_LEAST_NUMBERS = 4096  # so that one tie is a small share of them


def quantize(encoder: Callable[..., dict[str, Tensor]], x: Tensor, bits: int, group_size: int) -> None:
    trial = _laid_out_as(x, blocks=max(_LEAST_NUMBERS // (4 * x.shape[3:].numel()), 2))
    found, expected = encoder(trial, bits, group_size), reference.quantize(trial.cpu(), bits, group_size)
    decoded = [
        reference.dequantize({name: part.cpu() for name, part in parts.items()}, bits, group_size, torch.float32)
        for parts in (found, expected)
    ]
    _assert_mostly_equal("numbers", *decoded)
    error, least = (float((numbers - trial.cpu()).norm()) for numbers in decoded)
    if not error <= 1.05 * least + 1e-4:
        raise AssertionError(f"Its error is {error:.3g}, and the reference's {least:.3g}.")


def analyse(
    encoder: Callable[..., Analysed], x: Tensor, positions: Tensor, coder: Coder, scattered: bool, overflow: Tensor
) -> None:
    """The first block has one run. The second starts with padding, and has a jump."""
    heads, dim = x.shape[1], x.shape[4]
    tokens = _random(1, heads, 2, BLOCK, dim).to(x.device, x.dtype)
    numbers = torch.arange(2 * BLOCK, device=x.device).view(2, BLOCK) + 100_000
    numbers[1, :3] = -1
    numbers[1, 50:] += 1000
    arguments = (tokens, numbers.expand(1, heads, -1, -1), coder, scattered, torch.zeros_like(overflow))
    found, expected = encoder(*arguments), analysis.analyse(*arguments)
    torch.testing.assert_close(found.runs, expected.runs)
    sizes = expected.coordinates.abs().amax(4, keepdim=True)  # the reference may multiply in TF32
    torch.testing.assert_close(found.coordinates / sizes, expected.coordinates / sizes, rtol=0, atol=1e-2)


def fit(encoder: Callable[..., tuple[Tensor, Tensor]], coordinates: Tensor, is_usable: Tensor, coder: Coder) -> None:
    """The first block has tokens that are not usable, and the second has no others."""
    heads, dim = coder.mean.shape
    trial = ((_random(1, heads, 2, dim, BLOCK) + 0.5) * _random(dim, 1).exp()).to(coordinates.device)
    usable = torch.arange(2 * BLOCK, device=trial.device).view(1, 1, 2, BLOCK)
    usable = (usable >= 5) & (usable < BLOCK)
    header, codes = encoder(trial, usable, coder)
    expected_header, expected_codes = fitting.fit(trial, usable, coder)
    _assert_mostly_equal("headers", header[:, :, 0], expected_header[:, :, 0])
    _assert_mostly_equal("headers of empty blocks", header[:, :, 1], expected_header[:, :, 1])
    # A head's codes all move if one bit goes to another coordinate.
    same_widths = ((header ^ expected_header)[:, :, 0, :dim] & 7 == 0).all(2)
    _assert_mostly_equal("codes", codes[:, :, 0][same_widths], expected_codes[:, :, 0][same_widths])


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)


def _laid_out_as(x: Tensor, blocks: int) -> Tensor:
    """Random `[2, 2, blocks, depth, lanes]` with the dtype of `x`, its axis of stride 1 if any, and its alignment."""
    depth, lanes = x.shape[3:]
    unit = _ALIGNMENT // x.element_size()
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride())]
    length = -(-max(depth, lanes) // unit) * unit
    if strides[4] == 1:
        inner, others = (length, 1), strides[:4]
    elif strides[3] == 1:
        inner, others = (1, length), [*strides[:3], strides[4]]
    else:
        inner, others = (lanes * unit, unit), strides
    is_aligned = x.data_ptr() % _ALIGNMENT == 0 and all(stride % unit == 0 for stride in others)
    size = -(-((depth - 1) * inner[0] + (lanes - 1) * inner[1] + 1) // unit) * unit
    memory = (_random(4 * blocks * size + 1) * 3 + 1).to(x.device, x.dtype)
    outer = (2 * blocks * size, blocks * size, size)
    return memory.as_strided((2, 2, blocks, depth, lanes), (*outer, *inner), 0 if is_aligned else 1)


def _assert_mostly_equal(name: str, found: Tensor, expected: Tensor) -> None:
    agreement = float((found == expected).float().mean())
    if not agreement >= _LEAST_AGREEMENT:
        raise AssertionError(f"Only {agreement:.0%} of its {name} are the reference's.")
