"""Tries an encoder on a few random blocks that are laid out as a real call's, and raises if the reference disagrees.

Each function takes the encoder, and then the arguments of that call. None touches the global random state.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import analysis, fitting, reference
from .analysis import Analysed
from .transform import MAX_WIDTH, Coder
from .turning import BLOCK

_ALIGNMENT = 16  # bytes
_LEAST_AGREEMENT = 0.9  # sums in another order turn near ties, and one turned tie changes its neighbours' codes too
_LEAST_NUMBERS = 4096  # so that one tie is a small share of them


def quantize(encoder: Callable[..., dict[str, Tensor]], x: Tensor, bits: int, group_size: int) -> None:
    trial = _laid_out_as(x, blocks=max(_LEAST_NUMBERS // (4 * x.shape[3:].numel()), 2))
    found, expected = encoder(trial, bits, group_size), reference.quantize(trial.cpu(), bits, group_size)

    def decoded(parts: dict[str, Tensor]) -> Tensor:
        on_host = {name: part.cpu() for name, part in parts.items()}
        return reference.dequantize(on_host, bits, group_size, torch.float32)

    found_numbers, expected_numbers = decoded(found), decoded(expected)
    _assert_mostly_equal("numbers", found_numbers, expected_numbers)
    error = float((found_numbers - trial.cpu()).norm())
    expected_error = float((expected_numbers - trial.cpu()).norm())
    if not error <= 1.05 * expected_error + 1e-4:  # a NaN fails too
        raise AssertionError(f"Its error is {error:.3g}, and the reference's {expected_error:.3g}.")


def analyse(
    encoder: Callable[..., Analysed], x: Tensor, positions: Tensor, coder: Coder, scattered: bool, overflow: Tensor
) -> None:
    """It tries two blocks: one of consecutive positions, and one that starts with padding and has a jump."""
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
    """It tries two blocks: one in which a few tokens are not usable, and one in which none is usable."""
    heads, dim = coder.mean.shape
    trial = ((_random(1, heads, 2, dim, BLOCK) + 0.5) * _random(dim, 1).exp()).to(coordinates.device)
    places = torch.arange(2 * BLOCK, device=trial.device).view(1, 1, 2, BLOCK)
    usable = (places >= 5) & (places < BLOCK)
    header, codes = encoder(trial, usable, coder)
    expected_header, expected_codes = fitting.fit(trial, usable, coder)
    _assert_mostly_equal("headers", header[:, :, 0], expected_header[:, :, 0])
    _assert_mostly_equal("headers of empty blocks", header[:, :, 1], expected_header[:, :, 1])
    # A head's codes all move if one bit goes to another coordinate.
    width_differences = (header ^ expected_header)[:, :, 0, :dim] & MAX_WIDTH
    same_widths = (width_differences == 0).all(2)
    _assert_mostly_equal("codes", codes[:, :, 0][same_widths], expected_codes[:, :, 0][same_widths])


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)


def _laid_out_as(x: Tensor, blocks: int) -> Tensor:
    """Random `[2, 2, blocks, depth, lanes]` with the dtype of `x`, its axis of stride 1 if any, and its alignment."""
    depth, lanes = x.shape[3:]
    unit = _ALIGNMENT // x.element_size()
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride())]
    aligned_stride = _rounded_up(max(depth, lanes), unit)
    if strides[4] == 1:
        depth_stride, lane_stride = aligned_stride, 1
        other_strides = strides[:4]
    elif strides[3] == 1:
        depth_stride, lane_stride = 1, aligned_stride
        other_strides = [*strides[:3], strides[4]]
    else:
        depth_stride, lane_stride = lanes * unit, unit
        other_strides = strides
    is_aligned = x.data_ptr() % _ALIGNMENT == 0 and all(stride % unit == 0 for stride in other_strides)

    block_size = _rounded_up((depth - 1) * depth_stride + (lanes - 1) * lane_stride + 1, unit)
    memory = (_random(4 * blocks * block_size + 1) * 3 + 1).to(x.device, x.dtype)
    return memory.as_strided(
        size=(2, 2, blocks, depth, lanes),
        stride=(2 * blocks * block_size, blocks * block_size, block_size, depth_stride, lane_stride),
        storage_offset=0 if is_aligned else 1,
    )


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _assert_mostly_equal(name: str, found: Tensor, expected: Tensor) -> None:
    agreement = float((found == expected).float().mean())
    if not agreement >= _LEAST_AGREEMENT:
        raise AssertionError(f"Only {agreement:.0%} of its {name} are the reference's.")
