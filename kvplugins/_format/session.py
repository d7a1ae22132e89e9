"""The session file. docs/sessions.md describes the format."""

import hashlib
import json
import os
import stat
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from .._errors import KVPluginsError
from .._identity.digests import digest
from .._identity.value import Identity
from . import model as model_format
from . import paths

FORMAT = "kvplugins-session"
VERSION = 2


@dataclass(frozen=True)
class Saved:
    spec: str
    overrides: dict[str, str]
    tokens: Tensor
    cache: dict[str, Tensor]
    checkpoints: dict[int, dict[str, Tensor]]
    identity: Identity
    """Of the model that made the keys."""
    version: int = VERSION


def checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    names = sorted(tensors)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digests = pool.map(digest, [tensors[name] for name in names])
        listing = [[name, str(tensors[name].dtype), list(tensors[name].shape), d] for name, d in zip(names, digests)]
    fields = sorted([name, value] for name, value in metadata.items() if name != "checksum")
    return hashlib.sha256(json.dumps([fields, listing], separators=(",", ":")).encode()).hexdigest()


def write(path: Path, saved: Saved) -> None:
    tensors = {"tokens": saved.tokens} | {f"cache/{name}": x for name, x in saved.cache.items()}
    tensors |= {f"checkpoint/{at}/{name}": x for at, group in saved.checkpoints.items() for name, x in group.items()}
    tensors = _separate(tensors)
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "spec": saved.spec,
        "layers": json.dumps(saved.overrides),
        "checkpoints": json.dumps(sorted(saved.checkpoints)),
        **model_format.describe(saved.identity),
    }
    metadata["checksum"] = checksum(metadata, tensors)
    try:
        with paths.replacing(path) as draft:
            if paths.is_utf8(draft):
                save_file(tensors, draft, metadata)
            else:
                draft.write_bytes(save(tensors, metadata))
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


def read(path: Path, model: Any, identity: Identity) -> Saved:
    """Read a file, and check that `model`, which has `identity`, is the one that made it."""
    name = repr(os.fspath(path))
    metadata, tensors = _contents(path, name)
    if metadata.get("checksum") != checksum(metadata, tensors):
        raise KVPluginsError(f"{name} was altered or corrupted: its checksum does not match. Save the session again.")
    try:
        if reason := model_format.difference(metadata, identity, model):
            raise KVPluginsError(f"{name} was saved with another model: {reason}. Load it with that model.")
        checkpoints = {int(at): _under(f"checkpoint/{at}/", tensors) for at in json.loads(metadata["checkpoints"])}
        return Saved(
            spec=metadata["spec"],
            overrides=dict(json.loads(metadata["layers"])),
            tokens=tensors["tokens"],
            cache=_under("cache/", tensors),
            checkpoints=checkpoints,
            identity=replace(identity, autocast=model_format.autocast(metadata)),
            version=int(metadata["version"]),
        )
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise KVPluginsError(f"{name} is not a valid session file: {error!r}.") from error


def _contents(path: Path, name: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise KVPluginsError(f"There is no session file at {name}: it is not a regular file.")
        # safetensors would report any file that it may not read as missing.
        with (
            path.open("rb") as file,
            safe_open(path if paths.is_utf8(path) else f"/dev/fd/{file.fileno()}", "pt") as opened,
        ):
            metadata = opened.metadata() or {}
            _check_format(name, metadata)
            return metadata, {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
    except FileNotFoundError as error:
        raise KVPluginsError(f"There is no session file at {name}.") from error
    except OSError as error:
        raise KVPluginsError(
            f"Cannot read the session file {name}: {error}. Check its path and permissions."
        ) from error
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise KVPluginsError(f"{name} {_diagnose(path)}. Save the session again. ({error})") from error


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
