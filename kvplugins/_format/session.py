"""The session file. docs/sessions.md describes the format."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .. import _identity as identity
from .._errors import KVPluginsError

FORMAT = "kvplugins-session"
VERSION = 1
AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Saved:
    spec: str
    overrides: dict[str, str]
    tokens: Tensor
    cache: dict[str, Tensor]
    checkpoints: dict[int, dict[str, Tensor]]


def checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    names = sorted(tensors)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digests = pool.map(identity.digest, [tensors[name] for name in names])
        listing = [[name, str(tensors[name].dtype), list(tensors[name].shape), d] for name, d in zip(names, digests)]
    fields = sorted([name, value] for name, value in metadata.items() if name != "checksum")
    return hashlib.sha256(json.dumps([fields, listing], separators=(",", ":")).encode()).hexdigest()


def write(path: AnyPath, saved: Saved, model: Any) -> None:
    tensors = {"tokens": saved.tokens} | {f"cache/{name}": x for name, x in saved.cache.items()}
    tensors |= {f"checkpoint/{at}/{name}": x for at, group in saved.checkpoints.items() for name, x in group.items()}
    tensors = _separate(tensors)
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "spec": saved.spec,
        "layers": json.dumps(saved.overrides),
        "checkpoints": json.dumps(sorted(saved.checkpoints)),
        "config": json.dumps(identity.config_fields(model)),
        "weights": identity.weights_fingerprint(model),
    }
    metadata["checksum"] = checksum(metadata, tensors)
    target = Path(path).expanduser().resolve()
    try:
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".kvplugins-") as folder:
            save_file(tensors, draft := Path(folder, "session"), metadata)
            draft.chmod(0o600)  # it holds the conversation
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
            draft.replace(target)
    except (OSError, SafetensorError) as error:
        raise KVPluginsError(
            f"Cannot save the session to {os.fspath(path)!r}: {error}. Name a file in a writable folder with room."
        ) from error


def _separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors needs them: dense, on the CPU, and each the whole of a storage of its own."""
    separate, addresses = {}, set()
    for name, x in tensors.items():
        storage = x.untyped_storage()
        is_whole = x.is_contiguous() and x.nbytes == storage.nbytes() and storage.data_ptr() not in addresses
        addresses.add(storage.data_ptr())
        separate[name] = x.detach().to("cpu", copy=not is_whole, memory_format=torch.contiguous_format)
    return separate


def read(path: AnyPath, model: Any) -> Saved:
    name, source = repr(os.fspath(path)), Path(path).expanduser()
    if not source.is_file():
        raise KVPluginsError(f"There is no session file at {name}.")
    try:
        with safe_open(source, "pt") as opened:
            metadata = opened.metadata() or {}
            _check_format(name, metadata)
            tensors = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
    except OSError as error:
        raise KVPluginsError(f"Cannot read the session file {name}: {error}.") from error
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise KVPluginsError(f"{name} {_diagnose(source)}. Save the session again. ({error})") from error
    if metadata.get("checksum") != checksum(metadata, tensors):
        raise KVPluginsError(f"{name} was altered or corrupted: its checksum does not match. Save the session again.")
    try:
        if reason := identity.difference(model, json.loads(metadata["config"]), metadata["weights"]):
            raise KVPluginsError(f"{name} was saved with another model: {reason}. Load it with that model.")
        checkpoints = {int(at): _under(f"checkpoint/{at}/", tensors) for at in json.loads(metadata["checkpoints"])}
        overrides = json.loads(metadata["layers"])
        return Saved(metadata["spec"], overrides, tensors["tokens"], _under("cache/", tensors), checkpoints)
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise KVPluginsError(f"{name} is not a valid session file: {error!r}.") from error


def _check_format(name: str, metadata: Mapping[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != FORMAT or not (version.isascii() and version.isdigit()):
        raise KVPluginsError(f"{name} is a safetensors file, but not a kvplugins session, or its header was altered.")
    if int(version) > VERSION:
        raise KVPluginsError(
            f"{name} has the newer format version {version}; this reads up to {VERSION}. Upgrade kvplugins."
        )


def _diagnose(source: Path) -> str:
    """Why safetensors could not open a file: it starts with the length of a JSON header, which lists the tensors."""
    size = source.stat().st_size
    with source.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header = opened.read(min(max(length, 1), size))
    if header and not header.startswith(b"{"):
        return "is not a session file"
    try:
        needed = max(entry["data_offsets"][1] for key, entry in json.loads(header).items() if key != "__metadata__") + 0
    except (ValueError, LookupError, TypeError, RecursionError):
        needed = 0
    return "is truncated" if size < 8 + length + needed else "was altered or corrupted"


def _under(folder: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(folder): x for name, x in tensors.items() if name.startswith(folder)}
