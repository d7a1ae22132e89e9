"""What a request may not choose: its cache, code to run, or a file on the server. Each refusal is a `ValueError`."""

import inspect
import json
import re
from typing import Any

from transformers.utils.chat_template_utils import _get_template_variables

_MAX_SALT_LENGTH = 256

# A request's generation_config becomes the keywords of `generate`. This lists what is allowed, not what is not, so
# that a new keyword of transformers, or a model's own, stays out until somebody has looked at it.
_SETTINGS = (
    # When to stop.
    *("max_new_tokens", "min_new_tokens", "min_length", "max_time", "stop_strings"),
    # How to sample.
    *("do_sample", "seed", "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "renormalize_logits", "remove_invalid_values"),
    # Which tokens to favour.
    *("repetition_penalty", "no_repeat_ngram_size", "exponential_decay_length_penalty", "sequence_bias"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    # Beams, and drafts from the prompt.
    *("num_beams", "length_penalty", "early_stopping", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
)
_WITHOUT_EFFECT = ("transformers_version", "_from_model_config")  # GenerationConfig.to_json_string writes these

_URL = re.compile(r"https?://|data:\w+/[\w.+-]+(;[\w.=-]+)*;base64,")


def checked_salt(salt: object) -> str | None:
    if salt is None:
        return None
    if isinstance(salt, str) and 0 < len(salt) <= _MAX_SALT_LENGTH and _is_unicode(salt):
        return salt
    raise ValueError(f"cache_salt must be a string of 1 to {_MAX_SALT_LENGTH} characters, or be left out.")


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which no encoding holds."""
    return not any("\ud800" <= char <= "\udfff" for char in text)


def check_generation_config(text: object) -> None:
    if text is None:
        return
    try:
        settings = json.loads(text) if isinstance(text, str) else None
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise ValueError("generation_config must be a string that holds a JSON object, such as '{\"top_k\": 20}'.")
    for name, value in settings.items():
        changes_nothing = name in _WITHOUT_EFFECT or (name == "use_cache" and value is True)
        if name not in _SETTINGS and not changes_nothing:
            raise ValueError(
                f"A request cannot set {name[:80]!r} in generation_config: the server chooses the cache and the code "
                f"that runs. It can set: {', '.join(sorted(_SETTINGS))}."
            )


def check_template_kwargs(kwargs: object, processor: Any) -> None:
    """They are meant for the chat template. But a processor takes the others itself, and opens the paths in them."""
    if kwargs is None:
        return
    if not isinstance(kwargs, dict):
        raise ValueError("chat_template_kwargs must be a JSON object.")
    reserved = set(inspect.signature(processor.apply_chat_template).parameters) - {"documents"}
    for name, value in kwargs.items():
        if name in reserved:
            raise ValueError(f"A request cannot set {name!r} in chat_template_kwargs, only the template's variables.")
        # Clients send switches such as enable_thinking to every model, and those cannot name a file.
        if isinstance(value, str | list | dict) and name not in _template_variables(processor):
            raise ValueError(f"The chat template has no variable {name[:80]!r}. Drop it from chat_template_kwargs.")


def _template_variables(processor: Any) -> frozenset[str]:
    template = processor.chat_template
    if isinstance(template, dict):  # several, by name
        template = template.get("default")
    return _get_template_variables(template)


def check_media(messages: list[dict[str, Any]]) -> None:
    """`messages` are as a processor gets them. It would open a `url` that is a path."""
    for message in messages:
        for part in message["content"]:
            if "url" in part and not _is_url(part["url"]):
                raise ValueError(
                    f"A request cannot name a file on the server. Give each {part['type']} as an http(s) URL or a "
                    "base64 data: URL, and give input_audio its format."
                )


def _is_url(value: object) -> bool:
    return isinstance(value, str) and _URL.match(value) is not None
