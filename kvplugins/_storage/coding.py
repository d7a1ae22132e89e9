"""Calls a codec, and holds it to its contract."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._policy import Codec, Retention, Site
from .choices import Choices
from .entries import head_of


def sealing(codec: Codec | None) -> Codec | None:
    """`codec`, if it ever seals a block."""
    return codec if codec and codec.residual is not None else None


def sealable_blocks(codec: Codec | None, exact_tokens: int) -> int:
    """How many blocks of so many exact tokens may be sealed."""
    if codec is None or codec.residual is None:
        return 0
    return max(exact_tokens - codec.residual, 0) // codec.block_tokens


def site_of(choices: Choices, role: Literal["keys", "values"], width: int, dtype: torch.dtype) -> Site:
    scattered = isinstance(choices.retention, Retention)
    return Site(role=role, layer=choices.layer, width=width, dtype=dtype, scattered=scattered)


def encode(codec: Codec, x: Tensor, site: Site, positions: Tensor | None = None) -> dict[str, Tensor]:
    """Encode `[batch, heads, blocks, block_tokens, dim]`. Without `positions`, each block starts at 0."""
    if site.width == 0:
        return {"empty": x}
    if codec.needs_positions:
        positions = torch.arange(x.shape[3], device=x.device) if positions is None else positions
        site = replace(site, positions=positions.expand(x.shape[:4]))
    parts = codec.encode(x, site)
    if not (isinstance(parts, dict) and parts and all(isinstance(part, Tensor) for part in parts.values())):
        raise KVPluginsError(f"{type(codec).__name__}.encode must return a dict of tensors.")
    batch, heads, blocks = x.shape[:3]
    for name, part in parts.items():
        head = head_of(name, part) if part.ndim >= 3 else None
        if head is not None and head >= heads > 1:
            raise KVPluginsError(f"{type(codec).__name__}.encode returned {name!r}, but the last head is {heads - 1}.")
        if part.shape[:3] != (batch, heads if head is None else 1, blocks):
            raise KVPluginsError(
                f"{type(codec).__name__}.encode returned {name!r} with the shape {tuple(part.shape)}. Every encoded "
                f"tensor must keep the first three axes of its input, [batch, heads, blocks] = {tuple(x.shape[:3])}."
            )
    return parts


def decode(codec: Codec, parts: dict[str, Tensor], site: Site, heads: int) -> Tensor:
    """The tokens of encoded blocks, `[batch, heads, tokens, dim]`."""
    batch, _, count = next(iter(parts.values())).shape[:3]
    shape = (batch, heads, count, codec.block_tokens, site.width)
    blocks = codec.decode(parts, site) if site.width else parts["empty"]
    if blocks.shape != shape:
        raise KVPluginsError(f"{type(codec).__name__}.decode returned the shape {tuple(blocks.shape)}, not {shape}.")
    return blocks.to(site.dtype).flatten(2, 3)


def filled_in(blocks: Tensor, usable: Tensor) -> Tensor:
    """Replace the unusable tokens of each block by its first usable one, or by zeros if it has none."""
    usable = usable.expand(blocks.shape[:4]).unsqueeze(-1)
    index = usable.to(torch.uint8).argmax(3, keepdim=True)
    stand_in = blocks.gather(3, index.expand(-1, -1, -1, -1, blocks.shape[4]))
    return torch.where(usable, blocks, stand_in.masked_fill(~usable.any(3, keepdim=True), 0))
