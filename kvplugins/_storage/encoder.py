"""Turns runs of keys and values into sealed blocks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from .._policy import Codec, Site
from . import coding
from .entries import KEYS, VALUES, Entries, count_of, named

_SLAB_ELEMENTS = 1 << 20  # encoded at once; bounds a codec's temporary memory after a long prefill


class Sites(NamedTuple):
    keys: Site
    values: Site
    heads: int


class Origins(NamedTuple):
    """What is known of tokens that are about to be encoded. Each is `[batch or 1, heads or 1, tokens]`."""

    usable: Tensor | None = None
    """False for those that must not shape the encoding. None if there are none."""
    positions: Tensor | None = None
    """Those that the model gave them, if the codec needs any."""

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Origins":
        return Origins(*(None if x is None else change(x) for x in self))

    def narrowed(self, start: int, length: int) -> "Origins":
        return self.mapped(lambda x: x[:, :, start : start + length])


class Encoder(NamedTuple):
    """Its methods take tokens that fill whole blocks."""

    codec: Codec
    sites: Sites

    def in_blocks(self, x: Tensor) -> Tensor:
        size = self.codec.block_tokens
        return x.unflatten(2, (x.shape[2] // size, size))

    def encode(self, tokens: Entries, origins: Origins) -> Entries:
        blocks = {name: self.in_blocks(x.detach()) for name, x in tokens.items()}
        usable, positions = origins.mapped(self.in_blocks)
        if usable is not None:
            blocks = {name: coding.filled_in(x, usable) for name, x in blocks.items()}
            positions = None if positions is None else positions.where(usable, -1)
        keys = coding.encode(self.codec, blocks[KEYS], self.sites.keys, positions)
        values = coding.encode(self.codec, blocks[VALUES], self.sites.values, positions)
        return named("keys", keys) | named("values", values)

    def slabs(self, tokens: Entries, origins: Origins) -> Iterator[Entries]:
        """Encode some blocks at a time."""
        size = self.codec.block_tokens
        step = max(_SLAB_ELEMENTS // max(*(x[:, :, :size].numel() for x in tokens.values()), 1), 1) * size
        for start in range(0, count_of(tokens), step):
            slab = {name: x[:, :, start : start + step] for name, x in tokens.items()}
            yield self.encode(slab, origins.narrowed(start, count_of(slab)))
