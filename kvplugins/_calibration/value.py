"""One policy's measurements of one model."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._identity.digests import digest
from .._identity.likeness import Likeness

ByLayer = Mapping[int, Mapping[str, Tensor]]


class Calibration(Mapping[int, Mapping[str, Tensor]]):
    """What `conclude` gave, by layer and name. It never changes.

    Make it with `shared`, so that a process holds one copy, however it came by it.
    """

    def __init__(self, policy: str, version: int, model: Likeness, layers: ByLayer, digest: str) -> None:
        self.policy = policy
        self.version = version
        self.model = model
        self.digest = digest
        with torch.inference_mode(False):
            self._layers = {
                index: {name: x.detach().to("cpu", copy=True).contiguous() for name, x in sorted(tensors.items())}
                for index, tensors in sorted(layers.items())
            }

    def __getitem__(self, index: int) -> Mapping[str, Tensor]:
        return MappingProxyType(self._layers[index])

    def __iter__(self) -> Iterator[int]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Calibration) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Calibration({self.policy!r}, {self.digest[:12]})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Calibration":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies, since `multiprocessing` would move the tensors that it sends to other memory.
        layers = {index: {name: x.clone() for name, x in tensors.items()} for index, tensors in self.items()}
        return shared, (self.policy, self.version, self.model, layers)


_living: WeakValueDictionary[str, Calibration] = WeakValueDictionary()


def shared(policy: str, version: int, model: Likeness, layers: ByLayer) -> Calibration:
    """The calibration with these contents."""
    listing = sorted(
        [index, name, str(x.dtype), list(x.shape), digest(x)]
        for index, tensors in layers.items()
        for name, x in tensors.items()
    )
    whole_digest = hashlib.sha256(json.dumps([policy, version, model, listing]).encode()).hexdigest()
    calibration = _living.get(whole_digest)
    if calibration is None:
        calibration = Calibration(policy, version, model, layers, whole_digest)
        _living[whole_digest] = calibration
    return calibration
