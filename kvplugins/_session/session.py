"""`kvplugins.Session`: takes every turn on one prefix, and starts again when the model has changed."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._errors import KVPluginsError
from .._format import paths
from .._format import session as session_format
from .._identity.reading import Reading
from .._identity.value import Identity
from .._plan import Plan
from .._planner import options_like
from ..hf import compat, peft
from . import arguments
from .folders import with_usable_folders
from .prompt import Prompt
from .restore import restore
from .served import Served, empty_prefix
from .turn import Turn, check_request


class Session:
    """A model with a cache that never computes a prefix twice. Takes the arguments of `make_cache`.

    Always pass the whole sequence. If the model has changed since the last call, the session starts again.
    A session serves one thread at a time; `fork` it for another.
    """

    def __init__(self, model: Any, spec: str = "auto", **options: Any) -> None:
        self._served = Served("session", model, spec, options)
        self.reset()

    def __copy__(self) -> "Session":
        return self.fork()

    def __getstate__(self) -> dict[str, Any]:
        self._prefix.recover()
        return vars(self)

    @property
    def plan(self) -> Plan:
        """Each layer's policy."""
        return self._plan

    @property
    def reused(self) -> int:
        """The columns that the last call did not compute again."""
        return self._prefix.reused

    @property
    def nbytes(self) -> int:
        """Bytes in memory for the cache and its checkpoints, including those that it shares with forks."""
        return self._prefix.nbytes(on_disk=False)

    @property
    def disk_nbytes(self) -> int:
        """Bytes that an offloaded cache has on disk."""
        return self._prefix.nbytes(on_disk=True)

    def logits(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **others: Any) -> Tensor:
        """The next-token logits after the whole sequence, `[batch, vocab]`."""
        prompt = arguments.for_logits(self._served.model, input_ids, attention_mask, others)
        return self._approach(prompt, closely=False).logits()

    def generate(
        self, inputs: Tensor | Mapping[str, Any] | None = None, generation_config: Any = None, **kwargs: Any
    ) -> Any:
        """`model.generate` on the whole sequence. It takes the usual arguments, and returns the usual output."""
        self._served.adopt_generation_config()
        request = arguments.for_generate(self._served.model, arguments.by_name(inputs, generation_config, kwargs))
        check_request(request, self._plan)
        turn = self._approach(request.prompt, closely=request.branches)
        assert self._made_by is not None
        output = turn.generate(request, self._made_by)
        if not turn.is_reusable:
            self._prefix.roll_back(0)
        if not isinstance(output, Tensor):
            output[compat.CACHE] = None  # it stays the session's
        return output

    def fork(self) -> "Session":
        """An independent session at the same point, on the same model."""
        self._prefix.recover()
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _prefix=self._prefix.fork(), _served=self._served.fork())
        return twin

    def reset(self) -> None:
        """Forget all tokens, and all that is known of the model. The session is then as a new one."""
        self._start(None)
        self._served.reading = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the session to one safetensors file, atomically. It opens with the model as it made the keys."""
        target = paths.checked(path)
        self._prefix.recover()
        session_format.write(target, self._prefix.to_saved(self._identity_to_save()))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], model: Any, *, directory: str | os.PathLike[str] | None = None
    ) -> "Session":
        """Read a session that was saved with this model. It continues exactly as the saved one would.

        `directory` replaces the folder that the file's spec names, if it names one.
        """
        source = paths.checked(path)
        name = repr(os.fspath(source))
        blank = cls(model)  # refuses a model that no session serves, before the file's spec could be blamed
        identity = blank._served.identify()
        saved = session_format.read(source, model, identity)
        try:
            saved = with_usable_folders(saved, name, directory)
            session = cls(model, saved.spec, **options_like(saved.overrides, saved.calibrations))
        except KVPluginsError as error:
            raise KVPluginsError(f"{name} was saved with a policy that cannot be used here. {error}") from error
        restore(source, saved, session._prefix, session._served.model, blank._served.probe(blank._plan))
        session._served.reading = blank._served.reading  # so that the weights are not read again
        session._made_by = saved.identity
        if saved.version == 1 and _has_a_choice_of_adapters(model, identity):
            warnings.warn(
                f"{name} has format version 1, which does not say which PEFT adapter was active. "
                "Its tokens will be computed again.",
                stacklevel=2,
            )
            session.reset()
        return session

    def _start(self, identity: Identity | None) -> None:
        """Plan for the model as it is now, and begin with an empty cache."""
        self._plan = self._served.plan()
        self._prefix = empty_prefix(self._plan)
        self._made_by = identity
        """The model that made the keys. None until the first call."""

    def _approach(self, prompt: Prompt, closely: bool) -> Turn:
        """Bring the cache to within one forward pass of the prompt's end."""
        turn = Turn(self._served, self._prefix, prompt)  # first, since it may refuse the prompt
        identity = self._served.identify()
        if identity != self._made_by or identity.is_random:
            self._served.check_state()
            self._start(identity)
            turn = Turn(self._served, self._prefix, prompt)
        common = turn.resume()
        turn.approach(closely, branch=common)
        return turn

    def _identity_to_save(self) -> Identity:
        """That of the model as it made the keys. Raises if that is not certain."""
        model, reading = self._served.model, self._served.reading
        if self._made_by is None or not len(self._prefix):
            return Reading(model).identity
        if self._made_by.is_random:
            raise KVPluginsError(
                "These keys were made in training mode with dropout, so they cannot be reused. Call model.eval(), "
                "give the session its tokens again, and then save it."
            )
        if reading and reading.missed_a_write(model):
            raise KVPluginsError(
                "A few numbers of a weight were written in a way that torch does not count, such as through .data, so "
                "it is not known which weights made these keys. Call session.reset(), give the session its tokens "
                "again, and then save it."
            )
        return self._made_by


def _has_a_choice_of_adapters(model: Any, identity: Identity) -> bool:
    """Whether the model has several PEFT adapters, or one that is not in effect."""
    count = len(peft.configs(model))
    return count > 1 or (count == 1 and not identity.adapters)
