"""The checks of what a window or a placement says of itself. The driver takes both at their word."""

import re
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor

import kvplugins

from ._register import Checks
from ._subject import Subject
from ._verdicts import expect, expect_equal

CHECKS = Checks()

_MODEL_WINDOWS = (37, 512)
_WINDOW_OPTION = re.compile(r"\bwindow\s*=\s*(\d+)")
_COUNTS_CURRENT = "a window that counts the current token, as Window's size does"


def _windows(layers: Any) -> list[kvplugins.Window]:
    """The windows of those planned layers that have one with a size."""
    retentions = [layer.retention for layer in layers]
    return [retention for retention in retentions if isinstance(retention, kvplugins.Window) and retention.size]


@CHECKS.add("window.size")
def _window_size(subject: Subject) -> None:
    """A window is not one token short of the model's own, whatever that is, nor of the spec's option `window`."""
    if not _windows(layer for kind in subject.kinds() for layer in subject.layers(kind)):
        raise SkipTest("no layer has a window")
    if "sliding" in subject.plans:
        plans = [kvplugins.plan(subject.sliding_config(size), subject.spec) for size in _MODEL_WINDOWS]
        kept = [plan.layers[0].retention for plan in plans]
        short = [kvplugins.Window(size - 1) for size in _MODEL_WINDOWS]
        expect(kept != short, f"on models whose windows are {_MODEL_WINDOWS}", _COUNTS_CURRENT, kept)
    windows = _windows([*subject.layers("full"), *subject.layers("deep")])
    option = _WINDOW_OPTION.search(subject.spec)
    if windows and option:
        widest = max(windows, key=lambda window: window.size or 0)
        is_short = widest.size == int(option[1]) - 1 and widest.sinks != 1  # a window may count its sinks
        expect(not is_short, f"under {option[0]}", _COUNTS_CURRENT, widest)


def _is_in_a_file(x: Tensor) -> bool | None:
    """Whether the memory of `x` is a mapped file. None where the system does not tell."""
    maps = Path("/proc/self/maps")
    if not maps.exists():
        return None
    for line in maps.read_text(errors="replace").splitlines():
        span, _, _, _, inode = line.split()[:5]
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= x.data_ptr() < end:
            return x.is_cpu and inode != "0"
    return False


@CHECKS.add("placement.allocate")
def _placement_allocate(subject: Subject) -> None:
    """Each tensor is as asked for, has memory of its own, and lies in a file if the placement says `on_disk`."""
    layers = [layer for kind in subject.kinds() for layer in subject.layers(kind)]
    placements = {repr(layer.placement): layer.placement for layer in layers if layer.placement}
    if not placements:
        raise SkipTest("the policy is no Placement")
    for placement in placements.values():
        for shape, dtype, count in (((2, 3, 5, 7), torch.bfloat16, 70), ((1, 8, 4096, 33), torch.uint8, 3)):
            tensors = [placement.allocate(shape, dtype, subject.device) for _ in range(count)]
            for number, x in enumerate(tensors):
                expect_equal(
                    "the shape, dtype and contiguity", (shape, dtype, True), (x.shape, x.dtype, x.is_contiguous())
                )
                x.fill_(number)
            overwritten = [number for number, x in enumerate(tensors) if (x != number).any()]
            expect(not overwritten, f"{count} tensors in use at once", "memory of their own", "some that share it")
            if placement.on_disk:
                expect(
                    _is_in_a_file(tensors[0]) is not False, f"a tensor of {shape} on_disk", "a mapped file", "memory"
                )
