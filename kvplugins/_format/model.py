"""How a file describes the model that made its keys, and whether another model fits that description.

A file outlives the release of transformers that wrote it, and releases rename weights and add fields and buffers. So
names count where both models have them, and the rest is compared by contents.
"""

import cmath
import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from .._identity.digests import digest
from .._identity.value import Identity
from .._rounding import BETWEEN_MACHINES
from ..hf import compat
from ..hf.survey import RELEASE

_VERSION_1_SAMPLES = 8192


def describe(identity: Identity) -> dict[str, str]:
    """The metadata of format version 2."""
    model = {
        "weights": dict(identity.weights),
        "buffers": dict(identity.buffers),
        "derived": {item.name: {"shape": item.shape, "numbers": item.numbers} for item in identity.derived},
        "adapters": dict(identity.adapters),
        "operations": dict(identity.operations),
        "training": bool(identity.training),
        "autocast": identity.autocast,
        "transformers": RELEASE,
    }
    return {"config": json.dumps(_config(identity)), "model": json.dumps(model, separators=(",", ":"))}


def autocast(metadata: Mapping[str, str]) -> str | None:
    """The dtype of the autocast under which the keys were made, if any. Version 1 does not say."""
    if "model" not in metadata:
        return None
    dtype = json.loads(metadata["model"])["autocast"]
    return None if dtype is None else str(dtype)


def difference(metadata: Mapping[str, str], identity: Identity, model: Any) -> str | None:
    """How `model`, which has `identity`, differs from the one that a file describes."""
    if reason := _config_difference(json.loads(metadata["config"]), _config(identity)):
        return reason
    release = json.loads(metadata["model"])["transformers"] if "model" in metadata else None
    if reason := compat.cached_form_difference(model.config, release):
        return reason
    if int(metadata["version"]) == 1:
        return None if metadata["weights"] == _version_1_weights(model) else "its weights or their dtype differ"

    theirs = json.loads(metadata["model"])
    ours = json.loads(describe(identity)["model"])
    if theirs["training"] != ours["training"]:
        return "it was in training mode" if theirs["training"] else "this one is in training mode (call model.eval())"
    if _by_layer(theirs["adapters"]) != _by_layer(ours["adapters"]) or _conflict(theirs, ours, "adapters"):
        return "its PEFT adapters were others, or were otherwise active, merged or scaled"
    if name := _conflict(theirs, ours, "weights"):
        return f"its weights or their dtype differ, first in {name}"
    if _by_layer(theirs["weights"]) != _by_layer(ours["weights"]):
        return "its weights or their dtype differ"
    if name := _conflict(theirs, ours, "buffers"):
        return f"its buffer {name} differs"
    if name := _derived_conflict(theirs["derived"], ours["derived"]):
        return f"its buffer {name} differs"
    if theirs["transformers"] == RELEASE and (name := _conflict(theirs, ours, "operations")):
        return f"its {name} is a {theirs['operations'][name]!s:.80}, and this one's a {ours['operations'][name]}"
    return None


def _config(identity: Identity) -> dict[str, Any]:
    return {name: json.loads(value) for name, value in identity.config}


def _config_difference(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    """Another `model_type` explains all other differences, so it is looked at first."""
    for name in sorted(ours.keys() & theirs.keys(), key=lambda name: (name != "model_type", name)):
        # A NaN equals itself only as text, and 1 equals 1.0 only as a number.
        if json.dumps(ours[name]) != json.dumps(theirs[name]) and ours[name] != theirs[name]:
            return f"its config has {name}={theirs[name]!r:.80}, and this one has {ours[name]!r:.80}"
    return None


def _conflict(theirs: Mapping[str, Any], ours: Mapping[str, Any], table: str) -> str | None:
    """The first name that both models have in a table, with different values."""
    return next((name for name, value in ours[table].items() if theirs[table].get(name, value) != value), None)


def _by_layer(table: Mapping[str, str]) -> set[tuple[str, str]]:
    """Each value with the first number in its name. That is its layer's, which a renaming keeps."""
    return {(_first_number(name), value) for name, value in table.items()}


def _first_number(name: str) -> str:
    match = re.search(r"\.(\d+)(?=\.|$)", f".{name}")
    return match[1] if match else ""


def _derived_conflict(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    """Those of another shape do not count: some models grow a table of positions as they need it."""
    for name in sorted(ours.keys() & theirs.keys()):
        if theirs[name]["shape"] == ours[name]["shape"]:
            for a, b in zip(theirs[name]["numbers"], ours[name]["numbers"]):
                if a != b and not cmath.isclose(complex(a), complex(b), rel_tol=BETWEEN_MACHINES):
                    return name
    return None


def _version_1_weights(model: Any) -> str:
    """A hash of evenly spaced samples of each weight, whatever their names and their order."""
    digests = []
    for parameter in model.parameters():
        weight = parameter.data
        if hasattr(weight, "to_local"):  # it is sharded
            weight = weight.to_local()
        weight = weight.flatten()
        step = math.ceil(len(weight) / _VERSION_1_SAMPLES) | 1  # odd, so that the samples fall in many columns
        samples = "" if weight.is_meta else digest(weight[::step])
        digests.append(f"{weight.dtype}:{len(weight)}:{samples}")
    return hashlib.sha256(",".join(sorted(digests)).encode()).hexdigest()
