"""The places in transformers that importing kvplugins wraps. Calls without our specs or caches pass through."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from .._errors import KVPluginsError
from . import compat


class Place(NamedTuple):
    module: str
    """In transformers."""
    name: str
    wrapper: str
    """Our function that wraps it, as `module.name` in this package."""


PLACES = (
    Place("generation.configuration_utils", "GenerationConfig.validate", "generation.accept_specs"),
    Place("generation.utils", "GenerationMixin.generate", "entries.track_call"),
    Place("generation.utils", "GenerationMixin._prepare_cache_for_generation", "generation.prepare_cache"),
    Place("generation.utils", "GenerationMixin.prepare_inputs_for_generation", "generation.prepare_inputs"),
    Place("masking_utils", "_preprocess_mask_arguments", "masks.pass_padding"),
    Place("masking_utils", "create_compression_mask", "masks.pass_padding"),
    Place("masking_utils", "prepare_padding_mask", "masks.pad_for_any_offset"),
    Place("modeling_utils", "AttentionInterface.get_interface", "attention.serve_attention"),
    Place("modeling_utils", "PreTrainedModel.__call__", "steps.guard_steps"),
    Place("modeling_utils", "PreTrainedModel.get_compiled_call", "steps.begin_outside_the_graph"),
)

_BATCHING = "generation.continuous_batching.continuous_api"
_EXPORT = "integrations.executorch"

# Other ways into generation. A fork that lacks one has nothing to guard there.
ENTRIES = (
    Place("modeling_utils", "PreTrainedModel.__init_subclass__", "entries.track_subclasses"),
    Place("generation.utils", "GenerationMixin.load_custom_generate", "entries.track_custom"),
    Place(
        "generation.logits_process",
        "UnbatchedClassifierFreeGuidanceLogitsProcessor.get_unconditional_logits",
        "generation.guide_with_ours",
    ),
    Place(_BATCHING, "ContinuousMixin.generate_batch", "entries.refuse_in_batching"),
    Place(_BATCHING, "ContinuousMixin.init_continuous_batching", "entries.refuse_in_batching"),
    Place(_BATCHING, "ContinuousBatchingManager.__init__", "entries.refuse_in_batching"),
    Place(_EXPORT, "TorchExportableModuleWithStaticCache.__init__", "entries.refuse_in_export"),
    Place(_EXPORT, "TorchExportableModuleWithHybridCache.__init__", "entries.refuse_in_export"),
    Place(_EXPORT, "Seq2SeqLMExportableModule.__init__", "entries.refuse_in_export"),
    Place(_EXPORT, "export_with_dynamic_cache", "entries.refuse_in_export"),
)


def install() -> None:
    """Wrap all the places, or none if one of `PLACES` is missing. Calling it again does nothing."""
    compat.check_version()
    places = [place for place in PLACES if compat.should_have(place.module, place.name)]
    found = [(*compat.locate(place.module, place.name), place.wrapper) for place in places]
    for place in ENTRIES:
        with suppress(KVPluginsError):
            found.append((*compat.locate(place.module, place.name), place.wrapper))
    shims = compat.generation_shims()
    import_module(".pytree", __package__).register()
    for owner, attribute, wrapper in found:
        module, name = wrapper.split(".")
        _wrap(owner, attribute, getattr(import_module(f".{module}", __package__), name))
    for shim in shims:
        _wrap(*shim)


def _wrap(owner: Any, attribute: str, wrap: Callable[..., Any]) -> None:
    original = getattr(owner, attribute)
    if is_classmethod := inspect.ismethod(original):
        original = original.__func__
    if hasattr(original, "_kvplugins"):
        return
    wrapped = wrap(original)
    wrapped._kvplugins = True
    setattr(owner, attribute, classmethod(wrapped) if is_classmethod else wrapped)
    for name, loaded in list(sys.modules.items()):  # models that have already imported it by name
        if name.startswith("transformers") and getattr(loaded, "__dict__", {}).get(attribute) is original:
            setattr(loaded, attribute, wrapped)
