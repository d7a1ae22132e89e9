"""The host's place in transformers' attention interface: it makes a layer's mask, and lets its codec attend."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from .._attention import masks
from .._attention.handles import Handle, step_behind
from .dialects import SDPA, UNKNOWN, Call, dialect_of

Function = Callable[..., Any]


def serve_attention(get_interface: Function) -> Function:
    """Put `_attend` before whichever attention function a model asks for."""

    @wraps(get_interface)
    def wrapper(*args: Any, **kwargs: Any) -> Function:
        function = get_interface(*args, **kwargs)
        if function is None or torch.compiler.is_compiling():  # no handle enters a graph
            return function
        return partial(_attend, function)

    return wrapper


def _attend(function: Function, /, *args: Any, **options: Any) -> Any:
    """Takes and returns what `function` does: (module, query, key, value, mask) to (output, weights)."""
    if len(args) not in (4, 5) or not isinstance(args[2], Handle):
        return function(*args, **options)
    if (step := step_behind(*args[1:4])) is None:
        return function(*args, **options)
    module, query, key, value, *rest = args
    mask = rest[0] if rest else options.pop("attention_mask", None)
    dialect, snapshot = dialect_of(function) or UNKNOWN, step.snapshot

    if snapshot.length < snapshot.seen:
        mask = dialect.mask_for_layer(mask, snapshot, query)
        if isinstance(bias := options.get("position_bias"), Tensor):
            options["position_bias"] = masks.for_layer(bias, snapshot, query.shape[1])

    if step.offered and (request := dialect.read(Call(function, module, query, key, value, mask, options))):
        output = step.attend(query, *request)
        if output is not None:
            return output.transpose(1, 2).contiguous(), None

    if dialect not in (SDPA, UNKNOWN):  # torch's SDPA, wherever it is called from, does better with the handles
        key, value = key.plain(), value.plain()
    if rest:
        return function(module, query, key, value, mask, **options)
    return function(module, query, key, value, attention_mask=mask, **options)
