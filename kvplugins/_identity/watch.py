"""Tells, in a small part of a decode step, whether a model may have changed since it was surveyed."""

import copy
import weakref
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, compress
from operator import attrgetter, call, getitem
from typing import Any

from torch import Tensor

from ..hf.survey import Survey, config_values, plain_tensors
from .samples import Sampler

_nbytes = attrgetter("nbytes")
_version = attrgetter("_version")


@dataclass(frozen=True)
class _Tables:
    """The model's own dicts, in which a replacement shows at once."""

    children: list[dict[str, Any]]
    tensors: list[dict[str, Any]]
    """For each watched tensor, the dict that it is in."""
    unset: list[tuple[dict[str, Any], str]]
    """The places that held None, such as a missing bias: each a dict and a key."""


class Watch:
    """It compares the modules, their settings and the config, and of each tensor the address, version and samples.

    The loops are `map`s because this runs on a processor whose caches the last forward pass has just flushed.
    """

    def __init__(self, model: Any, survey: Survey) -> None:
        tables = _Tables(survey.children, [slot.table for slot in survey.slots], survey.unset)
        self._keys = [slot.key for slot in survey.slots]
        tensors = [slot.tensor for slot in survey.slots]
        self._has_wrappers = any(plain_tensors(tensor)[0] is not tensor for tensor in tensors)
        self._is_versioned = [not tensor.is_inference() for tensor in tensors]
        plain = self._plain(tensors)

        # The tables would keep a replaced module's weights alive, so they go when any module does. That, and the end of
        # any storage, also counts as a change, since a new object may get the old one's address.
        held = [tables]
        self._held = held
        """The tables, or nothing once a module or a storage is gone."""
        watched: list[object] = [module for module, _ in survey.settings]
        watched += [x.untyped_storage() for x in plain if not x.is_meta]
        # A weak reference calls back only for as long as it is kept.
        self._references = [weakref.ref(owner, lambda _: held.clear()) for owner in watched]

        groups = defaultdict(list)
        for module, names in survey.settings:
            groups[names].append(weakref.ref(module))
        self._settings = [(attrgetter(*names), modules) for names, modules in groups.items()]
        self._sampler = Sampler(plain)
        self._modules = copy.deepcopy(self._read_modules(model, tables))
        self._tensors = self._read_tensors(tensors, plain)
        self._samples = self._sampler.read(plain)

    def sees_no_change(self, model: Any) -> bool:
        try:
            tables = self._held[0]
            if self._read_modules(model, tables) != self._modules:
                return False
            tensors = list(map(getitem, tables.tensors, self._keys))
            if any([table[key] is not None for table, key in tables.unset]):  # noqa: C419
                return False
            plain = self._plain(tensors)
            if self._read_tensors(tensors, plain) != self._tensors:
                return False
        except (LookupError, AttributeError, TypeError, RuntimeError, ValueError):  # something is gone, or is no tensor
            return False
        return self._sampler.read(plain) == self._samples

    def _plain(self, tensors: list[Tensor]) -> list[Tensor]:
        """With each sharded or quantized tensor replaced by those that hold its numbers."""
        return list(chain.from_iterable(map(plain_tensors, tensors))) if self._has_wrappers else tensors

    def _read_modules(self, model: Any, tables: _Tables) -> list[object]:
        children = list(map(id, chain.from_iterable(map(dict.values, tables.children))))
        settings = [list(map(read, map(call, modules))) for read, modules in self._settings]  # `call` dereferences
        return [children, settings, config_values(model)]

    def _read_tensors(self, tensors: list[Tensor], plain: list[Tensor]) -> list[object]:
        return [
            list(map(Tensor.data_ptr, plain)),
            list(map(Tensor.is_contiguous, plain)),
            list(map(_nbytes, plain)),
            list(map(_version, compress(tensors, self._is_versioned))),
        ]
