"""The classes that a policy derives from, and the objects that the host (kvplugins itself) hands to it.

Each class answers one question about a layer's keys and values, and the host does the rest:

    Codec                      how are old tokens encoded?
    Score, Retention, Window   which tokens stay?
    Selection                  which tokens does a decode step read?
    Placement                  where do the bytes live?
    PartPolicy                 all of these at once, with storage of its own (see `_parts.py`)

A row is one sequence of the batch, and its real tokens are those that are not padding. A column is a place on the
token axis that attention sees. docs/concepts.md has the other words, and docs/contract.md has the rules.
"""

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
    """Base of all policies. Options are the fields of a frozen dataclass; check them in `__post_init__`.

    One instance serves many layers and caches, so it holds no state. Here and in the subclasses, a class attribute or
    a field may take the place of a property, as in `tolerance = 0.02`.
    """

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
    """The `dim` of the tokens before they were encoded."""
    dtype: torch.dtype
    scattered: bool = False
    """Whether a score chooses the layer's tokens, so that a block's may come from anywhere, and differ by head."""
    positions: Tensor | None = field(default=None, compare=False)
    """In `encode`, if the codec `needs_positions`: int64 `[batch, heads, blocks, block_tokens]`.

    Each is the position that the model gave the token, or -1 where the host has replaced padding or a first token.
    """


@dataclass(slots=True, kw_only=True)
class Stored:
    """A layer's keys or its values, as `Codec.attend` gets them: sealed blocks, then an exact tail."""

    site: Site
    blocks: Mapping[str, Tensor]
    """What `encode` returned, joined along the block axis. Empty if nothing is sealed."""
    tail: Tensor
    """`[batch, heads, tokens, dim]`."""
    first: Tensor | None = None
    """`[batch, heads, first tokens, dim]`: each row's first real tokens, exact. See `Attention.first_columns`."""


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
    """int64 `[stored rows, heads]`, if heads keep different numbers of tokens. They then lie end to end in one head.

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
    """Under `static` on an accelerator: int64 `[2]`, the numbers of blocks and of tail tokens that are in use.

    The mask hides all later ones, so this only lets a kernel stop early. It is on the device: reading it from Python
    would make the CPU wait.
    """


class Codec(Policy, ABC):
    """Says how old tokens are stored. Once a whole block is older than `residual`, the host seals it by `encode`."""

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
        """The optional fields that `attend` can read: any of "segments", "starts", "softcap" and "sink_logits".

        It is never given the others. A subclass that overrides `attend` must override this too, or it understands none.
        """
        return ()


class Retention(Policy, ABC):
    """Keeps the `budget` best tokens of each head. Subclasses give `budget` as a field or an attribute.

    The host scores at every update that exceeds the budget, which is slow. Prefer `Score` for a new rule.
    """

    budget: int

    @abstractmethod
    def score(self, view: View) -> Tensor:
        """`[batch, heads or 1, tokens]`. Higher scores stay; among equals, the later token."""


@dataclass(frozen=True, kw_only=True)
class Score(Retention):
    """A retention rule that only scores. The host decides when, and how many tokens stay in each layer and head.

    Each time, it calls `observe`. If tokens have to go, `score`, `head_counts` and `rewrite` follow, in that order.
    """

    keep: float | None = None
    """The share of the prompt that stays. It is scored once, at its end."""
    budget: int | None = None  # type: ignore[assignment]
    """In place of `keep`: how many tokens a head holds throughout."""
    every: int | None = None
    """Under a budget, the tokens between two scorings."""
    per_layer: Literal["uniform", "pyramid", "adaptive"] = "uniform"
    """How the layers share the tokens that stay: evenly, fewer in each deeper layer, or by their scores."""
    per_head: Literal["uniform", "adaptive"] = "uniform"
    """How the heads of a layer share them: evenly, or by their scores."""

    needs: ClassVar[Collection[str]] = ()
    """What the `View` must have beside the tokens: any of "queries", "summed_attention" and "rotation"."""
    examples: ClassVar[Sequence[Mapping[str, Any]]] = (
        {"keep": 0.5},
        {"budget": 12, "per_layer": "adaptive", "per_head": "adaptive"},
    )

    @property
    def window(self) -> int:
        """How many of the latest tokens always stay. `score` sees their queries."""
        return 0

    @property
    def sinks(self) -> int:
        """How many of each row's first real tokens always stay."""
        return 0

    def observe(self, view: View) -> View:
        """Take in the new tokens before they are scored. Return `view` with another `state` or `row_state`."""
        return view

    def head_counts(self, view: View, scores: Tensor) -> Tensor:
        """How many tokens each head keeps, as integers `[batch or 1, heads or 1, 1]`.

        Override it to take the counts from a table of your own, or from a threshold on `scores`.
        """
        return view.count

    def rewrite(self, view: View, stays: Tensor) -> View:
        """Change the tokens that stay before the others go, for example to merge those into them.

        `stays` is a boolean `[batch, heads, tokens]`. Return `view` with other `keys`, `values` or state.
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
        """Summarize `[batch, heads, blocks, block_tokens, dim]`. Every tensor returned keeps the first three axes."""

    @abstractmethod
    def rank(self, query: Tensor, summaries: Mapping[str, Tensor]) -> Tensor:
        """Rank the blocks of these summaries, which may be any run of them: `[batch, heads, blocks]`. Higher is better.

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
        if self.size is None:
            return None
        return self.size - 1 + self.sinks

    def start(self, seen: Any) -> Any:
        """The position of the first held column after `seen` tokens. Takes an int, or a tensor in a compiled graph."""
        # A graph cannot branch on a tensor, so 0 and max(seen - held, 0) are written as products.
        held = self.held
        if held is None:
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
    """Which of a layer's parts it brings."""
    compileable: ClassVar[bool] = False
    """Whether the part's shapes and addresses stay fixed, for `torch.compile`."""

    @abstractmethod
    def build(self, layer: Layer) -> Part:
        """Make an empty `KVPart`, `IndexPart` or `StatePart`, according to `part`."""

    def with_codec(self, codec: Codec) -> "PartPolicy":
        """Return a copy of this policy whose part uses `codec`. A spec can add a codec only if this is overridden."""
        return self

    def keeps(self, layer: Layer) -> Window:
        """Which tokens a key/value part returns. By default, all."""
        return Window()

    def nbytes(self, layer: Layer, tokens: int) -> int | None:
        """Bytes that one row takes after `tokens`, for `plan`. None if unknown."""
        return None
