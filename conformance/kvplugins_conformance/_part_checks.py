"""The checks of what a `PartPolicy` promises about its memory: the cost of a step, its addresses and its estimate."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import SkipTest

import torch

import kvplugins

from ._model import Answer, feed
from ._oracle import Format, Oracle
from ._register import Checks
from ._storages import reachable_bytes, storages
from ._subject import HEADS, WIDTH, Subject, bound, max_length
from ._verdicts import expect, expect_equal

CHECKS = Checks()

_PROMPT, _STEPS = 1000, 48


class Feeder:
    """Feeds a new cache without a look at what it returns."""

    def __init__(self, subject: Subject, kind: str, form: Format | None = None) -> None:
        self.cache = subject.cache(kind)
        self.oracle = Oracle([[]])
        self._device = subject.device
        self._format = Format(value_dim=16) if form is None else form

    def room(self, tokens: int) -> int:
        """So many tokens, or as many as the cache can still take."""
        limit = max_length(self.cache)
        return tokens if limit is None else min(tokens, limit - self.oracle.length)

    @torch.no_grad()
    def update(self, count: int) -> list[Answer]:
        """Feed so many tokens, or as many as fit. A full cache gives no answers."""
        count = self.room(count)
        if not count:
            return []
        new = self.oracle.new_tokens(count)
        answers = feed(self.cache, self.oracle.rows, new, self._format, self._device)
        self.oracle.append(new)
        return answers


class WholePart(NamedTuple):
    kind: str
    """Of the model."""
    layer: Any
    """The plan of the layer."""
    policy: kvplugins.PartPolicy


def whole_parts(subject: Subject) -> Iterator[WholePart]:
    """Each class of `PartPolicy` under the spec, once for each kind of layer that it serves."""
    known = set()
    for kind in subject.kinds():
        for layer in subject.layers(kind):
            for policy in layer.parts:
                key = type(policy), layer.layer.kind
                if key not in known:
                    known.add(key)
                    yield WholePart(kind, layer, policy)


def _grows(whole: WholePart) -> bool:
    if whole.policy.part == "kv":
        return bound(whole.layer) is None
    return whole.policy.part == "index"


@CHECKS.add("part.appends")
def _part_appends(subject: Subject) -> None:
    """A step does not move the history to new storage, except now and then."""
    growing = [whole for whole in whole_parts(subject) if _grows(whole)]
    if not growing:
        raise SkipTest("the policy brings no whole part that keeps all its tokens")
    for kind, layer, policy in growing:
        feeder = Feeder(subject, kind)
        feeder.update(max(feeder.room(_PROMPT + _STEPS) - _STEPS, 1))
        part = feeder.cache.layers[layer.layer.index].parts[policy.part]
        before = storages(part)
        allocated = 0
        for _ in range(_STEPS):
            feeder.update(1)
            after = storages(part)
            allocated += sum(storage.nbytes for address, storage in after.items() if address not in before)
            before = after
        limit = 12 * reachable_bytes(part) + 2**14
        what = f"the bytes that the {policy.part} part moved into new storage in {_STEPS} steps"
        expect(allocated <= limit, what, f"at most {limit}, and no copy of its history at each", allocated)


@CHECKS.add("part.compileable")
def _part_compileable(subject: Subject) -> None:
    """A part that claims `compileable` keeps its addresses, and the shapes that it returns, from step to step."""
    claimed = [whole for whole in whole_parts(subject) if whole.policy.compileable]
    if not claimed:
        raise SkipTest("no part claims to be compileable")
    for kind, layer, policy in claimed:
        index = layer.layer.index
        feeder = Feeder(subject, kind)
        feeder.update(2)
        part = feeder.cache.layers[index].parts[policy.part]
        first = storages(part)
        shapes = set()
        for count in (1, 1, 1, subject.long, 1, 300, 1):
            answers = feeder.update(max(feeder.room(count + 2) - 2, 1))  # a chunk leaves room for the steps after it
            if answers and count == 1:
                answer = answers[index]
                if policy.part == "kv" and answer.kv:
                    shapes.add(tuple(answer.kv[0].shape))
                elif policy.part == "index":
                    shapes.add(tuple(answer.others["indexer"].shape))
            when = f"after {feeder.oracle.length} tokens"
            expect(len(shapes) <= 1, f"what a compileable part returns for a step, {when}", "one shape", sorted(shapes))
            moved = len(storages(part).keys() - first.keys())
            expect_equal(f"the tensors of a compileable {policy.part} part at a new address, {when}", 0, moved)


@CHECKS.add("part.estimate")
def _part_estimate(subject: Subject) -> None:
    """The estimate for `plan` lies between what a key/value part needs and what it has allocated."""
    compared = 0
    for kind, layer, policy in whole_parts(subject):
        if policy.part != "kv":
            continue
        for dtype, key_dim, value_dim, tokens in (("float32", 16, 16, 300), ("bfloat16", 64, 32, 1500)):
            sizes = replace(layer.layer, heads=HEADS, key_dim=key_dim, value_dim=value_dim, dtype=getattr(torch, dtype))
            if policy.nbytes(sizes, tokens) is None:
                continue
            if subject.is_calibrated and key_dim != WIDTH:  # the calibration is for that width only
                continue
            feeder = Feeder(subject, kind, Format(dtype, dtype, key_dim, value_dim))
            feeder.update(tokens)
            part = feeder.cache.layers[layer.layer.index].parts["kv"]
            estimate = policy.nbytes(sizes, feeder.oracle.length) or 0
            needed = min(sum(x.nbytes for x in part.state().values()), part.nbytes)
            spare = 32 * HEADS * (key_dim + value_dim) * sizes.dtype.itemsize  # an estimate may count a last page whole
            least, most = needed * 3 // 4 - 64, part.nbytes * 4 // 3 + spare
            what = f"the estimate of nbytes for {feeder.oracle.length} tokens in {dtype}"
            expect(least <= estimate <= most, what, f"from {least} to {most}", estimate)
            compared += 1
    if not compared:
        raise SkipTest("no whole key/value part gives an estimate")
