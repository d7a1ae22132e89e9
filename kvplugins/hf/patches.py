"""The places in transformers that importing kvplugins wraps. Calls without our specs or caches pass through."""

import sys
from functools import reduce
from importlib import import_module
from typing import Any

import transformers

from .._errors import KVPluginsError

SUPPORTED = "transformers >= 5.26 (tested on 5.26 and 5.27)"

# (module, dotted name in it, our wrapper in `generation.py`)
PLACES = (
    ("generation.configuration_utils", "GenerationConfig.validate", "accept_specs"),
    ("generation.utils", "GenerationMixin.generate", "track_call"),
    ("generation.utils", "GenerationMixin._prepare_cache_for_generation", "prepare_cache"),
    ("generation.utils", "GenerationMixin.prepare_inputs_for_generation", "prepare_inputs"),
    ("masking_utils", "_preprocess_mask_arguments", "pass_padding"),
    ("masking_utils", "create_compression_mask", "pass_padding"),
)
_NEEDED = (("cache_utils", "Cache.get_compression_tail"), ("cache_utils", "get_layer_types_and_kwargs"))


def _find(module: str, name: str) -> tuple[Any, str]:
    """The owner of a place, and the attribute that holds it."""
    *path, attribute = name.split(".")
    try:
        owner = reduce(getattr, path, import_module(f"transformers.{module}"))
        getattr(owner, attribute)
    except (ImportError, AttributeError) as error:
        raise KVPluginsError(
            f"transformers {transformers.__version__} has no {module}.{name}. Install {SUPPORTED}."
        ) from error
    return owner, attribute


def install() -> None:
    """Wrap all the places, or none if one is missing. Calling it again does nothing."""
    for module, name in _NEEDED:
        _find(module, name)
    found = [(*_find(module, name), wrapper) for module, name, wrapper in PLACES]
    wrappers = import_module(".generation", __package__)
    for owner, attribute, wrapper in found:
        original = getattr(owner, attribute)
        if not hasattr(original, "_kvplugins"):
            wrapped = getattr(wrappers, wrapper)(original)
            wrapped._kvplugins = True
            setattr(owner, attribute, wrapped)
            for name, loaded in list(sys.modules.items()):  # models that have already imported it by name
                if name.startswith("transformers") and getattr(loaded, "__dict__", {}).get(attribute) is original:
                    setattr(loaded, attribute, wrapped)
