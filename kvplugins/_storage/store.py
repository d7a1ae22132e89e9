"""The tokens of one layer: sealed blocks, then exact tokens. It knows nothing of their positions."""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from . import coding
from .buffer import Buffer, Home
from .chain import Chain
from .choices import Choices
from .encoder import Encoder, Origins, Sites
from .entries import KEYS, VALUES, Entries, concatenated, its_heads, take, tracks_gradients
from .piece import without


class Store:
    """It starts empty, for tokens of the shapes, dtypes and device of `like`."""

    def __init__(self, like: Entries, choices: Choices) -> None:
        keys, values = like[KEYS], like[VALUES]
        self.codec = coding.sealing(choices.codec)
        """None if nothing is ever sealed."""
        self.heads = keys.shape[1]
        self.block_tokens = self.codec.block_tokens if self.codec else 1
        self.sites = Sites(
            keys=coding.site_of(choices, "keys", keys.shape[3], keys.dtype),
            values=coding.site_of(choices, "values", values.shape[3], values.dtype),
            heads=self.heads,
        )
        self._needs_slabs: bool | None = None
        home = Home(device=keys.device, placement=choices.placement, layer_index=choices.layer.index)
        if self.codec:
            self.exact = Chain(like, replace(home, placement=None))  # they are few, so only the blocks are placed
            block = self._encoder.encode(_ones_like(like, self.block_tokens), Origins())  # it shows the shapes
            self.sealed = Chain(block, replace(home, tokens_per_entry=self.block_tokens))
        else:
            self.exact = Chain(like, home)
            self.sealed = Chain(like, home)  # it stays empty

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

    def seal(self, count: int, origins: Origins, unusable: int = 0) -> None:
        """Turn the oldest exact tokens into `count` blocks. `Encoder.slabs` explains `origins` and `unusable`."""
        if self.exact.in_graph:
            self._warn_about_gradients()
        size = self.block_tokens
        oldest = without(self.exact.on_device(), back=self.exact.length - count * size)
        tokens = concatenated([piece.entries for piece in oldest])
        self.sealed.reserve(count)
        self._needs_slabs = self._encoder.measured(tokens).needs_slabs
        for blocks in self._encoder.slabs(tokens, origins, unusable):
            self.sealed.append(blocks)
        self.exact.drop(front=count * size)

    def drop_oldest(self, tokens: int) -> None:
        """Drop up to so many. A block goes only when all its tokens do."""
        blocks = min(tokens // self.block_tokens, self.blocks)
        if blocks:
            self.sealed.drop(front=blocks)
        rest = tokens - blocks * self.block_tokens
        if rest and not self.blocks:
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
        sealed = self.blocks * self.block_tokens
        if sealed:
            if tracks_gradients(after):
                self._warn_about_gradients()
            was = {name: x[:, :, :sealed] for name, x in before.items()}
            now = {name: x[:, :, :sealed] for name, x in after.items()}
            fresh = self._encoder.encode(now, origins.narrowed(0, sealed))
            self.sealed.replace(coding.fresh_where_changed(self.sealed.read(), fresh, was, now, self.block_tokens))
        self.exact.replace({name: x[:, :, sealed:] for name, x in after.items()})

    def _warn_about_gradients(self) -> None:
        if torch.is_grad_enabled():
            warnings.warn(
                f"{type(self.codec).__name__} has sealed tokens that require gradients, and no gradient passes through "
                "a sealed block. Use an exact policy such as 'auto' to train, or run under torch.no_grad().",
                stacklevel=1,
            )

    @property
    def _encoder(self) -> Encoder:
        assert self.codec is not None
        return Encoder(self.codec, self.sites, self._needs_slabs)


def _ones_like(tokens: Entries, count: int) -> Entries:
    """So many tokens of ones. Keys and values of one dtype share them, which saves a launch."""
    widest = max(tokens.values(), key=lambda x: x.shape[3])
    rows, heads, _, most_dim = widest.shape
    ones = widest.new_ones(rows * heads * count * most_dim)
    found = {}
    for name, x in tokens.items():
        shape = (rows, heads, count, x.shape[3])
        found[name] = ones[: math.prod(shape)].view(shape).to(x.dtype)
    return found
