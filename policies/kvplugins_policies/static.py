"""Fixed shapes and addresses, for `torch.compile`. Lengths are tensors, so one graph serves every step."""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import kvplugins

from ._tensors import assign, pin, zeros
from .linear import Linear, LinearState

MAX_LENGTH = 2**24

StaticKV = kvplugins.FixedKV

# A counter's tensor, and its version and value when the host last knew that. A compiled graph raises the version.
_known = WeakIdKeyDictionary()


class _Counter:
    """A length on the device: a tensor inside a graph, and an int outside."""

    def __init__(self) -> None:
        self.tensor: Tensor | None = None
        self._was_captured = False

    def start(self, like: Tensor) -> None:
        if self.tensor is None or self.tensor.device != like.device:
            self.tensor = pin(zeros(like.new_empty(0, dtype=torch.long), ()))
            self._remember(0)

    def add(self, tokens: int) -> None:
        if self.tensor is None:
            return
        before = None if self._is_traced() else self._remembered()
        self.tensor.add_(tokens)
        if before is not None:
            self._remember(before + tokens)

    def get(self) -> Any:
        if self.tensor is None:
            return 0
        if self._is_traced():
            return self.tensor.clone()
        if (value := self._remembered()) is None:
            self._remember(value := int(self.tensor))
        return value

    def _is_traced(self) -> bool:
        if torch.compiler.is_compiling():
            return True
        is_capturing = self.tensor is not None and self.tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        self._was_captured |= is_capturing  # a CUDA graph changes the tensor unseen
        return is_capturing

    def _remembered(self) -> int | None:
        assert self.tensor is not None
        if self._was_captured or self.tensor not in _known:
            return None
        version, value = _known[self.tensor]
        return value if version == self.tensor._version else None

    def _remember(self, value: int) -> None:
        assert self.tensor is not None
        if not (torch.compiler.is_compiling() or self.tensor.is_inference()):  # such a tensor has no version
            _known[self.tensor] = self.tensor._version, value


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
    """Fixed-shape buffers for torch.compile, exact or under a codec. `generate` supplies `max_length`."""

    max_length: int | None = None

    compileable = True
    examples = ({"max_length": 256},)
    _codec: ClassVar[kvplugins.Codec | None] = None  # no option: `with_codec` gives it

    def __post_init__(self) -> None:
        if self.max_length is not None and not 1 <= self.max_length <= MAX_LENGTH:
            raise ValueError(f"max_length must be from 1 to {MAX_LENGTH}, not {self.max_length}.")

    def for_layer(self, layer: kvplugins.Layer) -> list[kvplugins.Policy] | None:
        if not layer.can_preallocate:
            return None
        return [Static(self.max_length or layer.max_tokens), _StaticLinear()]

    def with_codec(self, codec: kvplugins.Codec) -> "Static":
        twin = copy.copy(self)
        object.__setattr__(twin, "_codec", codec)
        return twin

    def remark(self, layer: kvplugins.Layer) -> str | None:
        if "kv" in (layer.parts or ()) and layer.fusable and not layer.host_attends:
            return "no fused kernel once compiled: the model attends to the whole buffer"
        return None

    def keeps(self, layer: kvplugins.Layer) -> kvplugins.Window:
        return kvplugins.Window(layer.window)

    def build(self, layer: kvplugins.Layer) -> kvplugins.Part:
        if self.max_length is None:
            raise kvplugins.KVPluginsError("Outside generate, static needs max_length, as in static(max_length=4096).")
        return kvplugins.FixedKV(self.max_length, self.keeps(layer), layer, self._codec)

    def nbytes(self, layer: kvplugins.Layer, tokens: int) -> int:
        keys, values = (
            torch.empty(1, layer.heads, 0, dim, dtype=layer.dtype, device="cpu")
            for dim in (layer.key_dim, layer.value_dim)
        )
        part = kvplugins.FixedKV(self.max_length or tokens, self.keeps(layer), layer, self._codec)
        return part.row_bytes(keys, values)
