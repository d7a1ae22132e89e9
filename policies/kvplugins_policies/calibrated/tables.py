"""What the codec derives from a calibration. All caches share it, and it lives as long as the calibration does."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch

import kvplugins

from ..kernels.transform import Coder, Transform
from ..kernels.turning import turning_of
from .allocation import ROLES, Calibration, head_bytes


@dataclass
class _Tables:
    head_bytes: dict[float, dict[tuple[int, str], tuple[int, ...]]] = field(default_factory=dict)
    transforms: dict[object, Transform] = field(default_factory=dict)


# Threads need no lock: at worst two derive the same table.
_tables: WeakKeyDictionary[Calibration, _Tables] = WeakKeyDictionary()


def transform_of(calibration: Calibration, bits: float, layer: kvplugins.Layer, device: torch.device) -> Transform:
    tables = _tables.get(calibration) or _tables.setdefault(calibration, _Tables())
    key = bits, layer.index, layer.rotation, device
    if (found := tables.transforms.get(key)) is None:
        if layer.index not in calibration:
            raise kvplugins.KVPluginsError(
                f"Layer {layer.index} cached nothing while the model was calibrated, so it cannot be encoded. Leave "
                f"it exact with layers={{'{layer.index}': 'auto'}}."
            )
        with torch.inference_mode(False), torch.no_grad():
            if bits not in tables.head_bytes:
                tables.head_bytes[bits] = head_bytes(calibration, bits)
            keys, values = (
                Coder(
                    basis=calibration[layer.index][f"{role}.basis"].to(device),
                    mean=calibration[layer.index][f"{role}.mean"].to(device),
                    head_bytes=tables.head_bytes[bits][layer.index, role],
                    turning=turning_of(layer.rotation, device) if role == "keys" else None,
                )
                for role in ROLES
            )
        found = tables.transforms[key] = Transform(keys, values)
    return found
