"""The options that commands share, and the loading of what they name."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import transformers
import typer

from .._errors import KVPluginsError
from .._sizes import parse_count
from ..hf.layers import position_limit
from .terminal import progress

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")]
Spec = Annotated[str, typer.Option("--policy", "-p", metavar="SPEC", help="Such as 'kivi(bits=2)+offloaded'.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, typer.Option(help="Such as cpu or cuda.")]
Dtype = Annotated[Literal["auto", "float32", "bfloat16", "float16"], typer.Option(help="auto is the checkpoint's.")]

_MAX_TOKENS = 2**40
# Fields that transformers loads without a look at their type, and fails on later.
_NUMBERS = re.compile(r".*_token_id|.*_penalty|(model_max|max|min)_length|(max|min)_new_tokens|no_repeat_ngram_size")


def token_count(flag: str, help: str, least: int = 1) -> Any:
    """An option that takes a number of tokens, such as 8000 or 32k."""
    return typer.Option(flag, parser=lambda text: parse_count(text, flag, _MAX_TOKENS, least), metavar="N", help=help)


def checked_load(what: str, name: str, load: Callable[..., Any], **options: Any) -> Any:
    try:
        return load(name, trust_remote_code=False, **options)
    except KVPluginsError:
        raise
    except Exception as error:  # the hub, the parsers and the config validators each have types of their own
        if name != name.encode(errors="replace").decode():
            raise KVPluginsError(
                f"Cannot load the {what} of {name!r}: the path is not UTF-8, which transformers needs. "
                "Rename the folder, or link to it under another name."
            ) from error
        reason = " ".join(str(error).split())[:300]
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
        if _NUMBERS.fullmatch(key) and any(isinstance(x, str) for x in (value if isinstance(value, list) else [value])):
            raise KVPluginsError(f"{name} has text for {key}: {value!r:.60}. Write a number, without quotes.")


def load_config(name: str, dtype: str = "auto") -> Any:
    if name.startswith(("/", ".", "~")) or os.path.lexists(name):
        check_folder(name)
    config = checked_load("config", name, transformers.AutoConfig.from_pretrained)
    if dtype != "auto":
        config.dtype = config.get_text_config(decoder=True).dtype = getattr(torch, dtype)
    return config


def load_tokenizer(name: str) -> Any:
    check_json(Path(name, "tokenizer_config.json"))
    tokenizer = checked_load("tokenizer", name, transformers.AutoTokenizer.from_pretrained)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise KVPluginsError(f"{name!r} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def checked_device(name: str) -> torch.device:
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
    with progress() as stage:
        stage(f"Loading {name}")
        return checked_load("weights", name, auto.from_pretrained, dtype=dtype).to(target).eval()


def check_length(config: Any, tokens: int, fix: str) -> None:
    """Refuse a length for which the model has no position embeddings. Rotary models just extrapolate."""
    decoder, limit = config.get_text_config(decoder=True), position_limit(config)
    if limit and tokens > limit and not getattr(decoder, "rope_parameters", None):
        raise KVPluginsError(f"This needs {tokens:,} positions, but the model has {limit:,}. {fix}")
