"""The places where a model's calibration file may lie."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._format import paths
from ..hf import shipped

_STEM = "kvplugins-calibration"
SHIPPED_NAME = f"{_STEM}.safetensors"


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(home):
        home = os.path.expanduser("~/.cache")
    return Path(home, "kvplugins")


def cached_name(shape: str, mark: str) -> str:
    """`mark` tells apart the models of one `shape`."""
    return f"{_STEM}-{shape}-{mark}.safetensors"


def cached_files(shape: str) -> list[Path]:
    """Those for models of this shape."""
    return _files(cache_folder(), cached_name(shape, "*"))


def named_file(name: Any) -> Path:
    """The file that a caller names, or the one in a folder."""
    path = paths.checked(name)
    is_folder = os.path.isdir(path) or os.fsdecode(name).endswith(("/", os.sep))
    return path / SHIPPED_NAME if is_folder else path


def shipped_files(model: Any) -> Iterator[Path]:
    """Those that came with the model. The hub is asked only if none is on this machine."""
    if folder := shipped.folder_of(model):
        yield from _files(folder, f"{_STEM}*.safetensors")
    elif path := shipped.hub_file(model, SHIPPED_NAME):
        yield path


def _files(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []
