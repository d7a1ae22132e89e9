"""Calls state and index parts directly, in ways that real models do and the driver's model does not."""

from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor

import kvplugins

from ._part_checks import whole_parts
from ._register import Checks
from ._subject import Subject
from ._verdicts import expect, expect_close, expect_equal

CHECKS = Checks()

_ROWS = 2
_WIDTHS = {0: 4, 1: 2, 2: 4}  # of the convolution in each slot
_CONV_AND_RECURRENT_DTYPES = (
    (torch.float32, torch.float32),
    (torch.bfloat16, torch.float32),
    (torch.float16, torch.bfloat16),
)


def _policies(subject: Subject, part: str) -> list[tuple[kvplugins.Layer, kvplugins.PartPolicy]]:
    """Each class of policy that builds such a part, with a layer to build it for."""
    found = {type(policy): (layer.layer, policy) for _, layer, policy in whole_parts(subject) if policy.part == part}
    if not found:
        raise SkipTest(f"the spec serves no model with {part} parts")
    return list(found.values())


class _Noise:
    """Makes seeded random tensors, `[rows, *shape]`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)

    def __call__(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(_ROWS, *shape, generator=self._generator).to(self._device, dtype)


def _expect_same(what: str, expected: Tensor, found: Tensor | None, tolerance: float) -> None:
    expect(found is not None, what, "a tensor", "None")
    assert found is not None
    expect_equal(f"the dtype of {what}", expected.dtype, found.dtype)
    expect_close(what, expected, found, 10 * tolerance)


class _Slots:
    """A state part, beside what each of its slots should hold."""

    def __init__(
        self, part: Any, tolerance: float, noise: _Noise, conv_dtype: torch.dtype, recurrent_dtype: torch.dtype
    ) -> None:
        self.part = part
        self._tolerance = tolerance
        self._noise = noise
        self._conv_dtype = conv_dtype
        self._recurrent_dtype = recurrent_dtype
        self.seen = 0
        self.conv = {slot: 0 * noise(conv_dtype, 6, width) for slot, width in _WIDTHS.items()}
        self.recurrent: dict[int, Tensor] = {}

    def update(self, count: int) -> None:
        for slot, width in _WIDTHS.items():
            inputs = self._noise(self._conv_dtype, 6, count)
            joined = torch.cat([self.conv[slot], inputs], 2)
            expected = joined if self.seen else joined[..., -max(width, count) :]
            found = self.part.update_conv(inputs, slot, width)
            _expect_same(f"what update_conv returns for slot {slot}", expected, found, self._tolerance)
            self.conv[slot] = joined[..., -width:]
        for slot in (0, 1):
            self.recurrent[slot] = self._noise(self._recurrent_dtype, 3, 4, 5 + slot)
            found = self.part.update_recurrent([self.recurrent[slot].clone()], slot)
            _expect_same(f"what update_recurrent returns for slot {slot}", self.recurrent[slot], found, self._tolerance)
        self.seen += count
        self.check(f"after an update of {count}")

    def step_in_place(self) -> None:
        for slot in _WIDTHS:
            self.conv[slot] = torch.cat([self.conv[slot][..., 1:], self._noise(self._conv_dtype, 6, 1)], 2)
            self.part.conv(slot).copy_(self.conv[slot])
            self.part.advance(slot)
        for slot, state in self.recurrent.items():
            self.recurrent[slot] = state + 1
            self.part.recurrent(slot).add_(1)
        self.seen += 1
        self.check("after the model wrote a step in place")

    def check(self, when: str) -> None:
        expect_equal(f"the tokens seen {when}, which only slot 0 counts", self.seen, self.part.seen)
        for name, slots in (("conv", self.conv), ("recurrent", self.recurrent)):
            for slot, expected in slots.items():
                _expect_same(f"{name}({slot}) {when}", expected, getattr(self.part, name)(slot), self._tolerance)


@CHECKS.add("part.slots")
@torch.no_grad()
def _part_slots(subject: Subject) -> None:
    """Each slot keeps its own shape and dtype, takes writes in place, and follows crops, selects and the state."""
    for layer, policy in _policies(subject, "state"):
        for dtypes in _CONV_AND_RECURRENT_DTYPES:
            slots = _Slots(policy.build(layer), policy.tolerance, _Noise(subject.device), *dtypes)
            slots.update(3)
            slots.step_in_place()
            slots.update(5)

            before = slots.seen, dict(slots.conv), dict(slots.recurrent)
            slots.part.start_recording()
            slots.update(1)
            expect(slots.part.can_crop(1), "a crop of a recorded token", "success", "a refusal")
            slots.part.crop(1)
            slots.part.stop_recording()
            slots.seen, slots.conv, slots.recurrent = before
            slots.check("after a recorded token was cropped")

            slots.part.select(torch.tensor([1, 0], device=subject.device))
            for held in (slots.conv, slots.recurrent):
                held.update({slot: x.flip(0) for slot, x in held.items()})
            slots.check("after the rows were swapped")

            state = slots.part.state()
            slots.part = policy.build(layer)
            slots.part.load_state(state)
            slots.check("in a new part that was given the state")
            slots.step_in_place()


def _stream_after(part: Any, entries: Tensor) -> Tensor:
    counts = torch.arange(part.seen, part.seen + entries.shape[1] + 1, device=entries.device).expand(_ROWS, -1)
    seen = part.seen + entries.shape[1]
    return part.update(kvplugins.IndexUpdate(name="indexer", entries=entries, counts=counts, seen=seen))


@CHECKS.add("part.streams")
@torch.no_grad()
def _part_streams(subject: Subject) -> None:
    """A stream comes back in the dtype that it came in, at the width of a real indexer."""
    noise = _Noise(subject.device)
    for layer, policy in _policies(subject, "index"):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            part, entries = policy.build(layer), noise(dtype, 41, 128)
            _stream_after(part, entries[:, :40].clone())
            _expect_same("the stream", entries, _stream_after(part, entries[:, 40:].clone()), policy.tolerance)


def _expect_gradient(what: str, result: Tensor, given: Tensor) -> None:
    gradient = None
    if result.requires_grad:
        (gradient,) = torch.autograd.grad(result.sum(), given, retain_graph=True, allow_unused=True)
    expect(gradient is not None, f"gradients of {what}", "a path to the new inputs", "none")
    assert gradient is not None
    expect_close(f"the gradient of {what}", torch.ones_like(given), gradient)


@CHECKS.add("part.gradients")
@torch.enable_grad()
def _part_gradients(subject: Subject) -> None:
    """Gradients reach the new inputs of state and index parts, on the first update and on a later one."""
    noise = _Noise(subject.device)
    found = [(layer.layer, policy) for _, layer, policy in whole_parts(subject) if policy.part != "kv"]
    if not found:
        raise SkipTest("the spec serves no model with state or index parts")
    for layer, policy in found:
        part: Any = policy.build(layer)
        for _ in range(2):
            x = noise(torch.float32, 5, 6).requires_grad_()
            if policy.part == "index":
                _expect_gradient("the stream", _stream_after(part, x), x)
            else:
                _expect_gradient("the convolution inputs", part.update_conv(x, 0, 4), x)
                _expect_gradient("the recurrent state", part.update_recurrent([x], 0), x)
