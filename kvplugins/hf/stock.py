"""transformers' own caches, which `kvplugins compare` and the benchmarks measure ours against."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from transformers import DynamicCache, QuantizedCache, StaticCache

from .._parts import storage_bytes
from .survey import plain_tensors

CacheMaker = Callable[[int], Any]
"""Makes an empty cache for at most so many tokens."""


def stock_caches(config: Any, bits: int = 4) -> dict[str, CacheMaker]:
    """The stock caches. The quantized ones raise if their package is missing or the model is not one they serve."""
    return {
        "stock dynamic": lambda tokens: DynamicCache(config=config),
        "stock static": lambda tokens: StaticCache(config=config, max_cache_len=tokens),
        f"stock quanto {bits}-bit": lambda tokens: QuantizedCache("quanto", config, nbits=bits),
        # Axis 1 is far better than HQQ's default.
        f"stock HQQ {bits}-bit": lambda tokens: QuantizedCache("hqq", config, nbits=bits, axis_key=1, axis_value=1),
    }


def cache_bytes(cache: Any) -> int:
    """The bytes that any cache, ours or stock, has allocated in memory."""
    if hasattr(cache, "nbytes"):
        return cache.nbytes
    return storage_bytes(_tensors([vars(layer) for layer in cache.layers]))


def _tensors(value: object) -> Iterator[Tensor]:
    """Those in nested containers. Of quanto's packed tensors, the plain ones inside."""
    if isinstance(value, Tensor):
        yield from plain_tensors(value)
    elif isinstance(value, dict):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
