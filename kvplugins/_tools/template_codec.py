"""A codec for kvplugins: it says how old tokens are stored.

Put your idea in `encode` and `decode`, then update `tolerance`. The rules are in kvplugins' docs/contract.md.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import kvplugins


@dataclass(frozen=True)
class TemplateCodec(kvplugins.Codec):
    """Symmetric 8-bit storage with one scale per token."""

    # An attribute with an annotation is an option, as in "template(residual=64)".
    residual: int = 16  # how many of the latest tokens stay exact

    # These are no options, so they have no annotation.
    tolerance = 0.02  # a bound on the relative L2 error, on Gaussian data
    examples = ({}, {"residual": 0})  # the options that the conformance suite tries

    def encode(self, x: Tensor, site: kvplugins.Site) -> dict[str, Tensor]:
        """Encode keys or values, as `site.role` says. `x` is `[batch, heads, blocks, block_tokens, dim]`.

        Every tensor returned keeps the first three axes. Reduce over the last two only. A block may be all zeros.
        """
        # YOUR IDEA: replace these two lines.
        scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-12) / 127
        return {"codes": (x / scale).round().to(torch.int8), "scale": scale}

    def decode(self, parts: dict[str, Tensor], site: kvplugins.Site) -> Tensor:
        """Rebuild `x` from what `encode` returned. Its `dim` is `site.width`, and kvplugins restores its dtype."""
        # YOUR IDEA: replace this line.
        return parts["codes"] * parts["scale"]


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {"template": TemplateCodec}
