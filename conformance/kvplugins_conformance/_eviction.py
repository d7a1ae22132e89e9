"""Follows the layers of a cache that have a `Score`, and holds each against its rows alone.

A *place* counts along the padded sequence, and a *position* along the real tokens of one row. A head that holds fewer
tokens than another has *filler* in its other columns.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _choices as choices
from ._alone import Row, Scoring
from ._attention import check_output
from ._counts import Schedule, interval, layer_count, observes, overrides
from ._model import Answer
from ._oracle import Format, Oracle, Rows, Token, extended, padding_of, real_tokens
from ._subject import sealing
from ._verdicts import ReturnedHead, check_shapes, check_tokens, expect, expect_equal, fail, failing_at, rounding


class ScoredLayer:
    """What a layer should hold. Where several choices are right, it goes on with the host's."""

    def __init__(self, plan: Any, device: torch.device) -> None:
        self.plan = plan
        self._score = plan.retention
        self._device = device
        self._clear()

    def _clear(self) -> None:
        self.rows: list[Row] = []
        self._schedule = Schedule(interval(self._score))
        self._settled = 0
        """No crop can go below this length."""
        self._places = torch.empty(0, 0, 0, dtype=torch.long)
        """`[batch, heads, columns]`: where in the padded sequence each stored column is from, or -1."""
        self._sealed_blocks = 0

    def fork(self) -> "ScoredLayer":
        fork = copy.copy(self)
        fork.rows = [copy.copy(row) for row in self.rows]
        fork._schedule = copy.copy(self._schedule)
        return fork

    def select(self, rows: Sequence[int]) -> None:
        if self.rows:
            self.rows = [copy.copy(self.rows[row]) for row in rows]
            self._places = self._places[list(rows)]

    def crop(self, oracle: Oracle) -> None:
        """Follow a crop that `oracle` has made."""
        if not oracle.length:
            self._clear()
            return
        expect(oracle.length >= self._settled, f"a crop past the scoring at {self._settled}", "a refusal", "none")
        self.rows = [row.cropped(len(real_tokens(tokens))) for row, tokens in zip(self.rows, oracle.rows)]
        self._schedule.crop_to(oracle.length)

    def check_update(self, answer: Answer, oracle: Oracle, new: Rows, form: Format) -> list[ReturnedHead]:
        """The layer must return the held tokens and the new ones, and attend to just those.

        The result has the heads of those rows that a codec has changed.
        """
        check_shapes(answer, len(new), form)
        end = oracle.length + len(new[0])
        new_places = torch.arange(oracle.length, end).expand(len(new), form.heads, -1)
        self._places = torch.cat([self._places, new_places], 2) if oracle.length else new_places
        added = [Row.of(*form.contents(real), form.queries(real)) for real in map(real_tokens, new)]
        self.rows = [row.extended(more) for row, more in zip(self.rows, added)] if self.rows else added
        self._schedule.grow_to(end)
        columns = self._places.shape[2]
        expect_equal("the mask sizes", (columns, end - columns), answer.span)

        tokens = extended(oracle.rows, new)
        is_real = self.real_columns(tokens)
        keys, values = answer.plain()
        found = torch.cat([keys.float(), values.float()], 3)
        heads = []
        for index, row in enumerate(self.rows):
            returned = found[index][is_real[index]]
            if not returned.equal(row.truth[row.held]):
                heads += self._check_inexact(index, returned, tokens[index], oracle, form)
            # The score sees the tokens as the layer gives them.
            stored = row.truth.masked_scatter(row.held.unsqueeze(2), returned)
            row.keys = stored[..., : form.key_dim].to(keys.dtype)
            row.values = stored[..., form.key_dim :].to(values.dtype)
        if answer.output is not None:
            is_earlier = self._places.unsqueeze(2) <= new_places.unsqueeze(3)
            check_output(answer, is_earlier & is_real.unsqueeze(2), new)
        return heads

    def _check_inexact(
        self, index: int, returned: Tensor, tokens: list[Token], oracle: Oracle, form: Format
    ) -> list[ReturnedHead]:
        """`returned` has the held tokens of one row, head after head."""
        row = self.rows[index]
        real = real_tokens(tokens)
        rewrites = overrides(self._score, "rewrite")
        heads = []
        for head, found in enumerate(returned.split(row.held.sum(1).tolist())):
            truth = row.truth[head, row.held[head]]
            held = [real[position] for position in row.held[head].nonzero().flatten().tolist()]
            place = f"row {index}, head {head}"
            if rewrites:  # a token that differs only by rounding counts as exact
                is_same = (found - truth).abs().amax(1) <= rounding(form) * truth.abs().amax(1).clamp_min(1e-3)
                truth = found.where(is_same.unsqueeze(1), truth)
                place += ", against what rewrite makes of this row alone"
            with failing_at(place):
                is_lossy = check_tokens(self.plan, found, truth, held, oracle.rows[index], oracle, form)
            if not rewrites:
                heads.append(ReturnedHead(index, head, held, found, is_lossy))
        return heads

    def settle(self, part: Any, oracle: Oracle, form: Format, may_score: bool) -> dict[int, choices.Choice]:
        """Score the rows if that is due, and compare what they hold with the part. Return the choices made, by row."""
        if not oracle.length:
            return {}
        scorings = {}
        if may_score and self._schedule.is_due(oracle.length):
            scorings = self._scorings(oracle)
        codec = sealing(self.plan)
        block_tokens = codec.block_tokens if codec else 1
        sealed_before = self._positions(oracle.rows)[..., : self._sealed_blocks * block_tokens]
        self._read(part, oracle.length)

        made = {}
        for index, (row, positions) in enumerate(zip(self.rows, self._positions(oracle.rows))):
            with failing_at(f"row {index}"):
                held = _as_booleans(positions, len(row))
                scoring = scorings.get(index)
                if scoring:
                    scoring.observe()
                if scoring and (offer := scoring.offer()):
                    stays = (held & row.held)[:, : offer.scores.shape[1]]
                    blocks = sealed_before[index].unflatten(1, (-1, block_tokens))
                    made[index] = choices.Choice(self._score, offer, stays, blocks, rounding(form))
                    choices.check_layer(made[index])
                    scoring.keep(stays)
                    if not held.all():
                        self._settled = oracle.length
                if not held.equal(row.held):
                    fail("the positions held, with no eviction due", _listed(row.held), _listed(held))
        return made

    def _scorings(self, oracle: Oracle) -> dict[int, Scoring]:
        """For each row that has real tokens. Under `keep`, drafts that followed the prompt take no part."""
        schedule, layer, peers = self._schedule, self.plan.layer, self.plan.peers
        end = oracle.length if schedule.every else schedule.prompt
        schedule.scored = oracle.length
        if observes(self._score) or not schedule.every:
            self._settled = end
        scorings = {}
        for index, row in enumerate(self.rows):
            tokens = end - padding_of(oracle.rows[index])
            if tokens > 0:
                count = layer_count(self._score, peers.index(layer.index), len(peers), tokens)
                scorings[index] = Scoring(self.plan, row, tokens, count, end - schedule.prompt, self._device)
        return scorings

    def _read(self, part: Any, length: int) -> None:
        """Note which tokens the host's part holds now."""
        state = part.state()
        self._sealed_blocks = int(state["blocks"])
        if "positions" in state:
            self._places = state["positions"].cpu().long()
        else:
            self._places = torch.arange(length).expand(*self._places.shape[:2], -1)

    def real_columns(self, rows: Rows) -> Tensor:
        """Boolean `[batch, heads, columns]`: False for padding and filler."""
        return self._positions(rows) >= 0

    def _positions(self, rows: Rows) -> Tensor:
        """`[batch, heads, columns]`: the position of each stored column. Negative for padding and filler."""
        return self._places - torch.tensor([padding_of(row) for row in rows]).view(-1, 1, 1)

    def needed_bytes(self) -> int:
        """What the held tokens and their state take in float32, if each row held as many as the fullest."""
        tokens = max(int(row.held.sum()) for row in self.rows)
        widest = max(int(row.held.sum(1).max()) for row in self.rows)
        needs = []
        for row in self.rows:
            keys_and_values = tokens * row.truth.shape[2]
            queries = row.queries[:, -(self._score.window + self._schedule.every + 1) :].numel()
            state_per_token = 2 + sum(x[0, 0].numel() for x in row.state.values())  # 2 for the host's own notes
            state = len(row.held) * widest * state_per_token
            row_state = sum(x.numel() for x in row.row_state.values())
            needs.append(torch.float32.itemsize * (keys_and_values + queries + state + row_state))
        return max(needs) * len(needs)


def _as_booleans(positions: Tensor, length: int) -> Tensor:
    """`[heads, length]`, from the positions of one row's columns."""
    held = torch.zeros(len(positions), length, dtype=torch.bool)
    for head, own in enumerate(positions):
        own = own[own >= 0]
        if (own.diff() <= 0).any() or (own >= length).any():
            fail("the positions held", "distinct ones in their order", own.tolist())
        held[head, own] = True
    return held


def _listed(held: Tensor) -> list[list[int]]:
    return [own.nonzero().flatten().tolist() for own in held]


def settle(layers: dict[int, ScoredLayer], cache: Any, oracle: Oracle, form: Format, may_score: bool) -> int:
    """Settle each layer, and check what those with an adaptive budget share. Return how many choices they made."""
    shared: dict[tuple[tuple[int, ...], int], list[choices.Choice]] = defaultdict(list)
    total = 0
    for index, layer in layers.items():
        with failing_at(f"layer {index} ({layer.plan.policy}), after {oracle.length} tokens"), torch.no_grad():
            made = layer.settle(cache.layers[index].parts["kv"], oracle, form.of_layer(layer.plan), may_score)
        total += len(made)
        if layer.plan.retention.per_layer == "adaptive":
            for row, choice in made.items():
                shared[layer.plan.peers, row].append(choice)
    for (peers, row), of_row in shared.items():
        if len(of_row) == len(peers):
            with failing_at(f"after {oracle.length} tokens: row {row}"):
                choices.check_shares(of_row)
    return total
