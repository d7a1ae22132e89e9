"""Recognizes a model in any dtype. An `Identity` is stricter: it tells apart all that changes a key."""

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
    """It has no name, since those change with the class that loads a model and with releases of transformers."""

    layer: int
    """The first number in its name, or -1."""
    size: int
    numbers: tuple[float, ...]


class Likeness(NamedTuple):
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
        return cls(str(shape), tuple(Weight(int(at), int(size), tuple(map(float, x))) for at, size, x in weights))


def likeness(model: Any, architecture: Architecture) -> Likeness:
    """Of a model or a config."""
    layers = [
        [layer.index, layer.heads, layer.key_dim, layer.value_dim, layer.rotation and len(layer.rotation.frequencies)]
        for layer in architecture.layers
        if "kv" in (layer.parts or ())
    ]
    shape = hashlib.sha256(json.dumps(layers).encode()).hexdigest()[:12]
    return Likeness(shape, _weights(model) if isinstance(model, nn.Module) else ())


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
    return all(any(differ_only_by_dtype(x.numbers, numbers) for numbers in candidates[x.layer, x.size]) for x in some)


_known: WeakKeyDictionary[nn.Module, tuple[object, tuple[Weight, ...]]] = WeakKeyDictionary()


def _weights(model: nn.Module) -> tuple[Weight, ...]:
    """Sampling may wait for a device or a disk, so it is done again only when the model shows a change."""
    slots = [slot for slot in survey(model).slots if slot.kind == "weight" and _counts(slot)]
    if any(slot.tensor.is_meta and slot.offloaded is None for slot in slots):
        return ()
    signs = [(id(x := slot.tensor), x.data_ptr(), x.is_inference() or x._version) for slot in slots]
    known = _known.get(model)
    if known is None or known[0] != signs or all(slot.tensor.is_cpu for slot in slots):  # a look there costs little
        known = _known[model] = signs, tuple(map(_sampled, slots))
    return known[1]


def _counts(slot: Slot) -> bool:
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
