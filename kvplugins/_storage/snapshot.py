"""What a layer holds at one moment, still encoded: attention reads this.

It refers to pieces, which never change, so the layer can seal and evict before attention has run.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._policy import Codec
from . import coding
from .chosen import Chosen
from .encoder import Sites
from .entries import KEYS, TOKENS_OF, VALUES, Entries, Role, of_role, with_rows
from .first import FirstTokens, overlaid
from .padding import Padding
from .piece import Piece


@dataclass(slots=True)
class Snapshot:
    """Its `length` columns are the tokens of the `sealed` pieces, less the `skip` first, then the `exact` ones."""

    codec: Codec | None
    sites: Sites
    sealed: list[Piece]
    exact: list[Piece]
    """Never empty, though its one piece may be."""
    skip: int
    length: int
    seen: int
    """The position that follows the last column."""
    first: FirstTokens | None
    first_columns: Tensor | None
    """The column that each first token replaces, if it is in range."""
    has_sinks: bool
    """Whether first tokens stand in the columns of later ones that a window has passed."""
    chosen: Chosen | None
    """Under a score or a selection, the position of each column."""
    has_holes: bool
    """Whether any of those may be -1, for a column that no query may see. All padding is -1 then too."""
    padding: Padding
    _decoded: dict[Role, Tensor] = field(default_factory=dict, init=False)

    @property
    def is_whole(self) -> bool:
        """Whether each token of the sequence is here, in the column of its position."""
        return self.length == self.seen and not self.has_holes

    @property
    def first_tokens(self) -> Entries | None:
        """Those that go in `first_columns`."""
        if self.first_columns is None or self.first is None:
            return None
        return self.first.tokens

    def decoded(self, role: Role) -> Tensor:
        """One plain `[batch, heads, length, dim]`. It is a view of the storage if that is one exact piece."""
        if role not in self._decoded:
            self._decoded[role] = self._decode(role)
        return self._decoded[role]

    def tokens(self) -> Entries:
        return {KEYS: self.decoded("keys"), VALUES: self.decoded("values")}

    def positions(self) -> Tensor | None:
        """int64 `[batch or 1, heads or 1, length]`: the position of each column. None if they are the latest ones."""
        if self.chosen:
            return self.chosen.positions().long()
        if self.first is None or self.first_columns is None or not self.has_sinks:
            return None
        first = self.first.positions
        latest = torch.arange(self.seen - self.length, self.seen, device=first.device).expand(len(first), 1, -1)
        return overlaid([latest], first, self.first_columns)

    @property
    def has_columns_to_hide(self) -> bool:
        """Whether the model's mask may show what holds no token: a hole, or padding in a block that a score kept."""
        if self.has_holes:
            return True
        if self.chosen is None or self.padding.real is None:
            return False
        return self.length < self.seen and coding.sealing(self.codec) is not None

    def _decode(self, role: Role) -> Tensor:
        name = TOKENS_OF[role]
        runs = []
        for piece in self.sealed:
            assert self.codec is not None
            blocks = of_role(role, piece.fetched(role).stored)
            tokens = coding.decode(self.codec, blocks, getattr(self.sites, role), self.sites.heads)
            runs.append(with_rows(tokens, piece.rows))
        if self.skip:
            runs[0] = runs[0][:, :, self.skip :]
        for piece in self.exact:
            runs.append(with_rows(piece.fetched(role).stored[name], piece.rows))
        if first := self.first_tokens:
            assert self.first_columns is not None
            return overlaid(runs, first[name], self.first_columns)
        return runs[0] if len(runs) == 1 else torch.cat(runs, 2)
