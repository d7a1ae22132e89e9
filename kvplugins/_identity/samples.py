"""Reads a few numbers of many tensors at once. That is the only way to see a write through `.data`."""

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from .digests import as_bytes, scattered

SAMPLES = 8


def sample(tensor: Tensor) -> bytes:
    """Of one tensor, what `Sampler` reads."""
    if tensor.is_meta:
        return b""
    return as_bytes(tensor)[_byte_offsets(tensor)].cpu().numpy().tobytes()


def _byte_offsets(tensor: Tensor) -> list[int]:
    size = tensor.element_size()
    return [index * size + byte for index in scattered(tensor.numel(), SAMPLES) for byte in range(size)]


class Sampler:
    """It holds no view of the tensors, which would keep their memory alive after the model has let go of it.

    Instead it notes the addresses of the samples in host memory, and gathers them all in one call. So `read` must
    only be given tensors that have the addresses, sizes and contiguity that they had at first.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        addresses: list[int] = []
        self._elsewhere: dict[torch.device, list[tuple[int, tuple[Tensor, ...]]]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            if tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr():
                start = tensor.data_ptr()
                addresses += [start + offset for offset in _byte_offsets(tensor)]
            elif tensor.numel() and not tensor.is_meta:
                places = torch.tensor(scattered(tensor.numel(), SAMPLES), device=tensor.device)
                self._elsewhere[tensor.device].append((index, torch.unravel_index(places, tensor.shape or (1,))))
        lowest, highest = min(addresses, default=0), max(addresses, default=0)
        self._offsets = np.array(addresses, dtype=np.intp) - lowest
        # An array over all that lies between the samples. Nothing but those may be read from it.
        interface = {"data": (lowest, True), "shape": (highest + 1 - lowest,), "typestr": "|u1", "version": 3}
        self._memory = np.asarray(SimpleNamespace(__array_interface__=interface)) if addresses else None

    def read(self, tensors: Sequence[Tensor]) -> list[bytes]:
        found = [] if self._memory is None else [self._memory.take(self._offsets).tobytes()]
        for wanted in self._elsewhere.values():  # one transfer for each device
            picked = [torch.atleast_1d(tensors[index].data)[places].view(torch.uint8) for index, places in wanted]
            found.append(torch.cat(picked).cpu().numpy().tobytes())
        return found
