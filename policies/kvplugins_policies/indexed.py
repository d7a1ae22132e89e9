"""The indexer and compressor streams of sparse attention, as in DeepSeek-V3.2 and V4.

A *stream* is `[batch, entries, dim]`, with one entry for each group of `group_size` real tokens. While a group is
incomplete, the model needs its raw tokens again: they are the stream's *tail*, `[batch, slots, dim]`. If groups
overlap, there are more slots than `group_size`, and the first ones are from the group before.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

import kvplugins

from ._tensors import check_alike, needs_gradient, select_rows, zeros


def _capacity(entries: int) -> int:
    """With room to grow, so that few steps have to copy the stream."""
    return entries + max(min(entries, 32), entries // 16)


@dataclass
class _Step:
    """A recorded update: what a crop into it needs to rebuild the tail."""

    end: int
    """The tokens seen after it."""
    counts: Tensor
    """`[batch, tokens + 1]`: each row's real tokens before the update, and after each new token."""
    groups: Tensor
    """`[batch, entries + 1, slots, dim]`: the raw tokens of each new entry, and then the tail."""

    @property
    def start(self) -> int:
        """The tokens seen before it."""
        return self.end - (self.counts.shape[1] - 1)


@dataclass
class _Stream:
    entries: Tensor
    """`[batch, capacity, dim]`, zero past what was written."""
    group_size: int
    length: int = 0
    tail: Tensor | None = None
    steps: list[_Step] = field(default_factory=list)

    @classmethod
    def empty(cls, like: Tensor, group_size: int) -> "_Stream":
        batch, _, dim = like.shape
        return cls(zeros(like, (batch, 0, dim)), group_size)

    def resize(self, length: int) -> None:
        """Hold `length` entries, in a buffer that may be written in place."""
        old = self.entries
        batch, capacity, dim = old.shape
        fits = length <= capacity <= 2 * _capacity(length)
        if not fits or old.requires_grad:
            kept = min(length, self.length)
            self.entries = zeros(old, (batch, _capacity(length), dim))
            self.entries[:, :kept] = old[:, :kept].detach()
        elif length < self.length:
            old[:, length : self.length] = 0
        self.length = length

    def write(self, update: kvplugins.IndexUpdate) -> None:
        """Store the new entries. Those of each row begin at its first incomplete group."""
        new = update.entries
        length = math.ceil(update.seen / update.group_size)
        first_places = update.counts[:, :1] // update.group_size
        places = first_places + torch.arange(new.shape[1], device=new.device)
        places = places.unsqueeze(2).expand_as(new)
        if needs_gradient(new, self.entries):
            held = torch.nn.functional.pad(self.entries[:, : self.length], (0, 0, 0, length - self.length))
            self.entries = held.scatter(1, places, new)
            self.length = length
        else:
            self.resize(length)
            self.entries.scatter_(1, places, new)

    def step_at(self, seen: int) -> _Step | None:
        """The recorded update that passed this number of tokens, if any."""
        for step in self.steps:
            if step.start <= seen <= step.end:
                return step
        return None

    def tail_at(self, seen: int) -> Tensor:
        """The tail as it was after `seen` tokens: the group that was then open, without the later tokens."""
        step = self.step_at(seen)
        assert step is not None and self.tail is not None
        real_tokens = step.counts[:, seen - step.start]
        open_group = real_tokens // self.group_size - step.counts[:, 0] // self.group_size
        rows = torch.arange(len(real_tokens), device=real_tokens.device)
        raw = step.groups[rows, open_group]
        # Each slot's place in its group. Those from the group before are negative, so they always stay.
        places = torch.arange(-raw.shape[1], 0, device=raw.device) + self.group_size
        is_later = places >= (real_tokens % self.group_size).unsqueeze(1)
        return raw.masked_fill(is_later.unsqueeze(2), 0)

    def select(self, rows: Tensor) -> None:
        self.entries = select_rows(self.entries, rows)
        if self.tail is not None:
            self.tail = self.tail.index_select(0, rows.to(self.tail.device))
        for step in self.steps:
            step.counts = step.counts.index_select(0, rows.to(step.counts.device))
            step.groups = step.groups.index_select(0, rows.to(step.groups.device))


class IndexStreams(kvplugins.IndexPart):
    """A layer's streams, by name. Each row's entries are packed to the left, so rows with more padding have fewer."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._streams: dict[str, _Stream] = {}
        self._seen = 0
        self._recording = False

    @property
    def seen(self) -> int:
        return self._seen

    def update(self, update: kvplugins.IndexUpdate) -> Tensor:
        stream = self._streams.get(update.name)
        if stream is None:
            stream = _Stream.empty(update.entries, update.group_size)
        check_alike(stream.entries, update.entries, token_axis=1, what=f"{update.name} entries")
        stream.write(update)
        if update.tail is not None:
            stream.tail = update.tail.clone()  # the model's may be a view of the whole prefill
            if self._recording and update.groups is not None:
                groups = torch.cat([update.groups, update.tail.unsqueeze(1)], 1)
                stream.steps.append(_Step(update.seen, update.counts.clone(), groups))
        self._streams[update.name] = stream
        self._seen = update.seen
        return stream.entries[:, : stream.length]

    def tail(self, name: str) -> Tensor | None:
        return self._streams[name].tail if name in self._streams else None

    def start_recording(self) -> None:
        self._recording = True

    def stop_recording(self) -> None:
        self._recording = False
        self.crop(0)  # which forgets the recorded steps

    def can_crop(self, tokens: int) -> bool:
        if tokens in (0, self._seen):
            return True
        if tokens > self._seen:
            return False
        # Entries can always be cut off. Only a tail has to be rebuilt from a record.
        target = self._seen - tokens
        return all(stream.tail is None or stream.step_at(target) for stream in self._streams.values())

    def crop(self, tokens: int) -> None:
        target = self._seen - tokens
        tails = {}
        if tokens and target:
            tails = {name: stream.tail_at(target) for name, stream in self._streams.items() if stream.tail is not None}
        self.rewind(target, tails)

    def checkpoint(self) -> dict[str, Tensor]:
        return {name: stream.tail.clone() for name, stream in self._streams.items() if stream.tail is not None}

    def rewind(self, seen: int, checkpoint: Mapping[str, Tensor]) -> None:
        if not seen:
            self._streams.clear()
        for name, stream in self._streams.items():
            stream.resize(math.ceil(seen / stream.group_size))
            if name in checkpoint:
                stream.tail = checkpoint[name].clone()
            stream.steps.clear()
        self._seen = seen

    def select(self, rows: Tensor) -> None:
        for stream in self._streams.values():
            stream.select(rows)

    @property
    def nbytes(self) -> int:
        steps = [step for stream in self._streams.values() for step in stream.steps]
        return super().nbytes + sum(step.counts.nbytes + step.groups.nbytes for step in steps)

    def state(self) -> dict[str, Tensor]:
        if not self._streams:
            return {}
        state = {"seen": torch.tensor(self._seen)}
        for name, stream in self._streams.items():
            state[f"{name}.entries"] = stream.entries[:, : stream.length]
            state[f"{name}.group_size"] = torch.tensor(stream.group_size)
            if stream.tail is not None:
                state[f"{name}.tail"] = stream.tail
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        self._seen = int(state["seen"]) if state else 0
        names = [key.removesuffix(".entries") for key in state if key.endswith(".entries")]
        for name in names:
            entries = state[f"{name}.entries"]
            group_size = int(state[f"{name}.group_size"])
            if group_size < 1 or entries.ndim != 3 or entries.shape[1] != math.ceil(self._seen / group_size):
                raise ValueError(f"the {name} stream does not fit a length of {self._seen}")
            stream = _Stream.empty(entries, group_size)
            stream.resize(entries.shape[1])
            stream.entries[:, : stream.length] = entries.detach()
            if f"{name}.tail" in state:
                stream.tail = state[f"{name}.tail"].clone()
            self._streams[name] = stream


@dataclass(frozen=True)
class Indexed(kvplugins.PartPolicy):
    """The indexer and compressor streams of sparse attention, exact."""

    part = "index"

    def build(self, layer: kvplugins.Layer) -> kvplugins.Part:
        return IndexStreams()

    def nbytes(self, layer: kvplugins.Layer, tokens: int) -> int | None:
        per_token = layer.index_bytes_per_token
        return None if per_token is None else round(per_token * _capacity(tokens))
