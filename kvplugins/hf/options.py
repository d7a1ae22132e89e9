"""What `generate` will make of its keyword arguments, found out before it runs."""

import inspect
from typing import Any, NamedTuple

from transformers import GenerationMixin
from transformers.generation.configuration_utils import GenerationMode


class Options(NamedTuple):
    config: Any
    """The generation config that the call will use."""
    model_inputs: dict[str, Any]
    """The arguments that it will pass on to the model."""


def resolve(model: Any, kwargs: dict[str, Any]) -> Options:
    """Merge the arguments with the model's defaults, by the method that `generate` itself uses."""
    named = inspect.signature(GenerationMixin.generate).parameters
    others = {name: value for name, value in kwargs.items() if name not in named}
    config, model_inputs = model._prepare_generation_config(kwargs.get("generation_config"), **others)
    return Options(config, model_inputs)


def speculates(config: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call drafts tokens and verifies them, and so will crop the cache."""
    return config.get_generation_mode(kwargs.get("assistant_model")) == GenerationMode.ASSISTED_GENERATION
