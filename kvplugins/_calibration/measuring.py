"""Calls a policy's `measure` and `conclude`, and holds them to their contract.

A calibration belongs to its *author*: the class that defines those methods, which may be a base of the policy.
"""

import inspect
from collections.abc import Iterable, Mapping
from functools import lru_cache

import torch
from torch import Tensor

from .._architecture import Architecture, Layer
from .._calibratable import Calibratable, Sample
from .._errors import KVPluginsError, unknown
from .._identity.likeness import Likeness
from .._registry import registry
from .value import Calibration, shared

_NEEDS = ("gradients", "queries")
_DECLARATIONS = {"measure", "conclude", "calibration_needs", "calibration_version"}
_NOISE_TOKENS = 2048


def author_of(policy: type[Calibratable]) -> type[Calibratable]:
    """The class that says what is measured. A subclass that adds nothing to that shares its calibration."""
    return next(cls for cls in policy.__mro__ if issubclass(cls, Calibratable) and _declares(cls))


def _declares(cls: type[Calibratable]) -> bool:
    """Whether it says something else about calibration than each of its parents."""
    parents = [base for base in cls.__bases__ if issubclass(base, Calibratable)]
    return all(_declarations(parent) != _declarations(cls) for parent in parents)


def _declarations(cls: type[Calibratable]) -> list[object]:
    return [inspect.getattr_static(cls, name) for name in _DECLARATIONS]


def name_of(author: type[Calibratable]) -> str:
    """What files call its calibration. A plugin's includes its package, since it may take a built-in's name."""
    claim = next((claim for claim in registry().policies if claim.value is author), None)
    if claim is None:
        return f"{author.__module__}.{author.__qualname__}"
    return claim.name if claim.package == "kvplugins" else f"{claim.name} ({claim.package})"


def measured_layers(architecture: Architecture) -> list[Layer]:
    return [layer for layer in architecture.layers if "kv" in (layer.parts or ()) and not layer.cross_attention]


class Sums:
    """What one policy has measured so far."""

    def __init__(self, author: type[Calibratable]) -> None:
        _check_declarations(author)
        self.author = author
        self._sums: dict[int, dict[str, Tensor]] = {}
        """By layer and name."""

    def add(self, sample: Sample) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            found = self._checked("measure", self.author.measure(self._own_copy(sample)), sample.layer)
        index = sample.layer.index
        if index not in self._sums:
            self._sums[index] = {name: torch.zeros(x.shape, dtype=torch.float64) for name, x in found.items()}
        sums = self._sums[index]
        if _shapes(sums) != _shapes(found):
            raise KVPluginsError(
                f"{self.author.__name__}.measure returned {_shapes(sums)} for layer {sample.layer.index}, and then "
                f"{_shapes(found)}. The host sums them, so they must not depend on the number of tokens."
            )
        for name, x in found.items():
            sums[name] += x.cpu()

    def concluded(self, layers: Iterable[Layer]) -> dict[int, dict[str, Tensor]]:
        """For those of `layers` that were measured. A model may leave a layer empty."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return {
                layer.index: self._checked("conclude", self.author.conclude(self._sums[layer.index], layer), layer)
                for layer in layers
                if layer.index in self._sums
            }

    def _own_copy(self, sample: Sample) -> Sample:
        """With only what the policy has asked for, and safe from its writes."""
        needs = self.author.calibration_needs
        names = ["keys", "values"]
        if "gradients" in needs:
            names += ["key_gradients", "value_gradients"]
        if "queries" in needs and sample.queries is not None:
            names.append("queries")
        tensors = {name: getattr(sample, name).clone() for name in names}
        return Sample(layer=sample.layer, repeats=sample.repeats, **tensors)

    def _checked(self, method: str, found: object, layer: Layer) -> dict[str, Tensor]:
        caller = f"{self.author.__name__}.{method}"
        if not (isinstance(found, dict) and found):
            raise KVPluginsError(f"{caller} must return a dict of tensors, with at least one.")
        for name, x in found.items():
            if not (isinstance(name, str) and isinstance(x, Tensor)):
                raise KVPluginsError(f"{caller} must return a dict of tensors, but {name!r} is a {type(x).__name__}.")
            if x.is_complex() or x.layout != torch.strided:
                raise KVPluginsError(f"{caller} must return dense tensors of real numbers, but {name!r} is not one.")
            if not bool(x.isfinite().all()):
                raise KVPluginsError(f"{caller} returned NaN or infinity in {name!r} for layer {layer.index}.")
        return found


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(x.shape) for name, x in tensors.items()}


def _check_declarations(author: type[Calibratable]) -> None:
    for name in ("measure", "conclude"):
        if not isinstance(inspect.getattr_static(author, name), classmethod | staticmethod):
            raise KVPluginsError(
                f"{author.__name__}.{name} must be a @classmethod: one calibration serves all options."
            )
    needs = author.calibration_needs
    if isinstance(needs, str):  # as `("queries")` is, without its comma
        needs = [f"{needs!r}, which is no tuple"]
    for need in needs:
        if need not in _NEEDS:
            raise KVPluginsError(unknown(f"calibration need of {author.__name__}", str(need), _NEEDS, "It can have"))
    if type(author.calibration_version) is not int:
        raise KVPluginsError(f"{author.__name__}.calibration_version must be an integer.")


def of_noise(author: type[Calibratable], architecture: Architecture, model: Likeness) -> Calibration:
    """A calibration for a model whose keys, values and all else are standard normal noise."""
    return _of_noise(author, name_of(author), tuple(measured_layers(architecture)), Likeness(model.shape, ()))


@lru_cache(maxsize=16)
def _of_noise(author: type[Calibratable], name: str, layers: tuple[Layer, ...], model: Likeness) -> Calibration:
    concluded: dict[int, dict[str, Tensor]] = {}
    by_form: dict[object, dict[str, Tensor]] = {}  # a large model has many layers of few forms
    for layer in layers:
        form = layer.heads, layer.key_dim, layer.value_dim, layer.window, layer.rotation
        if form not in by_form:
            sums = Sums(author)
            sums.add(_noise(layer))
            by_form[form] = sums.concluded([layer])[layer.index]
        concluded[layer.index] = by_form[form]
    return shared(name, author.calibration_version, model, concluded)


def _noise(layer: Layer) -> Sample:
    generator = torch.Generator().manual_seed(0)
    widths = {"keys": layer.key_dim, "key_gradients": layer.key_dim, "queries": layer.key_dim}
    widths |= {"values": layer.value_dim, "value_gradients": layer.value_dim}
    tensors = {
        name: torch.randn(layer.heads, _NOISE_TOKENS, width, generator=generator, dtype=torch.float32, device="cpu")
        for name, width in widths.items()
    }
    return Sample(layer=layer, repeats=False, **tensors)
