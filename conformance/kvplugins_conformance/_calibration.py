"""Calibrations for the suite's models, in a folder that goes with the process."""

import atexit
import itertools
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

import kvplugins

_TOKENS = 512
_numbers = itertools.count()
_made: dict[tuple[int, frozenset[type]], tuple[Any, Path]] = {}


@cache
def _folder() -> Path:
    folder = tempfile.mkdtemp(prefix="kvplugins-conformance-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def calibrated(model: Any, spec: str) -> Path:
    """A new file. A config is measured on noise, which is what the oracle's tokens are, and a model on random ids."""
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
    if (id(model), policies) not in _made:
        _made[id(model), policies] = model, calibrated(model, spec)  # the model stays, so that its id does
    return {"calibration": str(_made[id(model), policies][1])}
