"""The oracle: a plain list of tokens for each row, and what each part should hold given that list."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvplugins

from ._subject import HEADS, QUERY_HEADS, score_of

_VOCABULARY = 8191
CONV_WIDTH = 3
FEATURES = 4
GROUP = 3
DECAY = 0.75


class Token(NamedTuple):
    """Its number picks random contents, which `gain` scales. Number 0 is all ones."""

    number: int
    gain: float = 1.0
    real: bool = True

    def __repr__(self) -> str:
        return str(self.number) if self.real else "pad"


@cache
def _table(salt: int, *shape: int) -> Tensor:
    table = torch.randn(_VOCABULARY, *shape, generator=torch.Generator().manual_seed(salt), device="cpu")
    table[0] = 1
    return table


def _contents(tokens: Sequence[Token], salt: int, *shape: int, shift: int = 0) -> Tensor:
    numbers, gains, _ = zip(*tokens) if tokens else ((), (), ())
    entries = torch.tensor([number and (number + shift) % _VOCABULARY for number in numbers], dtype=torch.long)
    contents = _table(salt, *shape)[entries]
    return contents * torch.tensor(gains).view(-1, *[1] * len(shape))


@dataclass(frozen=True)
class Format:
    """The dtypes and widths of keys and values."""

    keys: str = "float32"
    values: str = "float32"
    key_dim: int = 16
    value_dim: int = 8
    shift: int = 0
    """Added to the tokens' numbers."""

    def of_layer(self, layer: Any) -> "Format":
        """Layers under a score get contents of their own, or they would have nothing to compete with."""
        return replace(self, shift=613 * layer.layer.index) if score_of(layer) else self

    def contents(self, tokens: list[Token]) -> tuple[Tensor, Tensor]:
        """One row's keys and values, `[heads, tokens, dim]`."""
        return _keys_and_values(self, tuple(tokens))

    def queries(self, tokens: list[Token]) -> Tensor:
        """One row's, `[query heads, tokens, dim]`."""
        return _queries(self, tuple(tokens))


def scale_of(keys: Tensor) -> float:
    """What attention multiplies its scores by. It is not the usual number, which a policy might assume."""
    return 1.25 * keys.shape[-1] ** -0.5


@lru_cache(maxsize=16)
def _queries(form: Format, tokens: tuple[Token, ...]) -> Tensor:
    # Large keys get small queries, or rounding would decide where attention goes.
    calm = [Token(token.number, 1 / max(token.gain, 1)) if token.real else token for token in tokens]
    return _contents(calm, 4, QUERY_HEADS, form.key_dim, shift=form.shift).to(getattr(torch, form.keys)).transpose(0, 1)


@lru_cache(maxsize=32)  # every layer and head asks for the same
def _keys_and_values(form: Format, tokens: tuple[Token, ...]) -> tuple[Tensor, Tensor]:
    return (
        _contents(tokens, 1, HEADS, form.key_dim, shift=form.shift).to(getattr(torch, form.keys)).transpose(0, 1),
        _contents(tokens, 2, HEADS, form.value_dim, shift=form.shift).to(getattr(torch, form.values)).transpose(0, 1),
    )


def features(tokens: list[Token]) -> Tensor:
    """What recurrent and index layers get, `[tokens, features]`. Models zero it for padding."""
    return _contents([token if token.real else Token(0, 0.0) for token in tokens], 3, FEATURES)


@dataclass
class Oracle:
    rows: list[list[Token]]
    recording: bool = False
    recorded: int = 0
    """Tokens since recording began, or since the last crop."""
    crops: int = 0
    cropped_to: int = 0
    paddings: list[int] = field(default_factory=list)
    gain: float | None = 1.0
    """Of the coming tokens. None makes them constant."""
    issued: int = 0

    @property
    def length(self) -> int:
        return len(self.rows[0])

    def new_tokens(self, count: int) -> list[list[Token]]:
        """Tokens that no row has had. Row 0 counts from 1, row 1 from 2001, and so on."""
        first, self.issued = self.issued + 1, self.issued + count

        def token(row: int, step: int) -> Token:
            if self.length + step < (self.paddings[row] if self.paddings else 0):
                return Token(first + step, 100.0, real=False)
            return Token(0, 0.7) if self.gain is None else Token(2000 * row + first + step, self.gain)

        return [[token(row, step) for step in range(count)] for row in range(len(self.rows))]


def real_tokens(row: list[Token]) -> list[Token]:
    return [token for token in row if token.real]


def padding_of(row: list[Token]) -> int:
    return next((place for place, token in enumerate(row) if token.real), len(row))


def mask_of(earlier: list[list[Token]], new: list[list[Token]]) -> Tensor:
    """`[rows, earlier and new tokens]`: False for padding."""
    return torch.tensor([[token.real for token in old + fresh] for old, fresh in zip(earlier, new)])


def held(row: list[Token], window: kvplugins.Window) -> list[Token]:
    """What a window holds of a row."""
    if window.size is None:
        return row
    room, real = window.size - 1 + window.sinks, real_tokens(row)
    if len(real) > room and window.sinks:
        return real[: window.sinks] + real[len(real) - (window.size - 1) :]
    return row[max(len(row) - room, 0) :]


def conv_state(row: list[Token]) -> Tensor:
    """`[features, width]`"""
    return features(([Token(0, 0.0)] * CONV_WIDTH + row)[-CONV_WIDTH:]).T


def recurrent_state(row: list[Token]) -> Tensor:
    """`[features]`: the state that `state = DECAY * state + features` leads to."""
    return DECAY ** torch.arange(len(row) - 1, -1, -1.0) @ features(row)


def stream(row: list[Token], group: int) -> Tensor:
    """`[entries, features]`: the sum of each complete group of real tokens."""
    real = real_tokens(row)
    return features(real[: len(real) // group * group]).view(-1, group, FEATURES).sum(1)
