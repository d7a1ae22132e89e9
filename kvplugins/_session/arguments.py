"""Checks what a caller gives a session, before anything changes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._errors import KVPluginsError
from ..hf import options

_HARMLESS = {"tokenizer", "assistant_tokenizer", "output_attentions", "output_hidden_states", "logits_to_keep"}


def checked_tokens(model: Any, input_ids: object, mask: object) -> tuple[Tensor, Tensor]:
    """Token ids and their mask, both int64 `[batch, tokens]` on the model's device."""
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int64, torch.int32) or input_ids.ndim != 2:
        raise KVPluginsError(
            "input_ids must be an integer tensor of [batch, tokens]. Tokenize with return_tensors='pt'."
        )
    if not input_ids.numel():
        raise KVPluginsError("input_ids is empty. Pass the whole sequence, with at least one token.")
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if int(input_ids.min()) < 0 or (vocabulary and int(input_ids.max()) >= vocabulary):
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


def drop_blank_token_types(kwargs: dict[str, Any]) -> None:
    """Some tokenizers return token types that are all zero, and so say nothing."""
    if isinstance(types := kwargs.get("token_type_ids"), Tensor) and not types.any():
        del kwargs["token_type_ids"]


def refuse(names: Iterable[str]) -> None:
    if names := sorted(names):
        raise KVPluginsError(
            f"A session cannot take {', '.join(names)}. It recognizes its prefix by token ids and mask alone, and "
            "manages the cache itself; with images, embeddings or encoder inputs, equal ids do not mean equal content. "
            "Call model.generate for those."
        )


def generation_config(model: Any, kwargs: dict[str, Any]) -> Any:
    """The config that `generate` will use for `kwargs`, which must leave the inputs and the cache to the session."""
    config, rest = options.resolve(model, kwargs)
    refuse(name for name, value in rest.items() if value is not None and name not in _HARMLESS)
    refuse(name for name in ("cache_implementation", "cache_config", "custom_generate") if kwargs.get(name))
    given = getattr(kwargs.get("generation_config"), "cache_implementation", None)
    refuse(["cache_implementation"] if given not in (None, model.generation_config.cache_implementation) else [])
    refuse(["token_healing"] if config.token_healing else [])
    return config


def inferred_mask(input_ids: object, config: Any) -> Tensor | None:
    """The mask that `generate` infers without one: the pad token is padding, unless it also ends a sequence."""
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if isinstance(input_ids, Tensor) and config.pad_token_id is not None and config.pad_token_id not in ends:
        return input_ids != config.pad_token_id
    return None
