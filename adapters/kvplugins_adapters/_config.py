"""Reading configs, whose fields go by many names."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import kvplugins


def decoder_of(config: Any) -> Any:
    """The config of the text decoder, which multimodal and encoder-decoder configs wrap."""
    return config.get_text_config(decoder=True)


def config_of(decoder: Any, layer: kvplugins.Layer) -> Any:
    """The decoder's config as one layer sees it. T5's lists only as many layers as its encoder has."""
    listed = getattr(decoder, "per_layer_config", None) or ()  # not every release of transformers has it
    return listed[layer.index] if layer.index < len(listed) else decoder


def first_set(config: Any, *names: str) -> Any:
    """The first of these fields that has a value, or None."""
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def change_layers(
    architecture: kvplugins.Architecture, changes: Callable[[kvplugins.Layer], dict[str, Any]]
) -> kvplugins.Architecture:
    return replace(architecture, layers=tuple(replace(layer, **changes(layer)) for layer in architecture.layers))
