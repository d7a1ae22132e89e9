"""Recognizes a model in any dtype, which is how a calibration finds its model.

An `Identity` is stricter: it tells apart all that changes a key.
"""

import hashlib
import json
import re
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .._architecture import Architecture
from .._rounding import differ_only_by_dtype
from ..hf.survey import Slot, survey
from .digests import scattered

_SAMPLES = 16


class Weight(NamedTuple):
    """A sample of one weight. It has no name, since names change with the class that loads it and between releases."""

    layer: int
    """The first number in its name, or -1."""
    size: int
    numbers: tuple[float, ...]


class Likeness(NamedTuple):
    """What a calibration file says about its model."""

    shape: str
    """A digest of the layers that cache keys and values."""
    weights: tuple[Weight, ...]
    """Samples of the weights, but for quantized ones and PEFT's adapters. A config has none."""

    @property
    def mark(self) -> str:
        """A short name. The same model in another dtype has another."""
        return hashlib.sha256(json.dumps(self.weights).encode()).hexdigest()[:12]

    @classmethod
    def from_json(cls, fields: Any) -> "Likeness":
        shape, weights = fields
        samples = [Weight(int(layer), int(size), tuple(map(float, numbers))) for layer, size, numbers in weights]
        return cls(str(shape), tuple(samples))


def likeness(model: Any, architecture: Architecture) -> Likeness:
    """Of a model or a config."""
    layers = []
    for layer in architecture.layers:
        if "kv" in (layer.parts or ()):
            turned_pairs = None if layer.rotation is None else len(layer.rotation.frequencies)
            layers.append([layer.index, layer.heads, layer.key_dim, layer.value_dim, turned_pairs])
    shape = hashlib.sha256(json.dumps(layers).encode()).hexdigest()[:12]
    weights = _weights(model) if isinstance(model, nn.Module) else ()
    return Likeness(shape, weights)


@lru_cache(maxsize=32)
def difference(theirs: Likeness, ours: Likeness) -> str | None:
    """Why `ours` is not the model that `theirs` describes. If we have only a config, the shapes must do."""
    if theirs.shape != ours.shape:
        return "its layers have other shapes, or another rotation"
    if not ours.weights:
        return None
    if not theirs.weights:
        return "it was made from a config, with noise in place of keys and values"
    # Either may have more: a vision tower, or weights that the other has quantized.
    if _are_among(theirs.weights, ours.weights) or _are_among(ours.weights, theirs.weights):
        return None
    return "its weights differ"


def _are_among(some: tuple[Weight, ...], others: tuple[Weight, ...]) -> bool:
    candidates = defaultdict(list)
    for other in others:
        candidates[other.layer, other.size].append(other.numbers)
    for weight in some:
        if not any(differ_only_by_dtype(weight.numbers, numbers) for numbers in candidates[weight.layer, weight.size]):
            return False
    return True


class _Sampling(NamedTuple):
    signs: object
    """What showed of the weights, without a look at their numbers, when they were sampled."""
    weights: tuple[Weight, ...]


_latest: WeakKeyDictionary[nn.Module, _Sampling] = WeakKeyDictionary()


def _weights(model: nn.Module) -> tuple[Weight, ...]:
    """Sampling may wait for a device or a disk, so there it is done again only when the model shows a change."""
    slots = [slot for slot in survey(model).slots if slot.kind == "weight" and _is_plain_weight(slot)]
    if any(slot.tensor.is_meta and slot.offloaded is None for slot in slots):
        return ()
    signs = [_signs(slot.tensor) for slot in slots]
    is_cheap = all(slot.tensor.is_cpu for slot in slots)
    sampling = _latest.get(model)
    if sampling is None or sampling.signs != signs or is_cheap:
        sampling = _Sampling(signs, tuple(map(_sampled, slots)))
        _latest[model] = sampling
    return sampling.weights


def _signs(x: torch.Tensor) -> object:
    version = None if x.is_inference() else x._version
    return id(x), x.data_ptr(), version


def _is_plain_weight(slot: Slot) -> bool:
    """Neither quantized nor a part of a PEFT adapter."""
    x = slot.tensor
    return type(x) is nn.Parameter and x.is_floating_point() and x.element_size() > 1 and not slot.in_adapter


def _sampled(slot: Slot) -> Weight:
    x = slot.contents().detach()
    numbers = x.take(_places(x.numel(), x.device)).nan_to_num(0).tolist()
    layer = re.search(r"\.(\d+)\.", f".{slot.name}")
    return Weight(int(layer[1]) if layer else -1, x.numel(), tuple(numbers))


@lru_cache(maxsize=256)
def _places(size: int, device: torch.device) -> torch.Tensor:
    return torch.tensor(scattered(size, _SAMPLES), dtype=torch.int64, device=device)
