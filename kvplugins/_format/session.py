"""The session file. docs/sessions.md describes the format."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from .._calibration.value import Calibration
from .._errors import KVPluginsError
from .._identity.value import Identity
from . import calibration as calibration_format
from . import files
from . import model as model_format

VERSION = 2
FIX = " Save the session again."
_KIND = files.Kind(noun="session", version=VERSION, fix=FIX, mode=0o600)  # it holds a chat
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Saved:
    """The contents of a session file."""

    spec: str
    overrides: dict[str, str]
    tokens: Tensor
    cache: dict[str, Tensor]
    """The cache's `state()`."""
    checkpoints: dict[int, dict[str, Tensor]]
    """By the length at which each was taken."""
    identity: Identity
    """Of the model that made the keys."""
    calibrations: tuple[Calibration, ...] = ()
    version: int = VERSION
    realm: str = ""
    """In a pool's file, a digest of all that a prompt must have in common with it."""


def write(path: Path, saved: Saved) -> None:
    files.write(path, _KIND, *_contents(saved))


def most_bytes(saved: Saved) -> int:
    """A bound on the size of the file."""
    return files.most_bytes(*_contents(saved))


def _contents(saved: Saved) -> tuple[dict[str, str], dict[str, Tensor]]:
    metadata, tensors = calibration_format.to_fields(saved.calibrations)
    tensors["tokens"] = saved.tokens
    tensors |= {f"cache/{name}": x for name, x in saved.cache.items()}
    for length, state in saved.checkpoints.items():
        tensors |= {f"checkpoint/{length}/{name}": x for name, x in state.items()}
    metadata |= {
        "spec": saved.spec,
        "layers": json.dumps(saved.overrides),
        "checkpoints": json.dumps(sorted(saved.checkpoints)),
        **model_format.describe(saved.identity),
    }
    if saved.realm:
        metadata["realm"] = saved.realm
    return metadata, tensors


def read_tokens_and_checkpoints(path: Path) -> tuple[Tensor, list[int]]:
    """The tokens, and the lengths of the checkpoints. It reads nothing else, and so cannot check them."""
    metadata, tensors = files.peek(path, _KIND, "tokens")
    try:
        return tensors["tokens"], [int(at) for at in json.loads(metadata["checkpoints"])]
    except _MALFORMED as error:
        raise KVPluginsError(f"{os.fspath(path)!r} is not a valid session file: {error!r}.") from error


def read(path: Path, model: Any, identity: Identity) -> Saved:
    """Read a file, and check that `model`, which has `identity`, is the one that made it."""
    name = repr(os.fspath(path))
    metadata, tensors = files.read(path, _KIND)
    try:
        if reason := model_format.difference(metadata, identity, model):
            raise KVPluginsError(f"{name} was saved with another model: {reason}. Load it with that model.")
        lengths = json.loads(metadata["checkpoints"])
        return Saved(
            spec=metadata["spec"],
            overrides=dict(json.loads(metadata["layers"])),
            tokens=tensors["tokens"],
            cache=files.under("cache/", tensors),
            checkpoints={int(at): files.under(f"checkpoint/{at}/", tensors) for at in lengths},
            identity=replace(identity, autocast=model_format.autocast(metadata)),
            calibrations=calibration_format.from_fields(metadata, tensors),
            version=int(metadata["version"]),
            realm=metadata.get("realm", ""),
        )
    except _MALFORMED as error:
        raise KVPluginsError(f"{name} is not a valid session file: {error!r}.") from error
