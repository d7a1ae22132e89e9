"""Finds out whether a function needs memory beside its results, by watching the torch operators that it calls."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .entries import Entries


def needs_scratch(function: Callable[[Entries], Entries], tokens: Entries) -> bool:
    """Whether it makes any tensor but views of `tokens` and its results. A kernel that writes those directly does not.

    An operator that is not torch's own may allocate unseen, so it counts as needing scratch.
    """
    with _Watch() as watch:
        results = function(tokens)
    expected = {x.untyped_storage() for x in (*tokens.values(), *results.values())}
    return watch.saw_foreign_operator or any(x.untyped_storage() not in expected for x in watch.outputs)


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []
        self.saw_foreign_operator = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, (tuple, list)) else (result,)
        self.outputs += [x for x in outputs if isinstance(x, Tensor)]
        self.saw_foreign_operator |= func.namespace not in ("aten", "prim")
        return result
