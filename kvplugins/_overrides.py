"""Reads the option `layers`, which gives some layers another spec: `{"0": "auto", "-2:": "kivi(bits=8)"}`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ._errors import KVPluginsError

_INDEX = re.compile(r"-?[0-9]{1,9}")


class Override(NamedTuple):
    """One item of the option."""

    key: str
    indices: range
    """The layers that the key names."""
    spec: str


def read_overrides(option: object, layer_count: int) -> list[Override]:
    """No two of them name the same layer."""
    if option is None:
        return []
    if not isinstance(option, Mapping):
        raise KVPluginsError("layers must map indices or slices to specs, as in {'0': 'auto', '-2:': 'kivi(bits=8)'}.")
    overrides = []
    key_of_layer: dict[int, object] = {}
    for key, spec in option.items():
        indices = _indices(key, layer_count)
        for index in indices:
            if index in key_of_layer:
                raise KVPluginsError(f"The layers keys {key_of_layer[index]!r} and {key!r} overlap at layer {index}.")
            key_of_layer[index] = key
        overrides.append(Override(str(key), indices, spec))
    return overrides


def _indices(key: object, count: int) -> range:
    """The layers that an index or a slice names, as in Python."""
    fields = [field.strip() for field in str(key).split(":")]
    if len(fields) > 3 or fields == [""] or not all(_INDEX.fullmatch(field) for field in fields if field):
        raise KVPluginsError(f"The layers key {key!r:.80} is neither an index nor a slice such as '2:5' or '-2:'.")
    try:
        if len(fields) == 1:
            index = range(count)[int(fields[0])]
            indices = range(index, index + 1)
        else:
            bounds = [int(field) if field else None for field in fields]
            indices = range(count)[slice(*bounds)]
    except (IndexError, ValueError):  # an index past the end, or a step of 0
        indices = range(0)
    if not indices:
        raise KVPluginsError(f"The layers key {key!r} is out of range: it selects none of the model's {count} layers.")
    return indices
