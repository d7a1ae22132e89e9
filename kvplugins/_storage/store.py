"""The tokens of one layer: sealed blocks, then exact tokens. It knows nothing of their positions."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._policy import Site
from . import coding
from .buffer import Buffer, Home
from .chain import Chain
from .choices import Choices
from .entries import KEYS, VALUES, Entries, concatenated, count_of, its_heads, named, take, tracks_gradients
from .piece import without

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


class Store:
    """`codec` is one that seals, or None. With one, only the blocks are placed, since the exact tokens are few."""

    def __init__(self, keys: Tensor, values: Tensor, choices: Choices) -> None:
        layer, codec, placement = choices.layer, coding.sealing(choices.codec), choices.placement
        self.codec, self.heads = codec, keys.shape[1]
        self.block_tokens = codec.block_tokens if codec else 1
        self.sites = Sites(
            coding.site_of(choices, "keys", keys.shape[3], keys.dtype),
            coding.site_of(choices, "values", values.shape[3], values.dtype),
            self.heads,
        )
        tokens = {KEYS: keys, VALUES: values}
        self.exact = Chain(
            tokens, Home(device=keys.device, placement=None if codec else placement, layer_index=layer.index)
        )
        block = tokens
        if codec:  # one block of ones shows the shapes that the codec makes
            ones = {name: x.new_ones((*x.shape[:2], self.block_tokens, x.shape[3])) for name, x in tokens.items()}
            block = self._encode(ones, Origins())
        home = Home(
            device=keys.device, placement=placement, layer_index=layer.index, tokens_per_entry=self.block_tokens
        )
        self.sealed = Chain(block, home)

    @property
    def blocks(self) -> int:
        return self.sealed.length

    @property
    def length(self) -> int:
        """Tokens stored. A window may have passed some at the start of the first block."""
        return self.sealed.length * self.block_tokens + self.exact.length

    @property
    def is_shared(self) -> bool:
        return any(buffer.is_shared for buffer in self.buffers())

    def buffers(self) -> Iterator[Buffer]:
        return (piece.buffer for chain in (self.sealed, self.exact) for piece in chain.pieces)

    def fork(self) -> "Store":
        twin = copy.copy(self)
        twin.sealed, twin.exact = self.sealed.fork(), self.exact.fork()
        return twin

    def select(self, rows: Sequence[int]) -> None:
        self.sealed.select(rows)
        self.exact.select(rows)

    def seal(self, count: int, origins: Origins) -> None:
        """Encode the oldest `count` blocks of exact tokens, with which `origins` start."""
        if self.exact.in_graph:
            self._warn_about_gradients()
        size = self.block_tokens
        oldest = without(self.exact.on_device(), back=self.exact.length - count * size)
        tokens = concatenated([piece.entries for piece in oldest])
        self.sealed.reserve(count)
        step = max(_SLAB_ELEMENTS // max(*(x[:, :, :size].numel() for x in tokens.values()), 1), 1) * size
        for start in range(0, count * size, step):
            slab = {name: x[:, :, start : start + step] for name, x in tokens.items()}
            self.sealed.append(self._encode(slab, origins.narrowed(start, count_of(slab))))
        self.exact.drop(front=count * size)

    def drop_oldest(self, tokens: int) -> None:
        """Drop up to so many. A block goes only when all its tokens do."""
        blocks = min(tokens // self.block_tokens, self.blocks)
        if blocks:
            self.sealed.drop(front=blocks)
        if not self.blocks and (rest := tokens - blocks * self.block_tokens):
            self.exact.drop(front=rest)

    def cut(self, blocks: int, survivors: Entries) -> None:
        """Keep so many whole blocks, followed by `survivors` as the only exact tokens."""
        self.sealed.drop(back=self.blocks - blocks)
        self.exact.replace(survivors)

    def keep_blocks(self, index: Tensor) -> None:
        """Keep the blocks `[batch, heads, blocks]`, and all exact tokens."""
        self.sealed.replace({name: take(x, its_heads(index, name, x)) for name, x in self.sealed.read().items()})

    def keep_tokens(self, index: Tensor) -> None:
        """Keep the exact tokens `[batch, heads, tokens]`."""
        self.exact.replace({name: take(x, index) for name, x in self.exact.read().items()})

    def overwrite(self, before: Entries, after: Entries, origins: Origins) -> None:
        """Hold `after` in place of all the stored tokens, which decode to `before`. Equal blocks keep their codes."""
        if sealed := self.blocks * self.block_tokens:
            if tracks_gradients(after):
                self._warn_about_gradients()
            fresh = self._encode({name: x[:, :, :sealed] for name, x in after.items()}, origins.narrowed(0, sealed))
            kept = {}
            for name, old in self.sealed.read().items():
                tokens = KEYS if name.startswith("keys.") else VALUES
                differs = after[tokens][:, :, :sealed] != before[tokens][:, :, :sealed]
                is_changed = its_heads(self._in_blocks(differs).any(4).any(3), name, old)
                kept[name] = fresh[name].where(is_changed.view(*is_changed.shape, *[1] * (old.ndim - 3)), old)
            self.sealed.replace(kept)
        self.exact.replace({name: x[:, :, sealed:] for name, x in after.items()})

    def _warn_about_gradients(self) -> None:
        if torch.is_grad_enabled():
            warnings.warn(
                f"{type(self.codec).__name__} has sealed tokens that require gradients, and no gradient passes through "
                "a sealed block. Use an exact policy such as 'auto' to train, or run under torch.no_grad().",
                stacklevel=1,
            )

    def _in_blocks(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (x.shape[2] // self.block_tokens, self.block_tokens))

    def _encode(self, tokens: Entries, origins: Origins) -> Entries:
        """Tokens that fill whole blocks."""
        assert self.codec is not None
        blocks = {name: self._in_blocks(x.detach()) for name, x in tokens.items()}
        usable, positions = origins.mapped(self._in_blocks)
        if usable is not None:
            blocks = {name: coding.filled_in(x, usable) for name, x in blocks.items()}
            positions = None if positions is None else positions.where(usable, -1)
        keys = coding.encode(self.codec, blocks[KEYS], self.sites.keys, positions)
        values = coding.encode(self.codec, blocks[VALUES], self.sites.values, positions)
        return named("keys", keys) | named("values", values)
