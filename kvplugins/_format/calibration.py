"""The calibration file, and the same fields within a session file. docs/calibration.md describes the format."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from .._calibration.value import Calibration, shared
from .._errors import KVPluginsError
from .._identity.likeness import Likeness
from . import files

_KIND = files.Kind(noun="calibration", version=1, fix="", mode=0o644)
_INVALID = (LookupError, ValueError, TypeError, OverflowError, RecursionError)


def to_fields(calibrations: Sequence[Calibration]) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata and the tensors that stand for them in a file."""
    if not calibrations:
        return {}, {}
    listing = []
    tensors: dict[str, Tensor] = {}
    for number, calibration in enumerate(calibrations):
        listing.append({"policy": calibration.policy, "version": calibration.version, "model": calibration.model})
        for layer, own in calibration.items():
            tensors |= {f"calibration/{number}/{layer}/{name}": x for name, x in own.items()}
    return {"calibrations": json.dumps(listing, separators=(",", ":"))}, tensors


def from_fields(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> tuple[Calibration, ...]:
    """Invert `to_fields`."""
    found = []
    for number, entry in enumerate(json.loads(metadata.get("calibrations", "[]"))):
        layers: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, x in files.under(f"calibration/{number}/", tensors).items():
            layer, name = key.split("/", 1)
            layers[int(layer)][name] = x
        found.append(shared(str(entry["policy"]), int(entry["version"]), Likeness.from_json(entry["model"]), layers))
    return tuple(found)


def write(path: Path, calibrations: Sequence[Calibration]) -> None:
    files.write(path, _KIND, *to_fields(calibrations))


def read(path: Path) -> tuple[Calibration, ...]:
    metadata, tensors = files.read(path, _KIND)
    try:
        return from_fields(metadata, tensors)
    except _INVALID as error:
        raise _invalid(path, error) from error


def read_model(path: Path) -> Likeness:
    """The model that a file says it is for, from its header alone."""
    metadata, _ = files.peek(path, _KIND)
    try:
        return Likeness.from_json(json.loads(metadata["calibrations"])[0]["model"])
    except _INVALID as error:
        raise _invalid(path, error) from error


def check_replaceable(path: Path) -> None:
    """Refuse an output that is some other file, such as a model's weights. Ours show by their name or their header."""
    if os.path.isfile(path) and os.path.getsize(path) and not path.name.startswith(_KIND.format):
        try:
            files.peek(path, _KIND)
        except KVPluginsError as error:
            raise KVPluginsError(f"{error} It is left as it is. Delete it first, or name another output.") from error


def _invalid(path: Path, error: Exception) -> KVPluginsError:
    return KVPluginsError(f"{os.fspath(path)!r} is not a valid calibration file: {error!r}.")
