"""The options of `transformers serve`: which we pass on, and which we refuse. This needs no web framework."""

import json
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

import typer
from transformers.cli.serve import Serve
from transformers.utils import is_accelerate_available, logging
from transformers.utils.import_utils import is_serve_available

from ..._errors import KVPluginsError, unknown

_OWN_PAGED_CACHE = "continuous batching has a paged cache of its own, which no policy reaches"
_REFUSED = {
    "continuous_batching": _OWN_PAGED_CACHE,
    "cb_*": _OWN_PAGED_CACHE,
    "compile": "it puts transformers' static cache in place of the policy's",
    "decision_config": "decisions do not go through generate, so they would ignore the policy",
    "model_timeout": "the model of the command line is never unloaded",
}


def check_installed() -> None:
    if not (is_serve_available() and is_accelerate_available()):
        raise KVPluginsError(
            "The server needs accelerate, fastapi, openai and uvicorn. Run pip install 'kvplugins[serve]' "
            "(or pip install accelerate fastapi openai pillow uvicorn)."
        )


def declared() -> list[Any]:
    """Its options, read from its own signature so that a new one needs no change here."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(Serve)
    return [item for item in typer.main.get_command(app).params if item.param_type_name == "option"]


def check(values: Mapping[str, Any]) -> None:
    """Refuse what cannot work. `values` has every option by its Python name."""
    for option in declared():
        reason = _why_refused(option.name)
        if reason and values[option.name] != option.default:
            raise KVPluginsError(f"{option.opts[0]} cannot work here: {reason}. Drop it, or use transformers serve.")
    if values["log_level"].lower() not in logging.log_levels:
        raise KVPluginsError(unknown("--log-level", values["log_level"], logging.log_levels, "The levels"))
    if values["api_server_count"] < 1:
        raise KVPluginsError("--api-server-count must be 1 or more.")
    if values["max_model_len"] is not None and values["max_model_len"] < 2:
        raise KVPluginsError("--max-model-len counts the prompt and the reply, so it must be 2 or more.")
    try:
        json.loads(values["chat_template_kwargs"] or "{}")
    except ValueError as error:
        raise KVPluginsError(f"--chat-template-kwargs must be a JSON object: {error}.") from error


def _why_refused(name: str) -> str | None:
    for pattern, reason in _REFUSED.items():
        if fnmatch(name, pattern):
            return reason
    return None
