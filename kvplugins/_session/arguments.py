"""Checks what a caller gives a session or a pool, before anything changes."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import KVPluginsError, Unservable
from ..hf import images, options
from ..hf.asked import CACHE_ARGUMENTS
from .prompt import Prompt

# Arguments of `generate` that are no part of its config, and yet change no key.
_HARMLESS = {"tokenizer", "assistant_tokenizer", "output_attentions", "output_hidden_states", "logits_to_keep"}


class Request(NamedTuple):
    """A call of `generate`."""

    prompt: Prompt
    config: Any
    """The generation config that it will use."""
    options: dict[str, Any]
    """Its arguments, without those of the prompt."""

    @property
    def branches(self) -> bool:
        """Whether each prompt gets several beams or samples."""
        return max(self.config.num_beams, self.config.num_return_sequences) > 1


def by_name(inputs: Any, generation_config: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All arguments of `generate` in one dict. `inputs` may be ids, or all that a tokenizer or a processor gave."""
    named = dict(inputs) if isinstance(inputs, Mapping) else {"input_ids": inputs}
    return {**named, **kwargs, "generation_config": generation_config}


def for_generate(model: Any, kwargs: Mapping[str, Any]) -> Request:
    """Check the arguments of `generate`. Raises `Unservable` for sound ones that rule out reuse."""
    rest = {name: value for name, value in kwargs.items() if value is not None or name not in CACHE_ARGUMENTS}
    ids, mask = rest.pop("input_ids", None), rest.pop("attention_mask", None)
    image_inputs = _take_images(model, rest)
    config = _generation_config(model, rest)
    if config.cache_implementation is not None:  # the model's default
        rest["cache_implementation"] = None
    if mask is None:
        mask = _inferred_mask(ids, config)
    ids, mask = checked_tokens(model, ids, mask)
    return Request(Prompt(model, ids, mask, image_inputs), config, rest)


def for_logits(model: Any, input_ids: object, mask: object, others: Mapping[str, Any]) -> Prompt:
    """Likewise for `logits`, where `others` may only be images."""
    rest = dict(others)
    image_inputs = _take_images(model, rest)
    _refuse(name for name, value in rest.items() if value is not None)
    ids, mask = checked_tokens(model, input_ids, mask)
    return Prompt(model, ids, mask, image_inputs)


def checked_tokens(model: Any, input_ids: object, mask: object) -> tuple[Tensor, Tensor]:
    """Token ids and their mask, both int64 `[batch, tokens]` on the model's device."""
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int64, torch.int32) or input_ids.ndim != 2:
        raise KVPluginsError(
            "input_ids must be an integer tensor of [batch, tokens]. Tokenize with return_tensors='pt'."
        )
    if not input_ids.numel():
        raise KVPluginsError("input_ids is empty. Pass the whole sequence, with at least one token.")
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", None)
    words = input_ids
    image_id = images.placeholder(model)
    if image_id is not None and image_id > 0:  # it may lie past the end of the vocabulary
        words = input_ids.masked_fill(input_ids == image_id, 0)
    if int(words.min()) < 0 or (vocabulary and int(words.max()) >= vocabulary):
        raise KVPluginsError(
            f"input_ids must lie within the model's {vocabulary} tokens. Use the model's own tokenizer."
        )
    if mask is None:
        mask = torch.ones_like(input_ids)
    if not isinstance(mask, Tensor) or mask.shape != input_ids.shape:
        raise KVPluginsError(
            f"attention_mask must be a tensor of the same shape as input_ids, {tuple(input_ids.shape)}."
        )
    device = input_ids.device if model.device.type == "meta" else model.device
    return input_ids.to(device, torch.long), mask.to(device).bool().long()


def _take_images(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Remove the arguments that belong to images, and return them."""
    if kwargs.get("pixel_values") is not None:
        if not (names := images.input_names(model)):
            message = f"A session cannot tell which tokens are images in {type(model).__name__}. Call model.generate."
            raise Unservable("images, which this model takes in a way of its own", message)
        found = {name: kwargs.pop(name, None) for name in names}
        return {name: value for name, value in found.items() if value is not None}
    for name in images.TOKEN_TYPES:  # some tokenizers return token types that are all zero, and so say nothing
        types = kwargs.get(name)
        if isinstance(types, Tensor) and not types.any():
            del kwargs[name]
    return {}


def _refuse(names: Iterable[str]) -> None:
    """Raise if there are any."""
    if names := sorted(names):
        raise Unservable(", ".join(names))


def _generation_config(model: Any, kwargs: dict[str, Any]) -> Any:
    """The config that `generate` will use for `kwargs`, which must leave the inputs and the cache to us."""
    config, rest = options.resolve(model, kwargs)
    _refuse(name for name, value in rest.items() if value is not None and name not in _HARMLESS)
    _refuse(name for name in ("cache_implementation", "cache_config", "custom_generate") if kwargs.get(name))
    given = getattr(kwargs.get("generation_config"), "cache_implementation", None)
    if given not in (None, model.generation_config.cache_implementation):
        raise Unservable("cache_implementation")
    if config.token_healing:
        raise Unservable("token_healing")
    return config


def _inferred_mask(input_ids: object, config: Any) -> Tensor | None:
    """The mask that `generate` infers without one: the pad token is padding, unless it also ends a sequence."""
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if isinstance(input_ids, Tensor) and config.pad_token_id is not None and config.pad_token_id not in ends:
        return input_ids != config.pad_token_id
    return None
