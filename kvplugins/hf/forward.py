"""One forward pass on a cache, prepared as `generate` would prepare it."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.modeling_outputs import BaseModelOutput

from . import compat
from .cache import decoder_cache
from .calls import Call, running

_ENCODED_TOKENS = 8


@cache
def _parameters(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def takes_position_ids(model: Any) -> bool:
    return "position_ids" in _parameters(type(model).forward)


def own_position_ids(model: Any, input_ids: Tensor, mask: Tensor, inputs: Mapping[str, Any]) -> Tensor | None:
    """Those of a whole sequence, `[..., batch, tokens]`, if the model does not simply count its tokens.

    On a warm cache, such a model would go by what it remembers of its last call.
    """
    counts = type(model)._prepare_position_ids_for_generation is GenerationMixin._prepare_position_ids_for_generation
    if counts or not takes_position_ids(model):
        return None
    return model._prepare_position_ids_for_generation(input_ids, {"attention_mask": mask, **inputs})


@torch.no_grad()
def feed(
    model: Any,
    cache: Any,
    input_ids: Tensor,
    mask: Tensor | None,
    new: int,
    scored: int = 1,
    prompt_end: int = 0,
    inputs: Mapping[str, Any] | None = None,
) -> Tensor:
    """Feed the last `new` tokens of a whole sequence. Return the last logits, `[batch, scored, vocab]`.

    If they are part of a prompt, `prompt_end` is its length. `inputs` are other arguments, such as their images.
    """
    return _forward(model, cache, input_ids, mask, new, scored, prompt_end, inputs or {})


def continuation_logits(model: Any, cache: Any, ids: Tensor, new: int, scored: int) -> Tensor:
    """`feed` for rows without padding, on any device, with gradients if they are on, and for any decoder."""
    ids = ids.to(model.device)
    if not model.config.is_encoder_decoder:
        return _forward(model, cache, ids, None, new, scored, 0, {})
    # The cache keeps what the decoder makes of the encoder's output, so only the first call's matters.
    inputs = {"encoder_outputs": _encoded(model, ids), "decoder_input_ids": ids[:, -new:], compat.CACHE: cache}
    return model(**inputs, use_cache=True).logits[:, -scored:]


@torch.no_grad()
def _encoded(model: Any, ids: Tensor) -> Any:
    """An encoder of text reads the start of `ids`. Noise stands in for the output of any other."""
    if model.main_input_name == "input_ids":
        return model.get_encoder()(input_ids=ids[:, :_ENCODED_TOKENS], return_dict=True)
    width = getattr(model.config, "encoder", model.config).hidden_size
    noise = torch.randn(len(ids), _ENCODED_TOKENS, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return BaseModelOutput(last_hidden_state=noise.to(model.device, model.dtype))


def _forward(
    model: Any,
    cache: Any,
    input_ids: Tensor,
    mask: Tensor | None,
    new: int,
    scored: int,
    prompt_end: int,
    others: Mapping[str, Any],
) -> Tensor:
    kwargs: dict[str, Any] = {compat.CACHE: cache, "use_cache": True, **others}
    if mask is not None and bool(mask.all()):
        mask = None
    if takes_position_ids(model) and "position_ids" not in others:
        whole_mask = torch.ones_like(input_ids) if mask is None else mask
        kwargs["position_ids"] = model._prepare_position_ids_for_generation(input_ids, {"attention_mask": whole_mask})
    ours = decoder_cache(cache)
    if ours is not None:
        ours.set_attention_mask(mask)
        ours.prompt_end = prompt_end
    # In any but a first iteration, preparation drops images, and Mamba's drops the mask.
    is_first = new == input_ids.shape[1] or "pixel_values" in others or (ours is not None and ours.is_recurrent_only)
    with running(Call(model, ours, cache)):
        inputs = model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=new, attention_mask=mask, is_first_iteration=is_first, **kwargs
        )
        if "logits_to_keep" in _parameters(type(model).forward):  # last, since some models' preparation overwrites it
            inputs["logits_to_keep"] = scored
        return model(**inputs, return_dict=True).logits[:, -scored:]
