"""Host memory that a CUDA device can copy to and from while the host goes on.

Torch's allocator for such memory rounds each block up to a power of two, and keeps it when it is freed. A long cache
would take up to twice its size, for good. So large blocks are ordinary memory, which is registered with CUDA.
"""

import mmap
import os
import warnings
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

LARGE_BYTES = 1 << 20
"""Smaller blocks come from torch. Beams replace some in every step, and registering is slow."""
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


def empty(nbytes: int, device: torch.device) -> Tensor:
    """uint8 `[nbytes]`. Its storage has the size that it really takes, so `cache.nbytes` counts that."""
    if nbytes >= LARGE_BYTES:
        block = _registered(nbytes, device)
        if block is not None:
            return block[:nbytes]
    power_of_two = 1 << (nbytes - 1).bit_length()
    return torch.empty(power_of_two, dtype=torch.uint8, device="cpu", pin_memory=True)[:nbytes]


def _registered(nbytes: int, device: torch.device) -> Tensor | None:
    """Whole pages, since CUDA pins those, and none may be registered twice. None if CUDA refuses."""
    size = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.empty(size + mmap.PAGESIZE, np.uint8)
    start = -memory.ctypes.data % mmap.PAGESIZE
    pages = memory[start : start + size]
    with torch.cuda.device(device):  # or CUDA would set itself up on device 0 as well
        error = int(torch.cuda.cudart().cudaHostRegister(pages.ctypes.data, size, _PORTABLE))
    if error:
        # CUDA keeps the error, and torch would raise it after the model's next launch. This launch uses it up.
        with suppress(RuntimeError):
            torch.ones(1, device=device)
        warnings.warn(
            f"CUDA refused to pin host memory for offloaded (error {error}). Torch's allocator serves instead, which "
            "takes up to twice as much. If host memory is short, use offloaded(to='disk').",
            stacklevel=1,
        )
        return None
    # `pages` lives as long as any view of the tensor. At exit, CUDA may be gone already.
    weakref.finalize(pages, _release, memory, pages.ctypes.data, device, os.getpid()).atexit = False
    return torch.from_numpy(pages)


def _release(memory: object, address: int, device: torch.device, process: int) -> None:
    """Unregister the pages. `memory` is an argument only so that it is not freed before this returns."""
    if os.getpid() != process:  # a forked process cannot call CUDA
        return
    with torch.cuda.device(device):
        torch.cuda.synchronize(device)  # torch holds back only its own blocks until their copies are done
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(address))
