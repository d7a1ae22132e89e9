"""Puts a function in the place of one model's `generate`, and takes it out again."""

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
    """It is an attribute of the model, and hands `serve` the arguments by name. Copies of the model go without it."""

    def __init__(self, model: Any, serve: Callable[[dict[str, Any]], Any]) -> None:
        if isinstance(vars(model).get("generate"), Attached):
            raise KVPluginsError("Another pool is attached to this model. Call its detach() first.")
        update_wrapper(self, model.generate, updated=())
        self._model, self._serve = model, serve
        self.replaced = vars(model).get("generate")
        """A `generate` that the model itself had, in place of its class's."""
        parameters = inspect.signature(model.generate).parameters.values()
        self._names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        self._is_active = True
        model.generate = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self._names, args))
        if not self._is_active:  # somebody kept it, or wrapped it in turn
            return self.original(self._model)(*args, **kwargs)
        if len(named) < len(args) or named.keys() & kwargs.keys():
            raise KVPluginsError("With a pool attached, give generate each of these arguments once, and by name.")
        return self._serve(named | kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.replaced is not None:
            return _same, (self.replaced,)
        return getattr, (self._model, "generate")  # the copy is still empty then, so this finds the class's

    def original(self, model: Any) -> Function:
        return self.replaced or type(model).generate.__get__(model)

    def detach(self) -> None:
        self._is_active = False
        if vars(self._model).get("generate") is not self:
            return
        if self.replaced is None:
            del self._model.generate
        else:
            self._model.generate = self.replaced


def _same(function: Function) -> Function:
    return function


def own_generate(model: Any) -> Function:
    """What `model.generate` would be without a pool."""
    generate = model.generate
    return generate.original(model) if isinstance(generate, Attached) else generate


def own_cache(model: Any, kwargs: Mapping[str, Any], spec: str | None) -> str | None:
    """How a call chooses a cache for itself, if it does. Naming `spec` is no choice of its own."""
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
    return "a cache_config" if given_options(model, (), kwargs) else None


def without_cache_choice(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call for which `own_cache` finds nothing, with no trace of a default or of our spec."""
    rest = {name: value for name, value in kwargs.items() if name not in ("cache_implementation", "cache_config")}
    config: Any = rest.get("generation_config")
    if getattr(config, "cache_implementation", None) is not None:
        config = rest["generation_config"] = copy.copy(config)
        config.cache_implementation = None
    return rest


def naming(spec: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `generate` that choose a spec with these options."""
    return {"cache_implementation": PREFIX + spec.strip().removeprefix(PREFIX), "cache_config": dict(options) or None}
