"""The tokens of one layer: sealed blocks, then exact tokens. It knows nothing of their positions."""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence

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
        self._needs_slabs: bool | None = None
        block = tokens
        if codec:  # one block of ones shows the shapes that the codec makes
            block = self._encoder.encode(_ones_like(tokens, self.block_tokens), Origins())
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

    def seal(self, count: int, origins: Origins, unusable: int = 0) -> None:
        """Encode the oldest `count` blocks of exact tokens, with which `origins` start. See `Encoder.slabs`."""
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
            oldest = {name: x[:, :, :sealed] for name, x in after.items()}
            fresh = self._encoder.encode(oldest, origins.narrowed(0, sealed))
            kept = {}
            for name, old in self.sealed.read().items():
                tokens = KEYS if name.startswith("keys.") else VALUES
                differs = after[tokens][:, :, :sealed] != before[tokens][:, :, :sealed]
                is_changed = its_heads(self._encoder.in_blocks(differs).any(4).any(3), name, old)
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

    @property
    def _encoder(self) -> Encoder:
        assert self.codec is not None
        return Encoder(self.codec, self.sites, self._needs_slabs)


def _ones_like(tokens: Entries, count: int) -> Entries:
    """So many tokens of ones. Keys and values of one dtype share them, which saves a launch."""
    widest = max(tokens.values(), key=lambda x: x.shape[3])
    ones, rows = widest.new_ones(widest.shape[:2].numel() * count * widest.shape[3]), (*widest.shape[:2], count)
    return {
        name: ones[: math.prod(rows) * x.shape[3]].view(*rows, x.shape[3]).to(x.dtype) for name, x in tokens.items()
    }
