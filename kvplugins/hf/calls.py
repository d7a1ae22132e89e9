"""The record of a running call of `generate`.

We wrap several functions that one call goes through, and transformers passes nothing of ours from one to the next. So
they share this record through a context variable: `entries.py` begins it, and `generation.py` fills in the rest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from .._errors import KVPluginsError
from .asked import Asked
from .cache import PluginCache

_current: ContextVar["Call | None"] = ContextVar("kvplugins_call", default=None)


@dataclass(eq=False)
class Call:
    """One running call of `generate`, or of a session's forward."""

    model: Any
    cache: PluginCache | None = None
    whole_cache: Any = None
    """`cache`, or the encoder-decoder cache around it."""
    outer: "Call | None" = field(default_factory=_current.get)
    """The call that made this one, as a model calls its language model or its draft model."""
    asked: Asked | None = None
    """The spec to build a cache for. None if there is none, or if the caller brought a cache."""
    is_pending: bool = False
    """Whether `asked` must run, and no cache has been built for it yet."""
    delegates: bool = False
    """Whether this is a `generate` other than transformers' usual one, which it may call in turn."""
    refuses_cache: bool = False
    """Whether the caller passed `use_cache=False`."""
    ends_recording: bool = False
    """Whether the cache was not recording before this call, and so must not be afterwards."""
    max_tokens: int = 0
    """The most tokens that this call will feed."""
    copies: int = 1
    """How many rows generate has made of each prompt, until they share its keys and values."""
    prompt_length: int = 0
    """The cache's length at which those rows come to share them."""
    speculates: bool = False
    speculates_after: int = 0
    """The whole prompt's length, until speculation on a warm cache has made its first forward."""

    def outwards(self) -> Iterator["Call"]:
        """This call, and the ones around it."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.outer

    def askers(self, spec: str) -> list["Call"]:
        """Those of `outwards` that ask for this spec."""
        return [call for call in self.outwards() if call.asked is not None and call.asked.spec == spec]

    def is_running(self) -> bool:
        """Whether this thread is inside this call."""
        innermost = _current.get()
        return innermost is not None and self in innermost.outwards()

    def check_built(self) -> None:
        """Raise if the model is going on without the cache that was asked for."""
        if self.is_pending:
            raise self.refusal(f"{type(self.model).__name__} prepares a cache of its own in generate, or uses none")

    def refusal(self, cause: str) -> KVPluginsError:
        assert self.asked is not None
        origin = ", the model's default," if self.asked.is_default else ""
        return KVPluginsError(
            f"{self.asked.spec}{origin} cannot apply: {cause}. Pass cache_implementation='plugin:auto' to run exactly."
        )


def current(model: Any = None) -> Call | None:
    """The innermost running call. Given a model, only if the call is that model's."""
    call = _current.get()
    if call is not None and model is not None and call.model is not model:
        return None
    return call


@contextmanager
def running(call: Call) -> Iterator[None]:
    """Make `call` the current one. Afterwards, clear what it has set on its cache."""
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)
        if call.cache is not None:
            call.cache.set_attention_mask(None)  # if the call failed, later tokens must not inherit its padding
            call.cache.prompt_end = 0
            if call.ends_recording and not call.cache.torn:
                call.cache.stop_recording()
