"""The options that commands share, and the loading of what they name."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import transformers
import typer

from .._errors import KVPluginsError
from .terminal import progress

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")]
Spec = Annotated[str, typer.Option("--policy", "-p", metavar="SPEC", help="Such as 'kivi(bits=2)+offloaded'.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, typer.Option(help="Such as cpu or cuda.")]
Dtype = Annotated[Literal["auto", "float32", "bfloat16", "float16"], typer.Option(help="auto is the checkpoint's.")]


def _load(what: str, name: str, load: Callable[..., Any], **options: Any) -> Any:
    try:
        return load(name, trust_remote_code=False, **options)
    except KVPluginsError:
        raise
    except Exception as error:  # the hub, the parsers and the config validators each have types of their own
        reason = " ".join(str(error).split())[:300]
        raise KVPluginsError(
            f"Cannot load the {what} of {name!r}. Give a model's hub id or folder. ({reason})"
        ) from error


def load_config(name: str, dtype: str = "auto") -> Any:
    if name.startswith(("/", ".", "~")) and not Path(name).exists():
        raise KVPluginsError(f"There is no folder {name!r}. Give a model's hub id or folder.")
    config = _load("config", name, transformers.AutoConfig.from_pretrained)
    if dtype != "auto":
        config.dtype = config.get_text_config(decoder=True).dtype = getattr(torch, dtype)
    return config


def load_tokenizer(name: str) -> Any:
    tokenizer = _load("tokenizer", name, transformers.AutoTokenizer.from_pretrained)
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
    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForCausalLM
    else:
        auto = transformers.AutoModelForImageTextToText
    with progress() as stage:
        stage(f"Loading {name}")
        return _load("weights", name, auto.from_pretrained, dtype=dtype).to(target).eval()


def position_limit(config: Any) -> int | None:
    """The length that the model was built for."""
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def check_length(config: Any, tokens: int, fix: str) -> None:
    """Refuse a length for which the model has no position embeddings. Rotary models just extrapolate."""
    decoder, limit = config.get_text_config(decoder=True), position_limit(config)
    if limit and tokens > limit and not getattr(decoder, "rope_parameters", None):
        raise KVPluginsError(f"This needs {tokens:,} positions, but the model has {limit:,}. {fix}")
