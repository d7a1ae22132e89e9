"""Fixed shapes and addresses, for `torch.compile`. Lengths are tensors, so one graph serves every step.

Keys and values go to the host's `FixedKV`. Recurrent state has a fixed shape anyway, so `StaticState` only has to keep
its addresses and its length.
"""

import copy
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

import kvplugins

from ._counter import Counter
from ._tensors import assign, mark_static
from .linear import Linear, LinearState, Slots

MAX_LENGTH = 2**24

StaticKV = kvplugins.FixedKV  # its name in the first release


class StaticState(LinearState):
    """Recurrent state whose length is a tensor, and whose addresses survive a reset."""

    def __init__(self) -> None:
        super().__init__()
        self._length = Counter()
        # The tensors from before a reset. The next tokens are written into them, so that a graph stays valid.
        self._spare_conv: Slots = {}
        self._spare_recurrent: Slots = {}

    def reset(self) -> None:
        self._spare_conv |= self._conv
        self._spare_recurrent |= self._recurrent
        self._length.add(-self.seen)
        super().reset()

    @property
    def seen(self) -> int:
        return self._length.get()

    @property
    def nbytes(self) -> int:
        spare = [*self._spare_conv.values(), *self._spare_recurrent.values()]
        return super().nbytes + sum(x.nbytes for x in spare)

    def _count(self, tokens: int) -> None:
        self._length.add(tokens)

    def _hold(self, slots: Slots, slot: int, new: Tensor) -> None:
        self._length.start(new)
        held = slots.get(slot)
        if held is None:
            spare = self._spare_conv if slots is self._conv else self._spare_recurrent
            held = spare.pop(slot, None)
        slots[slot] = mark_static(assign(held, new))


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
    # `with_codec` sets this on a copy. It is a ClassVar only because a field would become an option of the spec.
    _codec: ClassVar[kvplugins.Codec | None] = None

    def __post_init__(self) -> None:
        if self.max_length is not None and not 1 <= self.max_length <= MAX_LENGTH:
            raise ValueError(f"max_length must be from 1 to {MAX_LENGTH}, not {self.max_length}.")

    def for_layer(self, layer: kvplugins.Layer) -> list[kvplugins.Policy] | None:
        if not layer.can_preallocate:
            return None
        max_length = layer.max_tokens if self.max_length is None else self.max_length
        return [Static(max_length), _StaticLinear()]

    def with_codec(self, codec: kvplugins.Codec) -> "Static":
        combined = copy.copy(self)
        object.__setattr__(combined, "_codec", codec)  # the dataclass is frozen
        return combined

    def remark(self, layer: kvplugins.Layer) -> str | None:
        has_keys = layer.parts is not None and "kv" in layer.parts
        if has_keys and layer.fusable and not layer.host_attends:
            return "no fused kernel once compiled: the model attends to the whole buffer"
        return None

    def keeps(self, layer: kvplugins.Layer) -> kvplugins.Window:
        return kvplugins.Window(layer.window)

    def build(self, layer: kvplugins.Layer) -> kvplugins.Part:
        if self.max_length is None:
            raise kvplugins.KVPluginsError("Outside generate, static needs max_length, as in static(max_length=4096).")
        return kvplugins.FixedKV(self.max_length, self.keeps(layer), layer, self._codec)

    def nbytes(self, layer: kvplugins.Layer, tokens: int) -> int:
        max_length = tokens if self.max_length is None else self.max_length
        part = kvplugins.FixedKV(max_length, self.keeps(layer), layer, self._codec)
        # These have no tokens. They only show the part its heads, widths and dtype.
        keys = torch.empty(1, layer.heads, 0, layer.key_dim, dtype=layer.dtype, device="cpu")
        values = torch.empty(1, layer.heads, 0, layer.value_dim, dtype=layer.dtype, device="cpu")
        return part.row_bytes(keys, values)
