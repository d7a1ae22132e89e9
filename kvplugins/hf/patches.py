"""The places in transformers that importing kvplugins wraps. Calls without our specs or caches pass through."""

import sys
from importlib import import_module
from typing import NamedTuple

from . import compat


class Place(NamedTuple):
    module: str
    """In transformers."""
    name: str
    wrapper: str
    """Our function that wraps it, as `module.name` in this package."""


PLACES = (
    Place("generation.configuration_utils", "GenerationConfig.validate", "generation.accept_specs"),
    Place("generation.utils", "GenerationMixin.generate", "generation.track_call"),
    Place("generation.utils", "GenerationMixin._prepare_cache_for_generation", "generation.prepare_cache"),
    Place("generation.utils", "GenerationMixin.prepare_inputs_for_generation", "generation.prepare_inputs"),
    Place("masking_utils", "_preprocess_mask_arguments", "generation.pass_padding"),
    Place("masking_utils", "create_compression_mask", "generation.pass_padding"),
    Place("modeling_utils", "AttentionInterface.get_interface", "attention.serve_attention"),
    Place("modeling_utils", "PreTrainedModel.__call__", "steps.guard_steps"),
)


def install() -> None:
    """Wrap all the places, or none if one is missing. Calling it again does nothing."""
    compat.check_version()
    found = [(*compat.locate(place.module, place.name), place.wrapper) for place in PLACES]
    import_module(".pytree", __package__).register()
    for owner, attribute, wrapper in found:
        original = getattr(owner, attribute)
        if hasattr(original, "_kvplugins"):
            continue
        module, name = wrapper.split(".")
        wrapped = getattr(import_module(f".{module}", __package__), name)(original)
        wrapped._kvplugins = True
        setattr(owner, attribute, wrapped)
        for name, loaded in list(sys.modules.items()):  # models that have already imported it by name
            if name.startswith("transformers") and getattr(loaded, "__dict__", {}).get(attribute) is original:
                setattr(loaded, attribute, wrapped)
