"""What `generate` does differently when it is given a spec, or one of our caches."""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from transformers.generation.configuration_utils import GenerationMode

from .._architecture import is_recurrent, rope_switch_length
from .._errors import KVPluginsError
from .._planner import make_plan, options_like
from .._spec import parse
from . import compat, prompt_learning
from .asked import Asked, is_spec, without_spec
from .build import build_cache, describe
from .cache import PluginCache, decoder_cache
from .calls import Call, current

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
        tracked, config = current(self), generation_config  # the config is generate's own copy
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
            _ready(call, cache, config, model_kwargs, **sizes)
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
                architecture = describe(call.model, call.max_tokens + (1 if prompt is None else prompt.shape[1]))
                options = options_like(plan.overrides, plan.calibrations.values())
                context[compat.CACHE] = build_cache(make_plan(call.model, architecture, plan.spec, options))
        return get_logits(self, *args, **kwargs)

    return wrapper


def _ready(
    call: Call,
    cache: PluginCache,
    config: Any,
    model_kwargs: dict[str, Any],
    generation_mode: GenerationMode,
    batch_size: int,
    max_cache_length: int,
) -> None:
    """Refuse what cannot work, then fit a warm cache to the prompt and its rows."""
    if call.refuses_cache:
        raise KVPluginsError(
            "A kvplugins cache cannot work with use_cache=False, which PEFT's X-LoRA also sets. Drop one of the two."
        )
    if config.is_assistant:
        compat.require(compat.DRAFT_CACHE)
    if cache.is_compileable:
        compat.check_fixed_shapes(call.model.config)
    config.use_cache = True  # some models' configs turn it off by default
    cache.check_whole()
    speculates = generation_mode == GenerationMode.ASSISTED_GENERATION
    if virtual := prompt_learning.virtual_tokens(call.model):
        is_warm, is_chunked = bool(cache.get_seq_length()), bool(config.prefill_chunk_size)
        prompt_learning.check_virtual_tokens(is_warm, cache.is_compileable, is_chunked, speculates)
    cache.check_room(max_cache_length + virtual)
    encoder_decoder = cache.plan.architecture.encoder_decoder
    mask = model_kwargs.get("decoder_attention_mask" if encoder_decoder else "attention_mask")
    prefix = cache.plan.architecture.prefix_tokens + virtual
    length = compat.prompt_length(config, mask)
    rows = batch_size * max(config.num_beams, config.num_return_sequences)
    seen = cache.get_seq_length()
    if seen and rows % cache.batch_size:
        raise KVPluginsError(f"The cache holds {cache.batch_size} rows, but this call has {rows}. Reset the cache.")
    if seen and encoder_decoder and mask is None:
        raise KVPluginsError(f"The cache holds {seen} tokens. Pass them in decoder_input_ids, or reset the cache.")
    if config.prefill_chunk_size and not encoder_decoder:
        _check_chunks(cache, config.prefill_chunk_size, mask, length or 0)
    covered = bool(seen) and length is not None and seen >= length + prefix
    if covered and not (seen == length and cache.can_crop(1)):
        raise KVPluginsError(
            f"The cache holds {seen} tokens and the prompt has {length}, so generate has no token to feed. Pass the "
            "whole sequence with at least one new token, or use kvplugins.Session, which rolls back for you."
        )
    if mask is not None:
        mask = torch.nn.functional.pad(mask, (prefix, 0), value=1)
        cache.check_attention_mask(mask)

    if covered:
        cache.crop(-1)
    if length and not call.model.training and (not seen or cache.batch_size == batch_size):
        call.copies, call.prompt_length = rows // batch_size, length + prefix
    if seen and rows != cache.batch_size:
        call.whole_cache.batch_repeat_interleave(rows // cache.batch_size)
    cache.set_attention_mask(mask)
    cache.prompt_end = length + prefix if length else 0
    if speculates and cache.get_seq_length() and length is not None:
        call.speculates_after = length
    if config.is_assistant:  # a draft model's cache is cropped between its calls, but only if a draft was rejected
        cache.crop(0)
        cache.activate_past_recording(recurrent_states_to_keep=config.num_assistant_tokens)
    else:
        call.ends_recording = not any(layer.record_past for layer in cache.layers)


def _check_chunks(cache: PluginCache, size: int, mask: Any, length: int) -> None:
    """Refuse a chunked prefill that would silently differ from a whole one."""
    seen, architecture = cache.get_seq_length(), cache.plan.architecture
    if size == 1 and is_recurrent(architecture) and mask is not None and not mask[:, seen:].all():
        raise KVPluginsError(
            "Recurrent layers ignore the mask of a single token, so a padded batch needs a prefill_chunk_size above 1."
        )
    long = rope_switch_length(architecture, torch.ones(1, length) if mask is None else mask)
    if long and seen + size < long and not architecture.rope_drifts:
        raise KVPluginsError(
            f"This model rotates all keys anew past {architecture.rope_switch} tokens, which the first chunk does not "
            "reach. Raise prefill_chunk_size, or use kvplugins.Session."
        )


def prepare_inputs(prepare: Function) -> Function:
    """Keep our cache where the model would drop it, and keep speculation from feeding a cached prefix again."""

    @wraps(prepare)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := current(self)) is None:
            return prepare(self, *args, **kwargs)
        call.check_built()
        if call.cache is not None and len(args) < 2:
            name = "past_key_values" if "past_key_values" in kwargs else "cache"
            if name in kwargs and kwargs[name] is None:  # Phi-3 starts again when its rotary scale changes
                call.cache.refill()
                kwargs[name], kwargs["next_sequence_length"] = call.whole_cache, None
            elif call.speculates_after:
                prompt = kwargs.get("inputs_embeds")
                prompt = (args[0] if args else kwargs["input_ids"]) if prompt is None else prompt
                if prompt.shape[1] < call.speculates_after:
                    raise KVPluginsError(
                        "Speculation on a warm cache needs the whole sequence, not only its new tokens."
                    )
                kwargs["next_sequence_length"] = prompt.shape[1] - call.cache.get_seq_length()
            call.speculates_after = 0
        if call.cache is not None and call.copies > 1:
            _share_prompt(call, call.cache)
        inputs = prepare(self, *args, **kwargs)
        if call.cache is not None and call.cache.is_recurrent_only:
            _trim_mask(inputs)
        return inputs

    return wrapper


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
