"""All that depends on the version of transformers: where its private things are, and what they are called."""

from collections.abc import Callable
from functools import reduce
from importlib import import_module
from typing import Any, NamedTuple

import transformers

from .._errors import KVPluginsError

SUPPORTED = "transformers >= 5.26 (tested on 5.26 and 5.27)"

# Each is a module of transformers and a dotted name in it.
_LAYER_TYPES = ("cache_utils", "get_layer_types_and_kwargs")
_COLLECTOR = ("utils.output_capturing", "_active_collector")
_ATTENTION_FUNCTIONS = {
    "sdpa": ("integrations.sdpa_attention", "sdpa_attention_forward"),
    "flash": ("integrations.flash_attention", "flash_attention_forward"),
    "flex": ("integrations.flex_attention", "flex_attention_forward"),
}
_NEEDED = (("cache_utils", "Cache.get_compression_tail"), _LAYER_TYPES, _COLLECTOR, *_ATTENTION_FUNCTIONS.values())


def locate(module: str, name: str) -> tuple[Any, str]:
    """The owner of a dotted name in a module of transformers, and the attribute that holds it."""
    *path, attribute = name.split(".")
    try:
        owner = reduce(getattr, path, import_module(f"transformers.{module}"))
        getattr(owner, attribute)
    except (ImportError, AttributeError) as error:
        raise KVPluginsError(
            f"transformers {transformers.__version__} has no {module}.{name}. Install {SUPPORTED}."
        ) from error
    return owner, attribute


def _get(place: tuple[str, str]) -> Any:
    return getattr(*locate(*place))


def check_version() -> None:
    """Raise if this transformers lacks something that we call."""
    for place in _NEEDED:
        locate(*place)


class LayerType(NamedTuple):
    kind: str
    window: int | None


def layer_types(decoder: Any) -> list[LayerType]:
    """The layers of a decoder's config, as transformers' own caches see them. Empty if it has no layer count."""
    try:
        kinds, options = _get(_LAYER_TYPES)(decoder)
    except AttributeError:
        return []
    return [LayerType(kind, option.get("sliding_window")) for kind, option in zip(kinds, options)]


def attention_functions() -> dict[str, Callable[..., Any]]:
    """transformers' own attention functions, under our names for them."""
    return {name: _get(place) for name, place in _ATTENTION_FUNCTIONS.items()}


def output_collector() -> Any:
    """A context variable: None, or a dict whose keys are the optional outputs that the running forward collects."""
    return _get(_COLLECTOR)


def is_collecting_hook(hook: object) -> bool:
    """Whether this forward hook is one by which transformers fills `output_collector`."""
    return getattr(hook, "__module__", None) == f"transformers.{_COLLECTOR[0]}"


def collects_outputs(function: Callable[..., Any]) -> bool:
    """Whether the model file that defines this function gets its optional outputs through `output_collector`."""
    return "capture_outputs" in function.__globals__
