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

    `built_in` are the same layers before third parties' adapters ran. A rotation of theirs becomes unknown (None) if
    the buffers contradict it, or if the model runs remote code. Any other stays: its author may know better.
    """
    rotations = {layer.rotation for layer in layers if layer.rotation is not None}
    if not rotations:
        return {}
    modules = _modules(model)
    buffers = _buffers(modules)
    classes = {type(module) for module in modules}
    is_remote = any(cls.__module__.startswith(_REMOTE_CODE) for cls in classes)
    corrected: dict[Rotation | None, Rotation | None] = {}
    for rotation in rotations:
        matched = _matched(rotation, buffers) if buffers and rotation.frequencies else rotation
        is_built_in = any(layer.rotation == rotation for layer in built_in)
        if not is_built_in:
            corrected[rotation] = rotation if matched is None else matched
        elif is_remote:
            corrected[rotation] = None
        else:
            corrected[rotation] = matched
    return corrected


def names_frequencies(buffer_name: str) -> bool:
    """Whether a buffer of this name holds the frequencies that a model turns by, and not a spare copy of them."""
    return buffer_name.endswith("inv_freq") and not buffer_name.endswith("original_inv_freq")


def _modules(model: nn.Module) -> list[nn.Module]:
    """Faster than `model.modules()`, which builds the name of each."""
    modules, seen = [model], {model}
    for module in modules:  # the list grows as we go
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


def _buffers(modules: list[nn.Module]) -> frozenset[Frequencies]:
    found = set()
    for module in modules:
        if type(module).__name__ in _IGNORE_THEIR_BUFFERS:
            continue
        for name, buffer in module._buffers.items():
            if names_frequencies(name) and buffer is not None and not buffer.is_meta:
                found.add(tuple(buffer.flatten().tolist()))
    return frozenset(found)


@lru_cache(maxsize=64)
def _matched(rotation: Rotation, buffers: frozenset[Frequencies]) -> Rotation | None:
    """The rotation with the values of the buffer that holds its frequencies. None unless exactly one does."""
    matches = [buffer for buffer in buffers if _is_rounding_of(buffer, rotation.frequencies)]
    if len(matches) != 1:
        return None
    # A buffer has no signs, even in a model that turns backwards.
    signed = tuple(math.copysign(loaded, computed) for loaded, computed in zip(matches[0], rotation.frequencies))
    return replace(rotation, frequencies=signed)


def _is_rounding_of(buffer: Frequencies, frequencies: Frequencies) -> bool:
    return len(buffer) == len(frequencies) and differ_only_by_dtype(buffer, map(abs, frequencies))
