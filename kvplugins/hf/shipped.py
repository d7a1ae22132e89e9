"""Finds the files that a model came with, such as a calibration: in its folder, or on the hub."""

import os
from pathlib import Path
from typing import Any

from transformers.utils import cached_file


def name_of(model: Any) -> str:
    """The hub id or the folder that a model or a config was loaded from. Empty if there is none."""
    config = getattr(model, "config", model)
    return str(config.name_or_path or "")


def folder_of(model: Any) -> Path | None:
    name = name_of(model)
    return Path(name) if os.path.isdir(name) else None


def hub_file(model: Any, name: str) -> Path | None:
    """A file of the very revision that the model was loaded from. The hub's cache remembers it, or its absence."""
    config = getattr(model, "config", model)
    commit = getattr(config, "_commit_hash", None)
    if not commit:
        return None
    try:
        found = cached_file(name_of(model), name, revision=commit, _commit_hash=commit)
    except (OSError, ValueError):
        return None
    return Path(found) if found else None
