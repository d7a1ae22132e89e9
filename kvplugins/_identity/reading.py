"""Works out a model's identity, and keeps it for as long as the model stays as it is."""

import hashlib
import json
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..hf import survey as surveying
from ..hf.survey import Slot, plain_tensors
from .digests import scattered, weight_digest
from .samples import sample
from .value import Derived, Identity, Named
from .watch import Watch

_DERIVED_SAMPLES = 32


class _Known(NamedTuple):
    """The digest of a tensor that has been read in full."""

    digest: str
    owners: list[weakref.ref[Any]]
    """What holds the numbers. Once one is gone, others may have come to lie at the same address."""


class Reading:
    """The identity of a transformers model at one time. It never changes, so threads and forks may share it.

    The first reading reads every weight once. One that is given an `earlier` reads only those that show a change.
    """

    def __init__(self, model: Any, earlier: "Reading | None" = None) -> None:
        survey = surveying.survey(model)
        self._watch = Watch(model, survey)
        self._known: dict[object, _Known] = {}
        """By the `_signs` of each tensor."""
        digests = {slot.name: self._digest(slot, earlier) for slot in survey.slots}
        weights = {slot.name: digests[slot.name] for slot in survey.slots if slot.kind == "weight"}
        buffers = {slot.name: digests[slot.name] for slot in survey.slots if slot.kind == "buffer"}
        devices = [str(slot.tensor.device) for slot in survey.slots]
        device_types = {slot.tensor.device.type for slot in survey.slots} - {"meta"}
        self._device_types = sorted(device_types) if device_types else ["cpu"]
        self._identity = Identity(
            config=_named({name: json.dumps(value) for name, value in surveying.config_fields(model).items()}),
            weights=_named(weights),
            buffers=_named(buffers),
            derived=tuple(_derived(slot, digests[slot.name]) for slot in survey.slots if slot.kind == "derived"),
            adapters=_named(survey.adapters),
            operations=_named(survey.operations),
            training=tuple(survey.training),
            is_random=survey.is_random,
            autocast=None,
            setup=hashlib.sha256(json.dumps([devices, survey.setup]).encode()).hexdigest(),
        )

    @property
    def identity(self) -> Identity:
        """With the calling thread's autocast."""
        dtypes = [str(torch.get_autocast_dtype(kind)) for kind in self._device_types if _autocasts(kind)]
        return replace(self._identity, autocast=dtypes[-1]) if dtypes else self._identity

    def refreshed(self, model: Any) -> "Reading":
        """Itself if the model shows no change, which is quick to tell, and otherwise a new reading."""
        return self if self._watch.sees_no_change(model) else Reading(model, self)

    def missed_a_write(self, model: Any) -> bool:
        """Whether a tensor that shows no change has other contents all the same. This reads every weight."""
        slots = {_signs(slot): slot for slot in surveying.survey(model).slots}
        for signs, slot in slots.items():
            known = self._recall(signs)
            if known is not None and known.digest != _full_digest(slot):
                return True
        return False

    def _recall(self, signs: object) -> _Known | None:
        known = self._known.get(signs)
        if known is None or any(owner() is None for owner in known.owners):
            return None
        return known

    def _digest(self, slot: Slot, earlier: "Reading | None") -> str:
        signs = _signs(slot)
        known = self._recall(signs)  # a tied weight comes twice
        if known is None and earlier is not None:
            known = earlier._recall(signs)
        if known is None:
            owners = [x.untyped_storage() for x in plain_tensors(slot.tensor) if not x.is_meta]
            known = _Known(_full_digest(slot), [weakref.ref(owner) for owner in owners])
        self._known[signs] = known
        return known.digest


def _signs(slot: Slot) -> object:
    """All that can be seen of a tensor without reading the whole of it."""
    tensor = slot.tensor
    if tensor.is_meta:
        return slot.name, tensor.dtype, tensor.shape, id(slot.offloaded)
    parts = [(x.device, x.data_ptr(), x.dtype, x.shape, x.stride(), sample(x)) for x in plain_tensors(tensor)]
    version = None if tensor.is_inference() else tensor._version
    return version, *parts


def _full_digest(slot: Slot) -> str:
    return "+".join(weight_digest(x.data) for x in plain_tensors(slot.contents()))


def _derived(slot: Slot, digest: str) -> Derived:
    flat = plain_tensors(slot.contents())[0].data.flatten()
    numbers = [] if flat.is_meta else flat[scattered(len(flat), _DERIVED_SAMPLES)].tolist()
    texts = tuple(str(number + 0) for number in numbers)  # adding 0 turns True into 1, and -0.0 into 0.0
    return Derived(slot.name, tuple(slot.tensor.shape), digest, texts)


def _named(texts: Mapping[str, str]) -> Named:
    return tuple(sorted(texts.items()))


def _autocasts(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
