"""The spec under test: the kinds of layer that it serves, and what it declares about itself."""

import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, cached_property
from typing import Any
from unittest import SkipTest

import torch
from transformers import LlamaConfig

import kvplugins

from ._calibration import options_for
from ._counts import interval

HEADS = 2
QUERY_HEADS = 4
WIDTH = 16
LONGEST = 4000  # most checks try no length past this
REAL_LENGTH = 2**16 + 100  # a few do: here counts in 16-bit integers have ended

_KINDS = {
    "full": ["full_attention"] * 3,
    "sliding": ["sliding_attention", "full_attention"],
    "hybrid": ["linear_attention", "hybrid"],
    "indexed": ["indexed_attention"],
    "deep": ["full_attention"] * 24,
}
_ON_REQUEST = {"deepest": ["full_attention"] * 130}  # too slow to plan for every check


class Failure(AssertionError):
    """A failed check, whose message says how to reproduce it."""


def explain(error: Exception) -> tuple[str, str]:
    """What went wrong, and the last frames of the traceback if it was a crash."""
    if isinstance(error, AssertionError) and str(error):
        return str(error), ""
    frames = [] if isinstance(error, kvplugins.KVPluginsError) else traceback.format_tb(error.__traceback__)[-2:]
    return f"expected no error, got {error!r}", "".join(frames)


def sealing(layer: Any) -> Any:
    """The codec of a planned layer, if it seals blocks."""
    return layer.codec if layer.codec and layer.codec.residual is not None else None


def score_of(layer: Any) -> kvplugins.Score | None:
    return layer.retention if isinstance(layer.retention, kvplugins.Score) else None


def attends(layer: Any) -> bool:
    """Whether what a planned layer keeps or reads shows only in attention: under a `Score` or a `Selection`."""
    return bool(score_of(layer) or layer.selection)


def has_plain_retention(layer: Any) -> bool:
    """Whether a planned layer has a rule that derives from `Retention` directly."""
    return isinstance(layer.retention, kvplugins.Retention) and not score_of(layer)


def bound(layer: Any) -> int | None:
    """The most tokens that a planned layer holds between updates, if any. Under a score it is only their mean."""
    if isinstance(layer.retention, kvplugins.Retention):
        return layer.retention.budget
    return layer.retention.held if layer.retention else None


def kept_share(layer: Any) -> float:
    """The share of a prompt that a planned layer keeps, before any window or budget."""
    return (score.keep or 1.0) if (score := score_of(layer)) else 1.0


def seals(layer: Any, tokens: int) -> bool:
    """Whether a planned layer has a sealed block after a prompt of so many tokens."""
    if (codec := sealing(layer)) is None:
        return False
    held = min(int(tokens * kept_share(layer)), bound(layer) or tokens)
    return bool(held >= codec.residual + codec.block_tokens)


def _reach(layer: Any) -> int:
    """A length at which a planned layer has to choose among its tokens."""
    if layer.selection:
        return layer.selection.budget + 2 * layer.selection.block_tokens
    if score := score_of(layer):
        return (score.budget or 2 * (score.window + score.sinks + 4)) + min(interval(score), 16)
    return bound(layer) or 0


def max_length(cache: Any) -> int | None:
    """The most tokens that all the layers of a cache can see."""
    parts = [layer.parts["kv"] for layer in cache.layers if "kv" in layer.parts]
    return min((part.max_length for part in parts if part.max_length is not None), default=None)


@cache
def _config(kind: str, window: int, width: int, heads: int) -> Any:
    types = (_KINDS | _ON_REQUEST)[kind]
    config = LlamaConfig(num_hidden_layers=len(types), hidden_size=heads * width, num_attention_heads=heads)
    config.layer_types, config.sliding_window = types, window
    return config


def _choices(layer: Any) -> tuple[object, ...]:
    policies = layer.codec, layer.retention, layer.selection, layer.placement, *layer.parts
    return tuple((type(policy), is_dataclass(policy) and repr(policy)) for policy in policies)


class Subject:
    """A spec on the suite's own models, which are only configs. Their tokens are noise."""

    activations: Any = None
    """What a real model gave its cache, by layer, in place of that noise."""

    def __init__(self, spec: str, device: str) -> None:
        self.spec, self.device = spec, torch.device(device)
        self.plans: dict[str, Any] = {}
        self._window = 5
        self._errors: list[kvplugins.KVPluginsError] = []
        self._plan()
        # Past this length, two blocks are sealed in every layer that has a codec.
        codecs = [codec for layer in self.layers() if (codec := sealing(layer))]
        self.sealed = min(max((c.residual + 2 * c.block_tokens + 1 for c in codecs), default=7), LONGEST)
        if codecs:  # a window in which blocks are sealed too
            self._window = self.sealed + 2
            self._plan()
        self.long = min(max([self.sealed, *map(_reach, self.layers())]) + 4, LONGEST)
        """A length past every boundary."""
        least_share = min((kept_share(layer) for layer in self.layers() if sealing(layer)), default=1.0)
        self.sealing_prompt = min(int(self.sealed / least_share), LONGEST)
        """A prompt of which a score keeps enough to seal."""

    def config(self, kind: str, width: int = WIDTH, heads: int = HEADS) -> Any:
        return _config(kind, self._window, width, heads)

    def sliding_config(self, window: int) -> Any:
        return _config("sliding", window, WIDTH, HEADS)

    @property
    def is_calibrated(self) -> bool:
        """Then a cache serves only the heads and the head size that it was made for."""
        return any(plan.calibrations for plan in self.plans.values())

    @cached_property
    def choices_of_auto(self) -> set[type]:
        """The classes of the policies that fill in where a spec names no codec or whole part."""
        plans = []
        for kind in ("full", "hybrid", "indexed"):
            with suppress(kvplugins.KVPluginsError):  # a kind that needs a later transformers has no checks either
                plans.append(kvplugins.plan(self.config(kind)))
        return {type(choice) for plan in plans for layer in plan.layers for choice in (layer.codec, *layer.parts)}

    def cache(self, kind: str, width: int = WIDTH, heads: int = HEADS) -> Any:
        config = self.config(kind, width, heads)
        return kvplugins.make_cache(config, self.spec, **(options_for(config, self.spec) if self.is_calibrated else {}))

    def _plan(self) -> None:
        for kind in _KINDS:
            try:
                self.plans[kind] = kvplugins.plan(self.config(kind), self.spec)
            except kvplugins.KVPluginsError as error:
                self._errors.append(error)

    def reproduction(self, kind: str, program: list[Any]) -> str:
        """The lines of Python that run a program again."""
        device = "" if self.device.type == "cpu" else f", device={str(self.device)!r}"
        return f"    from kvplugins_conformance import replay\n    replay({self.spec!r}, {kind!r}, {program}{device})"

    def check_usable(self) -> None:
        if not self.plans:
            raise self._errors[0]
        self.cache(next(iter(self.plans)))

    def kinds(self) -> list[str]:
        """The kinds of model that the spec serves. The deep one is slow, so it needs a choice that no other has."""
        if not self.plans and isinstance(self._errors[0].__cause__, ImportError):
            raise SkipTest(str(self._errors[0]))
        self.check_usable()
        shallow = [kind for kind in self.plans if kind != "deep"]
        known = {_choices(layer) for kind in shallow for layer in self.layers(kind)}
        return shallow if all(_choices(layer) in known for layer in self.layers("deep")) else list(self.plans)

    def main_kinds(self) -> list[str]:
        """Scores and selections are slow to follow, and serve one kind of layer. Random programs try the others."""
        kinds = self.kinds()
        attending = [kind for kind in kinds if any(map(attends, self.layers(kind)))]
        return [kind for kind in attending if kind in (attending[0], "deep")] or kinds

    def layers(self, kind: str | None = None) -> Iterator[Any]:
        if kind in _ON_REQUEST:
            yield from kvplugins.plan(self.config(kind), self.spec).layers
        for name, plan in self.plans.items():
            if kind in (None, name):
                yield from plan.layers
