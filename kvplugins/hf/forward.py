"""One forward pass on a cache, prepared as `generate` would prepare it."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from .cache import decoder_cache
from .calls import Call, running

_ENCODED_TOKENS = 8


@cache
def _parameters(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


@torch.no_grad()
def feed(
    model: Any, cache: Any, input_ids: Tensor, mask: Tensor | None, new: int, scored: int = 1, prompt_end: int = 0
) -> Tensor:
    """Feed the last `new` tokens of a whole sequence. Return the last logits, `[batch, scored, vocab]`.

    If they are part of a prompt, `prompt_end` is its length.
    """
    return _forward(model, cache, input_ids, mask, new, scored, prompt_end)


def continuation_logits(model: Any, cache: Any, ids: Tensor, new: int, scored: int) -> Tensor:
    """`feed` for rows without padding, on any device, with gradients if they are on, and for any decoder."""
    ids = ids.to(model.device)
    if not model.config.is_encoder_decoder:
        return _forward(model, cache, ids, None, new, scored, 0)
    # The cache keeps what the decoder makes of the encoder's output, so only the first call's matters.
    output = model(encoder_outputs=_encoded(model, ids), decoder_input_ids=ids[:, -new:], cache=cache, use_cache=True)
    return output.logits[:, -scored:]


@torch.no_grad()
def _encoded(model: Any, ids: Tensor) -> Any:
    """An encoder of text reads the start of `ids`. Noise stands in for the output of any other."""
    if model.main_input_name == "input_ids":
        return model.get_encoder()(input_ids=ids[:, :_ENCODED_TOKENS], return_dict=True)
    width = getattr(model.config, "encoder", model.config).hidden_size
    noise = torch.randn(len(ids), _ENCODED_TOKENS, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return BaseModelOutput(last_hidden_state=noise.to(model.device, model.dtype))


def _forward(
    model: Any, cache: Any, input_ids: Tensor, mask: Tensor | None, new: int, scored: int, prompt_end: int
) -> Tensor:
    parameters = _parameters(type(model).forward)
    kwargs: dict[str, Any] = {"cache": cache, "use_cache": True}
    if mask is not None and bool(mask.all()):
        mask = None
    if "position_ids" in parameters:
        whole_mask = torch.ones_like(input_ids) if mask is None else mask
        kwargs["position_ids"] = model._prepare_position_ids_for_generation(input_ids, {"attention_mask": whole_mask})
    ours = decoder_cache(cache)
    if ours is not None:
        ours.set_attention_mask(mask)
        ours.prompt_end = prompt_end
    with running(Call(model, ours, cache)):
        inputs = model.prepare_inputs_for_generation(
            input_ids,
            next_sequence_length=new,
            attention_mask=mask,
            # Mamba's preparation drops the mask in any other.
            is_first_iteration=new == input_ids.shape[1] or (ours is not None and ours.is_recurrent_only),
            **kwargs,
        )
        if "logits_to_keep" in parameters:  # last, since some models' preparation overwrites it
            inputs["logits_to_keep"] = scored
        return model(**inputs, return_dict=True).logits[:, -scored:]
