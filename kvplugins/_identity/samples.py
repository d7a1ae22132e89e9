"""Reads a few numbers of many tensors at once. That is the only way to see a write through `.data`."""

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from .digests import scattered

_RUNS = 4  # in each tensor; the cost is that of reaching a run, not of its length
_RUN_BYTES = 32


def sample(tensor: Tensor) -> bytes:
    """Of one tensor, the numbers that `Sampler` reads."""
    if tensor.is_meta or not tensor.numel():
        return b""
    return _picked(tensor, _places(tensor)).cpu().numpy().tobytes()


def _runs(tensor: Tensor) -> list[range]:
    """The row-major indices of the samples."""
    length = min(_RUN_BYTES // tensor.element_size(), tensor.numel())
    return [range(start, start + length) for start in scattered(tensor.numel() - length + 1, _RUNS)]


def _places(tensor: Tensor) -> tuple[Tensor, ...]:
    """The same as an index for each axis."""
    indices = [index for run in _runs(tensor) for index in run]
    shape = tensor.shape if tensor.ndim else (1,)
    return tuple(torch.as_tensor(axis, device=tensor.device) for axis in np.unravel_index(indices, shape))


def _picked(tensor: Tensor, places: tuple[Tensor, ...]) -> Tensor:
    return torch.atleast_1d(tensor.data)[places].view(torch.uint8)


class Sampler:
    """Reads the samples of a fixed list of tensors, again and again.

    It holds no view of the tensors, which would keep their memory alive after the model has let go of it.
    Instead it notes the addresses of the samples in host memory, and gathers them all in one call. So `read` must
    only be given tensors that have the addresses, sizes and contiguity that they had at first.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        addresses: list[int] = []
        self._indexed: dict[torch.device, list[tuple[int, tuple[Tensor, ...]]]] = defaultdict(list)
        """The tensors that cannot be read by address, by device: each one's index in the list, and its `_places`."""
        for index, tensor in enumerate(tensors):
            if tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= _RUN_BYTES and tensor.data_ptr():
                addresses += [tensor.data_ptr() + run.start * tensor.element_size() for run in _runs(tensor)]
            elif tensor.numel() and not tensor.is_meta:
                self._indexed[tensor.device].append((index, _places(tensor)))
        lowest, highest = min(addresses, default=0), max(addresses, default=0)
        self._offsets = np.array(addresses, dtype=np.intp) - lowest
        # An array with a run at every address from the first sample to the last. Only the samples may be read.
        layout = {"shape": (highest + 1 - lowest,), "strides": (1,), "typestr": f"|V{_RUN_BYTES}"}
        memory = SimpleNamespace(__array_interface__={"data": (lowest, True), "version": 3, **layout})
        self._memory = np.asarray(memory) if addresses else None

    def read(self, tensors: Sequence[Tensor]) -> list[bytes]:
        found = [] if self._memory is None else [self._memory[self._offsets].tobytes()]
        for wanted in self._indexed.values():  # one transfer for each device
            picked = [_picked(tensors[index], places) for index, places in wanted]
            found.append(torch.cat(picked).cpu().numpy().tobytes())
        return found
