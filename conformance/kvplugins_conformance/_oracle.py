"""The oracle: a plain list of tokens for each row, and what each part should hold given that list.

A token is only a number. Its key, value and query are looked up by that number in tables of noise, so they can be made
again at any time, and a cache that returns the wrong token is noticed.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import kvplugins

from ._subject import HEADS, QUERY_HEADS

_VOCABULARY = 8191
# Each table of noise has a seed of its own.
_KEY_SEED, _VALUE_SEED, _FEATURE_SEED, _QUERY_SEED = 1, 2, 3, 4

# The suite's recurrent and index layers.
FEATURES = 4
"""The numbers that they get for a token."""
CONV_WIDTH = 3
DECAY = 0.75
"""Each token makes the recurrent state `DECAY * state + features`."""
GROUP = 3
"""The tokens in an entry of the compressor's stream."""


class Token(NamedTuple):
    """Its number picks random contents, which `gain` scales. Number 0 is all ones."""

    number: int
    gain: float = 1.0
    real: bool = True

    def __repr__(self) -> str:
        return str(self.number) if self.real else "pad"

    def other(self, louder: float) -> "Token":
        """A token for the same place, with other contents that are so many times larger."""
        return Token(self.number + 77, self.gain * louder, self.real)


Rows = list[list[Token]]


class Activations(NamedTuple):
    """What each number of a token stands for on one layer: `[numbers, heads, dim]`."""

    keys: Tensor
    values: Tensor
    queries: Tensor

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other


@lru_cache(maxsize=32)
def _table(seed: int, *shape: int) -> Tensor:
    table = torch.randn(_VOCABULARY, *shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    table[0] = 1
    return table


@lru_cache(maxsize=16)  # every layer asks for the same
def _numbers_and_gains(tokens: tuple[Token, ...]) -> tuple[Tensor, Tensor]:
    numbers = np.array([token.number for token in tokens], np.int64)
    gains = np.array([token.gain for token in tokens], np.float32)
    return torch.from_numpy(numbers), torch.from_numpy(gains)


def _contents(tokens: tuple[Token, ...], table: Tensor, shift: int = 0) -> Tensor:
    numbers, gains = _numbers_and_gains(tokens)
    entries = (numbers + shift) % len(table) * (numbers != 0)  # number 0 is the same on every layer
    return table.index_select(0, entries) * gains.view(-1, *[1] * (table.ndim - 1))


@dataclass(frozen=True)
class Format:
    """The dtypes and shapes of keys and values."""

    keys: str = "float32"
    values: str = "float32"
    key_dim: int = 16
    value_dim: int = 8
    heads: int = HEADS
    query_heads: int = QUERY_HEADS
    shift: int = 0
    """Added to the tokens' numbers."""
    activations: Activations | None = None
    """A real layer's, in place of noise."""
    by_layer: Any = field(default=None, compare=False)
    """A real model's activations, by the index of each layer."""

    def of_layer(self, layer: Any) -> "Format":
        """Each layer gets contents of its own, so that a mix-up shows, and so that scores have something to share."""
        if self.by_layer is None or layer.layer.index not in self.by_layer:
            return replace(self, shift=self.shift + 613 * layer.layer.index)
        own = self.by_layer[layer.layer.index]
        return Format(
            keys=str(own.keys.dtype).removeprefix("torch."),
            values=str(own.values.dtype).removeprefix("torch."),
            key_dim=own.keys.shape[2],
            value_dim=own.values.shape[2],
            heads=own.keys.shape[1],
            query_heads=own.queries.shape[1],
            activations=own,
        )

    def contents(self, tokens: list[Token]) -> tuple[Tensor, Tensor]:
        """One row's keys and values, `[heads, tokens, dim]`."""
        return _keys_and_values(self, tuple(tokens))

    def queries(self, tokens: list[Token]) -> Tensor:
        """One row's, `[query heads, tokens, dim]`."""
        return _queries(self, tuple(tokens))


def scale_of(keys: Tensor) -> float:
    """What attention multiplies its scores by. It is not the usual number, which a policy might assume."""
    return 1.25 * keys.shape[-1] ** -0.5


def _formatted(tokens: tuple[Token, ...], table: Tensor, shift: int, dtype: str) -> Tensor:
    largest = torch.finfo(getattr(torch, dtype)).max  # padding is loud, and has to stay finite
    return _contents(tokens, table, shift).clamp_(-largest, largest).to(getattr(torch, dtype)).transpose(0, 1)


@lru_cache(maxsize=16)
def _queries(form: Format, tokens: tuple[Token, ...]) -> Tensor:
    # Large keys get small queries, or rounding would decide where attention goes.
    if any(token.gain > 1 and token.real for token in tokens):
        tokens = tuple(Token(token.number, 1 / max(token.gain, 1)) if token.real else token for token in tokens)
    table = form.activations.queries if form.activations else _table(_QUERY_SEED, form.query_heads, form.key_dim)
    return _formatted(tokens, table, form.shift, form.keys)


@lru_cache(maxsize=32)
def _keys_and_values(form: Format, tokens: tuple[Token, ...]) -> tuple[Tensor, Tensor]:
    if form.activations:
        keys, values = form.activations.keys, form.activations.values
    else:
        keys, values = _table(_KEY_SEED, form.heads, form.key_dim), _table(_VALUE_SEED, form.heads, form.value_dim)
    return _formatted(tokens, keys, form.shift, form.keys), _formatted(tokens, values, form.shift, form.values)


def forget_contents() -> None:
    """Drop the tensors that were kept for speed."""
    for function in (_numbers_and_gains, _queries, _keys_and_values):
        function.cache_clear()


def features(tokens: list[Token]) -> Tensor:
    """What recurrent and index layers get, `[tokens, features]`. Models zero it for padding."""
    zeroed = tuple(token if token.real else Token(0, gain=0.0) for token in tokens)
    return _contents(zeroed, _table(_FEATURE_SEED, FEATURES))


@dataclass
class Oracle:
    rows: Rows
    """All tokens that were fed and not cropped, padding included."""
    recording: bool = False
    recorded: int = 0
    """Tokens since recording began, or since the last crop."""
    crops: int = 0
    """How many there were. A codec may encode some tokens again after each."""
    cropped_to: int = 0
    """The length after the last of them."""
    paddings: list[int] = field(default_factory=list)
    """How much padding each row begins with. Empty without any."""
    gain: float | None = 1.0
    """What scales the coming tokens. None makes them constant."""
    issued: int = 0
    """How many numbers have been used up."""

    @property
    def length(self) -> int:
        return len(self.rows[0])

    def new_tokens(self, count: int) -> Rows:
        """Tokens that no row has had. Row 0 counts from 1, row 1 from 2001, and so on."""
        first = self.issued + 1
        self.issued += count

        def token(row: int, step: int) -> Token:
            if self.paddings and self.length + step < self.paddings[row]:
                return Token(first + step, gain=100.0, real=False)  # so large that any use of it shows
            if self.gain is None:
                return Token(0, gain=0.7)
            return Token(2000 * row + first + step, self.gain)

        return [[token(row, step) for step in range(count)] for row in range(len(self.rows))]

    def append(self, new: Rows) -> None:
        for row, fresh in zip(self.rows, new):
            row += fresh
        if self.recording:
            self.recorded += len(new[0])

    def crop(self, count: int) -> None:
        self.rows = [row[: len(row) - count] for row in self.rows]
        self.recorded = 0
        if count:
            self.crops += 1
            self.cropped_to = self.length

    def select(self, rows: Sequence[int]) -> None:
        self.rows = [list(self.rows[row]) for row in rows]
        if self.paddings:
            self.paddings = [self.paddings[row] for row in rows]

    def rewound_to(self, earlier: "Oracle") -> "Oracle":
        """A copy of `earlier`. That counts as a crop, and the numbers used since do not come again."""
        return replace(copy.deepcopy(earlier), issued=self.issued, crops=self.crops + 1, cropped_to=earlier.length)


def extended(earlier: Rows, new: Rows) -> Rows:
    return [old + fresh for old, fresh in zip(earlier, new)]


def real_tokens(row: list[Token]) -> list[Token]:
    return [token for token in row if token.real]


def padding_of(row: list[Token]) -> int:
    return next((place for place, token in enumerate(row) if token.real), len(row))


def mask_of(earlier: Rows, new: Rows) -> Tensor:
    """`[rows, earlier and new tokens]`: False for padding."""
    return torch.from_numpy(np.array([[token.real for token in row] for row in extended(earlier, new)]))


def held(row: list[Token], window: kvplugins.Window) -> list[Token]:
    """What a window holds of a row."""
    if window.size is None:
        return row
    room = window.size - 1 + window.sinks
    real = real_tokens(row)
    if len(real) > room and window.sinks:
        return real[: window.sinks] + real[len(real) - (window.size - 1) :]
    return row[max(len(row) - room, 0) :]


def conv_state(row: list[Token]) -> Tensor:
    """`[features, width]`: the latest tokens, after zeros if there are too few."""
    padded = [Token(0, gain=0.0)] * CONV_WIDTH + row
    return features(padded[-CONV_WIDTH:]).T


def recurrent_state(row: list[Token]) -> Tensor:
    """`[features]`: the state that `state = DECAY * state + features` leads to."""
    return DECAY ** torch.arange(len(row) - 1, -1, -1.0) @ features(row)


def stream(row: list[Token], group: int) -> Tensor:
    """`[entries, features]`: the sum of each complete group of real tokens."""
    real = real_tokens(row)
    return features(real[: len(real) // group * group]).view(-1, group, FEATURES).sum(1)
