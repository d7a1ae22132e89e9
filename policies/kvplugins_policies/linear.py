"""Convolution and recurrent state, as in Mamba, gated delta nets and short convolutions.

A layer has numbered *slots* of both. A convolution slot holds the latest inputs, `[batch, ..., width]`, and a recurrent
slot a state, `[batch, ...]`. Each token overwrites them, so a crop can go back only over what was recorded.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import kvplugins

from ._tensors import assign, check_alike, select_rows

Slots = dict[int, Tensor]


class LinearState(kvplugins.StatePart):
    """While recording, it keeps every convolution input, and the recurrent states that the model hands over."""

    def __init__(self) -> None:
        LinearState.reset(self)  # not a subclass's, whose own attributes do not exist yet

    def reset(self) -> None:
        self._conv: Slots = {}
        self._recurrent: Slots = {}
        self._seen = 0
        self._recording = False
        self._forget_past()

    def _forget_past(self) -> None:
        self._inputs: Slots = {}
        """What each convolution slot held when the record began, followed by all its inputs since."""
        self._states: dict[int, Slots] = {}
        """The recurrent slots after each recorded number of tokens."""

    @property
    def seen(self) -> int:
        return self._seen

    # All changes of the length and of a slot go through these two, so that `static` can override them.

    def _count(self, tokens: int) -> None:
        self._seen += tokens

    def _hold(self, slots: Slots, slot: int, new: Tensor) -> None:
        slots[slot] = assign(slots.get(slot), new)

    def conv(self, slot: int) -> Tensor | None:
        return self._conv.get(slot)

    def advance(self, slot: int) -> None:
        if slot == 0:
            self._count(1)

    def update_conv(self, inputs: Tensor, slot: int, width: int) -> Tensor:
        held = self._conv.get(slot)
        if held is None:
            joined = torch.nn.functional.pad(inputs, (max(width - inputs.shape[-1], 0), 0))
        else:
            check_alike(held, inputs, token_axis=-1, what="convolution inputs")
            joined = torch.cat([held, inputs], -1)
        if self._recording:
            self._record(inputs, slot, width)
        self._hold(self._conv, slot, joined[..., joined.shape[-1] - width :])
        if slot == 0:
            self._count(inputs.shape[-1])
        return joined

    def _record(self, inputs: Tensor, slot: int, width: int) -> None:
        earlier = self._inputs.get(slot, self._conv.get(slot))
        if earlier is None:
            earlier = inputs.new_zeros((*inputs.shape[:-1], width))
        self._inputs[slot] = torch.cat([earlier, inputs], -1)
        # The recurrent states from before these tokens are copied now, since the model may change them in place.
        if slot == 0 and self.seen not in self._states:
            self._states[self.seen] = {number: state.clone() for number, state in self._recurrent.items()}

    def recurrent(self, slot: int) -> Tensor | None:
        return self._recurrent.get(slot)

    def update_recurrent(self, states: Sequence[Tensor], slot: int) -> Tensor:
        if self._recording:
            first_length = self.seen - len(states) + 1  # the convolution has counted these tokens already
            for length, state in enumerate(states[:-1], first_length):
                self._states.setdefault(length, {})[slot] = state.clone()
        self._hold(self._recurrent, slot, states[-1])
        return self._recurrent[slot]

    def start_recording(self) -> None:
        self._recording = True

    def stop_recording(self) -> None:
        self._recording = False
        self._forget_past()

    def can_crop(self, tokens: int) -> bool:
        if tokens in (0, self.seen):
            return True
        if tokens > self.seen:
            return False
        has_inputs = all(tokens <= self._recorded_tokens(slot) for slot in self._conv)
        states = self._states.get(self.seen - tokens, {})
        return has_inputs and states.keys() == self._recurrent.keys()

    def _recorded_tokens(self, slot: int) -> int:
        if slot not in self._inputs:
            return 0
        return self._inputs[slot].shape[-1] - self._conv[slot].shape[-1]

    def crop(self, tokens: int) -> None:
        if tokens and tokens == self.seen:
            was_recording = self._recording
            self.reset()
            self._recording = was_recording
        elif tokens:
            for slot, held in self._conv.items():
                width = held.shape[-1]
                self._hold(self._conv, slot, self._inputs[slot][..., -tokens - width : -tokens])
            for slot in self._recurrent:
                self._hold(self._recurrent, slot, self._states[self.seen - tokens][slot])
            self._count(-tokens)
        self._forget_past()

    def select(self, rows: Tensor) -> None:
        for slots in self._groups():
            for slot, x in slots.items():
                slots[slot] = select_rows(x, rows)

    def _groups(self) -> list[Slots]:
        """Every tensor of the part, the recorded past included."""
        return [self._conv, self._recurrent, self._inputs, *self._states.values()]

    @property
    def nbytes(self) -> int:
        return sum(x.untyped_storage().nbytes() for slots in self._groups() for x in slots.values())

    def state(self) -> dict[str, Tensor]:
        state = {f"conv.{slot}": x for slot, x in self._conv.items()}
        state |= {f"recurrent.{slot}": x for slot, x in self._recurrent.items()}
        if state:
            state["seen"] = torch.tensor(self.seen)
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        slots_by_kind = {"conv": self._conv, "recurrent": self._recurrent}
        for name, x in state.items():
            if name != "seen":
                kind, slot = name.split(".")
                self._hold(slots_by_kind[kind], int(slot), x)
        if state:
            self._count(int(state["seen"]))


@dataclass(frozen=True)
class Linear(kvplugins.PartPolicy):
    """Convolution and recurrent state, exact, alone or beside attention."""

    part = "state"

    def build(self, layer: kvplugins.Layer) -> kvplugins.Part:
        return LinearState()

    def nbytes(self, layer: kvplugins.Layer, tokens: int) -> int | None:
        return layer.state_bytes
