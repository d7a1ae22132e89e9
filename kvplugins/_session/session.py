"""Computes only what differs from the tokens that it already holds."""

import copy
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._architecture import long_from
from .._errors import KVPluginsError
from .._format import paths
from .._format import session as file
from .._identity.reading import Reading
from .._identity.value import Identity
from .._plan import Plan
from .._planner import options_like
from ..hf import build, peft
from ..hf.carried import carrying_cache, on_our_cache
from ..hf.forward import feed
from ..hf.options import speculates
from . import arguments, served
from .folders import with_usable_folders
from .matching import common_length
from .prefix import PADDING, Prefix
from .restore import restore
from .splits import Splits

_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")
_MIN_SHARED_TOKENS = 4  # fewer do not pay for a forward pass of their own


class Session:
    """A model with a cache that never computes a prefix twice. Takes the arguments of `make_cache`.

    Always pass the whole sequence. If the model has changed since the last call, the session starts again.
    A session serves one thread at a time; `fork` it for another.
    """

    def __init__(self, model: Any, spec: str = "auto", **options: Any) -> None:
        if not (isinstance(model, torch.nn.Module) and hasattr(model, "generate")):
            raise KVPluginsError(f"A session needs a loaded model that can generate, not {type(model).__name__}.")
        served.check_adapters(model)
        self._given: Any = model
        self._model = peft.without_wrappers(model)
        self._spec, self._options = (
            spec,
            {name: copy.copy(x) if isinstance(x, dict) else x for name, x in options.items()},
        )
        self.reset()

    def __copy__(self) -> "Session":
        return self.fork()

    def __getstate__(self) -> dict[str, Any]:
        self._prefix.recover()
        return vars(self) | {"_reading": None}  # it watches this process's tensors; a copy reads its own model anew

    @property
    def plan(self) -> Plan:
        """Each layer's policy."""
        return self._plan

    @property
    def reused(self) -> int:
        """The columns that the last call did not compute again."""
        return self._reused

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
        arguments.drop_blank_token_types(others)
        arguments.refuse(name for name, value in others.items() if value is not None)
        ids, mask = arguments.checked_tokens(self._model, input_ids, attention_mask)
        self._approach(ids, mask, closely=False)
        is_scored = self._prefix.cache.will_score
        logits = self._feed(ids, mask, ids.shape[1])[:, -1].clone()
        if is_scored:
            self._prefix.mark()
        return logits

    def generate(
        self, inputs: Tensor | Mapping[str, Any] | None = None, generation_config: Any = None, **kwargs: Any
    ) -> Any:
        """`model.generate` on the whole sequence. It takes the usual arguments, and returns the usual output."""
        kwargs = {**inputs, **kwargs} if isinstance(inputs, Mapping) else {"input_ids": inputs, **kwargs}
        ids, mask = kwargs.pop("input_ids"), kwargs.pop("attention_mask", None)
        arguments.drop_blank_token_types(kwargs)
        kwargs["generation_config"] = generation_config
        self._model.generation_config = self._given.generation_config  # as the generate of PEFT's wrapper does
        config = arguments.generation_config(self._model, kwargs)
        if self._plan.architecture.carrier and speculates(config, kwargs):
            raise KVPluginsError("This model's own state cannot take drafted tokens back. Drop the speculation.")
        ids, mask = arguments.checked_tokens(
            self._model, ids, arguments.inferred_mask(ids, config) if mask is None else mask
        )
        if config.cache_implementation is not None:  # the model's default
            kwargs["cache_implementation"] = None
        branches = max(config.num_beams, config.num_return_sequences) > 1
        tokens, prefix = self._approach(ids, mask, closely=branches), self._prefix
        # Branches grow on a copy, and the session stays at their common prompt.
        cache = copy.deepcopy(prefix.cache) if branches else prefix.cache
        changes = self._watch_between_steps(kwargs)
        if cache.will_score and not branches:
            self._mark_after_prompt(tokens, kwargs)
        with prefix.doing("feeding"):
            output = self._runner().generate(input_ids=ids, attention_mask=mask, cache=cache, **kwargs)
            sequences = output if isinstance(output, Tensor) else output.sequences
            if not branches:
                reply = sequences[:, ids.shape[1] : cache.get_seq_length()].cpu()
                self._note(torch.cat([tokens, reply], 1))
                prefix.mark()
        if self._is_long(prefix.tokens) and not self._is_long(tokens):  # the earlier keys may have the short rotation
            prefix.roll_back(0)
        if sequences.shape[1] > ids.shape[1] + 1 and (any(changes) or self._identify() != self._made_by):
            prefix.roll_back(0)  # the model changed between two steps
        if not isinstance(output, Tensor):
            output["cache"] = None  # it stays the session's
        return output

    def fork(self) -> "Session":
        """An independent session at the same point, on the same model."""
        self._prefix.recover()
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _prefix=self._prefix.fork())
        return twin

    def reset(self) -> None:
        """Forget all tokens, and all that is known of the model. The session is then as a new one."""
        self._start(None)
        self._reading: Reading | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the session to one safetensors file, atomically. It opens with the model as it made the keys."""
        target, prefix = paths.checked(path), self._prefix
        prefix.recover()
        identity = self._identity_to_save()
        checkpoints = {at: checkpoint.to_tensors() for at, checkpoint in prefix.checkpoints.items()}
        plan, state = self._plan, prefix.cache.state()
        calibrations = tuple(plan.calibrations.values())
        file.write(
            target, file.Saved(plan.spec, plan.overrides, prefix.tokens, state, checkpoints, identity, calibrations)
        )

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], model: Any, *, directory: str | os.PathLike[str] | None = None
    ) -> "Session":
        """Read a session that was saved with this model. It continues exactly as the saved one would.

        `directory` replaces the folder that the file's spec names, if it names one.
        """
        source, blank = paths.checked(path), cls(model)
        name, identity = repr(os.fspath(source)), blank._identify()
        saved = file.read(source, model, identity)
        try:
            saved = with_usable_folders(saved, name, directory)
            session = cls(model, saved.spec, **options_like(saved.overrides, saved.calibrations))
        except KVPluginsError as error:
            raise KVPluginsError(f"{name} was saved with a policy that cannot be used here. {error}") from error
        restore(source, saved, session._prefix, session._model, blank._probe())
        session._reading, session._made_by = blank._reading, saved.identity
        adapters = peft.configs(model)
        if saved.version == 1 and (len(adapters) > 1 or (adapters and not identity.adapters)):
            warnings.warn(
                f"{name} has format version 1, which does not say which PEFT adapter was active. "
                "Its tokens will be computed again.",
                stacklevel=2,
            )
            session.reset()
        return session

    def _start(self, identity: Identity | None) -> None:
        """Plan for the model as it is now, and begin with an empty cache."""
        plan = build.plan(self._model, self._spec, **self._options)
        served.check_architecture(self._model, plan.architecture)
        carrier = plan.architecture.carrier
        self._prefix = Prefix(carrying_cache(plan, carrier) if carrier else build.build_cache(plan))
        self._plan, self._reused = plan, 0
        self._made_by = identity
        """The model that made the keys. None until the first call."""

    def _identify(self) -> Identity:
        self._reading = self._reading.refreshed(self._model) if self._reading else Reading(self._model)
        return self._reading.identity

    def _follow_model(self) -> None:
        """Start again unless the model is still the one that made the keys."""
        identity = self._identify()
        if identity != self._made_by or identity.is_random:
            served.check_adapters(self._given)
            served.check_mode(self._model)
            self._start(identity)

    def _watch_between_steps(self, kwargs: dict[str, Any]) -> list[bool]:
        """A caller's callback may change the model and change it back. The list will say so for each step."""
        changes: list[bool] = []

        def note_change(ids: Tensor, *args: Any, **others: Any) -> Tensor:
            changes.append(self._identify() != self._made_by)
            return ids.new_zeros(len(ids), dtype=torch.bool)

        if any(kwargs.get(name) for name in _CALLBACKS):  # stopping criteria run last, just before the next forward
            kwargs["stopping_criteria"] = [*(kwargs.get("stopping_criteria") or ()), note_change]
        return changes

    def _mark_after_prompt(self, tokens: Tensor, kwargs: dict[str, Any]) -> None:
        """Have generate take the checkpoint that a scored prompt cannot have before its last token."""

        def mark(ids: Tensor, *args: Any, **others: Any) -> Tensor:
            cache = self._prefix.cache
            if cache.get_seq_length() == tokens.shape[1] and not any(layer.record_past for layer in cache.layers):
                self._note(tokens)
                self._prefix.mark()
            return ids.new_zeros(len(ids), dtype=torch.bool)

        kwargs["stopping_criteria"] = [*(kwargs.get("stopping_criteria") or ()), mark]

    def _identity_to_save(self) -> Identity:
        if self._made_by is None or not len(self._prefix):
            return Reading(self._model).identity
        if self._made_by.is_random:
            raise KVPluginsError(
                "These keys were made in training mode with dropout, so they cannot be reused. Call model.eval(), "
                "give the session its tokens again, and then save it."
            )
        if self._reading and self._reading.missed_a_write(self._model):
            raise KVPluginsError(
                "A few numbers of a weight were written in a way that torch does not count, such as through .data, so "
                "it is not known which weights made these keys. Call session.reset(), give the session its tokens "
                "again, and then save it."
            )
        return self._made_by

    def _runner(self) -> Any:
        return on_our_cache(self._model) if self._plan.architecture.carrier else self._model

    def _probe(self) -> dict[str, Tensor] | None:
        """The state after one token, if the model has its own."""
        if (carrier := self._plan.architecture.carrier) is None:
            return None
        cache = carrying_cache(self._plan, carrier)
        feed(self._runner(), cache, torch.zeros(1, 1, dtype=torch.long, device=self._model.device), None, 1)
        return cache.checkpoint()

    def _approach(self, ids: Tensor, mask: Tensor, closely: bool) -> Tensor:
        """Bring the cache to within one forward pass of the end: `closely`, or where a checkpoint is due, one token.

        A prompt that a score will see is split as little as can be. Returns the tokens as the prefix would hold them.
        """
        splits = Splits(self._plan.architecture, mask)
        self._prefix.cache.check_attention_mask(mask)
        self._prefix.cache.check_room(ids.shape[1])
        plan = self._plan
        self._follow_model()
        if self._plan is not plan:
            splits = Splits(self._plan.architecture, mask)
        prefix = self._prefix
        prefix.recover()
        tokens, held_is_long = _as_held(ids, mask), self._is_long(prefix.tokens)
        rows, common = prefix.match(tokens)
        prefix.roll_back(min(common, splits.last))
        if not splits.can_start_at(len(prefix), held_is_long):
            prefix.roll_back(0)
        self._reused = len(prefix)

        shared = min(int(common_length(tokens, tokens[:1]).min()), splits.last)
        is_scored = prefix.cache.will_score
        if len(ids) > 1 and shared >= len(prefix) + _MIN_SHARED_TOKENS and splits.can_share and not is_scored:
            prefix.select(rows[:1])
            self._advance(ids[:1], mask[:1], splits, shared)
            rows = torch.zeros_like(rows)
        prefix.select(rows)
        goes_closely = (closely or prefix.needs_checkpoints) and not is_scored
        end = splits.last if goes_closely else splits.whole_chunks(len(prefix))
        self._advance(ids, mask, splits, end)
        return tokens

    def _is_long(self, tokens: Tensor) -> bool:
        return long_from(self._plan.architecture, tokens != PADDING) is not None

    def _advance(self, ids: Tensor, mask: Tensor, splits: Splits, end: int) -> None:
        """Feed towards `end`, and take a checkpoint there."""
        for stop in splits.stops(len(self._prefix), end):
            self._feed(ids, mask, stop)
        self._prefix.mark()

    def _feed(self, ids: Tensor, mask: Tensor, stop: int) -> Tensor:
        prompt_end, ids, mask, prefix = ids.shape[1], ids[:, :stop], mask[:, :stop], self._prefix
        with prefix.doing("feeding"):
            logits = feed(self._runner(), prefix.cache, ids, mask, stop - len(prefix), prompt_end=prompt_end)
            self._note(_as_held(ids, mask))
        return logits

    def _note(self, tokens: Tensor) -> None:
        if self._prefix.fed(tokens):
            self._reused = 0


def _as_held(ids: Tensor, mask: Tensor) -> Tensor:
    return ids.masked_fill(mask == 0, PADDING).cpu()
