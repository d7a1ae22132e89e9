"""The operations of a program. Each is done to a cache and to the oracle, which must then agree."""

import copy
import io
import pickle
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvplugins

from . import _eviction as eviction
from . import _memory as memory
from . import _verdicts as verdicts
from ._coverage import Coverage
from ._eviction import ScoredLayer
from ._model import Answer, feed
from ._oracle import Format, Oracle, Rows
from ._storages import reachable_bytes
from ._subject import WIDTH, Subject, bound, max_length, score_of
from ._twin import Twin
from ._update import Update
from ._verdicts import expect, expect_close, expect_equal, failing_at


class _Checkpoint(NamedTuple):
    oracle: Oracle
    tensors: Any
    """What the cache's `checkpoint` gave."""
    scored: dict[int, ScoredLayer]


class Driver:
    """Each public method is an operation: `("crop", 2)` in a program calls `crop(2)`."""

    def __init__(self, subject: Subject, kind: str) -> None:
        self.coverage = Coverage()
        self._subject = subject
        self._kind = kind
        self._plans = list(subject.layers(kind))
        self._format = self._nearest_possible(Format())
        self._cache = self._new_cache()
        self._oracle = Oracle([[]])
        self._modes: set[str] = set()
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Drop all that belongs to the tokens so far."""
        self._twin: Twin | None = None
        self._bystander: Any = None
        self._checkpoint: _Checkpoint | None = None
        self._sealed: dict[object, Tensor] = {}
        self._scored = {
            index: ScoredLayer(plan, self._subject.device) for index, plan in enumerate(self._plans) if score_of(plan)
        }

    def _new_cache(self) -> Any:
        width = self._format.key_dim if self._subject.is_calibrated else WIDTH
        return self._subject.cache(self._kind, width, self._format.heads)

    def _nearest_possible(self, form: Format) -> Format:
        """A calibration is made for a config, whose keys and values have one width, which is even."""
        if not self._subject.is_calibrated or self._subject.activations:
            return replace(form, by_layer=self._subject.activations)
        width = max(form.key_dim, form.value_dim)
        width += width % 2
        return replace(form, key_dim=width, value_dim=width)

    # Operations that say how the coming tokens are made and watched.

    def reset(self, rows: int = 1, *form: Any) -> None:
        """Reset, and go on with so many rows.

        `form` may give the dtypes of keys and values, their widths, the heads and the query heads, in this order.
        """
        self._cache.reset()
        self._oracle = Oracle([[] for _ in range(rows)], issued=self._oracle.issued)
        earlier = self._format
        self._format = self._nearest_possible(Format(*form))
        needs_new_calibration = self._subject.is_calibrated and earlier.key_dim != self._format.key_dim
        if needs_new_calibration or earlier.heads != self._format.heads:
            self._cache = self._new_cache()
            self._plans = list(self._cache.plan.layers)
        self._start_afresh()

    def pad(self, *paddings: int) -> None:
        """Start the rows with so much padding."""
        if not self._oracle.length:
            self._oracle.paddings = [paddings[row % len(paddings)] for row in range(len(self._oracle.rows))]

    def gain(self, gain: float | None) -> None:
        """Scale the coming tokens, or with None, make them constant."""
        self._oracle.gain = gain

    def mode(self, *modes: str) -> None:
        """Any of these, for the coming updates:

        inference   run in inference mode
        grad        give inputs that require gradients, and expect some
        attend      try the codec's own attention
        spoil       overwrite the inputs afterwards
        watch       expect sealed tokens never to change
        read        compare with what the part says it holds
        seeded      expect torch's random state not to change
        """
        self._modes = set(modes)

    def twin(self, difference: str) -> None:
        """Feed a new cache too, and expect the same from it. `Twin` lists how its input may differ."""
        self._twin = Twin(self._new_cache(), difference)

    def bystander(self) -> None:
        """Feed a deep copy other tokens, between each update and the look at what it returned."""
        self._bystander = copy.deepcopy(self._cache) if self._oracle.length else self._new_cache()

    # Operations that feed tokens.

    def steps(self, count: int) -> None:
        """Feed so many tokens one at a time."""
        for _ in range(count):
            self.update(1)

    def update(self, count: int) -> None:
        """Feed so many tokens at once."""
        oracle = self._oracle
        new = oracle.new_tokens(count)
        limit = max_length(self._cache)
        if limit is not None and oracle.length + count > limit:
            self._expect_refusal("an overflow", lambda: self._feed(self._cache, oracle.rows, new))
            return

        held = [verdicts.read(layer) if "read" in self._modes else None for layer in self._cache.layers]
        with verdicts.random_state_kept() if "seeded" in self._modes else nullcontext():
            answers = self._feed(self._cache, oracle.rows, new)
        twin_answers = []
        if self._twin:
            twin_answers = self._feed(self._twin.cache, *self._twin.inputs(oracle.rows, new))
        if self._bystander is not None:
            self._feed(self._bystander, oracle.rows, [[token.other(louder=9) for token in row] for row in new])

        self._check_answers(new, answers, twin_answers, held)
        if "spoil" in self._modes:
            for answer in answers:
                for given in answer.inputs:
                    given.fill_(torch.nan)
        oracle.append(new)
        self.coverage.longest = max(self.coverage.longest, oracle.length)
        self._settle(may_score=not oracle.recording)

    def _feed(self, cache: Any, earlier: Rows, new: Rows) -> list[Answer]:
        grad = "grad" in self._modes
        inference = torch.inference_mode() if "inference" in self._modes else nullcontext()
        with inference, torch.set_grad_enabled(grad):
            return feed(cache, earlier, new, self._format, self._subject.device, grad)

    def _check_answers(
        self, new: Rows, answers: list[Answer], twin_answers: list[Answer], held: list[list[Tensor] | None]
    ) -> None:
        update = Update(
            cache=self._cache,
            oracle=self._oracle,
            new=new,
            form=self._format,
            modes=self._modes,
            scored=self._scored,
            sealed=self._sealed,
            coverage=self.coverage,
        )
        for index, (plan, answer) in enumerate(zip(self._plans, answers)):
            with failing_at(f"layer {index} ({plan.policy}), after {self._oracle.length} tokens"):
                update.check(index, plan, answer, held[index])
                if self._twin and answer.output is not None:
                    self._twin.check_attention(answer, twin_answers[index], new)
                if self._twin and index not in self._scored:  # other rows decide where a score's columns lie
                    self._twin.check_parts(answer, twin_answers[index], self._oracle.rows, new)

    def _settle(self, may_score: bool = False) -> None:
        """Compare what the layers under a score hold, after any scoring that is due."""
        self.coverage.choices += eviction.settle(self._scored, self._cache, self._oracle, self._format, may_score)

    # Operations that go back, or move rows.

    def record(self) -> None:
        """Start to record the past, so that it can be cropped."""
        for cache in self._cache_and_twin():
            cache.activate_past_recording(recurrent_states_to_keep=8)
        self._oracle.recording = True

    def stop(self) -> None:
        """Stop recording."""
        for cache in self._cache_and_twin():
            cache.stop_recording()
        self._oracle.recording = False
        self._oracle.recorded = 0
        self._settle(may_score=True)

    def crop(self, count: int) -> None:
        """Take back so many tokens, or expect a refusal that changes nothing."""
        oracle = self._oracle
        if not self._cache.can_crop(count):
            expect(count > self._deepest_sure_crop(), f"a crop of {count}", "success", "a refusal")
            self._expect_refusal(f"a crop of {count}", lambda: self._cache.crop(-count))
            return
        expect(count <= oracle.length, f"a crop of {count} from {oracle.length} tokens", "a refusal", "none")
        for cache in self._cache_and_twin():
            cache.crop(-count)
        oracle.crop(count)
        if count:
            self._sealed.clear()  # what survives of a cut block may be encoded again
        if self._checkpoint and self._checkpoint.oracle.length > oracle.length:
            self._checkpoint = None
        for layer in self._scored.values():
            layer.crop(oracle)
        self._settle(may_score=True)

    def _deepest_sure_crop(self) -> int:
        """A crop must work as deep as was recorded, and to any depth if all layers keep all their keys and values."""
        keeps_all = all(plan.layer.parts == ("kv",) and bound(plan) is None for plan in self._plans)
        if keeps_all and not self._scored:
            return self._oracle.length
        return self._oracle.recorded

    def select(self, *rows: int) -> None:
        """Go on with these rows, which may repeat."""
        rows = tuple(row % len(self._oracle.rows) for row in rows)  # a random program does not know how many there are
        self._cache.reorder_cache(torch.tensor(rows, device=self._subject.device))
        self._oracle.select(rows)
        self._twin = None
        self._checkpoint = None
        for layer in self._scored.values():
            layer.select(rows)
        self._settle()

    def checkpoint(self) -> None:
        self.stop()
        self._checkpoint = _Checkpoint(copy.deepcopy(self._oracle), self._cache.checkpoint(), _forks(self._scored))

    def rewind(self) -> None:
        """Go back to the checkpoint, if there still is one."""
        checkpoint = self._checkpoint
        if checkpoint is None:
            return
        self.stop()
        self._cache.rewind(checkpoint.oracle.length, checkpoint.tensors)
        self._oracle = self._oracle.rewound_to(checkpoint.oracle)
        self._twin = None
        self._scored = _forks(checkpoint.scored)
        self._settle()

    def _cache_and_twin(self) -> list[Any]:
        return [self._cache, self._twin.cache] if self._twin else [self._cache]

    # Operations that go on with another cache, which must have the same state.

    def copy(self) -> None:
        """Go on with a deep copy, after doing other things to the original."""
        before = self._state()
        original = self._cache
        self._cache = copy.deepcopy(original)
        self._disturb(original)
        self._expect_state(before, "of a copy, after the original changed")

    def pickle(self) -> None:
        """Go on with a cache that went through pickle."""
        before = self._state()
        if all(map(_can_pickle, {x.dtype for x in before.values()})):
            self._cache = pickle.loads(pickle.dumps(self._cache))
        else:  # torch.save pickles too, but writes the tensors' memory by itself
            file = io.BytesIO()
            torch.save(self._cache, file)
            self._cache = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        self._expect_state(before, "after pickling")

    def reload(self) -> None:
        """Go on with a new cache that was given the state, after doing other things to the original."""
        self.stop()
        before = self._state()
        for name, x in before.items():
            expect(not x.ndim or len(x) == len(self._oracle.rows), f"the first axis of {name}", "the rows", x.shape)
        original = self._cache
        self._cache = self._new_cache()
        self._cache.load_state(original.state())
        self._disturb(original)
        self._expect_state(before, "after a round trip")

    def _disturb(self, cache: Any) -> None:
        """Ruin a cache, and so any other that shares its memory."""
        cache.reorder_cache(torch.arange(len(self._oracle.rows)).flip(0))
        for x in cache.state().values():
            if x.ndim and x.is_floating_point() and not x.is_inference():
                x.detach().fill_(torch.nan)
        cache.reset()

    # Operations that expect something.

    def fresh(self) -> None:
        """Expect the state of a new cache."""
        self._expect_state(self._new_cache().state(), "after a reset")

    def nbytes(self) -> None:
        """Expect each part to report its memory."""
        for index, layer in enumerate(self._cache.layers):
            memory.check_nbytes(index, layer)

    def bounded(self) -> None:
        """Expect little memory beyond what each part holds."""
        for index, layer in enumerate(self._cache.layers):
            memory.check_bounded(index, layer, self._scored.get(index), len(self._oracle.rows), self._format)

    def steady(self, count: int) -> None:
        """Feed so many tokens four times, and expect the last three to take no more room under a score."""
        sizes = []
        for _ in range(4):
            self.update(count)
            sizes.append(sum(reachable_bytes(self._cache.layers[index].parts["kv"]) for index in self._scored))
        rows = len(self._oracle.rows)
        spare = sum(memory.spare_bytes(layer.plan, rows, self._format) for layer in self._scored.values())
        limit = sizes[0] * 3 // 2 + spare
        expect(sizes[-1] <= limit, f"the bytes under a budget, {3 * count} tokens later", f"at most {limit}", sizes[-1])

    def check_lengths(self) -> None:
        """Expect each part to have seen the oracle's tokens. This follows every operation."""
        for index, layer in enumerate(self._cache.layers):
            if layer.plan.layer.cross_attention:
                continue
            for name, part in layer.parts.items():
                expect_equal(f"the tokens seen by layer {index}'s {name} part", self._oracle.length, part.seen)

    def _state(self) -> dict[str, Tensor]:
        return {name: x.detach().clone() for name, x in self._cache.state().items()}

    def _expect_state(self, expected: dict[str, Tensor], when: str) -> None:
        found = self._state()
        expect_equal(f"the names in the state {when}", sorted(expected), sorted(found))
        for name in expected:
            expect_close(f"{name} in the state {when}", expected[name], found[name])

    def _expect_refusal(self, what: str, attempt: Callable[[], object]) -> None:
        before = self._state()
        try:
            attempt()
        except kvplugins.KVPluginsError:
            self._expect_state(before, f"after refusing {what}")
        else:
            raise AssertionError(f"{what}: expected a KVPluginsError, got none")


def _can_pickle(dtype: torch.dtype) -> bool:
    """torch's own tensors of some dtypes, such as float8, do not come back from plain pickle."""
    try:
        pickle.loads(pickle.dumps(torch.empty(1, dtype=dtype)))
    except (AttributeError, KeyError, RuntimeError):
        return False
    return True


def _forks(layers: dict[int, ScoredLayer]) -> dict[int, ScoredLayer]:
    return {index: layer.fork() for index, layer in layers.items()}
