"""Calls a codec, and holds it to its contract."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._policy import Codec, Retention, Site
from .choices import Choices
from .entries import Entries, head_of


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


def filled_in(blocks: Entries, usable: Tensor) -> Entries:
    """Replace the unusable tokens of each block by its first usable one, or by zeros if it has none."""
    usable = usable.unsqueeze(-1)
    is_unusable, index = (~usable).min(3, keepdim=True)  # of equal numbers, `min` finds the first
    filled = {}
    for name, x in blocks.items():
        stand_in = x.gather(3, index.expand(*x.shape[:3], 1, x.shape[4])).masked_fill_(is_unusable, 0)
        filled[name] = torch.where(usable, x, stand_in)
    return filled


def start_filled_in(x: Tensor, unusable: int, block_tokens: int) -> Tensor:
    """As `filled_in`, for `[batch, heads, tokens, dim]` of which only so many first tokens are unusable."""
    unusable = min(unusable, x.shape[2])
    whole = unusable // block_tokens * block_tokens
    zeros = x.new_zeros((*x.shape[:2], whole, x.shape[3]))
    if whole == unusable:
        return torch.cat([zeros, x[:, :, unusable:]], 2)
    stand_ins = x[:, :, unusable : unusable + 1].expand(-1, -1, unusable - whole, -1)
    return torch.cat([zeros, stand_ins, x[:, :, unusable:]], 2)
