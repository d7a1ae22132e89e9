"""Lists what shapes a model's keys: its tensors, its modules' settings and its config.

This only walks the model. `_identity/` makes digests of what it finds, and watches those places for changes.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import transformers
from torch import Tensor, nn

from . import peft
from .frequencies import names_frequencies

RELEASE: str = transformers.__version__
# Fields that say how a model was loaded or is called, not what it computes.
_INCIDENTAL = {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "return_dict"}
_INCIDENTAL |= {"output_attentions", "output_hidden_states", "bos_token_id", "eos_token_id", "pad_token_id"}
# Children that stand for the module around them: under PEFT and under torch.compile.
_TRANSPARENT = ("base_layer", "_orig_mod")
_PLAIN_TYPES = {bool, int, float, str, list, dict, type(None)}
_CONFIG_DEPTH = 4
_CHECKPOINTING = "gradient_checkpointing"


class Slot(NamedTuple):
    """A place in a module that holds a tensor."""

    name: str
    kind: Literal["weight", "buffer", "derived"]
    """A derived buffer is one that checkpoints do not hold."""
    table: dict[str, Any]
    """The module's own dict of parameters or of buffers, which has the tensor under `key`."""
    key: str
    offloaded: Mapping[str, Tensor] | None
    """Where accelerate keeps the module's tensors between forward passes, if it does."""
    in_adapter: bool
    """Whether PEFT added it."""

    @property
    def tensor(self) -> Tensor:
        return self.table[self.key]

    def contents(self) -> Tensor:
        """The tensor's numbers, even while it is offloaded."""
        if self.tensor.is_meta and self.offloaded is not None:
            return self.offloaded[self.key].to(self.tensor.dtype)
        return self.tensor


@dataclass
class Survey:
    """Names are as in the model without PEFT and torch.compile. Adapters that are not in effect are left out."""

    slots: list[Slot] = field(default_factory=list)
    unset: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    """Places for a tensor that hold None, such as a missing bias."""
    children: list[dict[str, Any]] = field(default_factory=list)
    """Each module's own dict of its children."""
    settings: list[tuple[nn.Module, tuple[str, ...]]] = field(default_factory=list)
    """Each module, with those of its attributes that the rest of the survey depends on."""
    adapters: dict[str, str] = field(default_factory=dict)
    """The state of each PEFT layer that is in effect, by the layer's name."""
    operations: dict[str, str] = field(default_factory=dict)
    """The class of each module that holds nothing, such as an activation, by the module's name."""
    training: list[str] = field(default_factory=list)
    """The names of the modules in training mode."""
    is_random: bool = False
    """Whether one of those has dropout or other noise."""
    setup: list[str] = field(default_factory=list)
    """How the model runs: its attention implementations, its modules' classes, and gradient checkpointing."""


def survey(model: Any) -> Survey:
    found = Survey(setup=[str(config._attn_implementation) for config in _configs(model.config)])
    _visit(found, model, "")
    return found


def _visit(
    found: Survey, module: Any, path: str, in_adapter: bool = False, entries: Mapping[str, str] | None = None
) -> None:
    """`path` is the module's name and a dot. With `entries`, only those of its contents count, under those names."""
    settings = ["training"]
    if hasattr(type(module), "_rescale_layers"):
        module._rescale_layers()  # RWKV would do this to its weights at the start of its next forward pass
        settings.append("layers_are_rescaled")
    if module.training:
        settings += _note_training(found, module, path)
    _note_tensors(found, module, path, in_adapter, entries)

    children = {name: child for name, child in module._modules.items() if child is not None}
    if module._modules:
        found.children.append(module._modules)
    layer = peft.adapter_layer(module)
    if layer is not None:
        settings += layer.settings
        if layer.state is not None:
            found.adapters[path.removesuffix(".")] = layer.state
        for added in layer.children:
            _visit(found, added.module, f"{path}{added.name}.", in_adapter=True, entries=added.entries)
        children = {name: child for name, child in children.items() if name in _TRANSPARENT}
    elif not in_adapter and "_orig_mod" not in children:
        _note_own_module(found, module, path.removesuffix("."))
    found.settings.append((module, tuple(settings)))

    for name, child in children.items():
        if name in _TRANSPARENT:
            _visit(found, child, path, in_adapter)
        elif entries is None:
            _visit(found, child, f"{path}{name}.", in_adapter)
        elif name in entries:
            _visit(found, child, f"{path}{entries[name]}.", in_adapter)


def _note_training(found: Survey, module: nn.Module, path: str) -> list[str]:
    """Note what matters only in training mode. Return the names of the attributes that decide it."""
    settings = _noise_rates(module)
    if any(getattr(module, name) > 0 for name in settings) or _config_has_noise(module):
        found.is_random = True
    if hasattr(module, _CHECKPOINTING):
        settings.append(_CHECKPOINTING)
        found.setup.append(f"{path}{_CHECKPOINTING}={getattr(module, _CHECKPOINTING)}")
    return settings


def _note_own_module(found: Survey, module: nn.Module, name: str) -> None:
    found.setup.append(f"{name}:{type(module).__qualname__}")
    if module.training:
        found.training.append(name)
    if not (module._modules or module._parameters or module._buffers):
        found.operations[name] = type(module).__name__


def _note_tensors(found: Survey, module: Any, path: str, in_adapter: bool, entries: Mapping[str, str] | None) -> None:
    offloaded = _offloaded(module)
    for table in (module._parameters, module._buffers):
        for key, tensor in table.items():
            if tensor is None:
                found.unset.append((table, key))
            elif (entries is None or key in entries) and not _is_rewritten(module, key):
                name = path + (key if entries is None else entries[key])
                found.slots.append(Slot(name, _kind(module, table, key), table, key, offloaded, in_adapter))


def _kind(module: nn.Module, table: dict[str, Any], key: str) -> Literal["weight", "buffer", "derived"]:
    if table is module._parameters:
        return "weight"
    return "derived" if key in module._non_persistent_buffers_set else "buffer"


def _offloaded(module: nn.Module) -> Mapping[str, Tensor] | None:
    hook = vars(module).get("_hf_hook")  # accelerate's: one hook, or a sequence of them
    hooks: Any = getattr(hook, "hooks", [hook])
    return next((each.weights_map for each in hooks if getattr(each, "offload", False)), None)


def _is_rewritten(module: Any, key: str) -> bool:
    """Whether the model writes this buffer as it runs: rotary frequencies that follow the length of the sequence."""
    if not names_frequencies(key):
        return False
    kind = getattr(module, "rope_type", "")
    if isinstance(kind, dict):  # one for each layer type
        kind = kind.get(key.removesuffix("_inv_freq"), "")
    return "dynamic" in kind or kind == "longrope"


@lru_cache(maxsize=4096)
def _names_noise(name: str) -> bool:
    return re.search("dropout|pdrop|layerdrop|drop_p|drop_rate|jitter|noise", name) is not None


def _noise_rates(module: nn.Module) -> list[str]:
    """The attributes that make a module random in training mode, if they are above zero."""
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return ["p"]
    return [name for name, value in vars(module).items() if _names_noise(name) and isinstance(value, int | float)]


def _config_has_noise(module: nn.Module) -> bool:
    """Some modules read their rate from the config at each call."""
    fields = getattr(vars(module).get("config"), "__dict__", {})
    return any(isinstance(value, float) and value > 0 and _names_noise(name) for name, value in fields.items())


def drops_the_cache(model: Any) -> bool:
    """Under gradient checkpointing, layers in training mode ignore the cache that they are given."""
    return any(module.training and getattr(module, _CHECKPOINTING, False) for module in model.modules())


def plain_tensors(tensor: Any) -> list[Tensor]:
    """The tensors that hold the numbers of a sharded or quantized one. Any other holds its own."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [x for part in inner if isinstance(part, Tensor) for x in plain_tensors(part)]


def config_fields(model: Any) -> dict[str, Any]:
    """The config's fields, flattened, as JSON would give them back."""
    return dict(_flattened(json.loads(model.config.to_json_string(use_diff=False)), ""))


def _flattened(fields: dict[str, Any], path: str) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if name.startswith("_") or name in _INCIDENTAL:
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{path}{name}.")
        else:
            yield path + name, value


def config_values(model: Any) -> dict[str, Any]:
    """What `config_fields` is made from, which is far quicker to get and to compare. Copy it to keep it."""
    return _attributes(model.config, _CONFIG_DEPTH)


def _attributes(holder: object, depth: int) -> dict[str, Any]:
    """Inner configs and other objects are opened too, since they need not know how to compare themselves."""
    attributes = dict(vars(holder))
    for name, value in attributes.items():
        if type(value) in _PLAIN_TYPES:  # nearly all, and quick to tell
            continue
        if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, dict | Enum):
            attributes[name] = _attributes(value, depth - 1) if depth else None
    return attributes


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in type(config).sub_configs:
        inner = vars(config).get(name)
        if isinstance(inner, transformers.PreTrainedConfig):
            yield from _configs(inner)
