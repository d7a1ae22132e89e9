"""`transformers serve`, with our subclasses in place of its own classes."""

import asyncio
import logging
import signal
import sys
from functools import partial
from typing import Any

import uvicorn
from transformers import AutoConfig
from transformers.cli.serve import Serve
from transformers.cli.serving.utils import parse_model_id

from ..._errors import KVPluginsError
from .. import compat
from . import client, endpoints
from .settings import PoolSettings

_SECONDS_TO_FINISH = 3  # for running requests, once told to stop. The pool is written only after that.

# The server takes no classes as arguments, but it looks these names up in their modules when it starts.
_REPLACEMENTS = {
    ("chat_completion", "ChatCompletionHandler"): endpoints.Chat,
    ("completion", "CompletionHandler"): endpoints.Completions,
    ("response", "ResponseHandler"): endpoints.Responses,
    ("systemone", "SystemOneHandler"): endpoints.Refused,
    ("transcription", "TranscriptionHandler"): endpoints.Refused,
    ("model_manager", "ModelManager"): endpoints.OneModel,
    ("model_manager", "EngineClient"): client.PooledClient,
}


def read_config(model: str, trust_remote_code: bool) -> Any:
    """The config of a model under any name that the server takes, such as `repo@revision` or `repo:file.gguf`."""
    repo, revision, gguf_file = parse_model_id(model)
    return AutoConfig.from_pretrained(repo, revision=revision, gguf_file=gguf_file, trust_remote_code=trust_remote_code)


def serve(model: str, config: Any, settings: PoolSettings, options: dict[str, Any]) -> None:
    """Serve until Ctrl-C or SIGTERM. `options` are those of `transformers serve`."""
    try:
        _PooledServe(model, config, settings, options)
    except ValueError as error:  # how it refuses an option, or a model without a tokenizer
        raise KVPluginsError(f"transformers serve cannot start: {error}") from error


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """uvicorn says how many requests it has cut short, and would then show a traceback for each."""
    if not record.exc_info:
        return True
    _, error, _ = record.exc_info
    return not isinstance(error, asyncio.CancelledError)


class _PooledServe(Serve):
    def __init__(self, model: str, config: Any, settings: PoolSettings, options: dict[str, Any]) -> None:
        self._config = config
        self._settings = settings
        super().__init__(model, **options)  # this calls one of the two methods below

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Be an API server: the only one, or one of several, in a new process."""
        self._prepare()
        # After its shutdown, uvicorn raises the signal again. By default, that would skip the interpreter's cleanup.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        vars(uvicorn)["Config"] = partial(uvicorn.Config, timeout_graceful_shutdown=_SECONDS_TO_FINISH)
        logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
        super().run(*args, **kwargs)

    def run_api_servers(self, count: int) -> None:
        self._prepare()
        super().run_api_servers(count)

    def _prepare(self) -> None:
        self.generation_state.context_length(self._config)  # refuses a --max-model-len before the weights load
        self.generation_state.pool_settings = self._settings  # the model's process gets a copy of this object
        for (module, name), replacement in _REPLACEMENTS.items():
            owner, attribute = compat.locate(f"cli.serving.{module}", name)
            setattr(owner, attribute, replacement)
