"""Decides whether the Triton encoders may run on a device."""

from torch import Tensor

from .transform import Coder


def quantize(x: Tensor, bits: int, group_size: int) -> dict[str, Tensor] | None:
    return None


def fit(coordinates: Tensor, is_usable: Tensor, coder: Coder) -> tuple[Tensor, Tensor] | None:
    return None
