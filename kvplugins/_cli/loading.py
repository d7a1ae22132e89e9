"""Loads the config, tokenizer and weights that a command names, and says in one line why it cannot."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from .._errors import KVPluginsError
from ..hf.layers import position_limit
from .progress import showing_progress

# Fields that transformers loads without a look at their type, and fails on later.
_NUMBER_FIELDS = re.compile(
    r".*_token_id|.*_penalty|(model_max|max|min)_length|(max|min)_new_tokens|no_repeat_ngram_size"
)


def one_line(error: Exception, most: int = 300) -> str:
    return " ".join(str(error).split())[:most]


def checked_load(what: str, name: str, load: Callable[[], Any]) -> Any:
    """Call `load`, which reads `what` (such as "config") of the model `name`."""
    try:
        return load()
    except KVPluginsError:
        raise
    except Exception as error:  # the hub, the parsers and the config validators each have types of their own
        is_utf8 = name == name.encode(errors="replace").decode()
        if not is_utf8:
            raise KVPluginsError(
                f"Cannot load the {what} of {name!r}: the path is not UTF-8, which transformers needs. "
                "Rename the folder, or link to it under another name."
            ) from error
        reason = one_line(error)
        if isinstance(error, KeyError):  # it says only the key, which is often a misspelt value in the config
            reason = f"transformers does not know {reason}: look for it in the model's JSON files"
        raise KVPluginsError(
            f"Cannot load the {what} of {name!r}. Give a model's hub id or folder. ({reason})"
        ) from error


def check_folder(name: str) -> None:
    """Name the cause here, since transformers would take an unusable path for a hub id."""
    try:
        os.stat(name)
    except OSError as error:
        raise KVPluginsError(
            f"There is no folder {name!r}: {error.strerror}. Give a model's hub id or folder."
        ) from error
    check_json(Path(name, "config.json"))


def check_json(path: Path) -> None:
    """Name a fault in one of a model's files. transformers would skip a broken generation config, and its spec."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return
    name = repr(str(path))
    try:
        content = json.loads(path.read_text(encoding="utf-8"))  # as transformers reads it
    except OSError as error:
        raise KVPluginsError(f"Cannot read {name}: {error.strerror}. Mend the file, or download it again.") from error
    except ValueError as error:
        raise KVPluginsError(
            f"{name} is not JSON that transformers reads: {error}. "
            "Mend it, and save it as UTF-8 without a byte-order mark."
        ) from error
    if not isinstance(content, dict):
        raise KVPluginsError(f"{name} must hold one JSON object. Mend it, or download it again.")
    for key, value in content.items():
        items = value if isinstance(value, list) else [value]
        if _NUMBER_FIELDS.fullmatch(key) and any(isinstance(item, str) for item in items):
            raise KVPluginsError(f"{name} has text for {key}: {value!r:.60}. Write a number, without quotes.")


def load_config(name: str, dtype: str = "auto") -> Any:
    if name.startswith(("/", ".", "~")) or os.path.lexists(name):
        check_folder(name)
    config = checked_load(
        "config", name, lambda: transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    )
    if dtype != "auto":
        config.dtype = config.get_text_config(decoder=True).dtype = getattr(torch, dtype)
    return config


def load_tokenizer(name: str) -> Any:
    check_json(Path(name, "tokenizer_config.json"))
    tokenizer = checked_load(
        "tokenizer", name, lambda: transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise KVPluginsError(f"{name!r} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def checked_device(name: str) -> torch.device:
    """Tried with a real computation, since torch accepts the name of a device that the machine lacks."""
    try:
        return torch.zeros(1, device=name).add(1).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise KVPluginsError(f"The device {name!r} is not available. Use --device cpu. ({str(error)[:120]})") from error


def load_model(name: str, config: Any, dtype: str, device: str) -> Any:
    target = checked_device(device)
    check_json(Path(name, "generation_config.json"))
    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForCausalLM
    else:
        auto = transformers.AutoModelForImageTextToText
    with showing_progress() as progress:
        progress.stage(f"Loading {name}")
        model = checked_load("weights", name, lambda: auto.from_pretrained(name, trust_remote_code=False, dtype=dtype))
        return model.to(target).eval()


def check_length(config: Any, tokens: int, fix: str) -> None:
    """Refuse a length for which the model has no position embeddings. Rotary models just extrapolate."""
    limit = position_limit(config)
    is_rotary = bool(getattr(config.get_text_config(decoder=True), "rope_parameters", None))
    if limit and tokens > limit and not is_rotary:
        raise KVPluginsError(f"This needs {tokens:,} positions, but the model has {limit:,}. {fix}")
