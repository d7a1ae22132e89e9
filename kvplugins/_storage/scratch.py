"""Finds out whether a function needs memory beside its results, by watching the torch operators that it calls."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from .entries import Entries


def needs_scratch(function: Callable[[Entries], Entries], tokens: Entries) -> bool:
    """False only for what a kernel's wrapper does: allocate just the results, and take views of them and of `tokens`.

    An operator that is not torch's own may allocate unseen, so it counts as needing scratch.
    """
    try:
        with _Watch() as watch:
            results = _memory_of(function(tokens).values())
        others = _memory_of(watch.outputs) - results - _memory_of(tokens.values())
        return watch.saw_foreign_operator or bool(others) or _memory_of(watch.allocated) != results
    except Exception:  # it cannot be watched; an error of its own comes again when it is called in earnest
        return True


def _memory_of(tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    return {x.untyped_storage() for x in tensors}


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.outputs: list[Tensor] = []
        self.allocated: list[Tensor] = []
        self.saw_foreign_operator = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch would stop compiling a function that it first meets here."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, (tuple, list)) else (result,)
        self.outputs += [x for x in outputs if isinstance(x, Tensor)]
        if "empty" in func.name():
            self.allocated.append(result)
        self.saw_foreign_operator |= func.namespace not in ("aten", "prim")
        return result
