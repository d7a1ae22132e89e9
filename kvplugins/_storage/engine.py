"""The one implementation of windows, sealing, crop, rows, padding and state for keys and values.

The body, sealed blocks followed by a tail, covers the same positions in every row. Each row's first real tokens lie
at different positions under padding, so they are kept aside, exact, and replace their columns of the body when it is
read. Sinks are the same thing: once the window has passed them, they replace its leftmost columns.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .._architecture import Layer
from .._errors import KVPluginsError
from .._parts import KVPart, storage_bytes
from .._policy import Codec, Placement, Retention, Site, Window
from .buffer import Buffer
from .lazy import Snapshot
from .padding import Padding
from .scores import best, score_tokens
from .track import Track, take

MAX_FUSED_QUERIES = 8
MIN_FUSED_EXACT_TOKENS = 128  # below this, a plain view costs less than a lazy tensor can save


def first_tokens(codec: Codec | None, retention: Window | Retention) -> int:
    """How many of each row's first real tokens are kept aside."""
    exact = codec.exact_first if codec and codec.residual is not None else 0
    return max(exact, retention.sinks if isinstance(retention, Window) else 0)


def sealable_blocks(codec: Codec | None, tail: int) -> int:
    """How many blocks of a tail may be sealed."""
    return 0 if codec is None or codec.residual is None else max(tail - codec.residual, 0) // codec.block_tokens


class Engine(KVPart):
    """Keys and values under one codec, retention and placement."""

    def __init__(
        self, layer: Layer, codec: Codec | None, retention: Window | Retention, placement: Placement | None
    ) -> None:
        self._layer = layer
        self._codec = codec
        self._sealer = codec if codec and codec.residual is not None else None
        self._block_tokens = self._sealer.block_tokens if self._sealer else 1
        self._window = retention if isinstance(retention, Window) else Window()
        self._scorer = retention if isinstance(retention, Retention) else None
        self._placement = placement
        self._first_tokens = first_tokens(codec, retention)
        self._evicts = self._scorer is not None or self._window.size is not None
        self._attends = codec is not None and type(codec).attend is not Codec.attend
        self.reset()

    def reset(self) -> None:
        self._tracks: tuple[Track, ...] = ()
        self._signature: tuple[object, ...] = ()
        self._seen = self._blocks = self._body = 0
        self._recording = False
        self._padding = Padding()
        self._marks: Tensor | None = None
        self._first_positions: Tensor | None = None
        # Under a score, the position of each held token, and the length at the last eviction.
        self._positions: Buffer | None = None
        self._evicted_at = 0

    @property
    def seen(self) -> int:
        return self._seen

    @property
    def held(self) -> int:
        return self._body if self._scorer else self._seen - self._window.start(self._seen)

    def mark_padding(self, real: Tensor) -> None:
        self._marks = real

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        marks, self._marks = self._marks, None
        if _signature(keys, values) != self._signature or keys.shape[2] != values.shape[2]:
            self._begin(keys, values)
        count = keys.shape[2]
        length = self.held + count
        if self._placement:
            self.reserve(count)
        tails = self._tracks[0].tail.extend(keys), self._tracks[1].tail.extend(values)
        self._note_tokens((keys, values), marks)
        self._seen += count
        self._body += count

        is_plain = length == self._body == self._seen < MIN_FUSED_EXACT_TOKENS and not self._blocks
        result = tails if is_plain else self._result(tails, length, count)
        if self._scorer and self._body > self._scorer.budget and not self._recording:
            result = result[0].clone(), result[1].clone()  # eviction by score rewrites the buffers in place
        if not self._recording:
            self._settle()
        return result

    def read(self) -> tuple[Tensor, Tensor] | None:
        if not self._tracks:
            return None
        snapshot = self._snapshot((self._tracks[0].tail.read(), self._tracks[1].tail.read()), self.held)
        return snapshot.plain(0), snapshot.plain(1)

    def reserve(self, tokens: int) -> None:
        for track in self._tracks:
            if self._sealer is None:
                track.tail.reserve(tokens)
            elif blocks := sealable_blocks(self._sealer, track.tail.length + tokens):
                for buffer in track.blocks.values():
                    buffer.reserve(blocks)

    def prefetch(self) -> None:
        for buffer in self._buffers():
            buffer.prefetch()

    def can_crop(self, tokens: int) -> bool:
        target = self._seen - tokens
        if target <= 0:
            return target == 0
        return target >= self._evicted_at if self._scorer else self._seen - self._body <= self._window.start(target)

    def crop(self, tokens: int) -> None:
        if tokens == self._seen:
            recording = self._recording
            self.reset()
            self._recording = recording
            return
        if tokens:
            self._take_back(tokens)
        self._settle()
        for buffer in self._buffers():
            buffer.trim()

    def start_recording(self) -> None:
        self._recording = True

    def stop_recording(self) -> None:
        self._recording = False
        self._settle()

    def select(self, rows: Tensor) -> None:
        if not self._tracks:
            return
        for track in self._tracks:
            track.select(rows)
        if self._positions:
            self._positions.select(rows)
        self._signature = (len(rows), *self._signature[1:])
        self._set_padding(self._padding.selected(rows))

    @property
    def nbytes(self) -> int:
        small = [track.first for track in self._tracks] + [self._padding.real, self._first_positions]
        buffers = sum(buffer.nbytes for buffer in self._buffers())
        return buffers - self.disk_nbytes + storage_bytes(tensor for tensor in small if tensor is not None)

    @property
    def disk_nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers() if buffer.on_disk)

    def checkpoint(self) -> dict[str, Tensor]:
        return super().checkpoint() if self._evicts else {}

    def state(self) -> dict[str, Tensor]:
        if not self._seen:
            return {}
        counts = {"seen": self._seen, "blocks": self._blocks, "evicted_at": self._evicted_at}
        state = {name: torch.tensor(count) for name, count in counts.items()}
        for track in self._tracks:
            state |= {f"{track.site.role}.{name}": tensor for name, tensor in track.state().items()}
        if self._padding.real is not None:
            state["real"] = self._padding.real
        if self._positions:
            state["positions"] = self._positions.view()
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        if not state:
            return
        keys, values, real = state["keys.tail"], state["values.tail"], state.get("real")
        self._begin(keys, values)
        self._seen, self._blocks, self._evicted_at = (int(state[name]) for name in ("seen", "blocks", "evicted_at"))
        self._body = self._blocks * self._block_tokens + keys.shape[2]
        if not (self.held <= self._body <= self._seen and (self._sealer or not self._blocks)):
            raise ValueError(f"{self._body} stored tokens do not fit a length of {self._seen}")
        for track in self._tracks:
            prefix = f"{track.site.role}."
            own = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
            track.load(own, self._blocks, self._first_tokens)
        if real is not None:
            if real.dtype != torch.bool or real.ndim != 2 or len(real) != len(keys) or real.shape[1] > self._seen:
                raise ValueError("the padding marks do not fit the keys")
            self._set_padding(Padding(real.clone()))
        if self._positions:
            if state["positions"].shape != (*keys.shape[:2], self._body):
                raise ValueError("the positions do not fit the keys")
            self._positions.append(state["positions"].clamp_min(0))

    def _buffers(self) -> Iterator[Buffer]:
        for track in self._tracks:
            yield from track.buffers()
        if self._positions:
            yield self._positions

    def _begin(self, keys: Tensor, values: Tensor) -> None:
        """Learn shapes, dtypes and the device from the first tokens. Later ones must agree."""
        if keys.ndim != 4 or keys.shape[:3] != values.shape[:3] or values.ndim != 4:
            raise KVPluginsError(
                f"Layer {self._layer.index} needs keys and values as [batch, heads, tokens, dim], alike in all but "
                f"dim. It got {tuple(keys.shape)} and {tuple(values.shape)}."
            )
        if self._seen:
            raise KVPluginsError(
                f"Layer {self._layer.index} holds (batch, heads, key dim, value dim, key dtype, value dtype, device) = "
                f"{self._signature}, but got {_signature(keys, values)}. Call cache.reset() first, or make a new cache."
            )
        sites = (
            Site(role="keys", layer=self._layer, width=keys.shape[3], dtype=keys.dtype),
            Site(role="values", layer=self._layer, width=values.shape[3], dtype=values.dtype),
        )
        self._tracks = tuple(Track(x, site, self._sealer, self._placement) for x, site in zip((keys, values), sites))
        self._signature = _signature(keys, values)
        if self._scorer:
            self._positions = Buffer(keys.new_empty((*keys.shape[:2], 0), dtype=torch.int32), self._layer.index)
        self._set_padding(Padding())

    def _set_padding(self, padding: Padding) -> None:
        self._padding = padding
        if self._first_tokens:
            self._first_positions = padding.first_positions(self._first_tokens, self._tracks[0].tail.device)

    def _note_tokens(self, new: tuple[Tensor, Tensor], marks: Tensor | None) -> None:
        """Keep the padding, first tokens and positions of an update."""
        if marks is not None:
            self._set_padding(self._padding.extended(self._seen, marks.to(new[0].device)))
        if (
            self._first_positions is not None
            and self._seen < self._padding.end + self._first_tokens
            and new[0].shape[2]
        ):
            for track, x in zip(self._tracks, new):
                track.note_first(x, self._first_positions - self._seen)
        if self._positions:
            positions = torch.arange(self._seen, self._seen + new[0].shape[2], dtype=torch.int32, device=new[0].device)
            self._positions.append(positions.expand(new[0].shape[:3]))

    def _result(self, tails: tuple[Tensor, Tensor], length: int, count: int) -> tuple[Tensor, Tensor]:
        snapshot = self._snapshot(tails, length)
        worthwhile = self._blocks or snapshot.first_columns is not None or length >= MIN_FUSED_EXACT_TOKENS
        in_graph = tails[0].requires_grad or tails[1].requires_grad
        if self._layer.fusable and worthwhile and 0 < count < self._seen and not in_graph:
            snapshot.fused = self._attends and count <= MAX_FUSED_QUERIES
            return snapshot.lazy(0), snapshot.lazy(1)
        return snapshot.plain(0), snapshot.plain(1)

    def _snapshot(self, tails: tuple[Tensor, Tensor], length: int) -> Snapshot:
        """The latest `length` columns."""
        passed, skip = divmod(self._body - length, self._block_tokens)
        if passed >= self._blocks:
            skip = 0
            if extra := tails[0].shape[2] - length:
                tails = tails[0].narrow(2, extra, length), tails[1].narrow(2, extra, length)
        blocks = range(passed, self._blocks)
        sinks = self._window.sinks if length < self._seen else 0
        columns = self._first_columns(self._body - length, sinks) if blocks or sinks else None
        keys, values = (track.stored(tail, blocks, columns is not None) for track, tail in zip(self._tracks, tails))
        return Snapshot(self._codec, (keys, values), length, skip, columns)

    def _first_columns(self, origin: int, sinks: int = 0) -> Tensor | None:
        """Where the first tokens are, counted from token `origin` of the body. The `sinks` first ones stay in view."""
        if self._first_positions is None:
            return None
        if self._positions:
            matches = self._positions.read().unsqueeze(2) == self._first_positions.unsqueeze(3)
            return torch.where(matches.any(3), matches.to(torch.uint8).argmax(3) - origin, -1)
        offset = self._seen - self._body + origin
        if not offset:
            return self._first_positions
        if not sinks and offset >= self._padding.end + self._first_tokens:
            return None
        columns = self._first_positions - offset
        if not sinks:
            return columns
        ranks = torch.arange(self._first_tokens, device=columns.device)
        return torch.where(ranks < sinks, columns.maximum(ranks), columns.masked_fill(columns < sinks, -1))

    def _settle(self) -> None:
        """Evict and seal, which an update leaves until it has its result, and recording until the next crop."""
        if not self._tracks:
            return
        if self._scorer and not self._blocks:
            self._evict_by_score(self._scorer)
        elif self._evicts and (passed := self._body - self.held):
            self._slide(passed)
        if self._sealer and (blocks := sealable_blocks(self._sealer, self._tracks[0].tail.length)):
            self._seal(blocks)
        if self._scorer:
            self._evict_by_score(self._scorer)

    def _slide(self, passed: int) -> None:
        blocks = min(passed // self._block_tokens, self._blocks)
        tokens = passed - blocks * self._block_tokens if blocks == self._blocks else 0
        self._blocks -= blocks
        self._body -= blocks * self._block_tokens + tokens
        for track in self._tracks:
            if tokens:
                track.tail.drop(front=tokens)
                track.tail.trim()
            for buffer in track.blocks.values() if blocks else ():
                buffer.drop(front=blocks)
                buffer.trim()

    def _seal(self, blocks: int) -> None:
        tail = self._tracks[0].tail
        start, tokens, usable = self._seen - tail.length, blocks * self._block_tokens, None
        if self._positions or start < self._padding.end + self._first_tokens:
            if self._positions:
                positions = self._positions.read().narrow(2, self._body - tail.length, tokens).long()
            else:
                positions = torch.arange(start, start + tokens, device=tail.device).view(1, 1, -1)
            usable = self._padding.ranks(positions) >= self._first_tokens
        for track in self._tracks:
            track.seal(blocks, usable)
            for buffer in track.buffers():
                buffer.trim()
        self._blocks += blocks

    def _evict_by_score(self, scorer: Retention) -> None:
        """Drop the worst whole blocks, or the worst single tokens while nothing is sealed."""
        while self._body > scorer.budget:
            held = self.read()
            assert held is not None and self._positions is not None
            positions = self._positions.read()
            scores = score_tokens(scorer, self._layer, *held, self._padding.ranks(positions.long()))
            if self._blocks:
                size, sealed = self._block_tokens, self._blocks * self._block_tokens
                kept_blocks = max(self._blocks + (scorer.budget - self._body) // size, 0)
                kept = best(scores[..., :sealed].unflatten(2, (-1, size)).mean(3), kept_blocks)
                buffers = [buffer for track in self._tracks for buffer in track.blocks.values()]
                kept_positions = take(positions[..., :sealed].unflatten(2, (-1, size)), kept).flatten(2)
                positions = torch.cat([kept_positions, positions[..., sealed:]], 2)
                self._blocks = kept_blocks
            else:
                kept = best(scores, scorer.budget)
                buffers = [track.tail for track in self._tracks]
                positions = take(positions, kept)
            for buffer, entries in [
                *((item, take(item.view(), kept)) for item in buffers),
                (self._positions, positions),
            ]:
                buffer.replace(entries)
                buffer.trim()
            self._body, self._evicted_at = positions.shape[2], self._seen

    def _take_back(self, tokens: int) -> None:
        body = self._body - tokens
        if tokens <= self._tracks[0].tail.length:
            for track in self._tracks:
                track.tail.drop(back=tokens)
        else:  # what survives of the block that is cut becomes the tail again
            blocks, survivors = divmod(body, self._block_tokens)
            columns = self._first_columns(blocks * self._block_tokens)
            for track in self._tracks:
                track.cut(blocks, survivors, columns)
            self._blocks = blocks
        self._seen, self._body = self._seen - tokens, body
        if self._positions:
            self._positions.drop(back=tokens)
        if self._padding.end > self._seen:
            self._set_padding(self._padding.cropped(self._seen))


def _signature(keys: Tensor, values: Tensor) -> tuple[object, ...]:
    shape, other = keys.shape, values.shape
    if len(shape) != 4 or len(other) != 4 or shape[0] != other[0] or shape[1] != other[1]:
        return (None,)
    return shape[0], shape[1], shape[3], other[3], keys.dtype, values.dtype, keys.device
