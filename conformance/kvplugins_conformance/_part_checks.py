"""The checks of what a `PartPolicy` promises about its memory: the cost of a step, its addresses and its estimate."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import SkipTest

import torch

import kvplugins

from ._model import feed
from ._oracle import Format, Oracle
from ._storages import reachable_bytes, storages
from ._subject import HEADS, Subject, bound, max_length
from ._verdicts import expect, expect_equal

_PROMPT, _STEPS = 1000, 48


class Feeder:
    """Feeds a new cache without a look at what it returns."""

    def __init__(self, subject: Subject, kind: str, form: Format | None = None) -> None:
        self.cache, self.oracle = subject.cache(kind), Oracle([[]])
        self._device, self._format = subject.device, form or Format(value_dim=16)

    def room(self, tokens: int) -> int:
        """So many tokens, or as many as the cache can still take."""
        limit = max_length(self.cache)
        return tokens if limit is None else min(tokens, limit - self.oracle.length)

    @torch.no_grad()
    def update(self, count: int) -> list[Any]:
        if not (count := self.room(count)):
            return []
        new = self.oracle.new_tokens(count)
        answers = feed(self.cache, self.oracle.rows, new, self._format, self._device)
        self.oracle.rows[0] += new[0]
        return answers


def whole_parts(subject: Subject) -> Iterator[tuple[str, Any, kvplugins.PartPolicy]]:
    """The kind of model, the planned layer and the policy of each different whole part."""
    known = set()
    for kind in subject.kinds():
        for layer in subject.layers(kind):
            for policy in layer.parts:
                if (key := (type(policy), layer.layer.kind)) not in known:
                    known.add(key)
                    yield kind, layer, policy


def _part_appends(subject: Subject) -> None:
    """A step does not move the history to new storage, except now and then."""
    growing = [
        (kind, layer, policy)
        for kind, layer, policy in whole_parts(subject)
        if policy.part == "index" or (policy.part == "kv" and bound(layer) is None)
    ]
    if not growing:
        raise SkipTest("the policy brings no whole part that keeps all its tokens")
    for kind, layer, policy in growing:
        feeder = Feeder(subject, kind)
        feeder.update(max(feeder.room(_PROMPT + _STEPS) - _STEPS, 1))
        part = feeder.cache.layers[layer.layer.index].parts[policy.part]
        before, allocated = storages(part), 0
        for _ in range(_STEPS):
            feeder.update(1)
            after = storages(part)
            allocated += sum(storage.nbytes for address, storage in after.items() if address not in before)
            before = after
        limit = 12 * reachable_bytes(part) + 2**14
        what = f"the bytes that the {policy.part} part moved into new storage in {_STEPS} steps"
        expect(allocated <= limit, what, f"at most {limit}, and no copy of its history at each", allocated)


def _part_compileable(subject: Subject) -> None:
    """A part that claims `compileable` keeps its addresses, and the shapes that it returns, from step to step."""
    claimed = [(kind, layer, policy) for kind, layer, policy in whole_parts(subject) if policy.compileable]
    if not claimed:
        raise SkipTest("no part claims to be compileable")
    for kind, layer, policy in claimed:
        feeder, index = Feeder(subject, kind), layer.layer.index
        feeder.update(2)
        part = feeder.cache.layers[index].parts[policy.part]
        first, shapes = storages(part), set()
        for count in (1, 1, 1, subject.long, 1, 300, 1):
            answers = feeder.update(feeder.room(count + 2) - 2 if count > 1 and feeder.room(3) == 3 else 1)
            if answers and count == 1 and policy.part == "kv":
                shapes.add(tuple(answers[index].kv[0].shape))
            if answers and count == 1 and policy.part == "index":
                shapes.add(tuple(answers[index].others["indexer"].shape))
            when = f"after {feeder.oracle.length} tokens"
            expect(len(shapes) <= 1, f"what a compileable part returns for a step, {when}", "one shape", sorted(shapes))
            moved = len(storages(part).keys() - first.keys())
            expect_equal(f"the tensors of a compileable {policy.part} part at a new address, {when}", 0, moved)


def _part_estimate(subject: Subject) -> None:
    """The estimate for `plan` lies between what a key/value part needs and what it has allocated."""
    compared = 0
    for kind, layer, policy in whole_parts(subject):
        for dtype, key_dim, value_dim, tokens in (("float32", 16, 16, 300), ("bfloat16", 64, 32, 1500)):
            sizes = replace(layer.layer, heads=HEADS, key_dim=key_dim, value_dim=value_dim, dtype=getattr(torch, dtype))
            if policy.part != "kv" or policy.nbytes(sizes, tokens) is None or (subject.is_calibrated and key_dim != 16):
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


CHECKS = {"part.appends": _part_appends, "part.compileable": _part_compileable, "part.estimate": _part_estimate}
