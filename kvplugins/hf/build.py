"""From a model or its config to a plan and a cache."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from transformers import PreTrainedConfig

from .._architecture import Architecture
from .._errors import KVPluginsError
from .._plan import Plan
from .._planner import make_plan
from .._registry import registry
from . import compat
from .cache import PluginCache, PluginEncoderDecoderCache
from .frequencies import loaded_rotations
from .layers import first_description
from .steps import guard_peft


def describe(model: Any, max_tokens: int | None = None) -> Architecture:
    """Ask the adapters about a model or a config, and add what only a loaded model knows."""
    config = getattr(model, "config", model)
    if not isinstance(config, PreTrainedConfig):
        raise KVPluginsError(
            f"Expected a transformers model or config, not {type(model).__name__}. Load one with from_pretrained."
        )
    architecture, built_in = _adapted(config, model if isinstance(model, torch.nn.Module) else None)

    if max_tokens:
        max_tokens += architecture.prefix_tokens
    facts: dict[str, Any] = {"max_tokens": max_tokens}
    rotations = {}
    if isinstance(model, torch.nn.Module):
        loaded: Any = model
        facts |= {"dtype": loaded.dtype, "device": loaded.device.type.replace("meta", "cpu")}
        rotations = loaded_rotations(model, architecture.layers, built_in.layers)
        if hasattr(loaded, "generate") and not loaded._supports_default_dynamic_cache():
            architecture = replace(architecture, takes_cache=False)
    elif accelerator := torch.accelerator.current_accelerator(check_available=True):
        facts["device"] = accelerator.type
    layers = architecture.layers if architecture.takes_cache else ()
    layers = tuple(replace(layer, rotation=rotations.get(layer.rotation, layer.rotation), **facts) for layer in layers)
    return replace(architecture, layers=tuple(compat.with_cached_sizes(config, layer) for layer in layers))


def _adapted(config: Any, model: torch.nn.Module | None) -> tuple[Architecture, Architecture]:
    """The description after all adapters, and that after the built-in ones alone, whose priority is negative."""
    if not registry().adapters:
        raise KVPluginsError(" ".join(["No adapter is installed. Reinstall kvplugins with pip.", *registry().failures]))
    architecture = first_description(config, model)
    claims = sorted(registry().adapters, key=lambda claim: claim.value.priority)
    built_in = architecture
    for priority, peers in groupby(claims, lambda claim: claim.value.priority):
        packages: dict[str, None] = {}
        for claim in peers:
            adapted = claim.value.adapt(config, architecture)
            if not isinstance(adapted, Architecture):
                raise KVPluginsError(f"The adapter {claim.name!r} of {claim.package} must return an Architecture.")
            if adapted != architecture:
                packages[claim.package] = None
            architecture = adapted
        if len(packages) > 1:
            raise KVPluginsError(
                f"The adapters of {' and '.join(packages)} both describe {config.model_type} at the same priority. "
                "Uninstall all but one."
            )
        if priority < 0:
            built_in = architecture
    return architecture, built_in


def plan(model: Any, spec: str = "auto", **options: Any) -> Plan:
    """Say which policy each layer of a model gets, and why. Takes the arguments of `make_cache`; loads no weights."""
    return make_plan(model, describe(model), spec, options)


def build_cache(plan: Plan) -> Any:
    if not plan.architecture.takes_cache:
        raise KVPluginsError(
            "This model takes no cache: it keeps its own state, if any. Call it without one, or use kvplugins.Session."
        )
    if plan.has_stand_ins:
        raise KVPluginsError(
            f"{plan.spec} needs the model's calibration, which is found by its weights. Pass the loaded model in place "
            "of its config, or name the file with calibration=."
        )
    guard_peft()
    cache = PluginCache(plan)
    return PluginEncoderDecoderCache(cache) if plan.architecture.encoder_decoder else cache


def make_cache(model: Any, spec: str = "auto", **options: Any) -> PluginCache | PluginEncoderDecoderCache:
    """Make an empty `transformers.Cache` for a model or its config.

    `options` are those of a one-policy spec, and `layers`: a dict from indices or slices to specs that replace `spec`.
    `calibration` names a file to use in place of the one that would be found, and `cross_attention` a codec for an
    encoder-decoder's cross-attention.
    """
    return build_cache(plan(model, spec, **options))
