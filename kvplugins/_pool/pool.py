"""`kvplugins.Pool`: checks each call, and either serves it from the kept prefixes or runs it without reuse."""

import os
import threading
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NoReturn

from torch import Tensor

from .._errors import KVPluginsError, Unservable
from .._session import arguments
from .._session.prompt import Prompt
from .._session.served import Served
from .._session.turn import Turn, check_request
from .._sizes import parse_size
from ..hf import attach
from . import rows
from .folder import Folder
from .holdings import Holdings
from .makers import Makers
from .realm import Maker
from .refusals import check_options, check_prompt
from .spill import Spill
from .stats import PoolStats
from .visit import visiting

MAX_SALT_CHARS = 2**16


class Pool:
    """A model with a tree of prefixes, of which it drops the least recently used to stay within `max_bytes`.

    With `spill_to`, those go to files in that folder, within `max_disk_bytes`. Sizes are numbers of bytes, or text such
    as "2GiB". `options` are those of `make_cache`. Always pass the whole sequence. Any thread may call at any time.
    """

    def __init__(
        self,
        model: Any,
        spec: str = "auto",
        *,
        max_bytes: int | str = "2GiB",
        spill_to: str | os.PathLike[str] | None = None,
        max_disk_bytes: int | str = "16GiB",
        **options: Any,
    ) -> None:
        in_memory = parse_size(max_bytes, "max_bytes")
        on_disk = parse_size(max_disk_bytes, "max_disk_bytes")
        self._served = Served("pool", model, spec, options)
        self._makers = Makers(self._served)
        plan = self._makers.current().empty_prefix().cache.plan  # some specs are refused only when a cache is made
        spill = None if spill_to is None else Spill(Folder(spill_to, on_disk), self._served)
        self._holdings = Holdings(in_memory, spill)
        self._last_call = threading.local()
        self._attached: attach.Attached | None = None
        # These models change their own rotation or weights as they run, so threads would spoil each other's keys.
        changes_itself = bool(plan.architecture.rope_switch or plan.architecture.carrier)
        self._running: AbstractContextManager[Any] = threading.RLock() if changes_itself else nullcontext()
        if spill_to is not None:
            weakref.finalize(self, self._holdings.flush_at_the_end)

    def __reduce__(self) -> NoReturn:
        raise KVPluginsError("A pool cannot be copied or pickled. Make one in each process, with the same spill_to.")

    @property
    def nbytes(self) -> int:
        """Bytes of the kept prefixes and their checkpoints, counting once what they share."""
        return self._holdings.nbytes

    @property
    def stats(self) -> PoolStats:
        """A copy of the counts so far."""
        return self._holdings.stats

    @property
    def reused(self) -> int:
        """The prompt tokens that this thread's last call did not compute, summed over its rows."""
        return getattr(self._last_call, "reused", 0)

    def generate(
        self,
        inputs: Tensor | Mapping[str, Any] | None = None,
        generation_config: Any = None,
        *,
        salt: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """`model.generate` on the whole sequence. Calls share a prefix only if they have the same `salt`."""
        self._served.adopt_generation_config()
        self._served.check_state()
        return self._generate(arguments.by_name(inputs, generation_config, kwargs), salt, is_attached=False)

    def logits(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        salt: str | None = None,
        **others: Any,
    ) -> Tensor:
        """The next-token logits after the whole sequence, `[batch, vocab]`."""
        self._begin(salt)
        prompt = arguments.for_logits(self._served.model, input_ids, attention_mask, others)
        with self._running:
            maker = self._makers.current()
            self._served.check_state()
            try:
                check_prompt(self._served.model, maker, prompt, self._holdings.room)
                if not rows.is_single(prompt):
                    return self._batch(maker, prompt, salt).logits()
            except Unservable as refusal:
                self._count_unserved(refusal.cause)
                return Turn(self._served, maker.empty_prefix(), prompt).logits()
            with visiting(self._holdings, self._served, maker, prompt, salt) as visit:
                self._count(prompt, visit.prefix.reused)
                return visit.logits()

    def attach(self) -> AbstractContextManager[object]:
        """Have `model.generate` go through the pool, and take `salt`, until `detach` or the end of a `with` block."""
        attachment = ExitStack()
        if self._attached is None:  # otherwise it is for whoever attached it to end that
            self._attached = attach.Attached(self._served.model, self._generate_attached)
            attachment.callback(self.detach)
        return attachment

    def detach(self) -> None:
        """Give the model its own `generate` back. The pool keeps its prefixes."""
        attached, self._attached = self._attached, None
        if attached is not None:
            attached.detach()

    def flush(self) -> None:
        """Write the prefixes in memory to the spill folder, if there is one. Python does so when it exits."""
        self._holdings.flush()

    def clear(self) -> None:
        """Forget all prefixes and all that is known of the model, and remove this model's files under this spec."""
        self._holdings.clear()
        families = self._makers.forget()
        if self._holdings.spill:
            self._holdings.spill.remove_all(families)

    def _generate_attached(self, kwargs: dict[str, Any]) -> Any:
        """What `model.generate` calls while the pool is attached."""
        salt = kwargs.pop("salt", None)
        if self._served.model.main_input_name == "input_ids" and kwargs.get("input_ids") is None and "inputs" in kwargs:
            kwargs["input_ids"] = kwargs.pop("inputs")
        return self._generate(kwargs, salt, is_attached=True)

    def _generate(self, kwargs: dict[str, Any], salt: str | None, is_attached: bool) -> Any:
        if salt is None:
            salt = getattr(kwargs.get("generation_config"), "salt", None)
        self._begin(salt)
        model = self._served.model
        # A call may name the pool's own spec. With options beside it, the same words would mean another policy.
        own_spec = None if self._served.options else self._served.spec
        if cause := attach.own_cache(model, kwargs, own_spec):
            self._count_unserved(cause)
            return attach.own_generate(model)(**_given(kwargs))
        kwargs = attach.without_cache_choice(kwargs)
        with self._running:
            try:
                maker, request = self._read(kwargs, is_attached)
                batch = None if rows.is_single(request.prompt) else self._batch(maker, request.prompt, salt)
            except Unservable as refusal:
                self._count_unserved(refusal.cause)
            else:
                return self._serve(maker, request, batch, salt)
            policy = attach.naming(self._served.spec, self._served.options)
            return attach.own_generate(model)(**_given(kwargs) | policy)

    def _read(self, kwargs: dict[str, Any], is_attached: bool) -> tuple[Maker, arguments.Request]:
        """Check the arguments of `generate`. Raises `Unservable` for a call that must run without reuse."""
        model = self._served.model
        try:
            request = arguments.for_generate(model, kwargs)
            if is_attached:
                self._served.check_state()
        except KVPluginsError as error:
            if isinstance(error, Unservable) or not is_attached:
                raise
            # generate takes more than a session does, and what it does not take is for it to refuse.
            raise Unservable("inputs or a model that a session would refuse") from error
        maker = self._makers.current()
        check_request(request, maker.plan)
        check_options(maker, request)
        check_prompt(model, maker, request.prompt, self._holdings.room)
        return maker, request

    def _serve(self, maker: Maker, request: arguments.Request, batch: Turn | None, salt: str | None) -> Any:
        """`batch` is the turn that `_batch` has prepared, or None for a single row."""
        if batch is not None:
            output = batch.generate(request, maker.identity)
        else:
            with visiting(self._holdings, self._served, maker, request.prompt, salt) as visit:
                self._count(request.prompt, visit.prefix.reused)
                output = visit.generate(request)
        if maker.plan.architecture.carrier and not isinstance(output, Tensor):
            output["cache"] = None  # the model itself could not go on with it
        return output

    def _batch(self, maker: Maker, prompt: Prompt, salt: str | None) -> Turn:
        """A turn on the whole batch that has only its last column to go. Each row visits the pool by itself first."""
        prefixes = []
        singles = rows.taken_apart(self._served.model, maker.plan, prompt)
        turn = Turn(self._served, maker.empty_prefix(), prompt)
        for single in singles:
            with visiting(self._holdings, self._served, maker, single, salt) as visit:
                visit.come_close()
                prefixes.append(visit.prefix)
        rows.put_together(turn.prefix, prefixes, prompt)
        self._count(prompt, sum(prefix.reused for prefix in prefixes))
        return turn

    def _begin(self, salt: object) -> None:
        if not (salt is None or (isinstance(salt, str) and len(salt) <= MAX_SALT_CHARS)):
            raise KVPluginsError(f"salt must be a string of at most {MAX_SALT_CHARS} characters, not {salt!r:.80}.")
        self._last_call.reused = 0

    def _count(self, prompt: Prompt, reused: int) -> None:
        self._last_call.reused = reused
        tokens = int(prompt.mask.sum())
        with self._holdings.counting() as stats:
            stats.calls += 1
            stats.prompt_tokens += tokens
            stats.reused_tokens += reused

    def _count_unserved(self, cause: str) -> None:
        with self._holdings.counting() as stats:
            stats.calls += 1
            stats.unserved[cause] = stats.unserved.get(cause, 0) + 1


def _given(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Without the blanks that `by_name` fills in, which a model's own `generate` may not take."""
    return {name: x for name, x in kwargs.items() if x is not None or name not in ("input_ids", "generation_config")}
