"""Our place in transformers' making of masks, which begins every forward pass."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from . import compat
from .asked import cache_argument
from .cache import decoder_cache
from .memory import check_fixed_buffers

Function = Callable[..., Any]
_LATER_ARGUMENTS = (compat.CACHE, "position_ids", "layer_idx", "encoder_hidden_states")
"""Those of `_preprocess_mask_arguments` after the mask, which its callers pass by position."""


def pass_padding(preprocess: Function) -> Function:
    """Show our cache the padding and the position ids, which `update` is not given; get fixed-shape buffers ready."""

    @wraps(preprocess)
    def wrapper(config: Any, inputs_embeds: Any, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(_LATER_ARGUMENTS, args)), **kwargs}
        ours = decoder_cache(cache_argument(given))
        is_cross = given.get("encoder_hidden_states") is not None
        if ours is None or is_cross:
            return preprocess(config, inputs_embeds, attention_mask, *args, **kwargs)

        rows, new = inputs_embeds.shape[:2]
        ours.note_pass(attention_mask, given.get("position_ids"), rows, new)
        if ours.length_limit is not None and ours.is_compileable:
            is_flash = "flash" in (config._attn_implementation or "")
            if not torch.compiler.is_compiling():
                if is_flash:
                    compat.require(compat.FLASH_ON_FIXED_SHAPES)
                check_fixed_buffers(ours, inputs_embeds, has_dense_mask=not is_flash)
            if is_flash and attention_mask is None:
                # Flash attention reads as many keys as its mask is long. Without one, it reads the empty slots too.
                length = int(ours.get_seq_length()) + new
                attention_mask = torch.ones(rows, length, dtype=torch.bool, device=inputs_embeds.device)
        return preprocess(config, inputs_embeds, attention_mask, *args, **kwargs)

    return wrapper


def pad_for_any_offset(prepare: Function) -> Function:
    """Where a fixed-shape window begins is a tensor, on which transformers would branch to pad just enough."""

    @wraps(prepare)
    def wrapper(attention_mask: Any, kv_length: int, kv_offset: Any, *args: Any, **kwargs: Any) -> Any:
        if attention_mask is not None and isinstance(kv_offset, torch.Tensor):
            return torch.nn.functional.pad(attention_mask, (0, kv_length))
        return prepare(attention_mask, kv_length, kv_offset, *args, **kwargs)

    return wrapper
