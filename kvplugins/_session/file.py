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

from .._errors import KVPluginsError
from ..hf.stack import by_part
from . import identity
from .prefix import MAX_CHECKPOINTS, PADDING, Prefix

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
    tensors = {
        name: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in tensors.items()
    }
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


def restore(path: AnyPath, saved: Saved, prefix: Prefix, model: Any, probe: Mapping[str, Tensor] | None) -> None:
    """Fill an empty prefix, after checking that the tensors fit together. `probe` is a model's own state, if any."""
    cache, tokens, devices = prefix.cache, saved.tokens, _layer_devices(model, prefix)
    try:
        if tokens.dtype != torch.long or tokens.ndim != 2 or (tokens.numel() and int(tokens.min()) < PADDING):
            raise KVPluginsError("Its tokens are not ids of [batch, length].")
        cache.load_state(saved.cache, devices)
        length = tokens.shape[1]
        lengths = {
            layer.get_seq_length() for layer in cache.layers if layer.parts and not layer.plan.layer.cross_attention
        }
        if cache.get_seq_length() != length or lengths - {0, length} or (length and cache.batch_size != len(tokens)):
            raise KVPluginsError("Its cache does not hold its tokens.")
        if len(saved.checkpoints) > MAX_CHECKPOINTS or not all(0 < at <= length for at in saved.checkpoints):
            raise KVPluginsError("Its checkpoints do not lie within its tokens.")
        if any(x.ndim and len(x) != len(tokens) for group in saved.checkpoints.values() for x in group.values()):
            raise KVPluginsError("Its checkpoints have other rows than its tokens.")
        for state in [cache.checkpoint(), *saved.checkpoints.values()] if probe and length else ():
            if probe and _row_shapes(state) != _row_shapes(probe):
                raise KVPluginsError("Its state has other shapes than the model's.")
        homes = {at: devices[cache.layers[int(at.split(".")[0])].plan.layer.index] for at in by_part(cache.state())}
        prefix.checkpoints = {
            length: {
                f"{at}.{name}": x.to(homes[at] if x.ndim else "cpu", copy=True)
                for at, group in by_part(checkpoint).items()
                for name, x in group.items()
            }
            for length, checkpoint in saved.checkpoints.items()
        }
    except (KVPluginsError, LookupError) as error:
        raise KVPluginsError(f"Cannot restore the session in {os.fspath(path)!r}. {error}") from error
    prefix.tokens = tokens.clone()


def _row_shapes(state: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: (x.shape[1:], x.dtype) for name, x in state.items()}


def _layer_devices(model: Any, prefix: Prefix) -> dict[int, torch.device]:
    """Where each layer computes: where the weights of the module with its `layer_idx` lie."""
    default = next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))
    devices = dict.fromkeys(range(len(prefix.cache.layers)), default)
    for module in model.modules():
        if isinstance(index := vars(module).get("layer_idx"), int):
            devices[index] = next((weight.device for weight in module.parameters() if not weight.is_meta), default)
    return devices
