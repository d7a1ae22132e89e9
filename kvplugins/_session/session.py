"""Computes only what differs from the tokens that it already holds."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._architecture import long_from
from .._errors import KVPluginsError
from .._format import session as file
from .._plan import Plan
from ..hf import build
from ..hf.carried import carrying_cache, on_our_cache
from ..hf.forward import feed
from ..hf.options import speculates
from . import arguments
from .prefix import PADDING, Prefix, common_length
from .restore import restore
from .splits import Splits

_MIN_SHARED_TOKENS = 4  # fewer do not pay for a forward pass of their own


class Session:
    """A model with a cache that never computes a prefix twice. Takes the arguments of `make_cache`.

    Always pass the whole sequence. A session serves one thread at a time; `fork` it for another.
    """

    def __init__(self, model: Any, spec: str = "auto", **options: Any) -> None:
        if not (isinstance(model, torch.nn.Module) and hasattr(model, "generate")):
            raise KVPluginsError(f"A session needs a loaded model that can generate, not {type(model).__name__}.")
        self._model: Any = model
        self._plan = build.plan(model, spec, **options)
        architecture = self._plan.architecture
        obstacle = architecture.session_obstacle
        if architecture.encoder_decoder:
            obstacle = "it is an encoder-decoder, where equal decoder tokens do not mean equal content"
        elif not (architecture.takes_cache or architecture.carrier):
            obstacle = "it takes no cache, and no adapter knows how to carry its state"
        if obstacle:
            raise KVPluginsError(f"A session cannot serve {type(model).__name__}: {obstacle}. Call model.generate.")
        carrier = architecture.carrier
        self._prefix = Prefix(carrying_cache(self._plan, carrier) if carrier else build.build_cache(self._plan))
        self._reused = 0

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
        return self._feed(ids, mask, ids.shape[1])[:, -1].clone()

    def generate(
        self, inputs: Tensor | Mapping[str, Any] | None = None, generation_config: Any = None, **kwargs: Any
    ) -> Any:
        """`model.generate` on the whole sequence. It takes the usual arguments, and returns the usual output."""
        kwargs = {**inputs, **kwargs} if isinstance(inputs, Mapping) else {"input_ids": inputs, **kwargs}
        ids, mask = kwargs.pop("input_ids"), kwargs.pop("attention_mask", None)
        arguments.drop_blank_token_types(kwargs)
        kwargs["generation_config"] = generation_config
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
        with prefix.doing("feeding"):
            output = self._runner().generate(input_ids=ids, attention_mask=mask, cache=cache, **kwargs)
            sequences = output if isinstance(output, Tensor) else output.sequences
            if not branches:
                reply = sequences[:, ids.shape[1] : cache.get_seq_length()].cpu()
                self._note(torch.cat([tokens, reply], 1))
                prefix.mark()
        if self._is_long(prefix.tokens) and not self._is_long(tokens):  # the earlier keys may have the short rotation
            prefix.roll_back(0)
        if not isinstance(output, Tensor):
            output["cache"] = None  # it stays the session's
        return output

    def fork(self) -> "Session":
        """An independent session at the same point, on the same model."""
        self._prefix.recover()
        twin = copy.copy(self)
        twin._prefix = self._prefix.fork()
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the session to one safetensors file, atomically."""
        self._prefix.recover()
        prefix = self._prefix
        self._probe()
        checkpoints = {at: checkpoint.to_tensors() for at, checkpoint in prefix.checkpoints.items()}
        saved = file.Saved(self._plan.spec, self._plan.overrides, prefix.tokens, prefix.cache.state(), checkpoints)
        file.write(path, saved, self._model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any) -> "Session":
        """Read a session that was saved with this model. It continues exactly as the saved one would."""
        probe = cls(model)._probe()
        saved = file.read(path, model)
        try:
            session = cls(model, saved.spec, layers=saved.overrides)
        except KVPluginsError as error:
            raise KVPluginsError(
                f"{os.fspath(path)!r} was saved with a policy that cannot be used here. {error}"
            ) from error
        restore(path, saved, session._prefix, model, probe)
        return session

    def _runner(self) -> Any:
        return on_our_cache(self._model) if self._plan.architecture.carrier else self._model

    def _probe(self) -> dict[str, Tensor] | None:
        """The state after one token, if the model has its own. RWKV rescales its weights in its first forward, too."""
        if (carrier := self._plan.architecture.carrier) is None:
            return None
        cache = carrying_cache(self._plan, carrier)
        feed(self._runner(), cache, torch.zeros(1, 1, dtype=torch.long, device=self._model.device), None, 1)
        return cache.checkpoint()

    def _approach(self, ids: Tensor, mask: Tensor, closely: bool) -> Tensor:
        """Bring the cache to within one forward pass of the end: `closely`, or where a checkpoint is due, one token.

        Returns the tokens as the prefix would hold them.
        """
        prefix, splits = self._prefix, Splits(self._plan.architecture, mask)
        prefix.cache.check_attention_mask(mask)
        prefix.cache.check_room(ids.shape[1])
        prefix.recover()
        tokens, held_is_long = _as_held(ids, mask), self._is_long(prefix.tokens)
        rows, common = prefix.match(tokens)
        prefix.roll_back(min(common, splits.last))
        if not splits.can_start_at(len(prefix), held_is_long):
            prefix.roll_back(0)
        self._reused = len(prefix)

        shared = min(int(common_length(tokens, tokens[:1]).min()), splits.last)
        if len(ids) > 1 and shared >= len(prefix) + _MIN_SHARED_TOKENS and splits.can_share:
            prefix.select(rows[:1])
            self._advance(ids[:1], mask[:1], splits, shared)
            rows = torch.zeros_like(rows)
        prefix.select(rows)
        end = splits.last if closely or prefix.needs_checkpoints else splits.whole_chunks(len(prefix))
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
        ids, mask, prefix = ids[:, :stop], mask[:, :stop], self._prefix
        with prefix.doing("feeding"):
            logits = feed(self._runner(), prefix.cache, ids, mask, stop - len(prefix))
            self._note(_as_held(ids, mask))
        return logits

    def _note(self, tokens: Tensor) -> None:
        if self._prefix.fed(tokens):
            self._reused = 0


def _as_held(ids: Tensor, mask: Tensor) -> Tensor:
    return ids.masked_fill(mask == 0, PADDING).cpu()
