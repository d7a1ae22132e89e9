"""Calibrations for the suite's models, in a folder that goes with the process."""

import atexit
import itertools
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

import kvplugins

_TOKENS = 512
_numbers = itertools.count()


class _Made(NamedTuple):
    model: Any
    """It is held so that no other gets its id."""
    file: Path


_made: dict[tuple[int, frozenset[type]], _Made] = {}  # by the id of a model or config, and the policies' classes


@cache
def _folder() -> Path:
    folder = tempfile.mkdtemp(prefix="kvplugins-conformance-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def calibrated(model: Any, spec: str) -> Path:
    """Calibrate into a new file. A config is measured on noise, like the oracle's tokens, and a model on random ids."""
    text = None
    if isinstance(model, torch.nn.Module):
        text = torch.randint(3, 12, (_TOKENS,), generator=torch.Generator().manual_seed(1), device="cpu")
    output = _folder() / f"{next(_numbers)}.safetensors"
    return kvplugins.calibrate(model, policy=spec, text=text, output=output, progress=False)


def options_for(model: Any, spec: str) -> dict[str, Any]:
    """The options that give `spec` its calibration of a model or a config, if it needs one."""
    policies = frozenset(kvplugins.plan(getattr(model, "config", model), spec).calibrations)
    if not policies:
        return {}
    key = id(model), policies
    if key not in _made:
        _made[key] = _Made(model, calibrated(model, spec))
    return {"calibration": str(_made[key].file)}
