"""4-bit NormalFloat blocks (Dettmers et al., 2023, arXiv 2305.14314), through bitsandbytes' own functions.

It only encodes and decodes, which is all that a codec must do. The host decodes the blocks for each attention.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import kvplugins

_BLOCK = 64  # numbers that share a scale
_INSTALL = "pip install 'kvplugins[bnb]' (or pip install bitsandbytes)"


def _bitsandbytes() -> Any:
    """Imported only when nf4 is used, since the package is optional."""
    try:
        return import_module("bitsandbytes.functional")
    except ImportError as error:
        raise kvplugins.KVPluginsError(f"nf4 needs bitsandbytes, which cannot be imported. Run {_INSTALL}.") from error


@dataclass(frozen=True)
class NF4(kvplugins.Codec):
    """bitsandbytes' 4-bit blocks of 64 numbers: keys per channel, values per token. First and latest tokens exact."""

    residual: int = 128

    block_tokens = _BLOCK
    exact_first = 4
    tolerance = 0.13

    def __post_init__(self) -> None:
        if self.residual < 0:
            raise ValueError(f"residual must not be negative, but is {self.residual}.")
        _bitsandbytes()  # so that a missing package is reported before the model runs

    def encode(self, x: Tensor, site: kvplugins.Site) -> dict[str, Tensor]:
        batch, heads, blocks, _, _ = x.shape
        if site.role == "keys":
            x = x.mT  # so that 64 consecutive numbers are one channel of the block's tokens
        numbers = x.float().contiguous().view(-1, _BLOCK)
        codes, state = _bitsandbytes().quantize_4bit(numbers, blocksize=_BLOCK, quant_type="nf4")
        # The host cuts and moves these by their first three axes.
        return {"codes": codes.view(batch, heads, blocks, -1), "absmax": state.absmax.view(batch, heads, blocks, -1)}

    def decode(self, parts: dict[str, Tensor], site: kvplugins.Site) -> Tensor:
        bitsandbytes = _bitsandbytes()
        absmax = parts["absmax"].contiguous()
        batch, heads, blocks, _ = absmax.shape
        state = bitsandbytes.QuantState(
            absmax=absmax.view(-1),
            shape=torch.Size((absmax.numel(), _BLOCK)),
            blocksize=_BLOCK,
            quant_type="nf4",
            dtype=torch.float32,
        )
        numbers = bitsandbytes.dequantize_4bit(parts["codes"].contiguous().view(-1, 1), state)
        if site.role == "keys":
            return numbers.view(batch, heads, blocks, site.width, _BLOCK).mT
        return numbers.view(batch, heads, blocks, _BLOCK, site.width)
