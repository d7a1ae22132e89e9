"""Places stored tokens in host memory or in files."""

import os
import tempfile
import warnings
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import IO, Literal

import torch
from torch import Tensor

import kvplugins

from . import _pinned

_SAVES_NOTHING = "offloaded(to='cpu') saves nothing for a model on the CPU or on MPS; to='disk' does"
_IN_HOST_MEMORY = ("cpu", "mps")  # Apple's GPUs have no memory of their own
_BYTES_PER_WRITE = 1 << 20


@dataclass(frozen=True)
class Offloaded(kvplugins.Placement):
    """The same data in host memory (`to="cpu"`) or in memory-mapped files (`to="disk"`, in `directory`)."""

    to: Literal["cpu", "disk"] | None = None
    directory: str | None = None

    def __post_init__(self) -> None:
        if self.directory is not None and self.to == "cpu":
            raise ValueError("directory applies to to='disk' only.")
        if self.directory is not None and not os.path.isdir(os.path.expanduser(self.directory)):
            raise ValueError(f"the directory {self.directory!r} does not exist. Create it, or name another.")

    def for_layer(self, layer: kvplugins.Layer) -> kvplugins.Policy:
        """Without `to`, it chooses the nearest place that frees the layer's device."""
        if self.to is not None:
            return self
        if self.directory or layer.device in _IN_HOST_MEMORY:
            return replace(self, to="disk")
        return replace(self, to="cpu")

    @property
    def on_disk(self) -> bool:
        return self.to == "disk"

    def remark(self, layer: kvplugins.Layer) -> str:
        if self.on_disk:
            return "on disk"
        if layer.device in _IN_HOST_MEMORY:
            return _SAVES_NOTHING
        return "in host memory"

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        nbytes = prod(shape) * dtype.itemsize
        if self.on_disk:
            return self._map_file(nbytes).view(dtype).view(shape)
        if device.type == "cuda":
            return _pinned.empty(nbytes, device).view(dtype).view(shape)
        if device.type in _IN_HOST_MEMORY:
            warnings.warn(_SAVES_NOTHING, stacklevel=1)
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _map_file(self, size: int) -> Tensor:
        """Map a new file that has no name, so that it is private and disappears with the process, however that ends."""
        if os.name != "posix":
            raise kvplugins.KVPluginsError("offloaded(to='disk') needs Linux or macOS. Use to='cpu' or kivi instead.")
        # Not the temporary folder, which is often memory.
        directory = Path(os.path.expanduser(self.directory or os.environ.get("XDG_CACHE_HOME") or "~/.cache"))
        try:
            if self.directory is None:
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=directory) as file:
                _claim_space(file, size)
                # Unlike the mmap module, torch keeps no descriptor open, and a cache has hundreds of buffers.
                return torch.from_file(
                    f"/dev/fd/{file.fileno()}", shared=True, size=size, dtype=torch.uint8, device="cpu"
                )
        except (OSError, RuntimeError) as error:
            raise kvplugins.KVPluginsError(
                f"Cannot put {size:,} bytes of the cache on the disk at {str(directory)!r}: {error}. "
                "Free some space, or name a writable folder with offloaded(directory=...)."
            ) from error


def _claim_space(file: IO[bytes], size: int) -> None:
    """A full disk raises an error here. A write through the map would end the process with SIGBUS instead."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        for written in range(0, size, _BYTES_PER_WRITE):
            file.write(bytes(min(_BYTES_PER_WRITE, size - written)))
        file.flush()
