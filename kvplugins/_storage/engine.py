"""The key/value part for any codec, retention and placement. Keys and values are `[batch, heads, tokens, dim]`.

`Engine.update` is one step: it appends the new tokens, makes what attention will read, and *settles*, which is to evict
and to seal. A `History` holds the tokens, and a `Reader` decides in which form attention gets them.
"""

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
from .._eviction.queries import NewQueries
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

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())


class Engine(KVPart):
    def __init__(self, choices: Choices) -> None:
        self._set_choices(choices)
        self.reset()

    def _set_choices(self, choices: Choices) -> None:
        self._choices = choices
        self._layer = choices.layer
        self._codec = choices.codec
        self._retention = choices.retention
        self._placement = choices.placement
        self._scores_or_selects = isinstance(choices.retention, Score) or choices.selection is not None

    def reset(self) -> None:
        self._history: History | None = None
        """None until the first tokens show their shapes."""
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
        if self._history and not self._choices.selection:  # a selection fetches only what it chooses
            self._history.store.sealed.prefetch()
            self._history.store.exact.prefetch()

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        marks = self._marks
        self._marks = _NO_MARKS
        history = self._history_for(keys, values)
        if history.awaits_queries:
            raise KVPluginsError(
                f"{type(self._retention).__name__} needs queries, but the last update of layer {self._layer.index} was "
                "not followed by attention through transformers' interface. Fill the cache by running the model, or "
                "use a score that needs no queries, such as keydiff."
            )
        store = history.store
        tokens = {KEYS: keys, VALUES: values}
        count = keys.shape[2]
        length = history.held + count
        if isinstance(history, SelectingHistory) and history.will_select(count, marks.prompt_end):
            store.exact.append(tokens)  # offloaded tokens stay where they are, until some are chosen
            history.note_appended(tokens, count, marks)
            snapshot = history.snapshot(length, fetch=False)
            result = self._reader.for_attention(snapshot, store.exact.empty, count, selector=history.selector())
        else:
            exact = self._append(store, tokens, count)
            history.note_appended(tokens, count, marks)
            result = self._for_attention(history, exact, length, count)
        if not self._recording:  # a recording cache must be able to go back, so it settles at its next crop
            history.settle()
        return result

    def _append(self, store: Store, tokens: Entries, count: int) -> list[Piece]:
        """Store new tokens, and return all exact pieces. Most steps need no `reserve`, and skip its cost."""
        chain, reader = store.exact, self._reader
        if count and not self._placement and not reader.wants_joined_blocks:
            must_join = len(chain.pieces) > 1 and reader.wants_one_piece(store, count)
            if not must_join:
                exact = chain.extend_in_place(tokens, count)
                if exact:
                    return exact
        self.reserve(count)
        return chain.extend(tokens)

    def _for_attention(self, history: History, exact: list[Piece], length: int, count: int) -> tuple[Tensor, Tensor]:
        """The latest `length` tokens, for the queries of `count` new ones."""
        if length < MIN_FUSED_EXACT_TOKENS and not self._scores_or_selects:
            is_whole_in_one_piece = len(exact) == 1 and exact[0].length == length == history.seen
            if is_whole_in_one_piece:  # it needs no snapshot, whose cost would show in so short a step
                stored = exact[0].stored
                return stored[KEYS], stored[VALUES]
        listeners: list[Listener] = []
        if isinstance(history, ScoredHistory) and history.awaits_queries:
            listeners.append(partial(self._note_queries, history, history.seen))
        snapshot = history.snapshot_for_step(length, exact)
        return self._reader.for_attention(snapshot, history.store.exact.empty, count, listeners)

    def _note_queries(self, history: ScoredHistory, seen: int, new: NewQueries) -> None:
        """Runs after the attention of the update that left `history` at `seen`, unless the layer has changed since."""
        if history is self._history and history.seen == seen and history.awaits_queries:
            history.note_queries(new)
            if not self._recording:
                history.settle()

    def _history_for(self, keys: Tensor, values: Tensor) -> History:
        """Learn shapes, dtypes and the device from the first tokens. Later ones must agree."""
        shape, other = keys.shape, values.shape
        if len(shape) != 4 or len(other) != 4 or shape[0] != other[0] or shape[1] != other[1] or shape[2] != other[2]:
            raise KVPluginsError(
                f"Layer {self._layer.index} needs keys and values as [batch, heads, tokens, dim], alike in all but "
                f"dim. It got {tuple(shape)} and {tuple(other)}."
            )
        # The fields of `_Traits`. A plain tuple is quicker to make, and each step compares one.
        traits = (shape[0], shape[1], shape[3], other[3], keys.dtype, values.dtype, keys.device)
        if self._history and traits == self._traits:
            return self._history
        if self.seen:
            raise KVPluginsError(
                f"Layer {self._layer.index} holds {self._traits}, but got {_Traits(*traits)}. "
                "Call cache.reset() first, or make a new cache."
            )
        self._history = _new_history({KEYS: keys, VALUES: values}, self._choices)
        self._traits = _Traits(*traits)
        self._reader = Reader(replace(self._layer, device=keys.device.type), self._codec)
        return self._history

    # Reading and editing

    @property
    def lends_its_storage(self) -> bool:
        """Whether `read` gives the storage itself, so that a write takes effect until the next step."""
        has_sinks = isinstance(self._retention, Window) and self._retention.sinks > 0
        return not (self._scores_or_selects or sealing(self._codec) or has_sinks or self._placement)

    def read(self) -> tuple[Tensor, Tensor] | None:
        history = self._history
        if history is None:
            return None
        if self.lends_its_storage and not history.store.exact.is_lent:
            history.lend()
        held = history.snapshot(history.held)
        keys, values = held.decoded("keys"), held.decoded("values")
        if self.lends_its_storage or held.sealed:  # decoding blocks has made copies already
            return keys, values
        return keys.clone(), values.clone()

    def handles(self) -> tuple[Tensor, Tensor] | None:
        """The held tokens for queries that bring none of their own, as those of cross-attention."""
        history = self._history
        if history is None:
            return None
        snapshot = history.snapshot(history.held)
        return self._reader.for_attention(snapshot, history.store.exact.empty, count=1, knows_count=False)

    @property
    def depends_on_padding(self) -> bool:
        """Whether what the layer keeps, and not only how well it encodes that, depends on where its rows begin."""
        if isinstance(self._retention, Retention) or self._retention.sinks or self._choices.selection:
            return True
        return self.held < self.seen and sealing(self._codec) is not None

    def real_tokens(self) -> Tensor | None:
        """Boolean `[batch, held tokens]`: False for padding. None if there never was any."""
        return self._history.real_tokens() if self._history else None

    def overwrite(self, keys: Tensor, values: Tensor) -> None:
        """Give the held tokens other numbers of the same dtypes. Only the blocks that change are encoded again."""
        assert self._history is not None
        self._history.overwrite({KEYS: keys, VALUES: values})

    # Going back

    def can_crop(self, tokens: int) -> bool:
        length = self.seen - tokens
        if length <= 0 or self._history is None:
            return length == 0
        return self._history.can_return_to(length)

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
        """Whether the layer evicts, so that a crop alone cannot always go back."""
        return self._history is not None and self._history.keeper.evicts

    def checkpoint(self) -> dict[str, Tensor]:
        if not self.needs_checkpoints:
            return {}
        return {name: x.detach() for name, x in self.state().items()}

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
        """Shrink for a stay in a pool: free spare room, and share the tokens of `earlier`, which are its first ones."""
        if self._history is None:
            return
        store = self._history.store
        if earlier and earlier._history and not self.has_evicted:
            past = earlier._history.store
            if store.blocks:
                store.sealed.share_start_with(past.sealed)
            else:
                store.exact.share_start_with(past.exact)
        store.sealed.free_room()
        store.exact.free_room()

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
        self._set_choices(pickled["choices"])
        device = pickled["device"]
        self.load_state({name: x.to(device) if x.ndim else x for name, x in pickled["state"].items()})
        self._recording = pickled["recording"]

    def state(self) -> dict[str, Tensor]:
        if self._history is None or not self.seen:
            return {}
        return layer_format.to_tensors(self._history.record())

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


def _new_history(like: Entries, choices: Choices) -> History:
    if isinstance(choices.retention, Score):
        return ScoredHistory(like, choices)
    if choices.selection:
        return SelectingHistory(like, choices)
    return History(like, choices)
