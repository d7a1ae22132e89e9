"""Makes `layer.keys[...] = x` work where the storage itself cannot be handed out, as when it is encoded.

The caller gets a *draft*: a copy of the numbers, as a tensor subclass that notices each write and reports it.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import KVPluginsError

# These change a tensor or its place in the graph, and torch counts no write for them.
_UNCOUNTED_CHANGES = (
    *(Tensor.apply_, Tensor.map_, Tensor.map2_),
    *(Tensor.detach_, Tensor.requires_grad_, Tensor.requires_grad.__set__),  # type: ignore[attr-defined]
)
# These need the very tensor that attention reads, or change it unseen.
_REFUSED = (Tensor.register_hook, Tensor.retain_grad, Tensor.__dlpack__)


class Draft:
    """The copy, and what to call with it after each write. Once `on_write` is None, writes stay in the copy."""

    def __init__(self, tensor: Tensor, on_write: Callable[[Tensor], None]) -> None:
        # Not an inference tensor, which would not count its writes.
        with torch.inference_mode(False), torch.set_grad_enabled(tensor.requires_grad):
            self.tensor = tensor.clone(memory_format=torch.contiguous_format)
        self.on_write: Callable[[Tensor], None] | None = on_write

    def handed_out(self) -> Tensor:
        return Watched.of(self, self.tensor)


class Watched(Tensor):
    """A draft or a view of one. What is computed from it is a plain tensor."""

    _draft: Draft
    _plain: Tensor

    @classmethod
    def of(cls, draft: Draft, plain: Tensor) -> "Watched":
        self = plain.as_subclass(cls)
        self._draft = draft
        self._plain = plain
        return self

    def set_(self, *args: Any, **kwargs: Any) -> NoReturn:  # torch does not pass it to __torch_function__
        _refuse("set_")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Watched)]
        if not given:  # it came in a container that cannot be opened
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        versions = [x._plain._version for x in given]  # torch raises a tensor's version with each write
        args, kwargs = tree_map_only(Watched, lambda x: x._plain, (args, kwargs or {}))
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return Watched.of(given[0]._draft, args[0].detach())  # the same numbers, with writes still counted
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            given[0]._draft.tensor = args[1]
            _report(given[0]._draft)
        if func in _REFUSED:
            _refuse(func.__name__)
        result = func(*args, **kwargs)

        changed = {x._draft for x, version in zip(given, versions) if x._plain._version != version}
        if func in _UNCOUNTED_CHANGES:
            changed.add(given[0]._draft)
        for draft in changed:
            _report(draft)
        if func in (Tensor.numpy, Tensor.__array__):  # NumPy's writes would go unseen
            result.flags.writeable = False
            return result
        return _watching_views(result, {_address(x._plain): x._draft for x in given})


def _refuse(method: str) -> NoReturn:
    raise KVPluginsError(
        f"Here a layer's tensors are copies, so {method} would not reach the cache. Use the policy 'auto', "
        "or call it on a .clone(), which you can assign to the layer."
    )


def _report(draft: Draft) -> None:
    if draft.on_write is not None:
        draft.on_write(draft.tensor)


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _watching_views(result: Any, drafts: dict[int, Draft]) -> Any:
    """`result`, in which each view of one of `drafts`, known by their addresses, is watched too."""
    if type(result) is Tensor and result.layout == torch.strided and result.numel() and _address(result) in drafts:
        return Watched.of(drafts[_address(result)], result)
    if type(result) in (tuple, list) and result and isinstance(result[0], Tensor):  # as from split and unbind
        return type(result)(_watching_views(item, drafts) for item in result)
    return result
