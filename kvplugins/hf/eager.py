"""Tells whether a kernel may stand in for a model's eager attention. Each model file has a function of its own."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import compat

_PROBE_QUERIES, _PROBE_TOKENS = 2, 5
_collector = compat.output_collector()
_verdicts: dict[tuple[object, ...], bool] = {}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _constant(function: _Function) -> _Function:
    """A compiler calls it once, while it traces. So it must take nothing that the graph computes."""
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
    keywords = [name for value in code.co_consts for name in (value if isinstance(value, tuple) else [value])]
    return "output_attentions" not in keywords


def weights_are_wanted(module: torch.nn.Module) -> bool:
    """Whether anyone will look at the attention weights, which eager attention always returns and a kernel never."""
    return any("attentions" in name for name in _collector.get() or ()) or _shows_its_weights(module)


@_constant
def _shows_its_weights(module: torch.nn.Module) -> bool:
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
    """Whether the function computes what we take its arguments to mean. A small trial shows that, once for a kind."""
    given = {name: x for name, x in options.items() if x is not None}
    numbers = {name: x for name, x in given.items() if isinstance(x, bool | int | float)}
    others = tuple(name for name in given if name not in numbers)
    shape = int(query.shape[1]), int(key.shape[1]), int(query.shape[3]), int(value.shape[3])
    return _is_ordinary(function, module, shape, query.device, numbers, others, given.get("s_aux"))


@_constant
def _is_ordinary(
    function: Callable[..., Any],
    module: Any,
    shape: tuple[int, int, int, int],
    device: torch.device,
    numbers: dict[str, Any],
    others: tuple[str, ...],
    learned_sinks: Tensor | None,
) -> bool:
    kind = (function, type(module), *numbers, *others)
    if kind not in _verdicts:
        options = numbers | ({} if learned_sinks is None else {"s_aux": learned_sinks})
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                _verdicts[kind] = _passes_a_trial(function, module, shape, device, options, {*numbers, *others})
        except (RuntimeError, TypeError, ValueError):  # it cannot take the trial, so it runs itself
            _verdicts[kind] = False
    return _verdicts[kind]


def _passes_a_trial(
    function: Callable[..., Any],
    module: Any,
    shape: tuple[int, int, int, int],
    device: torch.device,
    options: dict[str, Any],
    given: set[str],
) -> bool:
    generator = torch.Generator().manual_seed(0)

    def random(heads: int, *sizes: int) -> Tensor:
        return torch.randn(1, heads, *sizes, generator=generator, dtype=torch.float32, device="cpu").to(device)

    query_heads, heads, dim, value_dim = shape
    scale = options.get("scaling") or dim**-0.5
    queries = random(query_heads, _PROBE_QUERIES, dim) * (2 / (scale * dim**0.5))  # scores of about 2
    keys, values = random(heads, _PROBE_TOKENS, dim), random(heads, _PROBE_TOKENS, value_dim)
    mask = random(1, _PROBE_QUERIES, _PROBE_TOKENS)
    stand_ins = {  # values with which each option shows at this size
        "softcap": 1.5,
        "sliding_window": 2,
        "position_bias": random(query_heads, _PROBE_QUERIES, _PROBE_TOKENS),
        "sinks": random(query_heads, _PROBE_QUERIES, 1),
    }
    options |= {name: stand_in for name, stand_in in stand_ins.items() if name in given}
    found = function(module, queries, keys, values, mask, **options)[0].transpose(1, 2)

    keys, values = (x.repeat_interleave(query_heads // heads, 1) for x in (keys, values))
    scores = queries @ keys.mT * scale
    if (softcap := options.get("softcap")) is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + mask
    if (bias := options.get("position_bias")) is not None:
        scores = scores + bias
    if (sinks := sink_logits(options)) is not None:
        scores = torch.cat([scores, sinks.float().expand(scores.shape[:3]).unsqueeze(3)], 3)
    expected = scores.softmax(3)[..., :_PROBE_TOKENS] @ values
    return found.shape == expected.shape and torch.allclose(found, expected, atol=2e-3)
