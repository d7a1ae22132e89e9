"""Which spec a call of `generate` asks for. It can stand in the arguments, a generation config or the model's defaults.

In each of those places it has two forms: `cache_implementation="plugin:kivi"`, and the *shipped* form
`cache_config={"kvplugins": "kivi"}`, with which a published model still loads where kvplugins is not imported.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from transformers import GenerationConfig

from .._errors import KVPluginsError
from .._spec import PREFIX, parse
from . import prompt_learning

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")

_SHIPPED_KEY = "kvplugins"
# Values of `cache_implementation` that choose nothing. Older checkpoints say "hybrid", which generate drops.
_NO_CHOICE = (None, "hybrid")


class Asked(NamedTuple):
    spec: str
    """With its prefix, as in `plugin:kivi`."""
    cache_config: Any = None
    """As the user gave it. `options` checks it."""
    is_default: bool = False
    """A default gives way to a cache that the caller passes."""

    @property
    def options(self) -> dict[str, Any]:
        if not isinstance(self.cache_config, dict | None):
            raise KVPluginsError(f"cache_config must be a dict of options, not {type(self.cache_config).__name__}.")
        return without_spec(self.cache_config) or {}

    @property
    def is_auto(self) -> bool:
        """Whether it asks only for exact results, which any other cache gives too."""
        terms = [str(term) for term in parse(self.spec)]
        return terms == ["auto"] and not any(self.options.values())


def is_spec(implementation: object) -> bool:
    return isinstance(implementation, str) and implementation.startswith(PREFIX)


def without_spec(cache_config: Any) -> Any:
    """`cache_config` without a shipped spec."""
    if not isinstance(cache_config, dict):
        return cache_config
    return {name: value for name, value in cache_config.items() if name != _SHIPPED_KEY}


def cache_argument(kwargs: Mapping[str, Any]) -> Any:
    """The cache among keyword arguments, under its name or a deprecated one."""
    return next((kwargs[name] for name in CACHE_ARGUMENTS if kwargs.get(name) is not None), None)


def default_of(model: Any) -> Asked | None:
    """The spec that the model runs when a call names no cache."""
    for config in _default_configs(model):
        implementation = getattr(config, "cache_implementation", None)
        cache_config = getattr(config, "cache_config", None)
        spec = implementation if is_spec(implementation) else _shipped_spec(cache_config)
        if spec is not None:
            return Asked(spec, cache_config, is_default=True)
        if implementation not in _NO_CHOICE:  # the default is a stock cache
            return None
    return None


def asked_by(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], default: Asked | None) -> Asked | None:
    """The spec of a call: that of its keywords, or else of its generation config, or else `default`."""
    config = _given_config(args, kwargs)
    cache_config = given_options(model, args, kwargs)
    if "cache_implementation" in kwargs:
        implementation = kwargs["cache_implementation"]
    else:
        implementation = _shipped_spec(kwargs.get("cache_config"))
        if implementation is None:
            implementation = getattr(config, "cache_implementation", None)
        if implementation in _NO_CHOICE:
            implementation = _shipped_spec(cache_config)
        # Some models pass their own defaults on in a config.
        if default and implementation in (None, default.spec):
            return default if cache_config is None else default._replace(cache_config=cache_config)
    if not is_spec(implementation):
        return None
    names_no_options = cache_config is None and "cache_config" not in kwargs
    default_options_fit = default is None or default.spec == implementation
    if names_no_options and default_options_fit:
        cache_config = _default_options(model)
    return Asked(implementation, cache_config)


def given_options(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The `cache_config` of a call, unless it is only the model's default."""
    if "cache_config" in kwargs:
        return kwargs["cache_config"]
    options = getattr(_given_config(args, kwargs), "cache_config", None)
    return None if options == _default_options(model) else options


def _given_config(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The generation config among the arguments, by position or by name, or None."""
    config = next((item for item in args if isinstance(item, GenerationConfig)), kwargs.get("generation_config"))
    # A draft model gets a copy of the main model's config, which says nothing about the draft's cache.
    return None if getattr(config, "is_assistant", False) else config


def _default_options(model: Any) -> Any:
    return getattr(getattr(model, "generation_config", None), "cache_config", None)


def _shipped_spec(cache_config: Any) -> str | None:
    if not isinstance(cache_config, dict):
        return None
    spec = cache_config.get(_SHIPPED_KEY)
    if spec is None:
        return None
    if not isinstance(spec, str):
        raise KVPluginsError(
            f"cache_config[{_SHIPPED_KEY!r}] must be a spec such as 'kivi', not {type(spec).__name__}."
        )
    return PREFIX + spec.removeprefix(PREFIX)


def _default_configs(model: Any) -> Iterator[Any]:
    """Where people put a default, by priority. transformers itself reads only the model's generation config."""
    for owner in (prompt_learning.wrapper_of(model), model):
        yield getattr(owner, "generation_config", None)
    for name in ("language_model", "decoder"):
        yield getattr(getattr(model, name, None), "generation_config", None)
    config = getattr(model, "config", None)
    yield config
    for name in ("text_config", "decoder"):
        yield getattr(config, name, None)
