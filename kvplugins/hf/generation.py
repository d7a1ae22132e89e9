"""What `generate` does differently when it is given a spec, or one of our caches."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from transformers.generation.configuration_utils import GenerationMode

from .._architecture import is_recurrent, long_from
from .._errors import KVPluginsError
from .._planner import make_plan
from .._spec import PREFIX, parse
from .build import build_cache, describe
from .cache import PluginCache, decoder_cache

Function = Callable[..., Any]


@dataclass
class Call:
    """One running call of `generate`, or of a session's forward."""

    model: Any
    cache: PluginCache | None = None
    whole_cache: Any = None
    """`cache`, or the encoder-decoder cache around it."""
    pending_spec: str | None = None
    """A spec that was asked for and has not been built yet."""
    spec_is_default: bool = False
    refuses_cache: bool = False
    ends_recording: bool = False
    copies: int = 1
    """How many rows generate has made of each prompt, until they share its keys and values."""
    prompt_length: int = 0
    speculates_after: int = 0
    """The whole prompt's length, until speculation on a warm cache has made its first forward."""


_current: ContextVar[Call | None] = ContextVar("kvplugins_call", default=None)


@contextmanager
def running(call: Call) -> Iterator[None]:
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)
        if call.cache is not None:
            call.cache.set_attention_mask(None)  # if the call failed, later tokens must not inherit its padding
            if call.ends_recording and not call.cache.torn:
                call.cache.stop_recording()


def _is_spec(implementation: object) -> bool:
    return isinstance(implementation, str) and implementation.startswith(PREFIX)


def accept_specs(validate: Function) -> Function:
    """Let a generation config hold a spec. Its policies are looked up on use, so the model loads without them."""

    @wraps(validate)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_spec(self.cache_implementation):
            parse(self.cache_implementation)
            self = copy.copy(self)
            self.cache_implementation = self.cache_config = self.max_cache_len = None
        return validate(self, *args, **kwargs)

    return wrapper


def track_call(generate: Function) -> Function:
    """Give the other wrappers one record per call, and end the recording that the call began."""

    @wraps(generate)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = args[1] if len(args) > 1 else kwargs.get("generation_config")
        asked = kwargs.get("cache_implementation", getattr(config, "cache_implementation", None))
        is_default = asked is None and "cache_implementation" not in kwargs
        if is_default:
            asked = getattr(self.generation_config, "cache_implementation", None)
        call = Call(
            self,
            pending_spec=asked if _is_spec(asked) else None,
            spec_is_default=is_default,
            refuses_cache=kwargs.get("use_cache") is False,
        )
        if (ours := decoder_cache(kwargs.get("cache"))) is not None and ours.get_seq_length():
            # Without a mask, generate would feed the decoder's cached tokens again.
            decoder_ids = kwargs.get("decoder_input_ids")
            if decoder_ids is not None and kwargs.get("decoder_attention_mask") is None:
                kwargs["decoder_attention_mask"] = torch.ones_like(decoder_ids)
        with running(call):
            output = generate(self, *args, **kwargs)
        if not isinstance(kwargs.get("custom_generate"), str):
            _check_built(call)
        return output

    return wrapper


def _check_built(call: Call) -> None:
    if call.pending_spec and [term.name for term in parse(call.pending_spec)] != ["auto"]:
        raise KVPluginsError(
            f"{call.pending_spec} cannot apply: {type(call.model).__name__} prepares a cache of its own in generate. "
            "Use 'plugin:auto', or try cache=kvplugins.make_cache(...)."
        )


def prepare_cache(prepare: Function) -> Function:
    """Build the cache that a spec asks for, and get any cache of ours ready for this call."""

    @wraps(prepare)
    def wrapper(self: Any, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        call = _current.get() or Call(self)
        sizes = dict(zip(("generation_mode", "batch_size", "max_cache_length"), args)) | kwargs
        if _is_spec(spec := generation_config.cache_implementation):
            # This config is generate's own copy. Stock code must not read "offloaded" into the spec.
            generation_config.cache_implementation = call.pending_spec = None
            if model_kwargs.get("cache") is None:
                _build(call, spec, generation_config, model_kwargs, sizes["max_cache_length"])
            elif not call.spec_is_default:
                raise KVPluginsError(f"generate got both a cache and {spec!r}. Pass only one of them.")
        if (cache := decoder_cache(model_kwargs.get("cache"))) is not None:
            call.cache, call.whole_cache = cache, model_kwargs["cache"]
            _ready(call, cache, generation_config, model_kwargs, **sizes)
        return prepare(self, generation_config, model_kwargs, *args, **kwargs)

    return wrapper


def _build(call: Call, spec: str, config: Any, model_kwargs: dict[str, Any], max_cache_length: int) -> None:
    if not isinstance(options := {} if config.cache_config is None else config.cache_config, dict):
        raise KVPluginsError(f"cache_config must be a dict of options, not {type(options).__name__}.")
    drafted = config.prompt_lookup_num_tokens or 0  # prompt lookup may draft past the end
    max_tokens = max(max_cache_length + 1 + drafted, config.max_cache_len or 0)
    plan = make_plan(describe(call.model, max_tokens), spec, options)
    if plan.architecture.takes_cache and not (call.refuses_cache and plan.spec == "auto" and not plan.overrides):
        model_kwargs["cache"] = build_cache(plan)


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
        raise KVPluginsError("A kvplugins cache cannot work with use_cache=False. Drop one of the two.")
    config.use_cache = True  # some models' configs turn it off by default
    cache.check_whole()
    cache.check_room(max_cache_length)
    encoder_decoder = cache.plan.architecture.encoder_decoder
    mask = model_kwargs.get("decoder_attention_mask" if encoder_decoder else "attention_mask")
    prefix = cache.plan.architecture.prefix_tokens
    length = getattr(config, "_mask_length", None) if mask is None else mask.shape[1]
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
    if generation_mode == GenerationMode.ASSISTED_GENERATION and cache.get_seq_length() and length is not None:
        call.speculates_after = length
    if config.is_assistant:  # a draft model's cache is cropped between its calls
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
    long = long_from(architecture, torch.ones(1, length) if mask is None else mask)
    if long and seen + size < long and not architecture.rope_drifts:
        raise KVPluginsError(
            f"This model rotates all keys anew past {architecture.rope_switch} tokens, which the first chunk does not "
            "reach. Raise prefill_chunk_size, or use kvplugins.Session."
        )


def prepare_inputs(prepare: Function) -> Function:
    """Keep our cache where the model would drop it, and keep speculation from feeding a cached prefix again."""

    @wraps(prepare)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _current.get()
        if call is None or call.model is not self:
            return prepare(self, *args, **kwargs)
        _check_built(call)
        if call.cache is not None and len(args) < 2:
            if "cache" in kwargs and kwargs["cache"] is None:  # Phi-3 starts again when its rotary scale changes
                call.cache.refill()
                kwargs["cache"] = call.whole_cache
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


def pass_padding(preprocess: Function) -> Function:
    """Show our cache the padding mask of any forward call, which `update` is not given."""

    @wraps(preprocess)
    def wrapper(
        config: Any, inputs_embeds: Any, attention_mask: Any, cache: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        ours = decoder_cache(cache)
        if ours is not None and ours.needs_padding and getattr(attention_mask, "ndim", 0) == 2:
            is_cross = (args[2] if len(args) > 2 else kwargs.get("encoder_hidden_states")) is not None
            if not is_cross and attention_mask.shape[1] == ours.get_seq_length() + inputs_embeds.shape[1]:
                ours.set_attention_mask(attention_mask)
        return preprocess(config, inputs_embeds, attention_mask, cache, *args, **kwargs)

    return wrapper
