"""Attaches a pool to one model: takes the place of its `generate`, and tells which calls choose their own cache."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import update_wrapper
from typing import Any

from .._errors import KVPluginsError
from .._spec import PREFIX, parse
from .asked import cache_argument, given_options, is_spec

Function = Callable[..., Any]


class Attached:
    """Stands in for `model.generate` until `detach`, and hands `serve` the arguments of each call by name."""

    def __init__(self, model: Any, serve: Callable[[dict[str, Any]], Any]) -> None:
        if isinstance(vars(model).get("generate"), Attached):
            raise KVPluginsError("Another pool is attached to this model. Call its detach() first.")
        update_wrapper(self, model.generate, updated=())
        self._model = model
        self._serve = serve
        self._replaced = vars(model).get("generate")
        """A `generate` that the model itself had, in place of its class's."""
        parameters = inspect.signature(model.generate).parameters.values()
        self._positional_names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._is_active = True
        model.generate = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_active:  # somebody kept it after `detach`, or wrapped it in turn
            return self.original(self._model)(*args, **kwargs)
        named = dict(zip(self._positional_names, args))
        if len(named) < len(args) or named.keys() & kwargs.keys():
            raise KVPluginsError("With a pool attached, give generate each of these arguments once, and by name.")
        return self._serve(named | kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy or a pickle of the model gets the original `generate`, and no pool."""
        if self._replaced is not None:
            return _same, (self._replaced,)
        return getattr, (self._model, "generate")  # the copy is still empty then, so this finds the class's

    def original(self, model: Any) -> Function:
        """The `generate` that this stands in for. `model` is the attached one, or a shallow copy of it."""
        if self._replaced is not None:
            return self._replaced
        return type(model).generate.__get__(model)

    def detach(self) -> None:
        self._is_active = False
        if vars(self._model).get("generate") is not self:  # somebody has wrapped or replaced it since
            return
        if self._replaced is None:
            del self._model.generate
        else:
            self._model.generate = self._replaced


def _same(function: Function) -> Function:
    return function


def own_generate(model: Any) -> Function:
    """What `model.generate` would be without a pool."""
    generate = model.generate
    return generate.original(model) if isinstance(generate, Attached) else generate


def own_cache(model: Any, kwargs: Mapping[str, Any], spec: str | None) -> str | None:
    """How a call chooses a cache for itself, in words for a message, or None. The pool's own `spec` is no choice."""
    config = kwargs.get("generation_config")
    if cache_argument(kwargs) is not None:
        return "a cache of its own"
    if getattr(config, "is_assistant", False):
        return "the part of a draft model"
    if kwargs.get("use_cache") is False:
        return "use_cache=False"
    implementation = kwargs.get("cache_implementation") or getattr(config, "cache_implementation", None)
    is_default = implementation == model.generation_config.cache_implementation and "cache_implementation" not in kwargs
    is_ours = spec is not None and is_spec(implementation) and parse(implementation) == parse(spec)
    if implementation is not None and not (is_default or is_ours):
        return "another cache_implementation"
    if given_options(model, (), kwargs):
        return "a cache_config"
    return None


def without_cache_choice(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call for which `own_cache` finds nothing, with no trace of a default or of our spec."""
    rest = {name: value for name, value in kwargs.items() if name not in ("cache_implementation", "cache_config")}
    config: Any = rest.get("generation_config")
    if getattr(config, "cache_implementation", None) is not None:
        config = copy.copy(config)
        config.cache_implementation = None
        rest["generation_config"] = config
    return rest


def naming(spec: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `generate` that choose a spec with these options."""
    return {"cache_implementation": PREFIX + spec.strip().removeprefix(PREFIX), "cache_config": dict(options) or None}
