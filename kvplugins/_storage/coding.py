"""Calls a codec and holds it to its contract, and prepares the blocks that it gets.

A token is *unusable* if it must not shape the encoding of its block: padding, a hole, or a first token, which is kept
aside exact.
"""

from dataclasses import replace

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._policy import Codec, Retention, Site
from .choices import Choices
from .entries import KEYS, VALUES, Entries, Role, head_of, its_heads, with_axes_of


def sealing(codec: Codec | None) -> Codec | None:
    """`codec` if it ever seals a block. None if there is none, or if it only attends."""
    return codec if codec and codec.residual is not None else None


def sealable_blocks(codec: Codec | None, exact_tokens: int) -> int:
    """How many blocks of so many exact tokens may be sealed."""
    if codec is None or codec.residual is None:
        return 0
    return max(exact_tokens - codec.residual, 0) // codec.block_tokens


def site_of(choices: Choices, role: Role, width: int, dtype: torch.dtype) -> Site:
    scattered = isinstance(choices.retention, Retention)
    return Site(role=role, layer=choices.layer, width=width, dtype=dtype, scattered=scattered)


def encode(codec: Codec, x: Tensor, site: Site, positions: Tensor | None = None) -> dict[str, Tensor]:
    """Encode `[batch, heads, blocks, block_tokens, dim]`. Without `positions`, each block starts at 0."""
    if site.width == 0:
        return {"empty": x}
    if codec.needs_positions:
        if positions is None:
            positions = torch.arange(x.shape[3], device=x.device)
        site = replace(site, positions=positions.expand(x.shape[:4]))
    parts = codec.encode(x, site)
    _check_encoded(codec, parts, x)
    return parts


def _check_encoded(codec: Codec, parts: object, x: Tensor) -> None:
    if not (isinstance(parts, dict) and parts and all(isinstance(part, Tensor) for part in parts.values())):
        raise KVPluginsError(f"{type(codec).__name__}.encode must return a dict of tensors.")
    batch, heads, blocks = x.shape[:3]
    for name, part in parts.items():
        head = head_of(name, part) if part.ndim >= 3 else None
        if head is not None and heads > 1 and head >= heads:
            raise KVPluginsError(f"{type(codec).__name__}.encode returned {name!r}, but the last head is {heads - 1}.")
        expected_heads = heads if head is None else 1
        if part.shape[:3] != (batch, expected_heads, blocks):
            raise KVPluginsError(
                f"{type(codec).__name__}.encode returned {name!r} with the shape {tuple(part.shape)}. Every encoded "
                f"tensor must keep the first three axes of its input, [batch, heads, blocks] = {tuple(x.shape[:3])}."
            )


def decode(codec: Codec, parts: dict[str, Tensor], site: Site, heads: int) -> Tensor:
    """The tokens of encoded blocks, `[batch, heads, tokens, dim]`."""
    batch, _, count = next(iter(parts.values())).shape[:3]
    shape = (batch, heads, count, codec.block_tokens, site.width)
    blocks = codec.decode(parts, site) if site.width else parts["empty"]
    if blocks.shape != shape:
        raise KVPluginsError(f"{type(codec).__name__}.decode returned the shape {tuple(blocks.shape)}, not {shape}.")
    return blocks.to(site.dtype).flatten(2, 3)


def fresh_where_changed(old: Entries, fresh: Entries, before: Entries, after: Entries, block_tokens: int) -> Entries:
    """The blocks to hold after an edit. One whose tokens are equal keeps its codes: a second encoding would lose more.

    The blocks `old` decode to the tokens `before`, and `fresh` is the encoding of the tokens `after`.
    """
    changed = {name: (after[name] != before[name]).unflatten(2, (-1, block_tokens)).any(4).any(3) for name in after}
    blocks = {}
    for name, x in old.items():
        source = KEYS if name.startswith("keys.") else VALUES
        is_changed = its_heads(changed[source], name, x)
        blocks[name] = fresh[name].where(with_axes_of(is_changed, x), x)
    return blocks


def filled_in(blocks: Entries, usable: Tensor) -> Entries:
    """Replace the unusable tokens of each block by its first usable one, or by zeros if it has none.

    `blocks` are `[batch, heads, blocks, block_tokens, dim]`, and `usable` has the first four of those axes.
    """
    usable = usable.unsqueeze(-1)
    has_none, first_usable = (~usable).min(3, keepdim=True)  # of equal numbers, `min` finds the first
    filled = {}
    for name, x in blocks.items():
        stand_in = x.gather(3, first_usable.expand(*x.shape[:3], 1, x.shape[4])).masked_fill_(has_none, 0)
        filled[name] = torch.where(usable, x, stand_in)
    return filled


def start_filled_in(x: Tensor, unusable: int, block_tokens: int) -> Tensor:
    """As `filled_in`, for `[batch, heads, tokens, dim]` of which only so many first tokens are unusable."""
    unusable = min(unusable, x.shape[2])
    in_whole_blocks = unusable // block_tokens * block_tokens
    zeros = x.new_zeros((*x.shape[:2], in_whole_blocks, x.shape[3]))
    if in_whole_blocks == unusable:
        return torch.cat([zeros, x[:, :, unusable:]], 2)
    stand_ins = x[:, :, unusable : unusable + 1].expand(-1, -1, unusable - in_whole_blocks, -1)
    return torch.cat([zeros, stand_ins, x[:, :, unusable:]], 2)
