"""What PEFT's prompt learning does to a cache in `generate`. PEFT is optional, so nothing here imports it.

Such an adapter puts learned *virtual tokens* before the prompt: as embeddings, or in prefix tuning as keys and values.
"""

from typing import Any

from .._errors import KVPluginsError

_PREFIX_METHODS = ("PREFIX_TUNING", "CARTRIDGE")


def wrapper_of(model: Any) -> Any:
    """The prompt-learning `PeftModel` that is generating with `model`, or None."""
    # While it generates, it puts a method of its own on the model. That is the only way back to it.
    method = vars(model).get("prepare_inputs_for_generation")
    owner = getattr(method, "__self__", None)
    config = getattr(owner, "active_peft_config", None)
    return owner if getattr(config, "is_prompt_learning", False) else None


def replaces_cache(model: Any) -> bool:
    """Whether PEFT will put a `DynamicCache` with its learned keys and values in the place of any other."""
    wrapper = wrapper_of(model)
    return wrapper is not None and wrapper.active_peft_config.peft_type in _PREFIX_METHODS


def virtual_tokens(model: Any) -> int:
    """How many learned tokens PEFT feeds the decoder before the prompt. `generate` does not count them."""
    wrapper = wrapper_of(model)
    if wrapper is None or model.config.is_encoder_decoder:
        return 0
    return wrapper.active_peft_config.num_virtual_tokens


def check_virtual_tokens(is_warm: bool, is_static: bool, is_chunked: bool, speculates: bool) -> None:
    """Refuse what goes wrong with virtual tokens: after its first forward, PEFT feeds only single tokens."""
    obstacles = (
        (is_warm, "a cache that already holds tokens", "Reset the cache."),
        (is_static, "fixed-shape buffers", "Use another policy than static."),
        (is_chunked, "a chunked prefill", "Drop prefill_chunk_size."),
        (speculates, "speculation", "Drop the speculation."),
    )
    for applies, what, fix in obstacles:
        if applies:
            raise KVPluginsError(f"PEFT's prompt learning misplaces its virtual tokens with {what}. {fix}")
