"""The stored keys, or the stored values, of one layer."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._policy import Codec, Placement, Site, Stored
from .buffer import Buffer

_SLAB_ELEMENTS = 1 << 20  # encoded at once; bounds a codec's temporary memory after a long prefill


def encode(codec: Codec, x: Tensor, site: Site) -> dict[str, Tensor]:
    """Encode blocks, and hold the codec to its contract."""
    if site.width == 0:
        return {"empty": x}
    parts = codec.encode(x, site)
    if not (isinstance(parts, dict) and parts and all(isinstance(part, Tensor) for part in parts.values())):
        raise KVPluginsError(f"{type(codec).__name__}.encode must return a dict of tensors.")
    for name, part in parts.items():
        if part.shape[:3] != x.shape[:3]:
            raise KVPluginsError(
                f"{type(codec).__name__}.encode returned {name!r} with the shape {tuple(part.shape)}. Every encoded "
                f"tensor must keep the first three axes of its input, [batch, heads, blocks] = {tuple(x.shape[:3])}."
            )
    return parts


def decode(codec: Codec | None, stored: Stored, skip: int, first_columns: Tensor | None) -> Tensor:
    """Stored tokens as one plain `[batch, heads, tokens, dim]`."""
    site, tail = stored.site, stored.tail
    pieces = [tail]
    if codec and stored.blocks:
        shape = (*next(iter(stored.blocks.values())).shape[:3], codec.block_tokens, site.width)
        blocks = codec.decode(dict(stored.blocks), site) if site.width else stored.blocks["empty"]
        if blocks.shape != shape:
            raise KVPluginsError(
                f"{type(codec).__name__}.decode returned the shape {tuple(blocks.shape)}, not {shape}."
            )
        pieces.insert(0, blocks.to(site.dtype).flatten(2, 3)[:, :, skip:])
    if stored.first is None or first_columns is None:
        return torch.cat(pieces, 2) if len(pieces) > 1 else tail
    # First tokens that are out of range go to one spare column, which spares the device a round trip to ask.
    joined = torch.cat([*pieces, stored.first[:, :, :1]], 2)
    spare = joined.shape[2] - 1
    columns = torch.where(first_columns < 0, spare, first_columns.clamp_max(spare))
    return joined.scatter_(2, columns.unsqueeze(-1).expand_as(stored.first), stored.first)[:, :, :spare]


def take(x: Tensor, index: Tensor) -> Tensor:
    """Gather along axis 2 of `[batch, heads, entries, ...]` by `[batch or 1, heads or 1, picks]`."""
    index = index.to(x.device).view(*index.shape, *[1] * (x.ndim - 3))
    return x.gather(2, index.expand(*x.shape[:2], -1, *x.shape[3:]))


class Track:
    """First tokens, sealed blocks and a tail. Where a codec seals, the short tail stays on the layer's device."""

    def __init__(self, like: Tensor, site: Site, codec: Codec | None, placement: Placement | None) -> None:
        self.site = site
        self.codec = codec
        self.first: Tensor | None = None
        self.tail = Buffer(like, site.layer.index, None if codec else placement)
        self.blocks: dict[str, Buffer] = {}
        if codec:
            probe = encode(codec, like.new_ones((*like.shape[:2], 1, codec.block_tokens, site.width)), site)
            self.blocks = {
                name: Buffer(part, site.layer.index, placement, codec.block_tokens) for name, part in probe.items()
            }

    def buffers(self) -> Iterator[Buffer]:
        yield self.tail
        yield from self.blocks.values()

    def stored(self, tail: Tensor, blocks: range, with_first: bool) -> Stored:
        """A view of some blocks, followed by `tail`."""
        parts = {}
        if blocks:
            parts = {name: buffer.read() for name, buffer in self.blocks.items()}
            if len(blocks) < next(iter(self.blocks.values())).length:
                parts = {name: part[:, :, blocks.start : blocks.stop] for name, part in parts.items()}
        return Stored(site=self.site, blocks=parts, tail=tail, first=self.first if with_first else None)

    def note_first(self, new: Tensor, offsets: Tensor) -> None:
        """Keep the first tokens that are among `new`. `offsets` are their positions relative to its start."""
        arrived = ((offsets >= 0) & (offsets < new.shape[2])).unsqueeze(-1)
        picked = take(new, offsets.clamp(0, new.shape[2] - 1))
        self.first = torch.where(arrived, picked, torch.zeros_like(picked) if self.first is None else self.first)

    def seal(self, count: int, usable: Tensor | None) -> None:
        """Encode the oldest `count` blocks of the tail. Tokens that are not `usable` must not shape the encoding."""
        assert self.codec is not None
        size = self.codec.block_tokens
        x = self.tail.read().detach()[:, :, : count * size].unflatten(2, (count, size))
        for buffer in self.blocks.values():
            buffer.reserve(count)
        step = max(_SLAB_ELEMENTS // max(x[:, :, 0].numel(), 1), 1)
        for start in range(0, count, step):
            slab = x[:, :, start : start + step]
            if usable is not None:
                slab = _fill_in(slab, usable.unflatten(2, (count, size))[:, :, start : start + step])
            for name, part in encode(self.codec, slab, self.site).items():
                self.blocks[name].append(part)
        self.tail.drop(front=count * size)

    def cut(self, blocks: int, survivors: int, first_columns: Tensor | None) -> None:
        """Keep `blocks` whole blocks, and make the first `survivors` of the next one the tail."""
        self.tail.drop(back=self.tail.length)
        block = decode(self.codec, self.stored(self.tail.read(), range(blocks, blocks + 1), True), 0, first_columns)
        self.tail.append(block[:, :, :survivors])
        for buffer in self.blocks.values():
            buffer.drop(back=buffer.length - blocks)

    def select(self, rows: Tensor) -> None:
        for buffer in self.buffers():
            buffer.select(rows)
        if self.first is not None:
            self.first = self.first.index_select(0, rows.to(self.first.device))

    def state(self) -> dict[str, Tensor]:
        state = {"tail": self.tail.view()} | {f"blocks.{name}": buffer.view() for name, buffer in self.blocks.items()}
        return state if self.first is None else state | {"first": self.first}

    def load(self, state: Mapping[str, Tensor], blocks: int, first_tokens: int) -> None:
        """Fill a new track, after checking `state` against what its codec makes."""
        tail = state["tail"]
        expected = {name: (part.dtype, *part.shape[:2], blocks, *part.shape[3:]) for name, part in self.state().items()}
        expected["tail"] = (tail.dtype, *tail.shape)
        if first_tokens:
            expected["first"] = (tail.dtype, *tail.shape[:2], first_tokens, tail.shape[3])
        if (found := {name: (part.dtype, *part.shape) for name, part in state.items()}) != expected:
            raise ValueError(f"the {self.site.role} should be {expected}, but are {found}")
        self.tail.append(tail)
        for name, buffer in self.blocks.items():
            buffer.append(state[f"blocks.{name}"])
        self.first = state["first"].clone() if first_tokens else None


def _fill_in(blocks: Tensor, usable: Tensor) -> Tensor:
    """Replace the unusable tokens of each block by its first usable one, or by zeros if it has none."""
    usable = usable.expand(blocks.shape[:4]).unsqueeze(-1)
    index = usable.to(torch.uint8).argmax(3, keepdim=True)
    stand_in = blocks.gather(3, index.expand(-1, -1, -1, -1, blocks.shape[4]))
    return torch.where(usable, blocks, stand_in.masked_fill(~usable.any(3, keepdim=True), 0))
