"""The indexer and compressor streams of sparse attention, as in DeepSeek-V3.2 and V4."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

import kvplugins

from ._tensors import check_alike, in_graph, select_rows, zeros


def _capacity(entries: int) -> int:
    return entries + max(min(entries, 32), entries // 16)


@dataclass
class _Step:
    """What a crop into one update needs: `counts` as given, and the raw groups followed by the tail."""

    end: int
    counts: Tensor
    groups: Tensor


@dataclass
class _Stream:
    entries: Tensor
    """`[batch, capacity, dim]`, zero past what was written."""
    group_size: int
    length: int = 0
    tail: Tensor | None = None
    steps: list[_Step] = field(default_factory=list)

    def resize(self, length: int) -> None:
        """Hold `length` entries, in a buffer that may be written in place."""
        entries, kept = self.entries, min(length, self.length)
        if not length <= entries.shape[1] <= 2 * _capacity(length) or entries.requires_grad:
            self.entries = zeros(entries, (len(entries), _capacity(length), entries.shape[2]))
            self.entries[:, :kept] = entries[:, :kept].detach()
        elif length < self.length:
            entries[:, length : self.length] = 0
        self.length = length

    def step_at(self, seen: int) -> _Step | None:
        return next((step for step in self.steps if 0 <= step.end - seen < step.counts.shape[1]), None)

    def tail_at(self, seen: int) -> Tensor:
        """The tail as it was after `seen` tokens: the group that was then open, without the later tokens."""
        step = self.step_at(seen)
        assert step is not None and self.tail is not None
        count = step.counts[:, seen - step.end - 1]
        group = count // self.group_size - step.counts[:, 0] // self.group_size
        raw = step.groups[torch.arange(len(count), device=count.device), group]
        slots = torch.arange(-raw.shape[1], 0, device=raw.device) + self.group_size  # overlap slots are negative
        return raw.masked_fill((slots >= (count % self.group_size).unsqueeze(1)).unsqueeze(2), 0)


class IndexStreams(kvplugins.IndexPart):
    """Each row's entries are packed to the left, so rows with more padding have fewer."""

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
        new = update.entries
        stream = self._streams.get(update.name) or _Stream(zeros(new, (len(new), 0, new.shape[2])), update.group_size)
        check_alike(stream.entries, new, 1, f"{update.name} entries")
        length = math.ceil(update.seen / update.group_size)
        places = update.counts[:, :1] // update.group_size + torch.arange(new.shape[1], device=new.device)
        places = places.unsqueeze(2).expand_as(new)
        if in_graph(new, stream.entries):
            held = torch.nn.functional.pad(stream.entries[:, : stream.length], (0, 0, 0, length - stream.length))
            stream.entries, stream.length = held.scatter(1, places, new), length
        else:
            stream.resize(length)
            stream.entries.scatter_(1, places, new)
        if update.tail is not None:
            stream.tail = update.tail.clone()  # the model's may be a view of the whole prefill
            if self._recording and update.groups is not None:
                groups = torch.cat([update.groups, update.tail.unsqueeze(1)], 1)
                stream.steps.append(_Step(update.seen, update.counts.clone(), groups))
        self._streams[update.name], self._seen = stream, update.seen
        return stream.entries[:, :length]

    def tail(self, name: str) -> Tensor | None:
        return self._streams[name].tail if name in self._streams else None

    def start_recording(self) -> None:
        self._recording = True

    def stop_recording(self) -> None:
        self._recording = False
        self.crop(0)

    def can_crop(self, tokens: int) -> bool:
        target = self._seen - tokens
        recorded = all(stream.tail is None or stream.step_at(target) for stream in self._streams.values())
        return tokens in (0, self._seen) or (target > 0 and recorded)

    def crop(self, tokens: int) -> None:
        target = self._seen - tokens
        streams = self._streams.items() if tokens and target else ()
        self.rewind(target, {name: stream.tail_at(target) for name, stream in streams if stream.tail is not None})

    def checkpoint(self) -> dict[str, Tensor]:
        return {name: stream.tail.clone() for name, stream in self._streams.items() if stream.tail is not None}

    def rewind(self, seen: int, checkpoint: Mapping[str, Tensor]) -> None:
        if not seen:
            self._streams.clear()
        for name, stream in self._streams.items():
            stream.resize(math.ceil(seen / stream.group_size))
            stream.tail = checkpoint[name].clone() if name in checkpoint else stream.tail
            stream.steps.clear()
        self._seen = seen

    def select(self, rows: Tensor) -> None:
        for stream in self._streams.values():
            stream.entries = select_rows(stream.entries, rows)
            if stream.tail is not None:
                stream.tail = stream.tail.index_select(0, rows.to(stream.tail.device))
            for step in stream.steps:
                step.counts, step.groups = (x.index_select(0, rows.to(x.device)) for x in (step.counts, step.groups))

    @property
    def nbytes(self) -> int:
        steps = [step for stream in self._streams.values() for step in stream.steps]
        return super().nbytes + sum(step.counts.nbytes + step.groups.nbytes for step in steps)

    def state(self) -> dict[str, Tensor]:
        state = {"seen": torch.tensor(self._seen)} if self._streams else {}
        for name, stream in self._streams.items():
            state[f"{name}.entries"] = stream.entries[:, : stream.length]
            state[f"{name}.group_size"] = torch.tensor(stream.group_size)
            if stream.tail is not None:
                state[f"{name}.tail"] = stream.tail
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        self._seen = int(state["seen"]) if state else 0
        for name in (key.removesuffix(".entries") for key in state if key.endswith(".entries")):
            entries, group_size, tail = (
                state[f"{name}.entries"],
                int(state[f"{name}.group_size"]),
                state.get(f"{name}.tail"),
            )
            if group_size < 1 or entries.ndim != 3 or entries.shape[1] != math.ceil(self._seen / group_size):
                raise ValueError(f"the {name} stream does not fit a length of {self._seen}")
            stream = _Stream(zeros(entries, (len(entries), 0, entries.shape[2])), group_size)
            stream.resize(entries.shape[1])
            stream.entries[:, : stream.length] = entries.detach()
            stream.tail = None if tail is None else tail.clone()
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
