"""Our caches as pytrees, for `torch.export` and `tree_map`. Only fixed-shape ones are a fixed list of tensors.

torch takes a pytree apart into its tensors and an *outline* of all the rest, and builds it again from the two.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

from .._errors import KVPluginsError
from .._parts import Part
from .cache import PluginCache
from .layer import PluginLayer
from .status import Status


def _refuse(cache: PluginCache) -> NoReturn:
    raise KVPluginsError(
        f"A cache of {cache.plan.spec} is no fixed list of tensors, so it cannot be exported or mapped over. Use "
        "static(max_length=...) for that, or cache.to(device), copy.deepcopy(cache) or cache.state()."
    )


class _Unopened:
    """The one leaf of a cache without fixed shapes.

    Code that only passes its arguments through a pytree gets the cache back. Any other use of it is refused.
    """

    def __init__(self, cache: PluginCache) -> None:
        self.cache = cache

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "cache":
            raise AttributeError(name)
        _refuse(self.cache)


@dataclass(frozen=True)
class _Outline:
    """An object or a container, with the outlines of what it holds. A tensor's has nothing else."""

    kind: type
    items: tuple[tuple[Any, Any], ...] = ()


def _outline(value: Any, tensors: list[Tensor]) -> Any:
    """`value` without its tensors, which are added to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return _Outline(Tensor)
    if isinstance(value, Status):  # its other fields differ from step to step, and say nothing of a whole cache
        return _Outline(Status, (("rows", value.rows),))
    items: Any
    if type(value) is dict:
        items = value.items()
    elif type(value) in (list, tuple):
        items = enumerate(value)
    elif isinstance(value, PluginLayer):
        items = (vars(value) | {"drafts": None}).items()
    elif isinstance(value, PluginCache | Part) or _may_hold_tensors(value):
        items = vars(value).items()
    else:
        return value
    return _Outline(type(value), tuple((name, _outline(item, tensors)) for name, item in items))


def _may_hold_tensors(value: Any) -> bool:
    """Whether it is a part's helper object, and not a frozen description that all copies may share."""
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return hasattr(value, "__dict__") and not (is_frozen or callable(value))


def _filled(outline: Any, tensors: Iterator[Tensor], status: Status) -> Any:
    """The reverse of `_outline`. The cache and all its layers get the one `status`."""
    if not isinstance(outline, _Outline):
        return outline
    if outline.kind is Tensor:
        return next(tensors)
    items = {name: _filled(item, tensors, status) for name, item in outline.items}
    if outline.kind is dict:
        return items
    if outline.kind in (list, tuple):
        return outline.kind(items.values())
    value = status if outline.kind is Status else object.__new__(outline.kind)
    vars(value).update(items)
    return value


def _flatten(cache: PluginCache) -> tuple[list[Any], Any]:
    if not cache.is_compileable:
        return [_Unopened(cache)], None
    cache.check_whole()
    tensors: list[Tensor] = []
    outline = _outline(cache, tensors)
    return tensors, outline


def _flatten_with_keys(cache: PluginCache) -> tuple[list[tuple[Any, Any]], Any]:
    if not cache.is_compileable:  # torch.export asks this first
        _refuse(cache)
    tensors, outline = _flatten(cache)
    return [(pytree.SequenceKey(index), x) for index, x in enumerate(tensors)], outline


def _unflatten(leaves: Any, outline: Any) -> Any:
    if outline is not None:
        return _filled(outline, iter(leaves), Status())
    (leaf,) = leaves
    return leaf.cache if isinstance(leaf, _Unopened) else leaf


def register() -> None:
    if PluginCache not in pytree.SUPPORTED_NODES:
        pytree.register_pytree_node(PluginCache, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)
        fx_pytree.register_pytree_flatten_spec(PluginCache, lambda cache, spec: _flatten(cache)[0])
