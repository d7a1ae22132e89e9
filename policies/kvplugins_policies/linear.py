"""Convolution and recurrent state, as in Mamba, gated delta nets and short convolutions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import kvplugins

from ._tensors import assign, check_alike, select_rows


class LinearState(kvplugins.StatePart):
    """While recording, it keeps every convolution input, and the recurrent states that the model hands over."""

    def __init__(self) -> None:
        LinearState.reset(self)

    def reset(self) -> None:
        self._conv: dict[int, Tensor] = {}
        self._recurrent: dict[int, Tensor] = {}
        self._seen = 0
        self._recording = False
        self._forget()

    def _forget(self) -> None:
        self._inputs: dict[int, Tensor] = {}
        self._states: dict[int, dict[int, Tensor]] = {}  # by length, then by slot

    @property
    def seen(self) -> int:
        return self._seen

    def _count(self, tokens: int) -> None:
        self._seen += tokens

    def _hold(self, slots: dict[int, Tensor], slot: int, new: Tensor) -> None:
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
            check_alike(held, inputs, -1, "convolution inputs")
            joined = torch.cat([held, inputs], -1)
        if self._recording:
            earlier = self._inputs.get(slot, held)
            earlier = inputs.new_zeros((*inputs.shape[:-1], width)) if earlier is None else earlier
            self._inputs[slot] = torch.cat([earlier, inputs], -1)
            if slot == 0 and self.seen not in self._states:  # now, because the model may change them in place
                self._states[self.seen] = {index: state.clone() for index, state in self._recurrent.items()}
        self._hold(self._conv, slot, joined[..., joined.shape[-1] - width :])
        if slot == 0:
            self._count(inputs.shape[-1])
        return joined

    def recurrent(self, slot: int) -> Tensor | None:
        return self._recurrent.get(slot)

    def update_recurrent(self, states: Sequence[Tensor], slot: int) -> Tensor:
        if self._recording:
            for length, state in enumerate(states[:-1], self.seen - len(states) + 1):
                self._states.setdefault(length, {})[slot] = state.clone()
        self._hold(self._recurrent, slot, states[-1])
        return self._recurrent[slot]

    def start_recording(self) -> None:
        self._recording = True

    def stop_recording(self) -> None:
        self._recording = False
        self._forget()

    def can_crop(self, tokens: int) -> bool:
        if tokens in (0, self.seen):
            return True
        recorded = (self._inputs.get(slot, held).shape[-1] - held.shape[-1] for slot, held in self._conv.items())
        states = self._states.get(self.seen - tokens, {})
        return tokens <= min(self.seen, *recorded) and states.keys() == self._recurrent.keys()

    def crop(self, tokens: int) -> None:
        if tokens and tokens == self.seen:
            recording = self._recording
            self.reset()
            self._recording = recording
        elif tokens:
            for slot, held in self._conv.items():
                self._hold(self._conv, slot, self._inputs[slot][..., -tokens - held.shape[-1] : -tokens])
            for slot in self._recurrent:
                self._hold(self._recurrent, slot, self._states[self.seen - tokens][slot])
            self._count(-tokens)
        self._forget()

    def select(self, rows: Tensor) -> None:
        for slots in self._groups():
            slots.update({slot: select_rows(x, rows) for slot, x in slots.items()})

    def _groups(self) -> list[dict[int, Tensor]]:
        return [self._conv, self._recurrent, self._inputs, *self._states.values()]

    @property
    def nbytes(self) -> int:
        return sum(x.untyped_storage().nbytes() for slots in self._groups() for x in slots.values())

    def state(self) -> dict[str, Tensor]:
        state = {f"conv.{slot}": x for slot, x in self._conv.items()}
        state |= {f"recurrent.{slot}": x for slot, x in self._recurrent.items()}
        return state | {"seen": torch.tensor(self.seen)} if state else {}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        for name, x in state.items():
            if name != "seen":
                kind, slot = name.split(".")
                self._hold({"conv": self._conv, "recurrent": self._recurrent}[kind], int(slot), x)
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
