"""KIVI (Liu et al., 2024, arXiv 2402.02750), with scales and offsets refitted by least squares."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

import kvplugins

from . import kernels

MAX_GROUP_SIZE = 1024
MAX_EXACT_FIRST = 4096
_TOLERANCES = {2: 0.45, 4: 0.11, 8: 0.01}


def check_exact_tokens(residual: int, exact_first: int) -> None:
    """The options that `calibrated` has too."""
    if residual < 0:
        raise ValueError(f"residual must not be negative, but is {residual}.")
    if not 0 <= exact_first <= MAX_EXACT_FIRST:
        raise ValueError(f"exact_first must be from 0 to {MAX_EXACT_FIRST}, not {exact_first}.")


@dataclass(frozen=True)
class Kivi(kvplugins.Codec):
    """Keys quantized per channel and values per token, bit-packed. The first and the latest tokens stay exact."""

    bits: Literal[2, 4, 8] = 4
    key_bits: Literal[2, 4, 8] | None = None
    value_bits: Literal[2, 4, 8] | None = None
    group_size: int = 32
    residual: int = 128
    exact_first: int = 4

    examples = ({}, {"key_bits": 8, "value_bits": 2, "group_size": 3, "residual": 0})

    def __post_init__(self) -> None:
        if not 1 <= self.group_size <= MAX_GROUP_SIZE:
            raise ValueError(f"group_size must be from 1 to {MAX_GROUP_SIZE}, not {self.group_size}.")
        check_exact_tokens(self.residual, self.exact_first)

    @property
    def block_tokens(self) -> int:
        return self.group_size

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[min(self._bits("keys"), self._bits("values"))]

    @property
    def _packing(self) -> kernels.Packing:
        return kernels.Packing(self._bits("keys"), self._bits("values"), self.group_size)

    def _bits(self, role: str) -> int:
        return (self.key_bits if role == "keys" else self.value_bits) or self.bits

    def encode(self, x: Tensor, site: kvplugins.Site) -> dict[str, Tensor]:
        # Groups run along the last axis: tokens for keys, channels for values.
        return kernels.quantize(x.mT if site.role == "keys" else x, self._bits(site.role), self.group_size)

    def decode(self, parts: dict[str, Tensor], site: kvplugins.Site) -> Tensor:
        x = kernels.dequantize(parts, self._bits(site.role), self.group_size, site.dtype)
        return x.mT if site.role == "keys" else x

    def attend(self, attention: kvplugins.Attention) -> Tensor | None:
        return kernels.attend(attention, self._packing)

    def understands(self, layer: kvplugins.Layer) -> Collection[str]:
        return kernels.understands(layer, has_blocks=True)

    def remark(self, layer: kvplugins.Layer) -> str | None:
        return kernels.obstacle(layer, self._packing)

    @classmethod
    def status(cls) -> str:
        return kernels.status()
