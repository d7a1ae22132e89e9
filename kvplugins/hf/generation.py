"""What `generate` does differently when it is given a spec, or one of our caches."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from .._errors import KVPluginsError
from .._planner import make_plan, options_like
from .._spec import parse
from . import compat, prompt_learning
from .asked import Asked, is_spec, without_spec
from .build import build_cache, describe
from .cache import PluginCache, decoder_cache
from .calls import Call, current
from .readying import make_ready

Function = Callable[..., Any]


def accept_specs(validate: Function) -> Function:
    """Let a generation config hold a spec. Its policies are looked up on use, so the model loads without them."""

    @wraps(validate)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_spec(self.cache_implementation):
            parse(self.cache_implementation)
            self = copy.copy(self)
            self.cache_implementation = self.cache_config = self.max_cache_len = None
        return validate(self, *args, **kwargs)

    return wrapper


def prepare_cache(prepare: Function) -> Function:
    """Build the cache that a spec asks for, and get any cache of ours ready for this call."""

    @wraps(prepare)
    def wrapper(self: Any, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        config = generation_config  # generate's own copy, so we may change it
        tracked = current(self)
        call = tracked or Call(self)
        sizes = dict(zip(("generation_mode", "batch_size", "max_cache_length"), args)) | kwargs
        call.max_tokens = sizes.get("max_cache_length") or 0
        has_cache = model_kwargs.get(compat.CACHE) is not None
        if is_spec(spec := config.cache_implementation):
            if has_cache and not tracked:
                raise KVPluginsError(f"generate got both a cache and {spec!r}. Pass only one of them.")
            if not has_cache and call.asked is None:  # a decoding loop that calls this by itself
                call.asked = Asked(spec, config.cache_config)
            config.cache_implementation = None  # stock code must not read "offloaded" into it
        if call.asked and not has_cache:
            _build(call, call.asked, config, model_kwargs)
            config.cache_implementation = config.cache_config = None
        config.cache_config = without_spec(config.cache_config)
        if (cache := decoder_cache(model_kwargs.get(compat.CACHE))) is not None:
            call.cache, call.whole_cache = cache, model_kwargs[compat.CACHE]
            make_ready(call, cache, config, model_kwargs, **sizes)
        return prepare(self, config, model_kwargs, *args, **kwargs)

    return wrapper


def _build(call: Call, asked: Asked, config: Any, model_kwargs: dict[str, Any]) -> None:
    drafted = config.prompt_lookup_num_tokens or 0  # prompt lookup may draft past the end
    max_tokens = max(call.max_tokens + 1 + drafted, compat.max_cache_len(config))
    if config.is_assistant and call.outer:  # a draft model keeps its cache until the main model is done
        max_tokens += call.outer.max_tokens
    plan = make_plan(call.model, describe(call.model, max_tokens), asked.spec, asked.options)
    gives_way = asked.is_auto and (call.refuses_cache or prompt_learning.replaces_cache(call.model))
    if plan.architecture.takes_cache and not gives_way:
        model_kwargs[compat.CACHE] = build_cache(plan)
    for asker in call.askers(asked.spec):
        asker.is_pending = False


def guide_with_ours(get_logits: Function) -> Function:
    """Give classifier-free guidance, which runs the model on a second sequence, a second cache of the same plan."""

    @wraps(get_logits)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        call, context = current(self.model), self.unconditional_context
        if call and call.cache is not None and context["use_cache"] and context[compat.CACHE] is None:
            plan, prompt = call.cache.plan, context["input_ids"]
            if plan.architecture.takes_cache:
                prompt_tokens = 1 if prompt is None else prompt.shape[1]
                architecture = describe(call.model, call.max_tokens + prompt_tokens)
                options = options_like(plan.overrides, plan.calibrations.values())
                context[compat.CACHE] = build_cache(make_plan(call.model, architecture, plan.spec, options))
        return get_logits(self, *args, **kwargs)

    return wrapper


def prepare_inputs(prepare: Function) -> Function:
    """Keep our cache where the model would drop it, and keep speculation from feeding a cached prefix again."""

    @wraps(prepare)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := current(self)) is None:
            return prepare(self, *args, **kwargs)
        call.check_built()
        if call.speculates and kwargs.get("is_first_iteration") and not self.config.is_encoder_decoder:
            _check_drafts_are_fed(args, kwargs)
        if call.cache is not None and len(args) < 2:
            name = "past_key_values" if "past_key_values" in kwargs else "cache"
            if name in kwargs and kwargs[name] is None:  # Phi-3 starts again when its rotary scale changes
                call.cache.refill()
                kwargs[name], kwargs["next_sequence_length"] = call.whole_cache, None
            elif call.speculates_after:
                length = _sequence_length(args, kwargs)
                if length < call.speculates_after:
                    raise KVPluginsError(
                        "Speculation on a warm cache needs the whole sequence, not only its new tokens."
                    )
                kwargs["next_sequence_length"] = length - call.cache.get_seq_length()
            call.speculates_after = 0
        if call.cache is not None and call.copies > 1:
            _share_prompt(call, call.cache)
        inputs = prepare(self, *args, **kwargs)
        if call.cache is not None and call.cache.is_recurrent_only:
            _trim_mask(inputs)
        return inputs

    return wrapper


def _check_drafts_are_fed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The first step feeds embeddings in place of all ids, drafts included, and would judge those by other logits."""
    input_ids = args[0] if args else kwargs["input_ids"]
    if kwargs.get("inputs_embeds") is not None and input_ids.shape[1]:
        raise KVPluginsError(
            "transformers does not feed its first drafts after inputs_embeds, which gives wrong results. "
            "Pass input_ids alone, or drop assistant_model and prompt_lookup_num_tokens."
        )


def _sequence_length(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Of the tokens or embeddings that `prepare_inputs_for_generation` was given."""
    if kwargs.get("inputs_embeds") is not None:
        return kwargs["inputs_embeds"].shape[1]
    input_ids = args[0] if args else kwargs["input_ids"]
    return input_ids.shape[1]


def _share_prompt(call: Call, cache: PluginCache) -> None:
    """Once the prompt is in, let all the beams or samples of a prompt read the first one's copy of it."""
    if cache.get_seq_length() == call.prompt_length:
        cache.batch_select_indices(torch.arange(cache.batch_size) // call.copies * call.copies)
        call.copies = 1


def _trim_mask(inputs: dict[str, Any]) -> None:
    """Mamba multiplies its new tokens by the mask as it comes, so that must not cover cached ones."""
    new = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    if new is not None and isinstance(mask := inputs.get("attention_mask"), torch.Tensor) and mask.ndim == 2:
        inputs["attention_mask"] = mask[:, -new.shape[1] :]
