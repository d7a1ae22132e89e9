"""Tells whether a codec may stand in for a model's eager attention.

Each model file has an eager function of its own, and some compute more than their arguments say. So we try each on a
few random numbers, against the usual formula. And a codec returns no attention weights, so nobody may want those.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import compat

_TRIAL_QUERIES = 2
_TRIAL_TOKENS = 5
_collector = compat.output_collector()
"""Its `get` gives the outputs that transformers is collecting in this forward pass, such as `attentions`."""
_verdicts: dict[tuple[object, ...], bool] = {}
"""The results of the trials, by function, class of module and names of the options."""
_CONSTANTS_TAKE_MODULES = torch.__version__ >= "2.12"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _constant(function: _Function) -> _Function:
    """torch.compile calls such a function once, while it traces. So it must take nothing that the graph computes."""
    return torch.compiler.assume_constant_result(function)


@_constant
def is_stock(function: Any) -> bool:
    """Whether this is the eager attention of one of transformers' model files, and not a wrapper or a patch."""
    code = getattr(function, "__code__", None)
    if code is None or not code.co_name.endswith("eager_attention_forward"):
        return False
    return str(function.__globals__.get("__name__")).startswith("transformers.models.")


@cache
def keeps_requests_to_itself(forward: Callable[..., Any]) -> bool:
    """Whether an attention module's forward takes `output_attentions` and does not pass it on, as Falcon's does."""
    forward = inspect.unwrap(forward)
    code = getattr(forward, "__code__", None)
    if code is None or "output_attentions" not in code.co_varnames or compat.collects_outputs(forward):
        return False
    # To pass it on by name, the code needs the name as a constant: alone, or in a tuple of a call's keywords.
    for constant in code.co_consts:
        names = constant if isinstance(constant, tuple) else (constant,)
        if "output_attentions" in names:
            return False
    return True


def can_inspect_modules() -> bool:
    """The checks below look into the attention module, which an older torch cannot hand them while it compiles."""
    return _CONSTANTS_TAKE_MODULES or not torch.compiler.is_compiling()


def weights_are_wanted(module: torch.nn.Module) -> bool:
    """Whether anyone will look at the attention weights, which eager attention always returns and a kernel never."""
    collected = _collector.get() or ()
    return any("attentions" in name for name in collected) or _may_show_its_weights(module)


@_constant
def _may_show_its_weights(module: torch.nn.Module) -> bool:
    """Whether they can leave the module unseen by the collector: through its own result, or a user's hook."""
    hooks = [*module._forward_hooks.values(), *torch.nn.modules.module._global_forward_hooks.values()]
    return keeps_requests_to_itself(type(module).forward) or not all(map(compat.is_collecting_hook, hooks))


def sink_logits(options: dict[str, Any]) -> Tensor | None:
    """A call's learned sinks, broadcastable to `[batch, query heads, queries]`."""
    if (per_head := options.get("s_aux")) is not None:
        return per_head.reshape(1, -1, 1)
    per_query = options.get("sinks")
    return None if per_query is None else per_query.squeeze(-1)


def is_ordinary(
    function: Callable[..., Any], module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> bool:
    """Whether the function computes what we take its arguments to mean. Each kind of call is tried once."""
    given = {name: x for name, x in options.items() if x is not None}
    numbers = {name: x for name, x in given.items() if isinstance(x, bool | int | float)}
    other_names = tuple(name for name in given if name not in numbers)
    query_heads, heads = int(query.shape[1]), int(key.shape[1])
    dim, value_dim = int(query.shape[3]), int(value.shape[3])
    shape = (query_heads, heads, dim, value_dim)
    return _verdict(function, module, shape, query.device, numbers, other_names, given.get("s_aux"))


@_constant
def _verdict(
    function: Callable[..., Any],
    module: Any,
    shape: tuple[int, int, int, int],
    device: torch.device,
    numbers: dict[str, Any],
    other_names: tuple[str, ...],
    learned_sinks: Tensor | None,
) -> bool:
    """Of a call's tensors it gets only the sizes and names, and the learned sinks, which are a weight of the model."""
    names = (*numbers, *other_names)
    kind = (function, type(module), *names)
    if kind not in _verdicts:
        options = dict(numbers)
        if learned_sinks is not None:
            options["s_aux"] = learned_sinks
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                _verdicts[kind] = _passes_a_trial(function, module, shape, device, options, names)
        except (RuntimeError, TypeError, ValueError):  # it cannot take the trial, so it runs itself
            _verdicts[kind] = False
    return _verdicts[kind]


def _passes_a_trial(
    function: Callable[..., Any],
    module: Any,
    shape: tuple[int, int, int, int],
    device: torch.device,
    options: dict[str, Any],
    given: tuple[str, ...],
) -> bool:
    generator = torch.Generator().manual_seed(0)

    def random(heads: int, *sizes: int) -> Tensor:
        return torch.randn(1, heads, *sizes, generator=generator, dtype=torch.float32, device="cpu").to(device)

    query_heads, heads, dim, value_dim = shape
    scale = options.get("scaling") or dim**-0.5
    queries = random(query_heads, _TRIAL_QUERIES, dim) * (2 / (scale * dim**0.5))  # scores of about 2
    keys, values = random(heads, _TRIAL_TOKENS, dim), random(heads, _TRIAL_TOKENS, value_dim)
    mask = random(1, _TRIAL_QUERIES, _TRIAL_TOKENS)
    stand_ins = {  # values with which each option shows at this size
        "softcap": 1.5,
        "sliding_window": 2,
        "position_bias": random(query_heads, _TRIAL_QUERIES, _TRIAL_TOKENS),
        "sinks": random(query_heads, _TRIAL_QUERIES, 1),
    }
    options |= {name: stand_in for name, stand_in in stand_ins.items() if name in given}
    found = function(module, queries, keys, values, mask, **options)[0].transpose(1, 2)
    expected = _usual_attention(queries, keys, values, mask, scale, options)
    return found.shape == expected.shape and torch.allclose(found, expected, atol=2e-3)


def _usual_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, options: dict[str, Any]
) -> Tensor:
    """What we take the arguments to mean, and what a codec computes."""
    queries_per_head = queries.shape[1] // keys.shape[1]
    keys = keys.repeat_interleave(queries_per_head, 1)
    values = values.repeat_interleave(queries_per_head, 1)
    scores = queries @ keys.mT * scale
    if (softcap := options.get("softcap")) is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + mask
    if (bias := options.get("position_bias")) is not None:
        scores = scores + bias
    if (sinks := sink_logits(options)) is not None:
        scores = torch.cat([scores, sinks.float().expand(scores.shape[:3]).unsqueeze(3)], 3)
    weights = scores.softmax(3)[..., : keys.shape[2]]  # a sink takes weight, and has no value
    return weights @ values
