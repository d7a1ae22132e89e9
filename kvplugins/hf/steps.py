"""Makes a forward pass whole: after an exception, the cache is as it was before, or refuses to go on."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from transformers import PreTrainedModel

from .._errors import KVPluginsError
from . import compat
from .cache import PluginCache, decoder_cache
from .calls import current


def guard_peft() -> None:
    """PEFT's wrappers call a model's `forward` and not the model, so they need a guard too, once PEFT is imported."""
    for name in ("PeftModel", "PeftMixedModel"):
        wrapper_class = getattr(sys.modules.get("peft"), name, None)
        if wrapper_class is not None and "__call__" not in vars(wrapper_class):
            wrapper_class.__call__ = guard_steps(wrapper_class.__call__, wrapper_class)


def guard_steps(call: Callable[..., Any], owner: type = PreTrainedModel) -> Callable[..., Any]:
    """Wrap the call that `owner` inherits. The outermost call that is given one of our caches is its step."""

    @compat.taking_cache_by_its_new_name
    @compat.leaving_no_keys_behind
    @wraps(call)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = super(owner, self).__call__  # type: ignore[arg-type]  # looked up now, since tracers replace it
        if torch.compiler.is_compiling():
            return run(*args, **kwargs)
        for whole_cache in (kwargs.get("cache"), kwargs.get("past_key_values"), *args):
            cache = decoder_cache(whole_cache)
            if cache is not None and not cache.status.is_stepping:
                return _step(cache, whole_cache, lambda: run(*args, **kwargs))
        return run(*args, **kwargs)

    return wrapper


def begin_outside_the_graph(get_compiled_call: Callable[..., Any]) -> Callable[..., Any]:
    """Run the first chunk of a prefill uncompiled, so that our buffers are not made in a CUDA graph's own memory."""

    @wraps(get_compiled_call)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = get_compiled_call(self, *args, **kwargs)
        call = current(self)
        if call is None or (cache := call.cache) is None or cache.is_initialized:
            return compiled

        def forward(*args: Any, **kwargs: Any) -> Any:
            if cache.is_initialized:
                return compiled(*args, **kwargs)
            return self(*args, **kwargs)

        return forward

    return wrapper


def _step(cache: PluginCache, whole_cache: Any, run: Callable[[], Any]) -> Any:
    status = cache.status
    status.check_whole()
    was_empty = status.rows < 0
    lengths = cache.lengths_to_return_to()
    # The mark comes first and is cleared last, so a second Ctrl-C can only make the cache refuse.
    status.is_touched = False
    status.only_appended = True
    status.interrupted = True
    try:
        status.is_stepping = True
        output = run()
    except BaseException as error:
        status.is_stepping = False
        may_have_changed_in_a_graph = cache.is_compileable and not isinstance(error, KVPluginsError)
        if not (status.is_touched or may_have_changed_in_a_graph):
            status.interrupted = False
        elif was_empty:
            cache.refill()
            if whole_cache is not cache:  # the next call may bring another input for the encoder
                whole_cache.cross_attention_cache.reset()
                whole_cache.is_updated.clear()
        elif lengths is not None and status.only_appended:
            cache.try_to_return_to(lengths)
        raise
    status.is_stepping = status.interrupted = False
    return output
