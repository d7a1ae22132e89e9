"""Runs a program of operations on a cache and on the oracle, and compares them after each."""

import copy
import io
import pickle
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

import kvplugins

from . import _eviction as eviction
from . import _verdicts as verdicts
from ._attention import check_twins
from ._fused import check_attention
from ._model import Answer, feed
from ._oracle import CONV_WIDTH, FEATURES, Format, Oracle, Token, mask_of, real_tokens
from ._real import RealSubject
from ._reposition import repositions, with_sinks_as_they_came
from ._selection import check_reads
from ._storages import reachable_bytes
from ._subject import WIDTH, Failure, Subject, bound, explain, max_length, score_of, sealing
from ._verdicts import expect, expect_close, expect_equal

Program = Sequence[tuple[Any, ...]]
_TWINS = {"same": "in a new cache", "rows": "beside other rows", "padding": "with other padding", "alone": "alone"}


class Driver:
    """Each public method is an operation: `("crop", 2)` in a program calls `crop(2)`."""

    def __init__(self, subject: Subject, kind: str) -> None:
        self._subject, self._kind = subject, kind
        self._layers = list(subject.layers(kind))
        self._oracle, self._format = Oracle([[]]), self._possible(Format())
        self._cache = self._new_cache()
        self._modes: set[str] = set()
        self._twin: tuple[str, Any] | None = None
        self._sealed: dict[object, torch.Tensor] = {}
        self._checkpoint: tuple[Oracle, Any, dict[int, eviction.ScoredLayer]] | None = None
        self._scored = self._new_scored_layers()
        self._bystander: Any = None
        self.asked_codecs: set[type] = set()
        self.fused_codecs: set[type] = set()
        """The classes of the codecs that were asked to attend, and of those that did."""
        self.longest = 0
        """The most tokens that a row has had."""
        self.choices = 0
        """How often a score or a selection had to choose among the tokens of a row."""

    def _new_scored_layers(self) -> dict[int, eviction.ScoredLayer]:
        plans = enumerate(self._layers)
        return {index: eviction.ScoredLayer(plan, self._subject.device) for index, plan in plans if score_of(plan)}

    def _settle(self, may_score: bool = False) -> None:
        """Compare what the layers under a score hold, after any scoring that is due."""
        self.choices += eviction.settle(self._scored, self._cache, self._oracle, self._format, may_score)

    def _new_cache(self) -> Any:
        width = self._format.key_dim if self._subject.is_calibrated else WIDTH
        return self._subject.cache(self._kind, width, self._format.heads)

    def _possible(self, form: Format) -> Format:
        """A calibration is made for a config, whose keys and values have one width, which is even."""
        if not self._subject.is_calibrated or self._subject.activations:
            return replace(form, by_layer=self._subject.activations)
        width = max(form.key_dim, form.value_dim)
        return replace(form, key_dim=width + width % 2, value_dim=width + width % 2)

    def _caches(self) -> list[Any]:
        return [self._cache, self._twin[1]] if self._twin else [self._cache]

    def _state(self) -> dict[str, torch.Tensor]:
        return {name: x.detach().clone() for name, x in self._cache.state().items()}

    def _expect_state(self, expected: dict[str, torch.Tensor], when: str) -> None:
        found = self._state()
        expect_equal(f"the names in the state {when}", sorted(expected), sorted(found))
        for name in expected:
            expect_close(f"{name} in the state {when}", expected[name], found[name])

    def reset(self, rows: int = 1, *form: Any) -> None:
        """Reset, and go on with so many rows, and perhaps other dtypes, widths, heads and query heads."""
        self._cache.reset()
        self._oracle = Oracle([[] for _ in range(rows)], issued=self._oracle.issued)
        earlier, self._format = self._format, self._possible(Format(*form))
        needs_new_calibration = self._subject.is_calibrated and earlier.key_dim != self._format.key_dim
        if needs_new_calibration or earlier.heads != self._format.heads:
            self._cache = self._new_cache()
            self._layers = list(self._cache.plan.layers)
        self._twin = self._checkpoint = self._bystander = None
        self._sealed.clear()
        self._scored = self._new_scored_layers()

    def pad(self, *paddings: int) -> None:
        """Start the rows with so much padding."""
        if not self._oracle.length:
            self._oracle.paddings = [paddings[row % len(paddings)] for row in range(len(self._oracle.rows))]

    def gain(self, gain: float | None) -> None:
        """Scale the coming tokens, or with None, make them constant."""
        self._oracle.gain = gain

    def mode(self, *modes: str) -> None:
        """Any of: inference, grad, attend (try fused attention), spoil (overwrite inputs), watch (sealed tokens),
        read (compare with what the part says it holds), seeded (watch torch's random state)."""
        self._modes = set(modes)

    def twin(self, difference: str) -> None:
        """Feed a new cache too, and expect the same from it.

        It gets other `rows`, other `padding`, the `same`, or the last row `alone` and without its padding.
        """
        self._twin = difference, self._new_cache()

    def bystander(self) -> None:
        """Feed a deep copy other tokens, between each update and the look at what it returned."""
        self._bystander = copy.deepcopy(self._cache) if self._oracle.length else self._new_cache()

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.update(1)

    def update(self, count: int) -> None:
        oracle = self._oracle
        new = oracle.new_tokens(count)
        if (limit := max_length(self._cache)) is not None and limit < oracle.length + count:
            self._expect_refusal("an overflow", self._feed, self._cache, oracle.rows, new)
            return
        held = [verdicts.read(layer) for layer in self._cache.layers] if "read" in self._modes else []
        with verdicts.random_state_kept() if "seeded" in self._modes else nullcontext():
            answers = self._feed(self._cache, oracle.rows, new)
        twins = self._feed_twin(new) if self._twin else []
        if self._bystander is not None:
            others = [[Token(token.number + 77, token.gain * 9, token.real) for token in row] for row in new]
            self._feed(self._bystander, oracle.rows, others)
        for index, (layer, answer) in enumerate(zip(self._layers, answers)):
            try:
                self._check(index, answer, new, held[index] if held else None)
                if twins and answer.output is not None:
                    self._check_twin_attention(answer, twins[index], new)
                if twins and index not in self._scored:  # other rows decide where a score's columns lie
                    self._check_twin(answer, twins[index], new)
            except AssertionError as error:
                raise AssertionError(f"layer {index} ({layer.policy}), after {oracle.length} tokens: {error}") from None
        if "spoil" in self._modes:
            for x in (x for answer in answers for x in answer.inputs):
                x.fill_(torch.nan)
        for row, fresh in zip(oracle.rows, new):
            row += fresh
        self.longest = max(self.longest, oracle.length)
        oracle.recorded += count * oracle.recording
        self._settle(may_score=not oracle.recording)

    def _feed(self, cache: Any, earlier: list[list[Token]], new: list[list[Token]]) -> list[Answer]:
        grad = "grad" in self._modes
        with torch.inference_mode() if "inference" in self._modes else nullcontext(), torch.set_grad_enabled(grad):
            return feed(cache, earlier, new, self._format, self._subject.device, grad)

    def _feed_twin(self, new: list[list[Token]]) -> list[Answer]:
        assert self._twin is not None
        (difference, cache), earlier = self._twin, self._oracle.rows
        if difference == "alone":
            return self._feed(cache, *([real_tokens(rows[-1])] for rows in (earlier, new)))

        def changed(token: Token, row: int) -> Token:
            differs = {"same": False, "rows": row > 0, "padding": not token.real}[difference]
            return Token(token.number + 77, token.gain * 50, token.real) if differs else token

        return self._feed(cache, earlier, [[changed(token, index) for token in row] for index, row in enumerate(new)])

    def _check(self, index: int, answer: Answer, new: list[list[Token]], read: list[torch.Tensor] | None) -> None:
        layer, oracle = self._layers[index], self._oracle
        form = self._format.of_layer(layer)
        verdicts.check_others(layer, answer, self._oracle.rows, new)
        if answer.kv is None:
            return
        if "attend" in self._modes and index not in self._scored:
            self._check_fused(layer, answer, new, None)
        for given, side in zip(answer.inputs, zip(*(form.contents(row) for row in new))):
            expect_close("the inputs after the update", torch.stack(side), given)
        for given, x in zip(answer.inputs, answer.kv) if "grad" in self._modes else ():
            expect(x.requires_grad, "gradients", "a path from the result to the new tokens", "none")
            (gradient,) = torch.autograd.grad(x, given, torch.ones_like(x), retain_graph=True)
            expect_close("the gradient of the new tokens", torch.ones_like(given), gradient)
        if repositions(layer):
            answer = with_sinks_as_they_came(layer, answer, oracle.rows, form)
        if index in self._scored:
            returned = self._scored[index].check_update(answer, oracle, new, form)
            if "attend" in self._modes:
                rows = [old + fresh for old, fresh in zip(oracle.rows, new)]
                self._check_fused(layer, answer, new, self._scored[index].real_columns(rows))
        else:
            returned = verdicts.check_kv(layer, answer, oracle, new, form, self._cache.is_compileable)
        if layer.selection and answer.output is not None:
            self.choices += check_reads(layer, self._cache.layers[index].parts["kv"], answer, oracle.rows, new, form)
        if read is not None:
            verdicts.check_read(read, answer, oracle.length)
        for row, head, tokens, lossy, found in returned if "watch" in self._modes else ():
            for column in lossy.nonzero().flatten().tolist():
                first = self._sealed.setdefault((layer.layer.index, row, head, tokens[column]), found[column])
                expect(first.equal(found[column]), f"the sealed token {tokens[column]}", "no change", "new contents")

    def _check_fused(
        self, layer: Any, answer: Answer, new: list[list[Token]], real_columns: torch.Tensor | None
    ) -> None:
        if answer.kv and type(answer.kv[0]) is not torch.Tensor:
            mask = mask_of(self._oracle.rows, new)
            loudest = max([1.0, *(token.gain for token in self._oracle.rows[0] if token.real)])
            answered = check_attention(layer, answer, mask, real_columns, self._format.of_layer(layer), loudest)
            if answered:
                self.asked_codecs.add(type(layer.codec))
            if any(answered):
                self.fused_codecs.add(type(layer.codec))

    def _check_twin_attention(self, ours: Answer, theirs: Answer, new: list[list[Token]]) -> None:
        assert self._twin is not None and ours.output is not None and theirs.output is not None
        difference = self._twin[0]
        what = f"against the same tokens {_TWINS[difference]}"
        if difference == "alone":
            real = real_tokens(new[-1])
            check_twins(what, ours.output[-1:, :, -len(real) :], theirs.output, [real])
        else:
            rows = slice(1 if difference == "rows" else None)
            check_twins(what, ours.output[rows], theirs.output[rows], new[rows])

    def _check_twin(self, ours: Answer, theirs: Answer, new: list[list[Token]]) -> None:
        assert self._twin is not None
        if (difference := self._twin[0]) == "alone":
            for role, a, b in zip(("keys", "values"), ours.kv or (), theirs.kv or ()):
                expect_close(f"the {role} of a padded row, against that row alone", b, a[-1:, :, -b.shape[2] :])
            return
        what = _TWINS[difference]
        rows = slice(1 if difference == "rows" else None)
        real = mask_of(self._oracle.rows, new)[rows, ours.span[1] :]
        for role, a, b in zip(("keys", "values"), ours.kv or (), theirs.kv or ()):
            a, b = (x[rows, :, : real.shape[1]].cpu().transpose(1, 2)[real] for x in (a, b))
            expect_close(f"the {role}, against the same tokens {what}", b, a)
        for name, found in ours.others.items():
            expect_close(f"the {name}, against the same tokens {what}", theirs.others[name][rows], found[rows])

    def _expect_refusal(self, what: str, operation: Any, *arguments: Any) -> None:
        before = self._state()
        try:
            operation(*arguments)
        except kvplugins.KVPluginsError:
            self._expect_state(before, f"after refusing {what}")
        else:
            raise AssertionError(f"{what}: expected a KVPluginsError, got none")

    def record(self) -> None:
        for cache in self._caches():
            cache.activate_past_recording(recurrent_states_to_keep=8)
        self._oracle.recording = True

    def stop(self) -> None:
        for cache in self._caches():
            cache.stop_recording()
        self._oracle.recording, self._oracle.recorded = False, 0
        self._settle(may_score=True)

    def crop(self, count: int) -> None:
        """It must work as deep as was recorded, and on layers that keep everything. Elsewhere it may be refused."""
        oracle = self._oracle
        if not self._cache.can_crop(count):
            keeps_all = all(layer.layer.parts == ("kv",) and bound(layer) is None for layer in self._layers)
            keeps_all &= not self._scored
            expect(
                count > (oracle.length if keeps_all else oracle.recorded), f"a crop of {count}", "success", "a refusal"
            )
            self._expect_refusal(f"a crop of {count}", self._cache.crop, -count)
            return
        expect(count <= oracle.length, f"a crop of {count} from {oracle.length} tokens", "a refusal", "none")
        for cache in self._caches():
            cache.crop(-count)
        oracle.rows, oracle.recorded = [row[: len(row) - count] for row in oracle.rows], 0
        if count:
            oracle.crops, oracle.cropped_to = oracle.crops + 1, oracle.length
            self._sealed.clear()
        if self._checkpoint and self._checkpoint[0].length > oracle.length:
            self._checkpoint = None
        for layer in self._scored.values():
            layer.crop(oracle)
        self._settle(may_score=True)

    def select(self, *rows: int) -> None:
        oracle = self._oracle
        rows = tuple(row % len(oracle.rows) for row in rows)
        self._cache.reorder_cache(torch.tensor(rows, device=self._subject.device))
        oracle.rows = [list(oracle.rows[row]) for row in rows]
        oracle.paddings = [oracle.paddings[row] for row in rows] if oracle.paddings else []
        self._twin = self._checkpoint = None
        for layer in self._scored.values():
            layer.select(rows)
        self._settle()

    def copy(self) -> None:
        """Go on with a deep copy, after doing other things to the original."""
        before, original = self._state(), self._cache
        self._cache = copy.deepcopy(original)
        self._disturb(original)
        self._expect_state(before, "of a copy, after the original changed")

    def pickle(self) -> None:
        """Go on with a cache that went through pickle."""
        before = self._state()
        if all(map(_can_pickle, {x.dtype for x in before.values()})):
            self._cache = pickle.loads(pickle.dumps(self._cache))
        else:  # torch.save pickles too, but writes the tensors' memory by itself
            torch.save(self._cache, file := io.BytesIO())
            self._cache = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        self._expect_state(before, "after pickling")

    def reload(self) -> None:
        """Go on with a new cache that was given the state, after doing other things to the original."""
        self.stop()
        before, original = self._state(), self._cache
        for name, x in before.items():
            expect(not x.ndim or len(x) == len(self._oracle.rows), f"the first axis of {name}", "the rows", x.shape)
        self._cache = self._new_cache()
        self._cache.load_state(original.state())
        self._disturb(original)
        self._expect_state(before, "after a round trip")

    def _disturb(self, cache: Any) -> None:
        cache.reorder_cache(torch.arange(len(self._oracle.rows)).flip(0))
        for x in cache.state().values():
            if x.ndim and x.is_floating_point() and not x.is_inference():
                x.detach().fill_(torch.nan)
        cache.reset()

    def checkpoint(self) -> None:
        self.stop()
        self._checkpoint = copy.deepcopy(self._oracle), self._cache.checkpoint(), _forks(self._scored)

    def rewind(self) -> None:
        if self._checkpoint:
            self.stop()
            (oracle, tensors, scored), latest = self._checkpoint, self._oracle
            self._cache.rewind(oracle.length, tensors)
            self._oracle, self._twin = copy.deepcopy(oracle), None
            self._oracle.issued, self._oracle.crops = latest.issued, latest.crops + 1
            self._oracle.cropped_to = oracle.length
            self._scored = _forks(scored)
            self._settle()

    def fresh(self) -> None:
        """Expect the state of a new cache."""
        self._expect_state(self._new_cache().state(), "after a reset")

    def nbytes(self) -> None:
        for index, layer in enumerate(self._cache.layers):
            for name, part in layer.parts.items():
                alive, claimed = reachable_bytes(part), part.nbytes + part.disk_nbytes
                expect(
                    abs(alive - claimed) <= 64 + alive // 100, f"nbytes of layer {index}'s {name} part", alive, claimed
                )

    def _token_bytes(self) -> int:
        return len(self._oracle.rows) * self._format.heads * (self._format.key_dim + self._format.value_dim + 1) * 4

    def _spare_bytes(self, plan: Any) -> int:
        """What a layer may allocate beyond its tokens."""
        codec = sealing(plan)
        return (40 + (2 * (codec.block_tokens + codec.exact_first) if codec else 0)) * self._token_bytes()

    def bounded(self) -> None:
        """Expect room for no more than twice what each part holds, and a little. A score gets only a quarter more."""
        rows = len(self._oracle.rows)
        for index, (layer, plan) in enumerate(zip(self._cache.layers, self._layers)):
            limits = {"state": 4 * rows * FEATURES * (CONV_WIDTH + 1) * 4}
            spare = self._spare_bytes(plan)
            if index in self._scored:
                limits["kv"] = self._scored[index].needed_bytes() * 5 // 4 + spare
            elif (tokens := bound(plan)) is not None:
                limits["kv"] = 2 * tokens * self._token_bytes() + spare
            for name in limits.keys() & layer.parts.keys():
                alive = reachable_bytes(layer.parts[name])
                expect(
                    alive <= limits[name], f"the bytes of layer {index}'s {name} part", f"at most {limits[name]}", alive
                )

    def steady(self, count: int) -> None:
        """Feed so many tokens four times, and expect the last three to take no more room."""
        sizes = []
        for _ in range(4):
            self.update(count)
            sizes.append(sum(reachable_bytes(self._cache.layers[index].parts["kv"]) for index in self._scored))
        limit = sizes[0] * 3 // 2 + sum(self._spare_bytes(layer.plan) for layer in self._scored.values())
        expect(sizes[-1] <= limit, f"the bytes under a budget, {3 * count} tokens later", f"at most {limit}", sizes[-1])

    def _check_lengths(self) -> None:
        for index, layer in enumerate(self._cache.layers):
            for name, part in () if layer.plan.layer.cross_attention else layer.parts.items():
                expect_equal(f"the tokens seen by layer {index}'s {name} part", self._oracle.length, part.seen)


def _can_pickle(dtype: torch.dtype) -> bool:
    """torch's own tensors of some dtypes, such as float8, do not come back from plain pickle."""
    try:
        pickle.loads(pickle.dumps(torch.empty(1, dtype=dtype)))
    except (AttributeError, KeyError, RuntimeError):
        return False
    return True


def _forks(layers: dict[int, eviction.ScoredLayer]) -> dict[int, eviction.ScoredLayer]:
    return {index: layer.fork() for index, layer in layers.items()}


def run(subject: Subject, kind: str, program: Program) -> Driver:
    """Run a program on a model of `kind`, or raise a `Failure` that says how to run it again."""
    driver = Driver(subject, kind)
    for step, (operation, *arguments) in enumerate(program):
        try:
            getattr(driver, operation)(*arguments)
            driver._check_lengths()
        except Exception as error:
            cause, where = explain(error)
            raise Failure(
                f"{cause}\nat step {step + 1}, {program[step]}, on a {kind} model\n{where}To reproduce:\n"
                + subject.reproduction(kind, list(program[: step + 1]))
            ) from error
    return driver


def replay(spec: str, kind: str, program: Program, device: str = "cpu", model: Any = None) -> None:
    """Run the program that a failure printed. One that failed on a real `model` needs that again."""
    run(Subject(spec, device) if model is None else RealSubject(spec, model), kind, program)
