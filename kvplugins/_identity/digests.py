"""Digests and samples of a tensor's contents. They are the same on every device."""

import hashlib

import numpy as np
import torch
from torch import Tensor

_ROW_WORDS = 1021  # a prime, so that these rows do not line up with those of a weight
_CHUNK_ROWS = 128  # on a CPU, so that the second sum finds them in the processor's cache
_GOLDEN = 0.6180339887498949  # the fractions of its multiples spread evenly, and never repeat


def digest(tensor: Tensor) -> str:
    """The SHA-256 of a tensor's bytes, in row-major order."""
    return hashlib.sha256(_as_bytes(tensor).cpu().numpy().data).hexdigest()


def weight_digest(tensor: Tensor) -> str:
    """A digest of the dtype, the shape and every number, at the speed of memory and with no copy off the device.

    The bytes are laid out as a table of 64-bit integers, and only the sums of its rows and columns are hashed.
    """
    hashed = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if not tensor.is_meta:
        data = _as_bytes(tensor)
        table_bytes = len(data) - len(data) % (8 * _ROW_WORDS)
        if table_bytes:
            hashed.update(_sums(data[:table_bytes]).cpu().numpy().data)
        hashed.update(data[table_bytes:].cpu().numpy().data)
    return hashed.hexdigest()[:32]


def _sums(data: Tensor) -> Tensor:
    """Those of the table's rows, and then those of its columns."""
    if data.storage_offset() % 8 or data.data_ptr() % 8:  # only aligned bytes can be viewed as 64-bit integers
        data = data.clone()
    table = data.view(torch.int64).view(-1, _ROW_WORDS)
    if not table.is_cpu:
        return torch.cat([table.sum(1), table.sum(0)])
    # NumPy, since waking torch's threads for each chunk is slow on a busy machine.
    rows = []
    columns = np.zeros(_ROW_WORDS, np.int64)
    for chunk in table.split(_CHUNK_ROWS):
        rows.append(chunk.numpy().sum(1))
        columns += chunk.numpy().sum(0)
    return torch.from_numpy(np.concatenate([*rows, columns]))


def _as_bytes(tensor: Tensor) -> Tensor:
    """A tensor's bytes in row-major order, uint8 `[bytes]`. It is a view if they lie so."""
    flat = tensor.detach().flatten()
    if not len(flat):
        return flat.new_empty(0, dtype=torch.uint8)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def scattered(length: int, count: int) -> list[int]:
    """Up to `count` indices below `length`. Evenly spaced ones might all fall in one column of a matrix."""
    if length <= count:
        return list(range(length))
    return [int(index * _GOLDEN % 1 * length) for index in range(1, count + 1)]
