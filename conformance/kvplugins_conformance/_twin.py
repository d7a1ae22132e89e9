"""A second cache, whose input differs only in what must not matter. It has to give the same answers as the first."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._model import Answer
from ._oracle import Rows, Token, mask_of, real_tokens
from ._verdicts import expect, expect_close

_IN_WORDS = {"same": "in a new cache", "rows": "beside other rows", "padding": "with other padding", "alone": "alone"}


@dataclass
class Twin:
    cache: Any
    difference: str
    """One of:

    same      none
    rows      all rows but the first get other tokens
    padding   the padding has other contents
    alone     it gets only the last row, without its padding
    """

    def inputs(self, earlier: Rows, new: Rows) -> tuple[Rows, Rows]:
        """The earlier and the new tokens for this cache, given those of the first."""
        if self.difference == "alone":
            return [real_tokens(earlier[-1])], [real_tokens(new[-1])]
        return earlier, [[self._changed(token, index) for token in row] for index, row in enumerate(new)]

    def _changed(self, token: Token, row: int) -> Token:
        is_other_row = self.difference == "rows" and row > 0
        is_other_padding = self.difference == "padding" and not token.real
        if is_other_row or is_other_padding:
            return token.other(louder=50)
        return token

    @property
    def _equal_rows(self) -> slice:
        """Those that have the same real tokens in both caches."""
        return slice(1) if self.difference == "rows" else slice(None)

    @property
    def _comparison(self) -> str:
        return f"against the same tokens {_IN_WORDS[self.difference]}"

    def check_attention(self, first: Answer, twin: Answer, new: Rows) -> None:
        """Compare what one layer's attention gave in both caches."""
        assert first.output is not None and twin.output is not None
        if self.difference == "alone":
            real = real_tokens(new[-1])
            self._check_outputs(first.output[-1:, :, -len(real) :], twin.output, [real])
        else:
            rows = self._equal_rows
            self._check_outputs(first.output[rows], twin.output[rows], new[rows])

    def _check_outputs(self, first: Tensor, twin: Tensor, new: Rows) -> None:
        """Not bit for bit, since other shapes may round otherwise."""
        is_real = torch.tensor([[token.real for token in row] for row in new])
        first, twin = _real_columns(first, is_real), _real_columns(twin, is_real)
        if not len(first):
            return
        difference = float((first - twin).abs().max())
        limit = 1e-3 * float(twin.abs().max())
        what = f"attention, {self._comparison}"
        expect(difference <= limit, what, f"a difference of at most {limit:.2g}", f"{difference:.3g}")

    def check_parts(self, first: Answer, twin: Answer, earlier: Rows, new: Rows) -> None:
        """Compare what one layer's parts returned in both caches."""
        keys_and_values = zip(("keys", "values"), first.kv or (), twin.kv or ())
        if self.difference == "alone":
            for role, padded, alone in keys_and_values:
                last_row = padded[-1:, :, -alone.shape[2] :]
                expect_close(f"the {role} of a padded row, against that row alone", alone, last_row)
            return
        rows = self._equal_rows
        _, first_position = first.span
        is_real = mask_of(earlier, new)[rows, first_position:]
        for role, found, expected in keys_and_values:
            found, expected = _real_columns(found[rows], is_real), _real_columns(expected[rows], is_real)
            expect_close(f"the {role}, {self._comparison}", expected, found)
        for name, found in first.others.items():
            expect_close(f"the {name}, {self._comparison}", twin.others[name][rows], found[rows])


def _real_columns(x: Tensor, is_real: Tensor) -> Tensor:
    """From `[rows, heads, columns, dim]` to `[real tokens, heads, dim]`. A fixed-shape cache has spare columns too."""
    return x[:, :, : is_real.shape[1]].detach().cpu().transpose(1, 2)[is_real]
