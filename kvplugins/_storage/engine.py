"""Keys and values under one codec, retention and placement.

The engine only conducts. The `Store` holds the tokens, a keeper chooses which stay, `Padding` and `FirstTokens` know
the rows' beginnings, and a `Reader` decides how attention gets at them.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._architecture import Layer
from .._attention.reader import MIN_FUSED_EXACT_TOKENS, Reader
from .._errors import KVPluginsError, UnfinishedError
from .._format import layer as layer_format
from .._parts import KVPart, storage_bytes
from .._policy import Codec, Placement, Retention, Window
from .coding import sealable_blocks, sealing
from .entries import KEYS, VALUES, Entries, count_of
from .first import FirstTokens, first_count
from .keepers import keeper_for
from .padding import Padding
from .piece import Piece, without
from .scores import score_tokens
from .snapshot import Snapshot
from .store import Store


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
    def __init__(
        self, layer: Layer, codec: Codec | None, retention: Window | Retention, placement: Placement | None
    ) -> None:
        self._layer, self._codec, self._retention, self._placement = layer, codec, retention, placement
        self.reset()

    def reset(self) -> None:
        self._store: Store | None = None
        self._traits: _Traits | None = None
        self._keeper = keeper_for(self._retention)
        self._reader = Reader(self._layer, self._codec)
        self._padding = Padding()
        self._first: FirstTokens | None = None
        self._marks: Tensor | None = None
        self._seen = 0
        self._recording = False
        self._is_lent = False
        """Whether `read` has handed out the storage itself, which the caller may write to."""

    @property
    def seen(self) -> int:
        return self._seen

    @property
    def held(self) -> int:
        return self._keeper.held(self._seen, self._store.length) if self._store and self._keeper.evicts else self._seen

    # A step: append, hand over for attention, settle

    def mark_padding(self, real: Tensor) -> None:
        self._marks = real

    def reserve(self, tokens: int) -> None:
        if (store := self._store) is None:
            return
        if self._is_lent:
            self._take_back_loan()
        if store.codec and self._placement:
            exact = self._keeper.left_to_seal(store, store.exact.length + tokens)
            store.sealed.reserve(sealable_blocks(store.codec, exact))
        if self._reader.wants_one_piece(store, tokens):
            store.exact.join(tokens)
            if store.blocks and self._reader.wants_joined_blocks:
                store.sealed.join()
        else:
            store.exact.reserve(tokens)

    def prefetch(self) -> None:
        if self._store:
            self._store.sealed.prefetch()
            self._store.exact.prefetch()

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        marks, self._marks = self._marks, None
        store, count = self._store_for(keys, values), keys.shape[2]
        length = self.held + count
        exact = self._append(store, {KEYS: keys, VALUES: values}, count)
        self._note_new_tokens(keys, values, count, marks)
        if len(exact) == 1 and exact[0].length == length == self._seen < MIN_FUSED_EXACT_TOKENS:
            tokens = exact[0].stored  # a short and whole history needs no snapshot, whose cost would show
            result = tokens[KEYS], tokens[VALUES]
        else:
            result = self._reader.handles(self._snapshot(length, exact), count)
        if not self._recording:
            self._settle()
        return result

    def _append(self, store: Store, tokens: Entries, count: int) -> list[Piece]:
        """Store new tokens, and return all exact pieces."""
        needs_preparing = self._is_lent or self._placement or self._reader.wants_joined_blocks or not count
        if not needs_preparing and (exact := store.exact.extend_in_place(tokens, count)):
            return exact
        self.reserve(count)
        return store.exact.extend(tokens)

    def _store_for(self, keys: Tensor, values: Tensor) -> Store:
        """Learn shapes, dtypes and the device from the first tokens. Later ones must agree."""
        shape, other = keys.shape, values.shape
        if len(shape) != 4 or len(other) != 4 or (shape[0], shape[1], shape[2]) != (other[0], other[1], other[2]):
            raise KVPluginsError(
                f"Layer {self._layer.index} needs keys and values as [batch, heads, tokens, dim], alike in all but "
                f"dim. It got {tuple(shape)} and {tuple(other)}."
            )
        traits = (shape[0], shape[1], shape[3], other[3], keys.dtype, values.dtype, keys.device)
        if self._store and traits == self._traits:
            return self._store
        if self._seen:
            raise KVPluginsError(
                f"Layer {self._layer.index} holds {_described(self._traits)}, but got {_described(traits)}. "
                "Call cache.reset() first, or make a new cache."
            )
        self._store = Store(keys, values, self._layer, sealing(self._codec), self._placement)
        self._traits, self._keeper = _Traits(*traits), keeper_for(self._retention)
        self._reader = Reader(replace(self._layer, device=keys.device.type), self._codec)
        self._set_padding(Padding())
        return self._store

    def _set_padding(self, padding: Padding) -> None:
        assert self._traits is not None
        self._padding = padding
        if count := first_count(self._codec, self._retention):
            tokens = self._first.tokens if self._first else None
            self._first = FirstTokens.under(padding, count, self._traits.device, tokens)

    def _note_new_tokens(self, keys: Tensor, values: Tensor, count: int, marks: Tensor | None) -> None:
        if marks is not None:
            self._set_padding(self._padding.extended(self._seen, marks.to(keys.device)))
        if self._first and self._seen < self._first.end and count:
            self._first = self._first.with_tokens({KEYS: keys, VALUES: values}, self._first.positions - self._seen)
        self._keeper.appended(self._seen, keys)
        self._seen += count

    def _snapshot(self, length: int, exact: list[Piece] | None = None, with_sinks: bool = True) -> Snapshot:
        """The latest `length` stored tokens. `exact` are the exact pieces, if they are on the device already."""
        store, keeper = self._store, self._keeper
        assert store is not None
        exact = exact or store.exact.on_device() or [Piece.around(store.exact.read())]
        sealed, skip = [], 0
        if length > store.exact.length:
            passed, skip = divmod(store.length - length, store.block_tokens)
            sealed = without(store.sealed.on_device(), front=passed)
        elif length < store.exact.length:
            exact = without(exact, front=store.exact.length - length)
        has_sinks = with_sinks and keeper.sinks > 0 and length < self._seen
        first_columns = None
        if self._first and (sealed or has_sinks):
            first_columns = keeper.first_columns(self._first, self._seen, length, has_sinks)
        return Snapshot(
            codec=self._codec,
            sites=store.sites,
            sealed=sealed,
            exact=exact,
            skip=skip,
            length=length,
            seen=self._seen,
            first=self._first,
            first_columns=first_columns,
            has_sinks=has_sinks,
            chosen_positions=keeper.positions,
            padding=self._padding,
        )

    def _settle(self) -> None:
        """Evict and seal. An update leaves that until it has its snapshot, and recording until the next crop."""
        if (store := self._store) is None:
            return
        try:
            if self._keeper.evicts:
                self._keeper.evict_before_sealing(store, self._seen, self._score)
            if store.codec and (blocks := sealable_blocks(store.codec, store.exact.length)):
                self._seal(store, blocks)
            if self._keeper.evicts:
                self._keeper.evict_after_sealing(store, self._seen, self._score)
        except KVPluginsError as error:
            raise UnfinishedError(*error.args) from error

    def _score(self, rule: Retention, positions: Tensor) -> Tensor:
        stored = self._snapshot(positions.shape[2])
        ranks = self._padding.ranks(positions.long())
        return score_tokens(rule, self._layer, stored.decoded("keys"), stored.decoded("values"), ranks)

    def _positions(self, count: int) -> Tensor:
        """`[batch or 1, heads or 1, count]`: those of the latest stored tokens."""
        assert self._traits is not None
        if (chosen := self._keeper.positions) is not None:
            return chosen.narrow(2, chosen.shape[2] - count, count).long()
        return torch.arange(self._seen - count, self._seen, device=self._traits.device).view(1, 1, -1)

    def _usable(self, positions: Tensor) -> Tensor:
        """Which of these tokens may shape an encoding: those that are neither padding nor first tokens."""
        return self._padding.ranks(positions) >= (self._first.count if self._first else 0)

    def _seal(self, store: Store, blocks: int) -> None:
        beginnings_end = self._first.end if self._first else self._padding.end
        usable = None
        if self._keeper.positions is not None or self._seen - store.exact.length < beginnings_end:
            usable = self._usable(self._positions(store.exact.length)[..., : blocks * store.block_tokens])
        store.seal(blocks, usable)

    # Reading, and going back

    @property
    def lends_its_storage(self) -> bool:
        """Whether `read` gives the storage itself, so that a write takes effect until the next step or copy."""
        return not (sealing(self._codec) or self._keeper.sinks or self._placement)

    def read(self) -> tuple[Tensor, Tensor] | None:
        if (store := self._store) is None:
            return None
        if self.lends_its_storage and not self._is_lent:
            with torch.set_grad_enabled(store.exact.in_graph):  # looking must not cut the graph
                store.exact.join()
            self._is_lent = True
        held = self._snapshot(self.held)
        keys, values = held.decoded("keys"), held.decoded("values")
        if self._is_lent or held.sealed:
            return keys, values
        return keys.clone(), values.clone()

    @property
    def depends_on_padding(self) -> bool:
        """Whether what the layer keeps, and not only how well it encodes that, depends on where its rows begin."""
        has_evicted = self.held < self._seen
        return bool(self._keeper.sinks or self._keeper.positions is not None or (has_evicted and sealing(self._codec)))

    def real_tokens(self) -> Tensor | None:
        """Boolean `[batch, held tokens]`: False for padding, in any head. None if there never was any."""
        if self._padding.real is None:
            return None
        positions = self._snapshot(self.held).positions()
        if positions is None:
            positions = self._positions(self.held)
        return (self._padding.ranks(positions) >= 0).all(1)

    def overwrite(self, keys: Tensor, values: Tensor) -> None:
        """Give the held tokens other numbers of the same dtypes. Only the blocks that change are encoded again."""
        store = self._store
        assert store is not None
        held, stored = self._snapshot(self.held), self._snapshot(store.length, with_sinks=False)
        passed, new = store.length - self.held, {KEYS: keys, VALUES: values}
        before = {KEYS: stored.decoded("keys"), VALUES: stored.decoded("values")}
        after = {name: torch.cat([before[name][:, :, :passed], x], 2) for name, x in new.items()}
        if self._is_lent:  # a tensor that was not replaced stays the storage, so that a write to it still counts
            lent = {KEYS: held.decoded("keys"), VALUES: held.decoded("values")}
            store.exact.adopt(
                {name: before[name] if _is_same(x, lent[name]) else after[name] for name, x in new.items()}
            )
            return
        store.overwrite(before, after, self._usable(self._positions(store.length)))
        if self._first:
            columns = self._keeper.first_columns(self._first, self._seen, self.held, held.has_sinks)
            self._first = self._first if columns is None else self._first.with_tokens(new, columns)

    def _take_back_loan(self) -> None:
        """Leave the storage that `read` handed out to its caller, with what was written to it so far."""
        if self._is_lent:
            assert self._store is not None
            self._store.exact.move()
            self._is_lent = False

    def can_crop(self, tokens: int) -> bool:
        length = self._seen - tokens
        if length <= 0 or self._store is None:
            return length == 0
        return self._keeper.can_return_to(length, self._seen, self._store.length)

    def crop(self, tokens: int) -> None:
        if tokens == self._seen:
            recording = self._recording
            self.reset()
            self._recording = recording
            return
        if tokens:
            self._take_back(tokens)
        self._settle()

    def _take_back(self, tokens: int) -> None:
        store = self._store
        assert store is not None
        if tokens <= store.exact.length:
            store.exact.drop(back=tokens)
        else:  # what survives of the block that is cut becomes exact tokens again
            blocks, survivors = divmod(store.length - tokens, store.block_tokens)
            rest = self._snapshot(store.length - blocks * store.block_tokens, with_sinks=False)
            rest.sealed = without(rest.sealed, back=store.blocks - blocks - 1)
            keys, values = (rest.decoded(role)[:, :, :survivors] for role in ("keys", "values"))
            store.cut(blocks, {KEYS: keys, VALUES: values})
        self._seen -= tokens
        self._keeper.cropped(tokens)
        if self._padding.end > self._seen:
            self._set_padding(self._padding.cropped(self._seen))

    def start_recording(self) -> None:
        self._recording = True

    def stop_recording(self) -> None:
        self._recording = False
        self._settle()

    # Rows, copies and state

    def select(self, rows: Tensor) -> None:
        if self._store is None or self._traits is None:
            return
        self._take_back_loan()
        self._store.select(rows.tolist())
        self._keeper.select(rows)
        self._traits = self._traits._replace(batch=len(rows))
        if self._first and self._first.tokens:
            tokens = {name: x.index_select(0, rows.to(x.device)) for name, x in self._first.tokens.items()}
            self._first = replace(self._first, tokens=tokens)
        self._set_padding(self._padding.selected(rows))

    def fork(self) -> "Engine":
        """An independent engine at the same point, which shares the stored tokens."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._keeper, twin._reader = copy.copy(self._keeper), copy.copy(self._reader)
        if self._store:
            twin._store = self._store.fork()
            twin._take_back_loan()
        if self._first and self._first.tokens:
            twin._first = replace(self._first, tokens={name: x.detach() for name, x in self._first.tokens.items()})
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        return self.fork()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "choices": (self._layer, self._codec, self._retention, self._placement),
            "state": {name: x.detach() for name, x in self.state().items()},
            "device": self._traits and self._traits.device,
            "recording": self._recording,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._layer, self._codec, self._retention, self._placement = pickled["choices"]
        self.load_state({name: x.to(pickled["device"]) if x.ndim else x for name, x in pickled["state"].items()})
        self._recording = pickled["recording"]

    @property
    def needs_checkpoints(self) -> bool:
        return self._keeper.evicts

    def checkpoint(self) -> dict[str, Tensor]:
        return {name: x.detach() for name, x in self.state().items()} if self.needs_checkpoints else {}

    def state(self) -> dict[str, Tensor]:
        """Copies, since forks may share the storage."""
        if not (self._seen and (store := self._store)):
            return {}
        first = self._first.tokens if self._first else None
        record = layer_format.Record(
            seen=self._seen,
            evicted_at=self._keeper.evicted_at,
            sealed=store.sealed.copy() if store.codec else {},
            exact=store.exact.copy(),
            first={name: x.clone() for name, x in (first or {}).items()},
            real=_clone(self._padding.real),
            positions=_clone(self._keeper.positions),
        )
        return layer_format.to_tensors(record)

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        if not state:
            return
        record = layer_format.from_tensors(state)
        store = self._store_for(record.exact[KEYS], record.exact[VALUES])
        layer_format.check(
            record,
            empty_blocks=store.sealed.read() if store.codec else {},
            block_tokens=store.block_tokens,
            first_tokens=first_count(self._codec, self._retention),
            retention=self._retention,
        )
        store.exact.append(record.exact)
        if record.sealed and count_of(record.sealed):
            store.sealed.append(record.sealed)
        self._seen = record.seen
        self._keeper.restore(record.positions, record.evicted_at)
        self._set_padding(Padding(_clone(record.real)))
        if self._first:
            self._first = replace(self._first, tokens={name: x.clone() for name, x in record.first.items()})

    def allocations(self, on_disk: bool = False) -> list[Tensor]:
        """The allocations that the engine keeps alive, in memory or on disk. Forks have some of them in common."""
        buffers = self._store.buffers() if self._store else ()
        found = [x for buffer in buffers if buffer.on_disk == on_disk for x in buffer.tensors.values()]
        if on_disk:
            return found
        if self._first:
            found += [self._first.positions, *(self._first.tokens or {}).values()]
        return found + [x for x in (self._padding.real, self._keeper.positions) if x is not None]

    @property
    def nbytes(self) -> int:
        return storage_bytes(self.allocations())

    @property
    def disk_nbytes(self) -> int:
        return storage_bytes(self.allocations(on_disk=True))


def _is_same(x: Tensor, stored: Tensor) -> bool:
    return x.is_set_to(stored) and x.requires_grad == stored.requires_grad


def _clone(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.clone()


def _described(traits: Any) -> str:
    return ", ".join(f"{name}={value}" for name, value in zip(_Traits._fields, traits))
