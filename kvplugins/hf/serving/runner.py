"""The model's process: it holds the pool, runs one request at a time, and flushes the pool when it is stopped."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from tqdm import tqdm
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import GenerateRunner, _GenerationCancelled
from transformers.modeling_layers import GradientCheckpointingLayer

from ..._errors import KVPluginsError
from ..._pool.pool import Pool
from ..._spec import PREFIX
from ..asked import Asked, default_of
from .settings import PoolSettings

logger = logging.getLogger("transformers.cli.serving.kvplugins")  # under the server's own, so --log-level applies


class Reply(NamedTuple):
    tokens: list[int] | None
    """None if they were streamed."""
    cached_tokens: int


def install(settings: PoolSettings) -> None:
    """Have this process attach a pool to the model that it is about to load."""
    model_manager.GenerateRunner = partial(PooledRunner, settings)
    model_manager.logger.addFilter(_is_worth_logging)
    tqdm.set_lock(threading.RLock())  # tqdm's own lock is a semaphore, which Python would report as leaked at exit


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """The command reports a failed load in one line. Its traceback is for --log-level debug."""
    return record.msg != "Loading the model failed" or logger.isEnabledFor(logging.DEBUG)


class PooledRunner(GenerateRunner):
    def __init__(self, settings: PoolSettings, model: Any, processor: Any, send_results: Callable[..., None]) -> None:
        self._pool = _attach_pool(model, settings)
        self._send_results = send_results
        super().__init__(_WatchedModel(model), processor, self._send_with_cached_tokens)
        _flush_on_sigterm(self._pool)

    def generate(
        self, request_id: int, inputs: dict[str, Any], generation_kwargs: dict[str, Any], stream: bool
    ) -> None:
        def is_cancelled() -> bool:
            return request_id in self.cancelled_request_ids

        super().generate(request_id, inputs, generation_kwargs | {"is_cancelled": is_cancelled}, stream)

    def state(self) -> tuple[int, int, str]:
        """Adds the pool to the line that the server logs every ten seconds."""
        running, waiting, _ = super().state()
        return running, waiting, f", {self._pool_summary()}"

    def _pool_summary(self) -> str:
        stats = self._pool.stats
        hit_rate = stats.reused_tokens / max(stats.prompt_tokens, 1)
        summary = f"pool: {self._pool.nbytes:,} bytes, {hit_rate:.1%} of prompt tokens reused"
        for reason, count in stats.unserved.items():
            summary += f", {count} without reuse ({reason})"
        return summary

    def _send_with_cached_tokens(self, ids: list[int], tokens: list[int], finished: list[tuple[int, Any]]) -> None:
        """This runs on the thread that generated, before its next request. So `pool.reused` is this request's."""
        replies: list[tuple[int, Exception | Reply]] = []
        for request_id, result in finished:
            if isinstance(result, Exception):
                replies.append((request_id, result))
            else:
                replies.append((request_id, Reply(result, self._pool.reused)))
        self._send_results(ids, tokens, replies)
        if finished and logger.isEnabledFor(logging.DEBUG):
            logger.debug("A request ended, %s", self._pool_summary())


class _WatchedModel:
    """Stands for the model. It stops a cancelled request between two layers.

    transformers looks only between two new tokens, which is too late for a long prompt.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._is_cancelled: Callable[[], bool] = lambda: False
        for module in model.modules():
            if module is model or isinstance(module, GradientCheckpointingLayer):  # the base of decoder layers
                module.register_forward_pre_hook(self._stop_if_cancelled)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def generate(self, is_cancelled: Callable[[], bool], **kwargs: Any) -> Any:
        self._is_cancelled = is_cancelled
        try:
            return self._model.generate(**kwargs)
        except KVPluginsError as error:  # the policy refuses the request: a prompt too long for `static`, say
            raise ValueError(str(error)) from error  # which the server answers with a 400

    def _stop_if_cancelled(self, module: torch.nn.Module, args: Any) -> None:
        if self._is_cancelled():
            raise _GenerationCancelled


def _attach_pool(model: Any, settings: PoolSettings) -> Pool:
    asked = Asked(settings.spec) if settings.spec else default_of(model)
    if asked is None:
        asked = Asked("auto")
    # A checkpoint's own defaults must not take requests round the pool.
    model.generation_config.update(cache_implementation=None, cache_config=None, use_cache=True)
    pool = Pool(
        model,
        asked.spec,
        max_bytes=settings.max_bytes,
        spill_to=settings.spill_to,
        max_disk_bytes=settings.max_disk_bytes,
        **asked.options,
    )
    pool.attach()
    policy = asked.spec.removeprefix(PREFIX)
    if asked.options:
        policy += f" with {asked.options}"
    logger.info("Serving under the policy %s, from a pool of %s bytes", policy, f"{settings.max_bytes:,}")
    return pool


def _flush_on_sigterm(pool: Pool) -> None:
    """SIGTERM is how the server stops this process, also after Ctrl-C."""
    is_stopped = threading.Event()

    def flush_and_exit() -> None:
        is_stopped.wait()
        try:
            pool.flush()
        except Exception:
            logger.exception("Writing the pool to its spill folder failed")
            os._exit(1)
        os._exit(0)  # the other threads wait for requests for ever

    def note_signal(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not cut the flush short
        is_stopped.set()

    # Not in the handler, which may interrupt a thread that holds a lock.
    threading.Thread(target=flush_and_exit, name="flush", daemon=True).start()
    signal.signal(signal.SIGTERM, note_signal)
