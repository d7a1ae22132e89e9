"""What the codec derives from a calibration. All caches share it, and it lives as long as the calibration does."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch

import kvplugins

from ..kernels.transform import Coder, Transform
from ..kernels.turning import turning_of
from .allocation import Calibration, HeadBytes, head_bytes


@dataclass
class _Tables:
    head_bytes_by_bits: dict[float, HeadBytes] = field(default_factory=dict)
    transforms: dict[object, Transform] = field(default_factory=dict)


# Threads need no lock: at worst two derive the same table.
_tables: WeakKeyDictionary[Calibration, _Tables] = WeakKeyDictionary()


def transform_of(calibration: Calibration, bits: float, layer: kvplugins.Layer, device: torch.device) -> Transform:
    """The same object for the same arguments, so that the kernels can keep what they derive from it."""
    tables = _tables.get(calibration)
    if tables is None:
        tables = _tables.setdefault(calibration, _Tables())
    key = bits, layer.index, layer.rotation, device
    transform = tables.transforms.get(key)
    if transform is None:
        transform = _new_transform(calibration, tables, bits, layer, device)
        tables.transforms[key] = transform
    return transform


def _new_transform(
    calibration: Calibration, tables: _Tables, bits: float, layer: kvplugins.Layer, device: torch.device
) -> Transform:
    if layer.index not in calibration:
        raise kvplugins.KVPluginsError(
            f"Layer {layer.index} cached nothing while the model was calibrated, so it cannot be encoded. Leave "
            f"it exact with layers={{'{layer.index}': 'auto'}}."
        )

    def coder(role: str) -> Coder:
        return Coder(
            basis=calibration[layer.index][f"{role}.basis"].to(device),
            mean=calibration[layer.index][f"{role}.mean"].to(device),
            head_bytes=tables.head_bytes_by_bits[bits][layer.index, role],
            turning=turning_of(layer.rotation, device) if role == "keys" else None,
        )

    with torch.inference_mode(False), torch.no_grad():  # the tables serve later calls in any mode
        if bits not in tables.head_bytes_by_bits:
            tables.head_bytes_by_bits[bits] = head_bytes(calibration, bits)
        return Transform(keys=coder("keys"), values=coder("values"))
