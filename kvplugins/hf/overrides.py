"""Tells from the names in a model's code whether its own way of generating can end up with one of our caches."""

import inspect
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin

Function = Callable[..., Any]
_PREPARE = "_prepare_cache_for_generation"


def prepares_ours(cls: type) -> bool:
    """Whether the class prepares its cache with transformers' usual method, or with one that calls that."""
    prepare = getattr(cls, _PREPARE, None)
    if prepare is getattr(GenerationMixin, _PREPARE):
        return True
    return any("prepare" in name and "cache" in name for name in _names_in(prepare) - {"_prepare_static_cache"})


def may_build(cls: type, generate: Function) -> bool:
    """Whether a model's own `generate` may lead to the usual preparation of a cache, by the names in its code.

    This only lets a refusal come before the model runs. What it misses is refused when the call returns.
    """
    names: set[str] = set()
    functions = [generate]
    while functions:
        function = functions.pop()
        new = _names_in(function) - names
        names |= new
        for name in new:
            found = inspect.getattr_static(cls, name, inspect.unwrap(function).__globals__.get(name))
            if inspect.isfunction(found) and not _is_library(found):
                functions.append(found)
    return "generate" in names or (_PREPARE in names and prepares_ours(cls))


def _is_library(function: Function) -> bool:
    """Whether it belongs to torch or to the core of transformers, and so not to one model."""
    module = function.__module__ or ""
    return module.startswith(("torch.", "transformers.")) and not module.startswith("transformers.models.")


def _names_in(function: Any) -> set[str]:
    """The attributes and globals that a function mentions, in its inner functions too."""
    codes = [inspect.unwrap(function).__code__] if inspect.isfunction(function) else []
    for code in codes:
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
    return {name for code in codes for name in code.co_names}
