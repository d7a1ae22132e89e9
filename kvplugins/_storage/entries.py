"""Named tensors that have one entry for each token, or for each block, along axis 2."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Entries = dict[str, Tensor]
"""Each is `[rows, heads, entries, ...]`, and is named by its role and what it is: `keys.tokens`, `values.codes`.

One that is named as `values.codes@2` is `[rows, 1, entries, ...]`, and belongs to that head alone.
"""

Role = Literal["keys", "values"]
Index = TypeVar("Index", Tensor, NDArray[np.int64])

KEYS, VALUES = "keys.tokens", "values.tokens"
TOKENS_OF: dict[Role, str] = {"keys": KEYS, "values": VALUES}

_MANY_PICKS = 16  # from here on, `picked` is faster on the CPU than torch's gather
_INTEGERS: dict[int, torch.dtype] = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FULLY_SUPPORTED = {*_INTEGERS.values(), torch.int8, torch.bool, torch.complex64, torch.complex128}
_FULLY_SUPPORTED |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def movable(x: Tensor) -> Tensor:
    """`x`, or a view of its bits as integers if torch cannot index its dtype in every way, as float8 or uint16."""
    return x if x.dtype in _FULLY_SUPPORTED else x.view(_INTEGERS[x.dtype.itemsize])


def named(role: str, tensors: Mapping[str, Tensor]) -> Entries:
    """With `role` before each name: `codes` becomes `keys.codes`."""
    return {f"{role}.{name}": x for name, x in tensors.items()}


def of_role(role: str, entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Invert `named`."""
    prefix = f"{role}."
    return {name.removeprefix(prefix): x for name, x in entries.items() if name.startswith(prefix)}


def head_of(name: str, x: Tensor) -> int | None:
    """The head that has this tensor to itself, if one has."""
    _, at, head = name.rpartition("@")
    if at and head.isdecimal() and x.shape[1] == 1:
        return int(head)
    return None


def its_heads(by_head: Tensor, name: str, x: Tensor) -> Tensor:
    """Of `[rows, heads, ...]`, the heads that the tensor `x` has."""
    head = head_of(name, x)
    if head is None or by_head.shape[1] == 1:
        return by_head
    return by_head.narrow(1, head, 1)


def with_axes_of(leading: Tensor, x: Tensor) -> Tensor:
    """`leading` stands for the first axes of `x`. Give it the others too, of size 1, so that it broadcasts."""
    return leading.view(*leading.shape, *[1] * (x.ndim - leading.ndim))


def count_of(entries: Entries) -> int:
    return next(iter(entries.values())).shape[2]


def concatenated(runs: Sequence[Entries]) -> Entries:
    """The runs one after another. A single run is not copied."""
    if len(runs) == 1:
        return runs[0]
    return {name: torch.cat([run[name] for run in runs], 2) for name in runs[0]}


def with_rows(x: Tensor, rows: Sequence[int] | None) -> Tensor:
    """These rows of `x`, in this order. None is all of them."""
    if rows is None:
        return x
    if len(set(rows)) == 1:
        return x.narrow(0, rows[0], 1).expand(len(rows), *x.shape[1:])
    return x.index_select(0, torch.tensor(rows, device=x.device))


def take(x: Tensor, index: Tensor) -> Tensor:
    """Gather along axis 2 of `[batch, heads, entries, ...]` by `[batch or 1, heads or 1, picks]`."""
    if x.dtype not in _FULLY_SUPPORTED:
        return take(movable(x), index).view(x.dtype)
    index = index.to(x.device)
    if x.is_cpu and x.ndim > 3 and index.shape[2] >= _MANY_PICKS:
        rows, heads = (torch.arange(count, device=x.device) for count in x.shape[:2])
        return picked(x, rows.view(-1, 1, 1), heads.view(1, -1, 1), index)
    return x.gather(2, with_axes_of(index, x).expand(*x.shape[:2], -1, *x.shape[3:]))


def picked(x: Tensor, rows: Index, heads: Index, entries: Index) -> Tensor:
    """`x[rows, heads, entries]`. Where it can, it copies whole entries, which is several times faster."""
    if x.dtype not in _FULLY_SUPPORTED:
        return picked(movable(x), rows, heads, entries).view(x.dtype)
    size = x.shape[3:].numel()  # of one entry
    strides = x.stride()
    is_dense = all(strides[axis] == x.shape[axis + 1 :].numel() for axis in range(3, x.ndim))
    if x.requires_grad or not (x.numel() and is_dense) or any(stride % size for stride in strides[:3]):
        return x[tuple(torch.as_tensor(index, device=x.device) for index in (rows, heads, entries))]
    # See the memory as a table with one entry a line, and select lines.
    by_row, by_head, by_entry = (stride // size for stride in strides[:3])
    last = (x.shape[0] - 1) * by_row + (x.shape[1] - 1) * by_head + (x.shape[2] - 1) * by_entry
    index = rows * by_row + heads * by_head + entries * by_entry
    flat = x.as_strided((last + 1, size), (size, 1))
    return flat.index_select(0, torch.as_tensor(index.ravel(), device=x.device)).view(*index.shape, *x.shape[3:])


def tracks_gradients(entries: Entries) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in entries.values())
