"""Judges what each layer answered to one update. The layer's policies and the driver's modes decide by which rules."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _verdicts as verdicts
from ._coverage import Coverage
from ._eviction import ScoredLayer
from ._fused import check_attention
from ._model import Answer
from ._oracle import Format, Oracle, Rows, extended, mask_of
from ._reposition import repositions, with_sinks_as_they_came
from ._selection import check_reads
from ._verdicts import ReturnedHead, expect, expect_close


@dataclass(kw_only=True)
class Update:
    """The cache has been fed the `new` tokens. The oracle does not have them yet."""

    cache: Any
    oracle: Oracle
    new: Rows
    form: Format
    modes: set[str]
    scored: dict[int, ScoredLayer]
    """What follows each layer that has a score, by its index."""
    sealed: dict[object, Tensor]
    """In the mode "watch": what each token that is no longer exact came back as the first time."""
    coverage: Coverage

    def check(self, index: int, layer: Any, answer: Answer, held_before: list[Tensor] | None) -> None:
        """`layer` is the layer's plan. `held_before` is what its `read` gave before the update, in the mode "read"."""
        oracle, new = self.oracle, self.new
        form = self.form.of_layer(layer)
        verdicts.check_others(layer, answer, oracle.rows, new)
        if answer.kv is None:
            return
        scored = self.scored.get(index)
        if "attend" in self.modes and scored is None:  # first, while nothing has made the layer decode its tokens
            self._check_fused(layer, answer, real_columns=None)
        self._check_inputs(answer, form)
        if "grad" in self.modes:
            _check_gradients(answer)
        if repositions(layer):
            answer = with_sinks_as_they_came(layer, answer, oracle.rows, form)

        if scored is None:
            heads = verdicts.check_kv(layer, answer, oracle, new, form, is_fixed=self.cache.is_compileable)
        else:
            heads = scored.check_update(answer, oracle, new, form)
            if "attend" in self.modes:
                self._check_fused(layer, answer, scored.real_columns(extended(oracle.rows, new)))

        if layer.selection and answer.output is not None:
            part = self.cache.layers[index].parts["kv"]
            self.coverage.choices += check_reads(layer, part, answer, oracle.rows, new, form)
        if held_before is not None:
            verdicts.check_read(held_before, answer, oracle.length)
        if "watch" in self.modes:
            for head in heads:
                self._check_sealed_tokens(layer, head)

    def _check_inputs(self, answer: Answer, form: Format) -> None:
        """The keys and values that the layer was given are unchanged."""
        keys, values = zip(*(form.contents(row) for row in self.new))
        for given, rows in zip(answer.inputs, (keys, values)):
            expect_close("the inputs after the update", torch.stack(rows), given)

    def _check_fused(self, layer: Any, answer: Answer, real_columns: Tensor | None) -> None:
        assert answer.kv is not None
        keys, _ = answer.kv
        if type(keys) is torch.Tensor:  # only the host's handles lead to a codec's `attend`
            return
        mask = mask_of(self.oracle.rows, self.new)
        loudest = max([1.0, *(token.gain for token in self.oracle.rows[0] if token.real)])
        answered = check_attention(layer, answer, mask, real_columns, self.form.of_layer(layer), loudest)
        if answered:
            self.coverage.asked_codecs.add(type(layer.codec))
        if any(answered):
            self.coverage.fused_codecs.add(type(layer.codec))

    def _check_sealed_tokens(self, layer: Any, returned: ReturnedHead) -> None:
        """A token that has lost something comes back the same each time."""
        for column in returned.is_lossy.nonzero().flatten().tolist():
            token, contents = returned.tokens[column], returned.contents[column]
            first = self.sealed.setdefault((layer.layer.index, returned.row, returned.head, token), contents)
            expect(first.equal(contents), f"the sealed token {token}", "no change", "new contents")


def _check_gradients(answer: Answer) -> None:
    assert answer.kv is not None
    for given, returned in zip(answer.inputs, answer.kv):
        expect(returned.requires_grad, "gradients", "a path from the result to the new tokens", "none")
        (gradient,) = torch.autograd.grad(returned, given, torch.ones_like(returned), retain_graph=True)
        expect_close("the gradient of the new tokens", torch.ones_like(given), gradient)
