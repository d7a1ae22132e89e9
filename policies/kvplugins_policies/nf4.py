"""4-bit NormalFloat blocks (Dettmers et al., 2023, arXiv 2305.14314), through bitsandbytes' own functions."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import kvplugins

_BLOCK = 64  # numbers that share a scale
_INSTALL = "pip install 'kvplugins[bnb]' (or pip install bitsandbytes)"


def _functional() -> Any:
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
        _functional()

    def encode(self, x: Tensor, site: kvplugins.Site) -> dict[str, Tensor]:
        numbers = (x.mT if site.role == "keys" else x).float().contiguous()
        codes, state = _functional().quantize_4bit(numbers.view(-1, _BLOCK), blocksize=_BLOCK, quant_type="nf4")
        return {"codes": codes.view(*x.shape[:3], -1), "absmax": state.absmax.view(*x.shape[:3], -1)}

    def decode(self, parts: dict[str, Tensor], site: kvplugins.Site) -> Tensor:
        functional, absmax = _functional(), parts["absmax"].contiguous()
        state = functional.QuantState(
            absmax=absmax.view(-1),
            shape=torch.Size((absmax.numel(), _BLOCK)),
            blocksize=_BLOCK,
            quant_type="nf4",
            dtype=torch.float32,
        )
        numbers = functional.dequantize_4bit(parts["codes"].contiguous().view(-1, 1), state)
        if site.role == "keys":
            return numbers.view(*absmax.shape[:3], site.width, _BLOCK).mT
        return numbers.view(*absmax.shape[:3], _BLOCK, site.width)
