"""Where the sinks of a window with `reposition` should be."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import kvplugins

from ._model import Answer
from ._oracle import Format, Rows, real_tokens
from ._verdicts import check_shapes, expect_close


def repositions(layer: Any) -> bool:
    return isinstance(layer.retention, kvplugins.Window) and layer.retention.reposition


def with_sinks_as_they_came(layer: Any, answer: Answer, earlier: Rows, form: Format) -> Answer:
    """Check that the sinks' keys lie directly before the window, and undo that for the checks that follow."""
    assert answer.kv is not None
    check_shapes(answer, len(earlier), form)
    window = layer.retention
    keys, values = answer.kv
    keys = keys.clone()
    for index, row in enumerate(map(real_tokens, earlier)):
        distance = len(row) - window.held
        if distance > 0:
            sinks, _ = form.contents(row[: window.sinks])
            tolerance = (1e-3 if form.keys == "float32" else 2e-2) * float(sinks.abs().max())
            expect_close(
                f"the keys of row {index}'s sinks, turned by the {distance} positions that the window has passed",
                _turned(sinks, distance, layer.layer.rotation),
                keys[index, :, : window.sinks],
                tolerance,
            )
            keys[index, :, : window.sinks] = sinks
    return replace(answer, kv=(keys, values))


def _turned(keys: Tensor, distance: int, rotation: kvplugins.Rotation) -> Tensor:
    """Each pair of channels is a complex number."""
    pairs = len(rotation.frequencies)
    if rotation.interleaved:
        real = rotation.start + 2 * torch.arange(pairs)
        imaginary = real + 1
    else:
        real = rotation.start + torch.arange(pairs)
        imaginary = real + pairs
    turned = keys.to(torch.float64, copy=True)
    angles = distance * torch.tensor(rotation.frequencies, dtype=torch.float64)
    numbers = torch.complex(turned[..., real], turned[..., imaginary]) * (1j * angles).exp()
    turned[..., real], turned[..., imaginary] = numbers.real, numbers.imag
    return turned
