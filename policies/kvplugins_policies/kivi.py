"""KIVI (Liu et al., 2024, arXiv 2402.02750), with scales and offsets refitted by least squares.

A block has `group_size` tokens. Its numbers are rounded to a few bits, in groups that share a scale and an offset.
Some channels of the keys are far larger than the rest, so a group of keys is one channel of the block's tokens. A group
of values is `group_size` channels of one token. `kernels/layout.py` has the stored tensors.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

import kvplugins

from . import kernels

MAX_GROUP_SIZE = 1024
MAX_EXACT_FIRST = 4096
_TOLERANCE_BY_BITS = {2: 0.45, 4: 0.11, 8: 0.01}


def check_exact_tokens(residual: int, exact_first: int) -> None:
    """Check the options that say which tokens stay exact. `calibrated` has them too."""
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
        fewest_bits = min(self._bits("keys"), self._bits("values"))
        return _TOLERANCE_BY_BITS[fewest_bits]

    @property
    def _packing(self) -> kernels.Packing:
        return kernels.Packing(self._bits("keys"), self._bits("values"), self.group_size)

    def _bits(self, role: str) -> int:
        own_bits = self.key_bits if role == "keys" else self.value_bits
        return self.bits if own_bits is None else own_bits

    def encode(self, x: Tensor, site: kvplugins.Site) -> dict[str, Tensor]:
        # x is [batch, heads, blocks, tokens, channels], and `quantize` makes its groups along the last axis.
        if site.role == "keys":
            x = x.mT
        return kernels.quantize(x, self._bits(site.role), self.group_size)

    def decode(self, parts: dict[str, Tensor], site: kvplugins.Site) -> Tensor:
        x = kernels.dequantize(parts, self._bits(site.role), self.group_size, site.dtype)
        return x.mT if site.role == "keys" else x

    # The rest is optional. It attends to the blocks without decoding them; otherwise the host decodes at each step.

    def attend(self, attention: kvplugins.Attention) -> Tensor | None:
        return kernels.attend(attention, self._packing)

    def understands(self, layer: kvplugins.Layer) -> Collection[str]:
        return kernels.understands(layer, has_blocks=True)

    def remark(self, layer: kvplugins.Layer) -> str | None:
        return kernels.obstacle(layer)

    @classmethod
    def status(cls) -> str:
        return kernels.status()
