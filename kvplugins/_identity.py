"""Tells whether a saved session belongs to a model."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_SAMPLES_PER_WEIGHT = 8192
# Fields that say how a model was loaded or is called, not what it computes.
_INCIDENTAL = {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "return_dict"}
_INCIDENTAL |= {"output_attentions", "output_hidden_states", "bos_token_id", "eos_token_id", "pad_token_id"}


def digest(tensor: Tensor) -> str:
    """The SHA-256 of a tensor's bytes, in row-major order."""
    dense = tensor.detach().cpu().flatten()
    if dense.stride(0) != 1:
        dense = dense.clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(dense.view(torch.uint8).numpy().data if dense.numel() else b"").hexdigest()


def config_fields(model: Any) -> dict[str, Any]:
    """The config's fields, flattened, as JSON would give them back."""

    def walk(fields: dict[str, Any], path: str) -> Iterator[tuple[str, Any]]:
        for name, value in fields.items():
            if not name.startswith("_") and name not in _INCIDENTAL:
                yield from walk(value, f"{path}{name}.") if isinstance(value, dict) else [(path + name, value)]

    return dict(walk(json.loads(model.config.to_json_string(use_diff=False)), ""))


def weights_fingerprint(model: Any) -> str:
    """A hash of evenly spaced samples of each weight. It ignores their names and order, which releases change."""
    digests = []
    for parameter in model.parameters():
        weight = getattr(parameter.data, "to_local", lambda data=parameter.data: data)().flatten()
        step = -(-len(weight) // _SAMPLES_PER_WEIGHT) | 1
        digests.append(f"{weight.dtype}:{len(weight)}:{'' if weight.is_meta else digest(weight[::step])}")
    return hashlib.sha256(",".join(sorted(digests)).encode()).hexdigest()


def difference(model: Any, config: dict[str, Any], weights: str) -> str | None:
    """How `model` differs from the one described. Fields that only one version of transformers has do not count."""
    ours = config_fields(model)
    for name in sorted(ours.keys() & config.keys(), key=lambda name: (name != "model_type", name)):
        if json.dumps(ours[name]) != json.dumps(config[name]) and ours[name] != config[name]:
            return f"its config has {name}={config[name]!r:.80}, and this one has {ours[name]!r:.80}"
    return None if weights == weights_fingerprint(model) else "its weights or their dtype differ"
