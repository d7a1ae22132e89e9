"""The classes that a policy derives from, and the context objects that the host hands to it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ._architecture import Layer, PartName
from ._parts import Part
from ._view import View


class Policy:
    """Base of all policies. Options are the fields of a frozen dataclass; check them in `__post_init__`."""

    examples: ClassVar[Sequence[Mapping[str, Any]]] = ()
    """Sets of options that the conformance suite tries. Needed if an option has no default."""

    @property
    def tolerance(self) -> float:
        """A bound on the relative L2 error of the tokens that are kept. 0 means exact."""
        return 0.0

    def for_layer(self, layer: Layer) -> "Policy | Sequence[Policy] | None":
        """The policy or policies to use on `layer`, or None to leave it to `auto`."""
        return self

    def remark(self, layer: Layer) -> str | None:
        """Something that `plan` should say about this policy on `layer`."""
        return None

    @classmethod
    def status(cls) -> str | None:
        """Something that `kvplugins list` should say about this installation, such as the kernel in use."""
        return None


@dataclass(frozen=True, kw_only=True)
class Site:
    """Which tensor a codec is working on."""

    role: Literal["keys", "values"]
    layer: Layer
    width: int
    dtype: torch.dtype
    scattered: bool = False
    """Whether a score chooses the layer's tokens, so that a block's may come from anywhere, and differ by head."""
    positions: Tensor | None = field(default=None, compare=False)
    """In `encode`, if the codec `needs_positions`: int64 `[batch, heads, blocks, block_tokens]`.

    Each is the position that the model gave the token, or -1 where the token only fills a place.
    """


@dataclass(slots=True, kw_only=True)
class Stored:
    """The keys or the values of a layer as they lie: sealed blocks, then an exact tail."""

    site: Site
    blocks: Mapping[str, Tensor]
    """What `encode` returned, joined along the block axis. Empty if nothing is sealed."""
    tail: Tensor
    """`[batch, heads, tokens, dim]`."""
    first: Tensor | None = None
    """`[batch, heads, first tokens, dim]`: each row's first real tokens. See `Attention.first_columns`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Segment:
    """A run of stored tokens that never changes. Forks and rows share it.

    It is the same object from step to step while the run lasts, so it can be a key of a `WeakKeyDictionary`.
    """

    keys: Mapping[str, Tensor]
    """If `sealed`, what `encode` returned. Otherwise `{"tokens": x}`, with x as `[stored rows, heads, tokens, dim]`."""
    values: Mapping[str, Tensor]
    sealed: bool
    rows: tuple[int, ...] | None = None
    """The stored row that each row of the batch reads. None if each reads its own."""
    starts: Tensor | None = None
    """For uneven heads, which lie end to end in one stored head: int64 `[stored rows, heads]`.

    Entry `i` of a head's `length` is stored entry `start + i`. The mask hides those that are another head's or below 0.
    """
    length: int = 0
    """With `starts`: the blocks or tokens that the segment stands for."""


@dataclass(slots=True, kw_only=True)
class Attention:
    """One call of scaled dot-product attention over a layer's stored tokens, which are its `length` columns."""

    query: Tensor
    """`[batch, query heads, queries, dim]`. Consecutive query heads share a stored head."""
    keys: Stored
    values: Stored
    mask: Tensor | None
    """Boolean (True attends) or additive. Broadcasts to `[batch, query heads, queries, length]`."""
    scale: float
    length: int
    skip: int
    """Tokens at the start of the first block that a window has passed. They are not columns."""
    first_columns: Tensor | None
    """int64 `[batch or 1, heads or 1, first tokens]`: the column that each first token replaces, if it is in range."""
    segments: Sequence[Segment] = ()
    """The tokens before the tail, oldest first and sealed before exact. With any, `Stored.blocks` is empty."""
    softcap: float | None = None
    """Each scaled score becomes `softcap * tanh(score / softcap)`, before the mask."""
    sink_logits: Tensor | None = None
    """Learned sinks: one more score in each softmax, with no value. Broadcasts to `[batch, query heads, queries]`."""
    filled: Tensor | None = None
    """Under `static` on an accelerator: int64 `[2]` there, the joined blocks and the tail's tokens that are in use.

    The mask hides all later ones, so this only saves a kernel the reading. Looking at it on the host would wait.
    """


class Codec(Policy, ABC):
    """Says how a sealed block of tokens is encoded. Class attributes or fields may override the properties."""

    needs_positions: ClassVar[bool] = False
    """Whether `encode` reads `Site.positions`. What `decode` needs of them, it must store."""

    @property
    def block_tokens(self) -> int:
        """Tokens in a block."""
        return 16

    @property
    def residual(self) -> int | None:
        """How many of the latest tokens stay exact. None never seals."""
        return 16

    @property
    def exact_first(self) -> int:
        """How many of each row's first real tokens stay exact."""
        return 0

    @abstractmethod
    def encode(self, x: Tensor, site: Site) -> dict[str, Tensor]:
        """Encode `[batch, heads, blocks, block_tokens, dim]`. Every tensor returned keeps the first three axes.

        Where heads differ in size, a tensor may be one head's alone: `codes@2` is `[batch, 1, blocks, ...]` for head 2.
        """

    @abstractmethod
    def decode(self, parts: dict[str, Tensor], site: Site) -> Tensor:
        """Invert `encode`. The host casts the result to `site.dtype`."""

    def attend(self, attention: Attention) -> Tensor | None:
        """Attend without decoding: `[batch, query heads, queries, value dim]`. None lets the host decode instead."""
        return None

    def understands(self, layer: Layer) -> Collection[str]:
        """Which of the fields `segments`, `starts`, `softcap` and `sink_logits` `attend` reads.

        It is never given the others. A subclass that overrides `attend` must override this too, or it understands none.
        """
        return ()


class Retention(Policy, ABC):
    """Keeps the `budget` best tokens of each head. Subclasses give `budget` as a field or an attribute."""

    budget: int

    @abstractmethod
    def score(self, view: View) -> Tensor:
        """`[batch, heads or 1, tokens]`. Higher scores stay; among equals, the later token."""


@dataclass(frozen=True, kw_only=True)
class Score(Retention):
    """A retention rule that only scores. The host decides when, and how many tokens stay in each layer and head.

    Class attributes or fields may override the properties.
    """

    keep: float | None = None
    """The share of the prompt that stays. It is scored once, at its end."""
    budget: int | None = None  # type: ignore[assignment]
    """Or the tokens that a head holds throughout."""
    every: int | None = None
    """Under a budget, the tokens between two scorings."""
    per_layer: Literal["uniform", "pyramid", "adaptive"] = "uniform"
    per_head: Literal["uniform", "adaptive"] = "uniform"

    needs: ClassVar[Collection[str]] = ()
    """Any of "queries", "summed_attention" and "rotation"."""
    examples = ({"keep": 0.5}, {"budget": 12, "per_layer": "adaptive", "per_head": "adaptive"})

    @property
    def window(self) -> int:
        """How many of the latest tokens always stay. Theirs are the queries that `score` sees."""
        return 0

    @property
    def sinks(self) -> int:
        """How many of each row's first real tokens always stay."""
        return 0

    def observe(self, view: View) -> View:
        """Take in the new tokens before they are scored. Return `view` with another `state` or `row_state`."""
        return view

    def head_counts(self, view: View, scores: Tensor) -> Tensor:
        """How many tokens each head keeps, as integers `[batch or 1, heads or 1, 1]`. For a table or a threshold."""
        return view.count

    def rewrite(self, view: View, stays: Tensor) -> View:
        """Change the tokens that stay, a boolean `[batch, heads, tokens]`, before the others go.

        Return `view` with other `keys`, `values` or state.
        """
        return view


class Selection(Policy, ABC):
    """Keeps every token, but lets a decode step read only `budget`: the first, the latest and the best blocks."""

    budget: int

    @property
    def block_tokens(self) -> int:
        """Tokens in a block. By default 16, or fewer under a small budget."""
        return max(min(self.budget // 4, 16), 1)

    @abstractmethod
    def summarize(self, keys: Tensor) -> dict[str, Tensor]:
        """Sum up `[batch, heads, blocks, block_tokens, dim]`. Every tensor returned keeps the first three axes."""

    @abstractmethod
    def rank(self, query: Tensor, summaries: Mapping[str, Tensor]) -> Tensor:
        """`[batch, heads, blocks]` for some of the blocks; higher ones are read first.

        `query` is `[batch, heads, query heads that share one, dim]`.
        """


@dataclass(frozen=True)
class Window(Policy):
    """Attends to each row's `sinks` first real tokens and the latest `size`, counting the current one.

    Without a size it keeps every token. Return one from `for_layer`.
    """

    size: int | None = None
    sinks: int = 0
    reposition: bool = False
    """Whether the sinks' keys are rotated to the positions directly before the window."""

    @property
    def held(self) -> int | None:
        """The most tokens held between two updates."""
        return None if self.size is None else self.size - 1 + self.sinks

    def start(self, seen: Any) -> Any:
        """The position of the first held column after `seen` tokens. Takes an int, or a tensor in a compiled graph."""
        if (held := self.held) is None:
            return seen * 0
        return (seen - held) * (seen > held)


class Placement(Policy, ABC):
    """Says where stored tokens live. The host copies them to the layer's device if that is elsewhere."""

    @property
    def on_disk(self) -> bool:
        """Whether the bytes count as disk rather than memory."""
        return False

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Make an uninitialized contiguous tensor for a layer that computes on `device`."""


class PartPolicy(Policy, ABC):
    """Brings a whole part of its own, instead of making choices for the host's storage engine."""

    part: ClassVar[PartName] = "kv"
    compileable: ClassVar[bool] = False
    """Whether the part's shapes and addresses stay fixed, for `torch.compile`."""

    @abstractmethod
    def build(self, layer: Layer) -> Part:
        """Make an empty `KVPart`, `IndexPart` or `StatePart`, according to `part`."""

    def with_codec(self, codec: Codec) -> "PartPolicy":
        """This policy for a key/value part that stores and attends by `codec`. Overriding it lets `+` add one."""
        return self

    def keeps(self, layer: Layer) -> Window:
        """Which tokens a key/value part returns. By default, all."""
        return Window()

    def nbytes(self, layer: Layer, tokens: int) -> int | None:
        """Bytes that one row takes after `tokens`, for `plan`. None if unknown."""
        return None
