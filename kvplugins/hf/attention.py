"""The host's place in transformers' attention interface: it makes a layer's mask, and lets its codec attend.

A model calls its attention function as `function(module, query, key, value, mask, **options)`, with tensors of
`[batch, heads, tokens, dim]`. It gets `(output, weights)` back, with an output of `[batch, queries, heads, dim]`.
Where `key` and `value` are our handles, they lead to the layer's *step* (see `_attention/`). All other calls pass.
"""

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
from .dialects import SDPA, UNKNOWN, AttentionCall, Dialect, dialect_in_graph, dialect_of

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
    """Takes and returns what `function` does."""
    if len(args) not in (4, 5):  # some models pass the mask by name
        return function(*args, **options)
    module, query, key, value = args[:4]
    step = step_behind(query, key, value) if isinstance(key, Handle) else None
    if step is None:
        return function(*args, **options)
    mask = args[4] if len(args) == 5 else options.pop("attention_mask", None)
    dialect = dialect_of(function) or UNKNOWN
    if isinstance(step, FixedStep):
        return _attend_by_codec_or_model(
            step, dialect, AttentionCall(function, module, query, key, value, mask, options)
        )
    if step.selector:
        step = step.narrowed(query)
        key, value = key.on(step), value.on(step)
    call = AttentionCall(function, module, query, key, value, mask, options)
    result = _attend_to_held_tokens(step, dialect, call)
    while step.listeners:
        listener = step.listeners.pop(0)
        listener(dialect.for_score(call))
    return result


def _attend_in_graph(function: Function, /, *args: Any, **options: Any) -> Any:
    """The same under torch.compile. No handle enters a graph, but the keys of a fixed-shape layer carry their step."""
    if len(args) != 5:
        return function(*args, **options)
    module, query, key, value, mask = args
    step, its_values = getattr(key, MARK, (None, None))
    if step is None or its_values is None or its_values is not value:
        return function(*args, **options)
    dialect = dialect_in_graph(function)
    if dialect is not None:
        result = _attend_by_codec(step, dialect, AttentionCall(function, module, query, key, value, mask, options))
        if result is not None:
            return result
    return function(*args, **options)


def _attend_to_held_tokens(step: Step, dialect: Dialect, call: AttentionCall) -> Any:
    """The model's mask and bias may cover tokens that this layer has evicted or not selected, so cut them to fit."""
    snapshot, query = step.snapshot, call.query
    if not snapshot.is_whole:
        call = call._replace(mask=dialect.mask_for_layer(call.mask, snapshot, query))
        bias = call.options.get("position_bias")
        if isinstance(bias, Tensor):
            call.options["position_bias"] = masks.for_layer(bias, snapshot, query.shape[1])
        if snapshot.has_columns_to_hide:
            return _attend_without_holes(step, dialect, call)
    if step.offered:
        return _attend_by_codec_or_model(step, dialect, call)
    return _attend_by_model(dialect, call)


def _attend_without_holes(step: Step, dialect: Dialect, call: AttentionCall) -> Any:
    """For a layer in which each head hides columns of its own. Not every attention function takes such a mask."""
    query = call.query
    request = dialect.read(call)
    if request is not None:
        request = request._replace(mask=masks.without_holes(request.mask, step.snapshot, query))
        output = step.attend(query, *request)
        if output is not None:
            return _as_result(output)
        sdpa_can_serve = request.softcap is None and request.sink_logits is None
        if sdpa_can_serve and not dialect.takes_masks_by_head:
            keys, values = step.decoded("keys"), step.decoded("values")
            output = scaled_dot_product_attention(
                query, keys, values, request.mask, scale=request.scale, enable_gqa=True
            )
            return _as_result(output)
    if not dialect.takes_masks_by_head:
        raise KVPluginsError(
            "Each head must hide its own padding or evicted tokens, which this call of the model's attention cannot be "
            "told. Load the model with 'sdpa' or 'eager' attention, or use rows of equal length and uniform heads."
        )
    return _attend_by_model(dialect, call._replace(mask=masks.without_holes(call.mask, step.snapshot, query)))


def _attend_by_codec_or_model(step: Step | FixedStep, dialect: Dialect, call: AttentionCall) -> Any:
    result = _attend_by_codec(step, dialect, call)
    return _attend_by_model(dialect, call) if result is None else result


def _attend_by_codec(step: Step | FixedStep, dialect: Dialect, call: AttentionCall) -> tuple[Tensor, None] | None:
    """None if we do not understand the call, or if the codec declines."""
    request = dialect.read(call)
    if request is None:
        return None
    output = step.attend(call.query, *request)
    return None if output is None else _as_result(output)


def _as_result(output: Tensor) -> tuple[Tensor, None]:
    """From `[batch, heads, queries, dim]` to what an attention function returns. There are no weights."""
    return output.transpose(1, 2).contiguous(), None


def _attend_by_model(dialect: Dialect, call: AttentionCall) -> Any:
    """Run the model's own function: on the handles if it can gain from them, and otherwise on plain tensors."""
    key, value = call.key, call.value
    assert isinstance(key, Handle) and isinstance(value, Handle)
    may_call_sdpa = dialect in (SDPA, UNKNOWN)
    if may_call_sdpa and _gains_by_handles(key.step, call.query):
        return call.function(call.module, call.query, key, value, call.mask, **call.options)
    return call.function(call.module, call.query, key.plain(), value.plain(), call.mask, **call.options)


def _gains_by_handles(step: Step | FixedStep, query: Tensor) -> bool:
    """Whether a call of torch's SDPA might still reach the codec, or spare the CPU a copy for each query head."""
    if isinstance(step, FixedStep) or step.offered:
        return True
    return query.is_cpu and query.shape[1] != step.snapshot.sites.heads
