"""Refuses fixed-shape buffers that cannot fit in host memory, where the system would sooner kill the process."""

import re
from pathlib import Path

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .cache import PluginCache

_LEAST_CHECKED_BYTES = 2**26  # below this, a step is not worth the time of a check


def check_fixed_buffers(cache: PluginCache, inputs: Tensor, has_dense_mask: bool) -> None:
    """Raise if a step on `inputs`, `[batch, tokens, dim]`, lacks the memory for the buffers and their mask."""
    length = cache.length_limit
    if inputs.device.type != "cpu" or length is None:
        return
    rows, tokens = inputs.shape[:2]
    buffers = 0
    if not cache.is_initialized:
        planned = rows * cache.plan.nbytes(length, encoder_tokens=0)
        buffers = max(planned - cache.nbytes, 0)
    mask = 0
    if has_dense_mask and tokens > 1:
        columns = max(layer.get_mask_sizes(tokens)[0] for layer in cache.layers if layer.kv)
        mask = tokens * columns * (1 + inputs.dtype.itemsize)  # as booleans, then as numbers
    if buffers + mask >= _LEAST_CHECKED_BYTES and not _fits(buffers + mask):
        raise KVPluginsError(
            f"There is not enough memory for max_length={length}: the cache needs {buffers:,} more bytes, and its "
            f"mask {mask:,}. Lower max_length (in generate, max_new_tokens), or use a policy that grows, such as auto."
        )


def _fits(nbytes: int) -> bool:
    try:
        torch.empty(nbytes, dtype=torch.uint8)  # never touched, so it costs nothing
        fields = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/meminfo").read_text()))
        return nbytes <= 1024 * (int(fields["MemAvailable"]) + int(fields["SwapFree"]))
    except RuntimeError:  # the allocation was refused
        return False
    except (OSError, KeyError):  # not Linux
        return True
