"""Counts what code would ask of a GPU, without one: its launches, and the times that the host would wait.

    with counting() as counts:
        cache.update(keys, values, 0)  # on the meta device, which stands for the GPU
    assert len(counts.launches) <= 20 and not counts.waits

A launch is a call of a Triton kernel, or of a torch operator that computes or copies on the device. Some operators
launch more than one kernel there, so this is a lower bound. Meta tensors have no contents, so most waits raise as well.
"""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
READS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
INDEXING = {"index", "index_put", "index_put_"}
FROM_HOST_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


@dataclass
class Counts:
    launches: list[str] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)
    largest: int = 0
    """The bytes of the largest tensor that an operator made and filled."""


def tensors_in(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class Operators(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        inputs = tensors_in(args, kwargs)
        if self.waits(name, args, kwargs, inputs):
            self.counts.waits.append(name)
        result = func(*args, **kwargs)
        outputs = [x for x in tensors_in(result) if x.numel()]
        if name in ALLOCATIONS or all(x.is_cpu for x in inputs + outputs):
            return result
        known = [x.untyped_storage() for x in inputs]
        made = [x for x in outputs if not any(x.untyped_storage() is storage for storage in known)]
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if made or (writes and (outputs or result is None)):
            self.counts.launches.append(name)
            self.counts.largest = max([self.counts.largest, *(x.nbytes for x in made)])
        return result

    @staticmethod
    def waits(name, args, kwargs, inputs):
        if name == "copy_":
            is_blocking = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
            return is_blocking and args[0].is_cpu != args[1].is_cpu
        if name in ("_to_copy", "to"):
            target = next((x for x in (kwargs.get("device"), *args) if isinstance(x, torch.device)), args[0].device)
            is_blocking = not (kwargs.get("non_blocking") or any(x is True for x in args))
            return is_blocking and args[0].is_cpu != (target.type == "cpu")
        if name in INDEXING and not args[0].is_cpu:
            return any(x.dtype == torch.bool or (x.is_cpu and x.ndim) for x in tensors_in(args[1]))
        return name in READS and not inputs[0].is_cpu


class Functions(TorchFunctionMode):
    """For the waits that reach no operator."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.tolist and not args[0].is_cpu:
            self.counts.waits.append("tolist")
        result = func(*args, **(kwargs or {}))
        if func in FROM_HOST_DATA and not result.is_cpu:
            data = args[1] if func is torch.Tensor.new_tensor else args[0]
            if not isinstance(data, torch.Tensor):
                self.counts.waits.append(func.__name__)
        return result


@contextmanager
def counting():
    """Triton kernels are counted and not run, if triton has been imported."""
    counts = Counts()
    with ExitStack() as stack:
        if jit := sys.modules.get("triton.runtime.jit"):

            def launcher(kernel, grid):
                return lambda *args, **kwargs: counts.launches.append(kernel.__name__)

            stack.enter_context(mock.patch.object(jit.KernelInterface, "__getitem__", launcher))
        stack.enter_context(Functions(counts))
        stack.enter_context(Operators(counts))
        yield counts


def meta_as_cuda():
    """A context in which the policies choose for meta tensors what they would for CUDA's."""
    return mock.patch.object(torch.Tensor, "is_cuda", property(lambda x: x.is_meta), create=True)
