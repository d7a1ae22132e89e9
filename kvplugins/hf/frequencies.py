"""Adapters compute rotary frequencies from the config, but a loaded model turns by those in its buffers.

The two differ after `model.to(torch.bfloat16)`, which rounds the buffers for good, and after an edit of the config.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

from torch import nn

from .._architecture import Layer
from .._rotation import Rotation
from .._rounding import differ_only_by_dtype

Frequencies = tuple[float, ...]

# These compute their frequencies anew at each call.
_IGNORE_THEIR_BUFFERS = {"PhimoeRotaryEmbedding"}
# Where transformers imports a checkpoint's own code, which may come with a stock config.
_REMOTE_CODE = "transformers_modules."


def loaded_rotations(
    model: nn.Module, layers: Collection[Layer], built_in: Collection[Layer]
) -> dict[Rotation | None, Rotation | None]:
    """Map each known rotation of `layers` to the one that the loaded model applies.

    One that the model contradicts becomes unknown, if it is still as in the `built_in` adapters' layers. A third
    party may know better what its model does.
    """
    rotations = {layer.rotation for layer in layers if layer.rotation is not None}
    if not rotations:
        return {}
    modules = _modules(model)
    buffers = _buffers(modules)
    is_remote = any(cls.__module__.startswith(_REMOTE_CODE) for cls in set(map(type, modules)))
    corrected: dict[Rotation | None, Rotation | None] = {}
    for rotation in rotations:
        matched = _matched(rotation, buffers) if buffers and rotation.frequencies else rotation
        if any(layer.rotation == rotation for layer in built_in):
            corrected[rotation] = None if is_remote else matched
        else:
            corrected[rotation] = matched or rotation
    return corrected


def _modules(model: nn.Module) -> list[nn.Module]:
    """Faster than `model.modules()`, which builds the name of each."""
    modules, seen = [model], {model}
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


def _buffers(modules: list[nn.Module]) -> frozenset[Frequencies]:
    found = set()
    for module in modules:
        for name, buffer in module._buffers.items():
            if not name.endswith("inv_freq") or name.endswith("original_inv_freq"):
                continue
            if buffer is not None and not buffer.is_meta and type(module).__name__ not in _IGNORE_THEIR_BUFFERS:
                found.add(tuple(buffer.flatten().tolist()))
    return frozenset(found)


@lru_cache(maxsize=64)
def _matched(rotation: Rotation, buffers: frozenset[Frequencies]) -> Rotation | None:
    """The rotation with the values of the buffer that holds its frequencies. None unless exactly one does."""
    matches = [buffer for buffer in buffers if _is_rounding_of(buffer, rotation.frequencies)]
    if len(matches) != 1:
        return None
    return replace(rotation, frequencies=tuple(map(math.copysign, matches[0], rotation.frequencies)))


def _is_rounding_of(buffer: Frequencies, frequencies: Frequencies) -> bool:
    return len(buffer) == len(frequencies) and differ_only_by_dtype(buffer, map(abs, frequencies))
