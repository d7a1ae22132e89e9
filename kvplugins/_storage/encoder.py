"""Turns runs of keys and values, `[batch, heads, tokens, dim]`, into sealed blocks.

A long run is encoded in *slabs* of some blocks each, which bounds a codec's temporary memory after a prefill.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._policy import Codec, Site
from . import coding
from .entries import KEYS, VALUES, Entries, count_of, named
from .scratch import needs_scratch

_SLAB_ELEMENTS_ON_CPU = 1 << 20
_SLAB_ELEMENTS = 1 << 23  # on an accelerator, each slab costs launches


class Sites(NamedTuple):
    """What a codec is told about a layer's keys and its values, and the number of their heads."""

    keys: Site
    values: Site
    heads: int


class Origins(NamedTuple):
    """What is known of tokens that are about to be encoded. Each is `[batch or 1, heads or 1, tokens]`."""

    usable: Tensor | None = None
    """False for those that must not shape the encoding. None if all are usable."""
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
    needs_slabs: bool | None = None
    """Whether the codec takes temporary memory, so that it must not get a long run at once. None until `measured`."""

    def in_blocks(self, x: Tensor) -> Tensor:
        size = self.codec.block_tokens
        return x.unflatten(2, (x.shape[2] // size, size))

    def encode(self, tokens: Entries, origins: Origins) -> Entries:
        blocks = {name: self.in_blocks(x.detach()) for name, x in tokens.items()}
        usable, positions = origins.mapped(self.in_blocks)
        if usable is not None:
            blocks = coding.filled_in(blocks, usable)
            if positions is not None:
                positions = positions.where(usable, -1)
        keys = coding.encode(self.codec, blocks[KEYS], self.sites.keys, positions)
        values = coding.encode(self.codec, blocks[VALUES], self.sites.values, positions)
        return named("keys", keys) | named("values", values)

    def slabs(self, tokens: Entries, origins: Origins, unusable: int = 0) -> Iterator[Entries]:
        """Encode a slab at a time.

        `unusable` says that so many first tokens of every row are. It takes fewer GPU launches than `origins.usable`.
        """
        step = self._slab_tokens(tokens)
        if self.measured(tokens).needs_slabs is False:
            step = max(step, count_of(tokens))
        for start in range(0, count_of(tokens), step):
            slab = {name: x[:, :, start : start + step] for name, x in tokens.items()}
            if start < unusable:
                size = self.codec.block_tokens
                slab = {name: coding.start_filled_in(x.detach(), unusable - start, size) for name, x in slab.items()}
            yield self.encode(slab, origins.narrowed(start, count_of(slab)))

    def measured(self, tokens: Entries) -> "Encoder":
        """If these are several slabs on an accelerator, encode one block to see whether the codec needs slabs."""
        if self.needs_slabs is not None or tokens[KEYS].is_cpu or torch.compiler.is_compiling():
            return self
        if count_of(tokens) <= self._slab_tokens(tokens):
            return self
        block = {name: x[:, :, -self.codec.block_tokens :] for name, x in tokens.items()}
        return self._replace(needs_slabs=needs_scratch(lambda block: self.encode(block, Origins()), block))

    def _slab_tokens(self, tokens: Entries) -> int:
        """How many tokens a slab has: whole blocks, and at least one."""
        size = self.codec.block_tokens
        slab_elements = _SLAB_ELEMENTS_ON_CPU if tokens[KEYS].is_cpu else _SLAB_ELEMENTS
        block_elements = max(tokens[KEYS][:, :, :size].numel(), tokens[VALUES][:, :, :size].numel(), 1)
        return max(slab_elements // block_elements, 1) * size
