"""A transform codec that is fitted to the model, and attended packed. docs/concepts.md explains it.

KVTC (arXiv 2511.01815) stores caches by a related transform, and unpacks them to attend. The codes are those of
trellis-coded quantization (Marcellin and Fischer, 1990).

    statistics   once for a model: a basis for each head, in which a token is a list of *coordinates*
    allocation   once for a value of `bits`: how many bytes each head gets for a token
    tables       both together, on a device
    encoding     for each sealed block: its coordinates, and their codes

`kernels/transform.py` has the stored tensors, and decodes them.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import Tensor

import kvplugins

from .. import kernels
from ..kernels import transform, turning
from ..kivi import check_exact_tokens
from . import encoding, statistics, tables


@dataclass(frozen=True)
class Calibrated(kvplugins.Codec, kvplugins.Calibratable):
    """Keys and values at a mean of `bits` a number, spent where they matter. Needs `kvplugins calibrate` once."""

    bits: float = 2
    residual: int = 64
    exact_first: int = 4

    block_tokens = turning.BLOCK
    needs_positions = True
    calibration_needs = ("gradients",)
    examples = ({}, {"bits": 4.5, "residual": 0, "exact_first": 0})

    def __post_init__(self) -> None:
        if not 1 <= self.bits <= 6:
            raise ValueError(f"bits must be from 1 to 6, not {self.bits}.")
        check_exact_tokens(self.residual, self.exact_first)

    @property
    def tolerance(self) -> float:
        """On noise, with heads of 16 or more. A real model's errors are put where it does not look, and are larger."""
        return min(2.6 * 0.55**self.bits, 1.0)

    @classmethod
    def measure(cls, sample: kvplugins.Sample) -> dict[str, Tensor]:
        return statistics.measure(sample)

    @classmethod
    def conclude(cls, sums: Mapping[str, Tensor], layer: kvplugins.Layer) -> dict[str, Tensor]:
        return statistics.conclude(sums, layer)

    def encode(self, x: Tensor, site: kvplugins.Site) -> dict[str, Tensor]:
        return encoding.encode(x, site, self._coder(site, x))

    def decode(self, parts: dict[str, Tensor], site: kvplugins.Site) -> Tensor:
        return transform.decode(parts, self._coder(site, parts["header"]), site.dtype)

    def attend(self, attention: kvplugins.Attention) -> Tensor | None:
        packing = tables.transform_of(self.calibration, self.bits, attention.keys.site.layer, attention.query.device)
        return kernels.attend(attention, packing)

    def understands(self, layer: kvplugins.Layer) -> Collection[str]:
        # Not "starts": each head has its own tensor of codes, so heads cannot lie end to end.
        return ("segments", "softcap", "sink_logits")

    def remark(self, layer: kvplugins.Layer) -> str | None:
        remarks = []
        if layer.rotation is None:
            remarks.append("cannot undo this layer's rotation, so its keys lose more")
        if obstacle := kernels.obstacle(layer):
            remarks.append(obstacle)
        return "; ".join(remarks) if remarks else None

    @classmethod
    def status(cls) -> str:
        return kernels.status()

    def _coder(self, site: kvplugins.Site, x: Tensor) -> transform.Coder:
        """The tables for the site's keys or values, after checking that `x`, `[batch, heads, ...]`, fits them."""
        both = tables.transform_of(self.calibration, self.bits, site.layer, x.device)
        coder = both.keys if site.role == "keys" else both.values
        heads, dim, _ = coder.basis.shape
        if (x.shape[1], site.width) != (heads, dim):
            raise kvplugins.KVPluginsError(
                f"Layer {site.layer.index} was calibrated on {site.role} of {heads} heads of {dim}, but got "
                f"{x.shape[1]} of {site.width}. Use the cache with the model that it was made for."
            )
        return coder
