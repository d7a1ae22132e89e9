"""The ways into generation. Each runs the spec that it is given, or refuses it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper, wraps
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from .._errors import KVPluginsError
from . import compat, prompt_learning
from .asked import asked_by, cache_argument, default_of, given_options
from .cache import decoder_cache
from .calls import Call, running
from .overrides import may_build, prepares_ours

Function = Callable[..., Any]


def track_call(generate: Function) -> Function:
    """Give the other wrappers one record per call of transformers' usual `generate`."""

    @compat.taking_cache_by_its_new_name
    @wraps(generate)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get("custom_generate"), str):  # it only loads a function, which `track_custom` follows
            return generate(self, *args, **kwargs)
        call = _begin(self, args, kwargs)
        if call.is_pending and not prepares_ours(type(self)):
            call.check_built()
        if (ours := decoder_cache(cache_argument(kwargs))) is not None and ours.get_seq_length():
            # Without a mask, generate would feed the decoder's cached tokens again.
            decoder_ids = kwargs.get("decoder_input_ids")
            if decoder_ids is not None and kwargs.get("decoder_attention_mask") is None:
                kwargs["decoder_attention_mask"] = torch.ones_like(decoder_ids)
        with _following(call, is_custom=kwargs.get("custom_generate") is not None):
            return generate(self, *args, **kwargs)

    return wrapper


def track_custom(load: Function) -> Function:
    """Follow a `generate` that is loaded from a repository, for one call or as the model's own."""

    @wraps(load)
    def wrapper(*args: Any, **kwargs: Any) -> Function:
        function = load(*args, **kwargs)
        return update_wrapper(partial(_run_custom, function), function)  # unlike a closure, it can be pickled

    return wrapper


@compat.taking_cache_by_its_new_name
def _run_custom(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    call = _begin(kwargs["model"] if "model" in kwargs else args[0], args, kwargs)
    call.delegates = True
    with _following(call, is_custom=True):
        return function(*args, **kwargs)


def track_subclasses(init_subclass: Function) -> Function:
    """Follow the `generate` of every model class that has its own, whether it is defined already or later."""
    classes = [PreTrainedModel]
    while classes:
        cls = classes.pop()
        _track_class(cls)
        classes += cls.__subclasses__()

    @wraps(init_subclass)
    def wrapper(cls: type, /, **kwargs: Any) -> None:
        init_subclass(cls, **kwargs)
        _track_class(cls)

    return wrapper


def _track_class(cls: type) -> None:
    owner: Any = next((base for base in cls.__mro__ if "generate" in vars(base)), GenerationMixin)
    generate = vars(owner)["generate"]
    if owner is GenerationMixin or not inspect.isfunction(generate) or hasattr(generate, "_kvplugins"):
        return
    if inspect.isgeneratorfunction(inspect.unwrap(generate)) or inspect.iscoroutinefunction(generate):
        return  # its work happens after it has returned

    @compat.taking_cache_by_its_new_name
    @wraps(generate)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _begin(self, args, kwargs)
        call.delegates = True
        if call.is_pending and not may_build(type(self), generate):
            # As one stage of a model whose other stages take the spec, it may well have no cache.
            call.is_pending = call.asked is not None and call.askers(call.asked.spec) == [call]
            call.check_built()
        with _following(call, is_custom=False):
            return generate(self, *args, **kwargs)

    wrapper._kvplugins = True  # type: ignore[attr-defined]
    owner.generate = wrapper


def _begin(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Find the spec of a call, and refuse what its arguments alone rule out."""
    call = Call(model, refuses_cache=kwargs.get("use_cache") is False)
    outer = call.outer
    if outer and outer.delegates and outer.asked and any(model is module for module in outer.model.modules()):
        # A model does not hand its defaults to its language model by itself.
        default: Any = outer.asked._replace(is_default=not outer.is_pending or outer.asked.is_default)
    else:
        default = default_of(model)
    asked = asked_by(model, args, kwargs, default)
    given = cache_argument(kwargs)

    if given is None:
        call.asked = asked
        call.is_pending = asked is not None and not asked.is_auto
    elif asked and not asked.is_default:
        raise KVPluginsError(f"generate got both a cache and {asked.spec!r}. Pass only one of them.")
    is_ours = decoder_cache(given) is not None
    if is_ours and given_options(model, args, kwargs):
        raise KVPluginsError("cache_config cannot change a cache that is already made. Give its options to make_cache.")
    if (is_ours or call.is_pending) and prompt_learning.replaces_cache(model):
        cause = "PEFT's prefix tuning puts a DynamicCache with its learned prefix in the place of any other cache"
        if is_ours:
            raise KVPluginsError(f"{cause}. Call generate without a cache.")
        raise call.refusal(cause)
    return call


@contextmanager
def _following(call: Call, is_custom: bool) -> Iterator[None]:
    """Run a call, and raise if it ends without having built its spec."""
    with running(call):
        if is_custom and call.is_pending:
            with _watching_forwards(call):
                yield
        else:
            yield
    call.check_built()


@contextmanager
def _watching_forwards(call: Call) -> Iterator[None]:
    """Stop a caller's own decoding loop at its first cached forward, if that is not on our cache."""
    refusal = call.refusal("the custom generate function does not give the model the cache that generate prepares")
    was_used = False

    def check(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal was_used
        if was_used or not call.is_running():  # other threads may use the model too
            return
        was_used = any(decoder_cache(item) is not None for item in (*args, cache_argument(kwargs)))
        if not was_used and kwargs.get("use_cache") is not False:
            raise refusal

    with call.model.register_forward_pre_hook(check, with_kwargs=True):
        yield
    # A loop that calls the model's parts goes round the hook.
    if call.is_pending or not (was_used or call.cache is None or call.cache.get_seq_length()):
        raise refusal


def refuse_in_batching(function: Function) -> Function:
    return _refusing(
        function,
        "continuous batching has a paged cache of its own. Call generate, or choose the paged cache with "
        "generation_config=GenerationConfig(cache_implementation='paged')",
    )


def refuse_in_export(function: Function) -> Function:
    return _refusing(
        function,
        "this export recipe builds a stock cache. Choose one, as in model.generation_config.update("
        "cache_implementation='static', cache_config=None)",
    )


def _refusing(function: Function, cause_and_fix: str) -> Function:
    """Guard a function that takes a model, and never asks it to prepare a cache."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        model = next((item for item in (kwargs.get("model"), *args) if hasattr(item, "generation_config")), None)
        asked = None if model is None else asked_by(model, args, kwargs, default_of(model))
        if asked and not asked.is_auto:
            raise KVPluginsError(f"{asked.spec} cannot apply: {cause_and_fix}.")
        if decoder_cache(cache_argument(kwargs)) is not None:
            raise KVPluginsError(f"A kvplugins cache cannot be used: {cause_and_fix}.")
        return function(*args, **kwargs)

    return wrapper
