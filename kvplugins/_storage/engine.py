"""The key/value part for any codec, retention and placement. It puts the work of a `History` in order."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention.reader import MIN_FUSED_EXACT_TOKENS, Reader
from .._attention.step import Listener
from .._errors import KVPluginsError
from .._eviction.history import ScoredHistory
from .._eviction.queries import Asked
from .._format import layer as layer_format
from .._parts import KVPart, storage_bytes
from .._policy import Retention, Score, Window
from .._selection.history import SelectingHistory
from .choices import Choices
from .coding import sealable_blocks, sealing
from .entries import KEYS, VALUES, Entries
from .history import History, Marks
from .piece import Piece
from .store import Store

_NO_MARKS = Marks()


class _Traits(NamedTuple):
    """What all the tokens of a layer have in common."""

    batch: int
    heads: int
    key_dim: int
    value_dim: int
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    device: torch.device


class Engine(KVPart):
    def __init__(self, choices: Choices) -> None:
        self._choose(choices)
        self.reset()

    def _choose(self, choices: Choices) -> None:
        self._choices = choices
        self._layer, self._codec, self._retention, self._placement = choices[:4]
        self._is_plain = choices.selection is None and not isinstance(choices.retention, Score)

    def reset(self) -> None:
        self._history: History | None = None
        self._traits: _Traits | None = None
        self._reader = Reader(self._layer, self._codec)
        self._marks = _NO_MARKS
        self._recording = False

    @property
    def seen(self) -> int:
        return self._history.seen if self._history else 0

    @property
    def device(self) -> torch.device | None:
        """Where the layer computes, once it has tokens."""
        return self._traits.device if self._traits else None

    @property
    def rows(self) -> int:
        return self._traits.batch if self._traits else 0

    @property
    def held(self) -> int:
        return self._history.held if self._history else 0

    @property
    def has_evicted(self) -> bool:
        return self._history is not None and self._history.has_evicted

    @property
    def scored(self) -> ScoredHistory | None:
        """The history, if it is one under a `Score`."""
        return self._history if isinstance(self._history, ScoredHistory) else None

    # A step: append, hand over for attention, settle

    def mark_padding(self, real: Tensor) -> None:
        self._marks = self._marks._replace(real=real)

    def mark_position_ids(self, position_ids: Tensor) -> None:
        """Say, just before an update, how the model numbers its tokens."""
        self._marks = self._marks._replace(position_ids=position_ids)

    def mark_prompt_end(self, position: int, is_scored_whole: bool = False) -> None:
        """Say, just before an update, where the prompt ends that it belongs to."""
        self._marks = self._marks._replace(prompt_end=position, is_scored_whole=is_scored_whole)

    def reserve(self, tokens: int) -> None:
        if self._history is None:
            return
        store = self._history.store
        if store.codec and self._placement:
            exact = self._history.keeper.left_to_seal(store, store.exact.length + tokens)
            store.sealed.reserve(sealable_blocks(store.codec, exact))
        if self._reader.wants_one_piece(store, tokens):
            store.exact.join(tokens)
            if store.blocks and self._reader.wants_joined_blocks:
                store.sealed.join()
        else:
            store.exact.reserve(tokens)

    def prefetch(self) -> None:
        if self._history and not self._choices.selection:
            self._history.store.sealed.prefetch()
            self._history.store.exact.prefetch()

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        marks, self._marks = self._marks, _NO_MARKS
        history, tokens, count = self._history_for(keys, values), {KEYS: keys, VALUES: values}, keys.shape[2]
        if history.awaits_queries:
            raise KVPluginsError(
                f"{type(self._retention).__name__} needs queries, but the last update of layer {self._layer.index} was "
                "not followed by attention through transformers' interface. Fill the cache by running the model, or "
                "use a score that needs no queries, such as keydiff."
            )
        length, store = history.held + count, history.store
        if isinstance(history, SelectingHistory) and history.will_select(count, marks.prompt_end):
            store.exact.append(tokens)  # offloaded tokens stay where they are, until some are chosen
            history.note_appended(tokens, count, marks)
            snapshot = history.snapshot(length, fetch=False)
            result = self._reader.handles(snapshot, store.exact.empty, count, selector=history.selector())
        else:
            exact = self._append(store, tokens, count)
            history.note_appended(tokens, count, marks)
            result = self._to_attend_to(history, exact, length, count)
        if not self._recording:  # recording leaves it until the next crop
            history.settle()
        return result

    def _to_attend_to(self, history: History, exact: list[Piece], length: int, count: int) -> tuple[Tensor, Tensor]:
        """The latest `length` tokens, for the queries of `count` new ones."""
        if self._is_plain and len(exact) == 1 and exact[0].length == length == history.seen < MIN_FUSED_EXACT_TOKENS:
            stored = exact[0].stored  # a short and whole history needs no snapshot, whose cost would show
            return stored[KEYS], stored[VALUES]
        listeners: list[Listener] = []
        if isinstance(history, ScoredHistory) and history.awaits_queries:
            listeners.append(partial(self._note_queries, history, history.seen))
        return self._reader.handles(
            history.snapshot_for_step(length, exact), history.store.exact.empty, count, listeners
        )

    def _note_queries(self, history: ScoredHistory, seen: int, asked: Asked) -> None:
        if history is self._history and history.seen == seen and history.awaits_queries:
            history.note_queries(asked)
            if not self._recording:
                history.settle()

    def _append(self, store: Store, tokens: Entries, count: int) -> list[Piece]:
        """Store new tokens, and return all exact pieces."""
        chain, reader = store.exact, self._reader
        needs_preparing = self._placement or reader.wants_joined_blocks or not count
        if not needs_preparing and len(chain.pieces) > 1:
            needs_preparing = reader.wants_one_piece(store, count)
        if not needs_preparing and (exact := chain.extend_in_place(tokens, count)):
            return exact
        self.reserve(count)
        return chain.extend(tokens)

    def _history_for(self, keys: Tensor, values: Tensor) -> History:
        """Learn shapes, dtypes and the device from the first tokens. Later ones must agree."""
        shape, other = keys.shape, values.shape
        if len(shape) != 4 or len(other) != 4 or shape[0] != other[0] or shape[1] != other[1] or shape[2] != other[2]:
            raise KVPluginsError(
                f"Layer {self._layer.index} needs keys and values as [batch, heads, tokens, dim], alike in all but "
                f"dim. It got {tuple(shape)} and {tuple(other)}."
            )
        traits = (shape[0], shape[1], shape[3], other[3], keys.dtype, values.dtype, keys.device)
        if self._history and traits == self._traits:
            return self._history
        if self.seen:
            raise KVPluginsError(
                f"Layer {self._layer.index} holds {_described(self._traits)}, but got {_described(traits)}. "
                "Call cache.reset() first, or make a new cache."
            )
        like = {KEYS: keys, VALUES: values}
        if isinstance(self._retention, Score):
            self._history = ScoredHistory(like, self._choices)
        elif self._choices.selection:
            self._history = SelectingHistory(like, self._choices)
        else:
            self._history = History(like, self._choices)
        self._traits = _Traits(*traits)
        self._reader = Reader(replace(self._layer, device=keys.device.type), self._codec)
        return self._history

    # Reading and editing

    @property
    def lends_its_storage(self) -> bool:
        """Whether `read` gives the storage itself, so that a write takes effect until the next step."""
        has_sinks = isinstance(self._retention, Window) and self._retention.sinks > 0
        return self._is_plain and not (sealing(self._codec) or has_sinks or self._placement)

    def read(self) -> tuple[Tensor, Tensor] | None:
        if (history := self._history) is None:
            return None
        if self.lends_its_storage and not history.store.exact.is_lent:
            history.lend()
        held = history.snapshot(history.held)
        keys, values = held.decoded("keys"), held.decoded("values")
        if self.lends_its_storage or held.sealed:
            return keys, values
        return keys.clone(), values.clone()

    def handles(self) -> tuple[Tensor, Tensor] | None:
        """The held tokens for queries that bring none of their own, as those of cross-attention."""
        if (history := self._history) is None:
            return None
        return self._reader.handles(
            history.snapshot(history.held), history.store.exact.empty, count=1, knows_count=False
        )

    @property
    def depends_on_padding(self) -> bool:
        """Whether what the layer keeps, and not only how well it encodes that, depends on where its rows begin."""
        if isinstance(self._retention, Retention) or self._retention.sinks or self._choices.selection:
            return True
        return self.held < self.seen and sealing(self._codec) is not None

    def real_tokens(self) -> Tensor | None:
        return self._history.real_tokens() if self._history else None

    def overwrite(self, keys: Tensor, values: Tensor) -> None:
        """Give the held tokens other numbers of the same dtypes. Only the blocks that change are encoded again."""
        assert self._history is not None
        self._history.overwrite({KEYS: keys, VALUES: values})

    # Going back

    def can_crop(self, tokens: int) -> bool:
        history, length = self._history, self.seen - tokens
        if length <= 0 or history is None:
            return length == 0
        return history.can_return_to(length)

    def crop(self, tokens: int) -> None:
        if self._history is None or tokens == self.seen:
            recording = self._recording
            self.reset()
            self._recording = recording
            return
        if tokens:
            self._history.take_back(tokens, self._recording)
        self._history.settle()

    def start_recording(self) -> None:
        self._recording = True

    def stop_recording(self) -> None:
        self._recording = False
        if self._history:
            self._history.settle()

    @property
    def needs_checkpoints(self) -> bool:
        return self._history is not None and self._history.keeper.evicts

    def checkpoint(self) -> dict[str, Tensor]:
        return {name: x.detach() for name, x in self.state().items()} if self.needs_checkpoints else {}

    # Rows, copies and state

    def select(self, rows: Tensor) -> None:
        if self._history and self._traits:
            self._history.select(rows)
            self._traits = self._traits._replace(batch=len(rows))

    def fork(self) -> "Engine":
        """An independent engine at the same point, which shares the stored tokens."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._reader = copy.copy(self._reader)
        twin._history = self._history.fork() if self._history else None
        return twin

    def put_away(self, earlier: "Engine | None") -> None:
        """Give up spare room, and any copy of the tokens of `earlier`, which must be this engine's first ones."""
        if self._history is None:
            return
        store = self._history.store
        if earlier and earlier._history and not self.has_evicted:
            past = earlier._history.store
            if store.blocks:
                store.sealed.rest_on(past.sealed)
            else:
                store.exact.rest_on(past.exact)
        store.sealed.trim()
        store.exact.trim()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        return self.fork()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "choices": self._choices,
            "state": {name: x.detach() for name, x in self.state().items()},
            "device": self.device,
            "recording": self._recording,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._choose(pickled["choices"])
        self.load_state({name: x.to(pickled["device"]) if x.ndim else x for name, x in pickled["state"].items()})
        self._recording = pickled["recording"]

    def state(self) -> dict[str, Tensor]:
        return layer_format.to_tensors(self._history.record()) if self._history and self.seen else {}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        if state:
            record = layer_format.from_tensors(state)
            self._history_for(record.exact[KEYS], record.exact[VALUES]).restore(record)

    def allocations(self, on_disk: bool = False) -> list[Tensor]:
        """The tensors that the engine keeps alive, in memory or on disk. Forks have some of them in common."""
        return self._history.allocations(on_disk) if self._history else []

    @property
    def nbytes(self) -> int:
        return storage_bytes(self.allocations())

    @property
    def disk_nbytes(self) -> int:
        return storage_bytes(self.allocations(on_disk=True))


def _described(traits: Any) -> str:
    return ", ".join(f"{name}={value}" for name, value in zip(_Traits._fields, traits))
