"""Finds the memory that an object keeps alive, by walking its attributes."""

import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

import kvplugins


class Storage(NamedTuple):
    nbytes: int
    owner: object
    """While this is held, no other storage can get the same address."""


def storages(part: kvplugins.Part) -> dict[int, Storage]:
    """The memory that `part` keeps alive, by its address. Scalars, policies and code do not count."""
    visited: set[int] = set()

    def walk(value: object) -> Iterator[tuple[int, Storage]]:
        is_code = isinstance(value, type) or inspect.isroutine(value) or inspect.ismodule(value)
        if id(value) in visited or is_code or isinstance(value, kvplugins.Policy):
            return
        visited.add(id(value))
        if isinstance(value, Tensor):
            if value.ndim:
                storage = value.untyped_storage()
                yield storage.data_ptr(), Storage(storage.nbytes(), storage)
        elif isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | Tensor | bytes | bytearray):
            yield from walk(value.base)
        elif isinstance(value, np.ndarray):
            yield value.ctypes.data, Storage(value.nbytes, value)
        elif isinstance(value, bytes | bytearray):
            yield id(value), Storage(len(value), value)
        else:
            for item in _members(value):
                yield from walk(item)

    return dict(walk(part))


def _members(value: Any) -> list[object]:
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    members = [getattr(value, name, None) for name in (*getattr(value, "__dict__", ()), *slots)]
    if isinstance(value, dict):
        members += value.values()
    elif isinstance(value, list | tuple | set | deque):
        members += value
    return members


def reachable_bytes(part: kvplugins.Part) -> int:
    return sum(storage.nbytes for storage in storages(part).values())
