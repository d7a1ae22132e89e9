"""The host's place in transformers' attention interface: it makes a layer's mask, and lets its codec attend."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .._attention import masks
from .._attention.handles import Handle, step_behind
from .._attention.step import Step
from .._errors import KVPluginsError
from .._fixed.step import MARK, FixedStep
from .dialects import SDPA, UNKNOWN, Call, Dialect, dialect_in_graph, dialect_of

Function = Callable[..., Any]


def serve_attention(get_interface: Function) -> Function:
    """Put `_attend` before whichever attention function a model asks for."""

    @wraps(get_interface)
    def wrapper(*args: Any, **kwargs: Any) -> Function | None:
        function = get_interface(*args, **kwargs)
        if function is None:
            return None
        return partial(_attend_in_graph if torch.compiler.is_compiling() else _attend, function)

    return wrapper


def _attend(function: Function, /, *args: Any, **options: Any) -> Any:
    """Takes and returns what `function` does: (module, query, key, value, mask) to (output, weights)."""
    if len(args) not in (4, 5) or not isinstance(args[2], Handle):
        return function(*args, **options)
    if (step := step_behind(args[1], args[2], args[3])) is None:
        return function(*args, **options)
    module, query, key, value, *rest = args
    mask = rest[0] if rest else options.pop("attention_mask", None)
    dialect = dialect_of(function) or UNKNOWN
    if isinstance(step, FixedStep):
        call = Call(function, module, query, key, value, mask, options)
        return _attend_by_codec(step, dialect, call) or _run_own_function(dialect, call)
    if step.selector:
        step = step.narrowed(query)
        key, value = key.on(step), value.on(step)
    call = Call(function, module, query, key, value, mask, options)
    result = _attend_to_held_tokens(step, dialect, call)
    while step.listeners:
        step.listeners.pop(0)(dialect.asked(call))
    return result


def _attend_in_graph(function: Function, /, *args: Any, **options: Any) -> Any:
    """No handle enters a graph, but the keys of a fixed-shape layer carry their step."""
    if len(args) != 5:
        return function(*args, **options)
    module, query, key, value, mask = args
    step, its_values = getattr(key, MARK, (None, None))
    if step is None or its_values is None or its_values is not value:
        return function(*args, **options)
    call = Call(function, module, query, key, value, mask, options)
    dialect = dialect_in_graph(function)
    return (dialect and _attend_by_codec(step, dialect, call)) or function(*args, **options)


def _attend_to_held_tokens(step: Step, dialect: Dialect, call: Call) -> Any:
    snapshot, query = step.snapshot, call.query
    if not snapshot.is_whole:
        call = call._replace(mask=dialect.mask_for_layer(call.mask, snapshot, query))
        if isinstance(bias := call.options.get("position_bias"), Tensor):
            call.options["position_bias"] = masks.for_layer(bias, snapshot, query.shape[1])
        if snapshot.has_columns_to_hide:
            return _attend_without_holes(step, dialect, call)
    return (step.offered and _attend_by_codec(step, dialect, call)) or _run_own_function(dialect, call)


def _attend_by_codec(step: Step | FixedStep, dialect: Dialect, call: Call) -> tuple[Tensor, None] | None:
    request = dialect.read(call)
    output = None if request is None else step.attend(call.query, *request)
    return None if output is None else (output.transpose(1, 2).contiguous(), None)


def _attend_without_holes(step: Step, dialect: Dialect, call: Call) -> Any:
    """Where each head hides columns of its own, which not every attention function can be told."""
    query, request = call.query, dialect.read(call)
    if request is not None:
        request = request._replace(mask=masks.without_holes(request.mask, step.snapshot, query))
        output = step.attend(query, *request)
        is_plain = request.softcap is None and request.sink_logits is None
        if output is None and is_plain and not dialect.takes_masks_by_head:
            keys, values = step.decoded("keys"), step.decoded("values")
            output = scaled_dot_product_attention(
                query, keys, values, request.mask, scale=request.scale, enable_gqa=True
            )
        if output is not None:
            return output.transpose(1, 2).contiguous(), None
    if not dialect.takes_masks_by_head:
        raise KVPluginsError(
            "Each head must hide its own padding or evicted tokens, which this call of the model's attention cannot be "
            "told. Load the model with 'sdpa' or 'eager' attention, or use rows of equal length and uniform heads."
        )
    return _run_own_function(dialect, call._replace(mask=masks.without_holes(call.mask, step.snapshot, query)))


def _run_own_function(dialect: Dialect, call: Call) -> Any:
    key, value = call.key, call.value
    assert isinstance(key, Handle) and isinstance(value, Handle)
    if dialect not in (SDPA, UNKNOWN) or not _gains_by_handles(key.step, call.query):
        return call.function(call.module, call.query, key.plain(), value.plain(), call.mask, **call.options)
    return call.function(call.module, call.query, key, value, call.mask, **call.options)


def _gains_by_handles(step: Step | FixedStep, query: Tensor) -> bool:
    """Whether a call of torch's SDPA might still reach the codec, or spare the CPU a copy for each query head."""
    if isinstance(step, FixedStep) or step.offered:
        return True
    return query.is_cpu and query.shape[1] != step.snapshot.sites.heads
