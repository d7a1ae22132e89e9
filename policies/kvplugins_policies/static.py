"""Fixed shapes and addresses, for `torch.compile`. Lengths are tensors, so one graph serves every step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import kvplugins

from ._tensors import assign, check_alike, in_graph, pin, select_rows, zeros
from .linear import Linear, LinearState

MAX_LENGTH = 2**24


class _Counter:
    """A length on the device: a tensor inside a compiled graph, and an int outside."""

    def __init__(self) -> None:
        self.tensor: Tensor | None = None

    def start(self, like: Tensor) -> Tensor:
        if self.tensor is None or self.tensor.device != like.device:
            self.tensor = pin(zeros(like.new_empty(0, dtype=torch.long), ()))
        return self.tensor

    def add(self, tokens: int) -> None:
        if self.tensor is not None:
            self.tensor.add_(tokens)

    def get(self) -> Any:
        if self.tensor is None:
            return 0
        return self.tensor.clone() if torch.compiler.is_compiling() else int(self.tensor)


class StaticKV(kvplugins.KVPart):
    """Buffers whose first column is the position `window.start(seen)`. The model's mask hides their unused end."""

    def __init__(self, max_length: int, window: kvplugins.Window) -> None:
        self._max_length = max_length
        self._slides = window.held is not None and window.held < max_length
        self._window = window if self._slides else kvplugins.Window()
        self._room = max_length if self._window.held is None else self._window.held
        self._buffers: list[Tensor] = []
        self._seen = _Counter()
        self.reset()

    def reset(self) -> None:
        self._seen.add(-self.seen)
        is_in_graph = any(x.requires_grad for x in self._buffers)  # then a backward pass may still need them
        self._buffers = [] if is_in_graph else [x.zero_() for x in self._buffers]
        self._recording = self._in_use = False
        self._past: list[tuple[int, list[Tensor]]] = []  # each recorded update's token count, and what it returned

    @property
    def seen(self) -> int:
        return self._seen.get()

    @property
    def held(self) -> int:
        return self.seen - self._window.start(self.seen)

    @property
    def max_length(self) -> int:
        return self._max_length

    def _check_room(self, tokens: int) -> None:
        if not torch.compiler.is_compiling() and (seen := self.seen) + tokens > self._max_length:
            raise kvplugins.KVPluginsError(
                f"The static cache has seen {seen} tokens and cannot take {tokens} more: "
                f"max_length is {self._max_length}. Raise max_length."
            )

    def mask_span(self, tokens: int) -> tuple[int, int]:
        self._check_room(tokens)
        return (self._room + tokens, self._window.start(self.seen)) if self._slides else (self._room, 0)

    def _allocate(self, new: tuple[Tensor, Tensor]) -> None:
        """Make the buffers for the first tokens, unless a reset left ones that fit."""
        wanted = [((*x.shape[:2], self._room, x.shape[3]), x.dtype, x.device) for x in new]
        if [(tuple(x.shape), x.dtype, x.device) for x in self._buffers] != wanted:
            try:
                self._buffers = [pin(zeros(x, shape)) for x, (shape, _, _) in zip(new, wanted)]
            except (RuntimeError, MemoryError) as error:  # torch has no type of its own for this on the CPU
                if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "memory" not in str(error):
                    raise
                needed = sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in wanted)
                raise kvplugins.KVPluginsError(
                    f"There is not enough memory on {new[0].device} for max_length={self._max_length}: this layer "
                    f"alone needs {needed:,} bytes. Lower max_length (in generate, max_new_tokens), or use a policy "
                    "that grows, such as auto."
                ) from error
        self._in_use = True

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        new, count = (keys, values), keys.shape[2]
        self._check_room(count)
        if not self._in_use:
            self._allocate(new)
        for held, x, role in zip(self._buffers, new, ("keys", "values")):
            check_alike(held, x, 2, role)
        seen = self._seen.start(keys)
        start = self._window.start(seen)
        columns = torch.arange(count, device=keys.device) + (seen - start)
        if self._slides:
            pad = torch.nn.functional.pad
            result = [pad(held, (0, 0, 0, count)).index_copy(2, columns, x) for held, x in zip(self._buffers, new)]
            self._keep(result, self._window.start(seen + count) - start)
            if self._recording:
                self._past.append((count, result))
        elif in_graph(*new, *self._buffers):
            result = self._buffers = [held.index_copy(2, columns, x) for held, x in zip(self._buffers, new)]
        else:
            result = [held.index_copy_(2, columns, x) for held, x in zip(self._buffers, new)]
        self._seen.add(count)
        return result[0], result[1]

    def _keep(self, tokens: list[Tensor], skip: int | Tensor) -> None:
        columns = torch.arange(self._room, device=tokens[0].device) + skip
        self._buffers = [assign(held, x.index_select(2, columns)) for held, x in zip(self._buffers, tokens)]

    def read(self) -> tuple[Tensor, Tensor] | None:
        return (self._buffers[0][:, :, : self.held], self._buffers[1][:, :, : self.held]) if self._in_use else None

    def start_recording(self) -> None:
        self._recording = True

    def stop_recording(self) -> None:
        self._recording, self._past = False, []

    def can_crop(self, tokens: int) -> bool:
        recorded = sum(count for count, _ in self._past)
        return tokens <= self.seen and (tokens <= recorded or tokens == self.seen or not self._window.start(self.seen))

    def crop(self, tokens: int) -> None:
        seen = self.seen
        target, start = seen - tokens, self._window.start
        for count, result in reversed(self._past if tokens else []):
            seen -= count
            if seen <= target:
                self._keep(result, start(target) - start(seen))
                break
        self._seen.add(-tokens)
        if tokens:
            is_unused = (torch.arange(self._room, device=self._buffers[0].device) >= self.held).unsqueeze(1)
            self._buffers = [
                x.masked_fill(is_unused, 0) if x.requires_grad else x.masked_fill_(is_unused, 0) for x in self._buffers
            ]
        self._past, self._in_use = [], target > 0

    def select(self, rows: Tensor) -> None:
        if self._in_use:
            self._buffers = [pin(select_rows(x, rows)) for x in self._buffers]
            self._past = [(n, [x.index_select(0, rows.to(x.device)) for x in result]) for n, result in self._past]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in [*self._buffers, *(x for _, result in self._past for x in result)])

    def checkpoint(self) -> dict[str, Tensor]:
        return super().checkpoint() if self._slides else {}

    def state(self) -> dict[str, Tensor]:
        held = self.read()
        return {"seen": torch.tensor(self.seen), "keys": held[0], "values": held[1]} if held else {}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        if not state:
            return
        new, seen = (state["keys"], state["values"]), int(state["seen"])
        held = seen - self._window.start(seen)
        if seen > self._max_length or any(x.ndim != 4 or x.shape[:3] != (*new[0].shape[:2], held) for x in new):
            raise ValueError(f"the keys and values do not fit a length of {seen}")
        self._allocate(new)
        for buffer, x in zip(self._buffers, new):
            buffer[:, :, :held] = x.detach()
        self._seen.start(new[0]).add_(seen)


class StaticState(LinearState):
    """Recurrent state whose length is a tensor, and whose addresses survive a reset."""

    def __init__(self) -> None:
        super().__init__()
        self._length = _Counter()
        self._spare: dict[tuple[bool, int], Tensor] = {}

    def reset(self) -> None:
        for slots in (self._conv, self._recurrent):
            self._spare |= {(slots is self._conv, slot): x for slot, x in slots.items()}
        self._length.add(-self.seen)
        super().reset()

    @property
    def seen(self) -> int:
        return self._length.get()

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(x.nbytes for x in self._spare.values())

    def _count(self, tokens: int) -> None:
        self._length.add(tokens)

    def _hold(self, slots: dict[int, Tensor], slot: int, new: Tensor) -> None:
        self._length.start(new)
        held = slots[slot] if slot in slots else self._spare.pop((slots is self._conv, slot), None)
        slots[slot] = pin(assign(held, new))


@dataclass(frozen=True)
class _StaticLinear(Linear):
    compileable = True

    def build(self, layer: kvplugins.Layer) -> kvplugins.Part:
        return StaticState()


@dataclass(frozen=True)
class Static(kvplugins.PartPolicy):
    """Fixed-shape buffers for torch.compile, on full, sliding and hybrid models. `generate` supplies `max_length`."""

    max_length: int | None = None

    compileable = True
    examples = ({"max_length": 256},)

    def __post_init__(self) -> None:
        if self.max_length is not None and not 1 <= self.max_length <= MAX_LENGTH:
            raise ValueError(f"max_length must be from 1 to {MAX_LENGTH}, not {self.max_length}.")

    def for_layer(self, layer: kvplugins.Layer) -> list[kvplugins.Policy] | None:
        if not layer.can_preallocate:
            return None
        return [Static(self.max_length or layer.max_tokens), _StaticLinear()]

    def remark(self, layer: kvplugins.Layer) -> str | None:
        return "no fused kernel: the model attends to the whole buffer" if "kv" in (layer.parts or ()) else None

    def keeps(self, layer: kvplugins.Layer) -> kvplugins.Window:
        return kvplugins.Window(layer.window)

    def build(self, layer: kvplugins.Layer) -> kvplugins.Part:
        if self.max_length is None:
            raise kvplugins.KVPluginsError("Outside generate, static needs max_length, as in static(max_length=4096).")
        return StaticKV(self.max_length, self.keeps(layer))

    def nbytes(self, layer: kvplugins.Layer, tokens: int) -> int:
        room, held = self.max_length or tokens, self.keeps(layer).held
        room = room if held is None else min(room, held)
        return room * layer.heads * (layer.key_dim + layer.value_dim) * layer.dtype.itemsize
