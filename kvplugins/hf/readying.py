"""Gets one of our caches ready for a call of `generate`: first all the refusals, and only then the changes.

The cache may be *warm*: it holds the start of the prompt from an earlier call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.configuration_utils import GenerationMode

from .._architecture import is_recurrent, rope_switch_length
from .._errors import KVPluginsError
from . import compat, prompt_learning
from .cache import PluginCache
from .calls import Call


class _Prompt(NamedTuple):
    mask: Tensor | None
    """`[batch, length]`. transformers drops a mask that has no padding."""
    length: int | None
    """None if transformers does not tell."""
    prefix: int
    """How many tokens the model or PEFT puts before the prompt."""
    batch_size: int
    rows: int
    """`batch_size` times the beams or samples."""

    @property
    def end(self) -> int:
        """The cache's length after the prompt, or 0 if that is unknown."""
        return self.length + self.prefix if self.length else 0

    def is_held_by(self, cache: PluginCache) -> bool:
        """Whether the cache has all of it, so that no token is left to feed."""
        seen = cache.get_seq_length()
        return seen > 0 and self.length is not None and seen >= self.length + self.prefix


def make_ready(
    call: Call,
    cache: PluginCache,
    config: Any,
    model_kwargs: dict[str, Any],
    generation_mode: GenerationMode,
    batch_size: int,
    max_cache_length: int,
) -> None:
    """`config` is the call's generation config. The last three are what transformers sizes a cache by."""
    speculates = generation_mode == GenerationMode.ASSISTED_GENERATION
    virtual_tokens = prompt_learning.virtual_tokens(call.model)
    _check_call(call, cache, config)
    if virtual_tokens:
        is_warm, is_chunked = bool(cache.get_seq_length()), bool(config.prefill_chunk_size)
        prompt_learning.check_virtual_tokens(is_warm, cache.is_compileable, is_chunked, speculates)
    cache.check_room(max_cache_length + virtual_tokens)

    architecture = cache.plan.architecture
    mask = model_kwargs.get("decoder_attention_mask" if architecture.encoder_decoder else "attention_mask")
    prompt = _Prompt(
        mask=mask,
        length=compat.prompt_length(config, mask),
        prefix=architecture.prefix_tokens + virtual_tokens,
        batch_size=batch_size,
        rows=batch_size * max(config.num_beams, config.num_return_sequences),
    )
    _check_prompt(cache, prompt, config.prefill_chunk_size)
    if mask is not None:
        mask = torch.nn.functional.pad(mask, (prompt.prefix, 0), value=1)
        cache.check_attention_mask(mask)

    config.use_cache = True  # some models' configs turn it off by default
    _fit_to_prompt(call, cache, prompt)
    cache.set_attention_mask(mask)
    cache.prompt_end = prompt.end
    call.speculates = speculates
    if speculates and cache.get_seq_length() and prompt.length is not None:
        call.speculates_after = prompt.length
    if config.is_assistant:  # a draft model's cache is cropped between its calls, but only if a draft was rejected
        cache.crop(0)
        cache.activate_past_recording(recurrent_states_to_keep=config.num_assistant_tokens)
    else:
        call.ends_recording = not any(layer.record_past for layer in cache.layers)


def _check_call(call: Call, cache: PluginCache, config: Any) -> None:
    if call.refuses_cache:
        raise KVPluginsError(
            "A kvplugins cache cannot work with use_cache=False, which PEFT's X-LoRA also sets. Drop one of the two."
        )
    if config.is_assistant:
        compat.require(compat.DRAFT_CACHE)
    if cache.is_compileable:
        compat.check_fixed_shapes(call.model.config)
    cache.check_whole()


def _check_prompt(cache: PluginCache, prompt: _Prompt, chunk_size: int | None) -> None:
    seen = cache.get_seq_length()
    is_encoder_decoder = cache.plan.architecture.encoder_decoder
    if seen and prompt.rows % cache.batch_size:
        raise KVPluginsError(
            f"The cache holds {cache.batch_size} rows, but this call has {prompt.rows}. Reset the cache."
        )
    if seen and is_encoder_decoder and prompt.mask is None:
        raise KVPluginsError(f"The cache holds {seen} tokens. Pass them in decoder_input_ids, or reset the cache.")
    if chunk_size and not is_encoder_decoder:
        _check_chunks(cache, chunk_size, prompt.mask, prompt.length or 0)
    if prompt.is_held_by(cache) and not (seen == prompt.length and cache.can_crop(1)):
        raise KVPluginsError(
            f"The cache holds {seen} tokens and the prompt has {prompt.length}, so generate has no token to feed. Pass "
            "the whole sequence with at least one new token, or use kvplugins.Session, which rolls back for you."
        )


def _check_chunks(cache: PluginCache, size: int, mask: Tensor | None, length: int) -> None:
    """Refuse a chunked prefill that would silently differ from a whole one."""
    seen, architecture = cache.get_seq_length(), cache.plan.architecture
    if size == 1 and is_recurrent(architecture) and mask is not None and not mask[:, seen:].all():
        raise KVPluginsError(
            "Recurrent layers ignore the mask of a single token, so a padded batch needs a prefill_chunk_size above 1."
        )
    switch = rope_switch_length(architecture, torch.ones(1, length) if mask is None else mask)
    if switch and seen + size < switch and not architecture.rope_drifts:
        raise KVPluginsError(
            f"This model rotates all keys anew past {architecture.rope_switch} tokens, which the first chunk does not "
            "reach. Raise prefill_chunk_size, or use kvplugins.Session."
        )


def _fit_to_prompt(call: Call, cache: PluginCache, prompt: _Prompt) -> None:
    """Leave generate a token to feed, and give a warm cache a row for each beam or sample."""
    is_warm = cache.get_seq_length() > 0
    if prompt.is_held_by(cache):
        cache.crop(-1)
    copies_are_equal = not call.model.training and (not is_warm or cache.batch_size == prompt.batch_size)
    if prompt.length and copies_are_equal:
        call.copies = prompt.rows // prompt.batch_size
        call.prompt_length = prompt.end
    if is_warm and prompt.rows != cache.batch_size:
        call.whole_cache.batch_repeat_interleave(prompt.rows // cache.batch_size)
