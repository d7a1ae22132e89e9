"""What PEFT does to a model, for sessions and pools: which of its adapters are in effect, and which forbid reuse.

Here *adapter* has PEFT's meaning. PEFT is recognized by its attributes, so that it need not be installed.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

# The attributes by which each of PEFT's layers knows which adapters to apply.
_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters")
_OBSTACLES = {
    "ADAPTION_PROMPT": "it attends to an adaption prompt beside the cache",
    "LILY": "its Lily adapter routes by the mean over all the tokens of a pass",
    "POLY": "its Poly adapter depends on task_ids",
    "SHADOW": "its shadow adapter keeps a cache of its own",
    "XLORA": "its X-LoRA adapter runs the model twice for each token",
}


def _is_from_peft(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)


def without_wrappers(model: Any) -> Any:
    """The transformers model inside PEFT's wrappers. The adapter layers are part of it."""
    while _is_from_peft(model):
        inner = model._modules.get("base_model", model._modules.get("model"))
        if inner is None:
            break
        model = inner
    return model


def configs(model: Any) -> dict[str, Any]:
    """Of each adapter that is loaded, by PEFT's wrapper or by transformers' own `add_adapter`."""
    return getattr(model, "peft_config", None) or {}


def obstacle(model: Any) -> str | None:
    """Why a token's keys would depend on more than the tokens up to it, under an adapter of this model."""
    for config in configs(model).values():
        if config.is_prompt_learning:
            return "its PEFT adapter puts virtual tokens before the prompt"
        if getattr(config, "alora_invocation_tokens", None):
            return "its aLoRA adapter turns on at tokens that may come later"
        if getattr(config, "sample_at_inference", False):
            return "its PVeRA adapter draws random numbers"
        method = getattr(config.peft_type, "value", "")
        if method in _OBSTACLES:
            return _OBSTACLES[method]
    return None


def mixes_adapters(model: Any) -> bool:
    """Whether a call with `adapter_names` is running, which chooses each row's adapter by a hook."""
    if not configs(model):
        return False
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    return any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks)


class AdapterChild(NamedTuple):
    """A module that PEFT has added. It usually is a dict with an entry for each adapter, as `lora_A` is."""

    name: str
    module: nn.Module
    entries: dict[str, str] | None
    """Those that count, each with the name to know it by. None for all of them, under their own names."""


class AdapterLayer(NamedTuple):
    """What is in effect of a module that PEFT has put around one of the model's."""

    settings: tuple[str, ...]
    """The names of the attributes that decide what is in effect."""
    state: str | None
    """Their meaning as JSON. None if the layer computes just what the model's own module does."""
    children: list[AdapterChild]


def adapter_layer(module: Any) -> AdapterLayer | None:
    """None if the module is not one of PEFT's layers."""
    if not (hasattr(type(module), "adapter_layer_names") and hasattr(module, "_active_adapter")):
        return None
    if _is_plain_lora(module):
        return _lora_layer(module)
    # Of other methods everything counts, even adapters that are not active.
    names = dict.fromkeys([*_STATE, *_plain_options(module)])  # each once, in order
    settings = tuple(name for name in names if hasattr(module, name))
    state = {name: getattr(module, name) for name in settings} | {"_active_adapter": _active(module)}
    return AdapterLayer(settings, json.dumps(state, sort_keys=True), _added_children(module, entries=None))


def _is_plain_lora(module: Any) -> bool:
    variants = {type(variant).__name__ for variant in getattr(module, "lora_variant", {}).values()}
    return (
        type(module).__module__.startswith("peft.tuners.lora.")
        and all(name.startswith("Dora") for name in variants)
        and hasattr(module, "scaling")
    )


def _lora_layer(module: Any) -> AdapterLayer:
    """Only the active adapters count, by their order and not their names. Merged ones are in the model's weights."""
    settings = (*_STATE, "scaling")
    if module.merged_adapters and module._disable_adapters:  # the next forward will unmerge them
        return AdapterLayer(settings, json.dumps("merged, but disabled"), [])
    active = [name for name in _active(module) if name in module.scaling]
    if module.merged_adapters or module._disable_adapters or not active:
        return AdapterLayer(settings, None, [])
    entries = {name: f"adapter{order}" for order, name in enumerate(active)}
    state = {"scaling": [float(module.scaling[name]) for name in active]}
    return AdapterLayer(settings, json.dumps(state), _added_children(module, entries))


def _added_children(module: Any, entries: dict[str, str] | None) -> list[AdapterChild]:
    """All but the model's own module."""
    children = module._modules.items()
    return [
        AdapterChild(name, child, entries) for name, child in children if name != "base_layer" and child is not None
    ]


def _active(module: Any) -> list[str]:
    active = module._active_adapter
    return [active] if isinstance(active, str) else list(active)


def _plain_options(module: Any) -> Iterator[str]:
    """The attributes that hold a number or a word for each adapter."""
    for name in ("scaling", *getattr(module, "other_param_names", ())):
        option = vars(module).get(name)
        if isinstance(option, dict) and all(isinstance(value, int | float | str) for value in option.values()):
            yield name
