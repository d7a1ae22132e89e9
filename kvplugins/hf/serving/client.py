"""An API server's side of the queue to the model's process. It sends the salt, and gets back what was reused."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.utils import prompt_length

from ..._errors import KVPluginsError
from . import runner

_SECONDS_TO_FLUSH = 120


@dataclass
class Reuse:
    """What one request sends to the pool, and what it hears back."""

    salt: str | None
    cached_tokens: int = 0
    """Known once the reply is complete."""


current_reuse: ContextVar[Reuse] = ContextVar("current_reuse")
"""Set by the endpoint. Each request is a task of its own, so concurrent ones never see each other's."""


class PooledClient(EngineClient):
    async def _send_request(self, method: str, args: tuple[Any, ...], streamer: Any = None) -> Any:
        reuse = current_reuse.get()
        inputs, generation_kwargs = args
        self._keep_within_context(inputs, generation_kwargs)
        salted_kwargs = generation_kwargs | {"salt": reuse.salt}
        reply: runner.Reply = await super()._send_request(method, (inputs, salted_kwargs), streamer)
        reuse.cached_tokens = reply.cached_tokens
        return reply.tokens

    def _keep_within_context(self, inputs: dict[str, Any], generation_kwargs: dict[str, Any]) -> None:
        """transformers checks only the prompt against the limit, and would let the reply run past it."""
        limit = self.generation_state.context_length(self.model_config)
        if limit is not None:
            room = limit - prompt_length(inputs)
            # In place, since the endpoint reads it again for finish_reason.
            generation_kwargs["max_new_tokens"] = min(generation_kwargs["max_new_tokens"], room)

    @staticmethod
    def start_process(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        runner.logger.info("Starting the model's process, which imports torch and then loads the weights")
        try:
            process, *queues = EngineClient.start_process(*args, **kwargs)
        except RuntimeError as error:
            reason = str(error).removeprefix(f"{KVPluginsError.__name__}: ")
            raise KVPluginsError(f"Cannot serve this model. {reason}") from error
        process.terminate = partial(_terminate_and_wait, process)
        return process, *queues

    @staticmethod
    def run_engine(load: Callable[..., Any], generation_state: Any, *args: Any) -> None:
        """The main function of the model's process."""
        runner.install(generation_state.pool_settings)
        EngineClient.run_engine(load, generation_state, *args)


def _terminate_and_wait(process: BaseProcess) -> None:
    """Let the pool write its spill folder. The server would kill the process after 5 s, or sooner by exiting."""
    BaseProcess.terminate(process)
    process.join(_SECONDS_TO_FLUSH)
