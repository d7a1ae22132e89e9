"""Writes and reads our safetensors files, which have a format, a version and a checksum."""

import hashlib
import json
import os
import stat
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from .._errors import KVPluginsError
from .._identity.digests import digest
from . import paths

_ENTRY_BYTES = 80  # in a header, beside a tensor's name and shape: its dtype and offsets


class Kind(NamedTuple):
    """A kind of file: sessions or calibrations."""

    noun: str
    """What errors call such a file. Its `format` is `kvplugins-<noun>`."""
    version: int
    """The newest."""
    fix: str
    """What to do about a damaged one."""
    mode: int
    """Who may read it."""

    @property
    def format(self) -> str:
        return f"kvplugins-{self.noun}"


def checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    """Of all the other metadata and all tensors, as docs/sessions.md defines it."""
    names = sorted(tensors)
    digests = _digests([tensors[name] for name in names])
    listing = [[name, str(tensors[name].dtype), list(tensors[name].shape), d] for name, d in zip(names, digests)]
    fields = sorted([name, value] for name, value in metadata.items() if name != "checksum")
    return hashlib.sha256(json.dumps([fields, listing], separators=(",", ":")).encode()).hexdigest()


def _digests(tensors: list[Tensor]) -> list[str]:
    if not threading.main_thread().is_alive():  # Python is shutting down, and its pools take no more work
        return [digest(x) for x in tensors]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(digest, tensors))


def write(path: Path, kind: Kind, fields: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
    """Replace `path` atomically. `fields` go into the metadata."""
    separate = _separate(tensors)
    metadata = {"format": kind.format, "version": str(kind.version), **fields}
    metadata["checksum"] = checksum(metadata, separate)
    try:
        with paths.replacing(path, kind.mode) as draft:
            if paths.is_utf8(draft):
                save_file(separate, draft, metadata)
            else:
                draft.write_bytes(save(separate, metadata))
    except (OSError, SafetensorError) as error:
        raise KVPluginsError(
            f"Cannot save the {kind.noun} to {os.fspath(path)!r}: {error}. Name a file in a writable folder with room."
        ) from error


def most_bytes(fields: Mapping[str, str], tensors: Mapping[str, Tensor]) -> int:
    """A bound on what `write` writes: the tensors, and a JSON header that lists them and the fields."""
    listed = sum(len(json.dumps([name, x.shape])) + _ENTRY_BYTES for name, x in tensors.items())
    return sum(x.nbytes for x in tensors.values()) + listed + len(json.dumps(dict(fields))) + 3 * _ENTRY_BYTES


def _separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors needs them: dense, on the CPU, and each the whole of a storage of its own."""
    separate = {}
    addresses = set()
    for name, x in tensors.items():
        storage = x.untyped_storage()
        is_whole = x.is_contiguous() and x.nbytes == storage.nbytes() and storage.data_ptr() not in addresses
        addresses.add(storage.data_ptr())
        separate[name] = x.detach().to("cpu", copy=not is_whole, memory_format=torch.contiguous_format)
    return separate


def read(path: Path, kind: Kind) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata and the tensors, which are as they were written."""
    with _opened(path, kind) as opened:
        metadata = opened.metadata()
        tensors = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
    if metadata.get("checksum") != checksum(metadata, tensors):
        raise KVPluginsError(f"{os.fspath(path)!r} was altered or corrupted: its checksum does not match.{kind.fix}")
    return metadata, tensors


def peek(path: Path, kind: Kind, *names: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata and a few tensors, without a look at the checksum."""
    with _opened(path, kind) as opened:
        return opened.metadata(), {name: opened.get_tensor(name) for name in names}


@contextmanager
def _opened(path: Path, kind: Kind) -> Iterator[Any]:
    name = repr(os.fspath(path))
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise KVPluginsError(f"There is no {kind.noun} file at {name}: it is not a regular file.")
        with path.open("rb") as file:  # first, since safetensors reports a file that it may not read as missing
            utf8_path = path if paths.is_utf8(path) else f"/dev/fd/{file.fileno()}"
            with safe_open(utf8_path, "pt") as opened:
                _check_format(name, kind, opened.metadata() or {})
                yield opened
    except FileNotFoundError as error:
        raise KVPluginsError(f"There is no {kind.noun} file at {name}.") from error
    except OSError as error:
        raise KVPluginsError(
            f"Cannot read the {kind.noun} file {name}: {error}. Check its path and permissions."
        ) from error
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise KVPluginsError(f"{name} {_diagnose(path, kind)}.{kind.fix} ({error})") from error


def _check_format(name: str, kind: Kind, metadata: Mapping[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != kind.format or not (version.isascii() and version.isdigit()):
        raise KVPluginsError(
            f"{name} is a safetensors file, but not a kvplugins {kind.noun}, or its header was altered."
        )
    if int(version) > kind.version:
        raise KVPluginsError(
            f"{name} has the newer format version {version}; this reads up to {kind.version}. Upgrade kvplugins."
        )


def _diagnose(source: Path, kind: Kind) -> str:
    """Why safetensors could not open a file: it starts with the length of a JSON header, which lists the tensors."""
    size = source.stat().st_size
    with source.open("rb") as opened:
        header_bytes = int.from_bytes(opened.read(8), "little")
        header = opened.read(min(max(header_bytes, 1), size))
    if header and not header.startswith(b"{"):
        return f"is not a {kind.noun} file"
    try:
        ends = [entry["data_offsets"][1] for key, entry in json.loads(header).items() if key != "__metadata__"]
        needed = 8 + header_bytes + max(ends)
    except (ValueError, LookupError, TypeError, RecursionError):
        needed = 8 + header_bytes
    return "is truncated" if size < needed else "was altered or corrupted"


def under(folder: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those whose names start with `folder`, by the rest of their names."""
    return {name.removeprefix(folder): x for name, x in tensors.items() if name.startswith(folder)}
