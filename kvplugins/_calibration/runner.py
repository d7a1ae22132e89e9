"""Runs a model on exact caches of ours, to write text and to take samples."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._calibratable import Sample
from .._errors import KVPluginsError
from .._plan import LayerPlan, Plan
from .._policy import Score
from .._refusals import check_layer
from .._view import View
from ..hf import build, repacked
from ..hf.cache import decoder_cache
from ..hf.forward import continuation_logits
from .measuring import measured_layers

_CONTINUATION_TOKENS = 128
_FLOAT16_LOSS_SCALES = (1024.0, 32.0, 1.0, 1 / 32)  # its gradients would underflow; tried until none overflows


@dataclass(frozen=True, kw_only=True)
class _QueryProbe(Score):
    """A score that keeps every token, and notes the queries that it is shown."""

    keep: float | None = 1.0
    found: dict[int, Tensor] = field(default_factory=dict)
    needs = ("queries",)

    def observe(self, view: View) -> View:
        assert view.queries is not None
        self.found[view.layer.index] = _only_row(view.queries)
        return view

    def score(self, view: View) -> Tensor:
        return view.positions.float()


class _Gradients(NamedTuple):
    """By what one layer has cached, each `[heads, tokens, dim]`."""

    keys: Tensor
    values: Tensor


class Runner:
    """`samples` needs the spec `full`. `write` also works under `auto`, which takes a model without keys and values."""

    def __init__(self, model: Any, spec: str = "full", seed: int = 0) -> None:
        self._model = model
        self._plan = build.plan(model, spec)
        self.architecture = self._plan.architecture
        self._layers = {layer.index for layer in measured_layers(self.architecture)}
        self._scans = {layer.scan for layer in self.architecture.layers}
        self.vocabulary: int = model.config.get_text_config(decoder=True).vocab_size
        self.generator = torch.Generator().manual_seed(seed)
        """The only source of chance, so that a calibration can be repeated, and leaves torch's own alone."""

    @torch.no_grad()
    def write(self, openings: Sequence[Tensor], length: int, banned: Collection[int]) -> Tensor:
        """`[openings, length]`: each opening, and what the model draws after it. Rows go in step, without padding."""
        given = torch.full((len(openings), length), -1, device="cpu")  # -1 where the model is to choose
        for row, opening in zip(given, openings):
            row[: len(opening)] = opening
        ids = given[:, :1]
        cache = build.build_cache(self._plan)
        for column in given.unbind(1)[1:]:
            logits = continuation_logits(self._model, cache, ids, 1, 1)[:, 0].float().cpu()
            logits[:, [token for token in banned if token < logits.shape[1]]] = -torch.inf
            next_tokens = torch.where(column >= 0, column, self._drawn(logits))
            ids = torch.cat([ids, next_tokens.unsqueeze(1)], 1)
        return ids

    def samples(self, passage: Tensor, needs: Collection[str]) -> Iterator[Sample]:
        """For each layer, one sample of the passage; or with gradients, one for each of several continuations."""
        if "gradients" in needs:
            return self._samples_with_gradients(passage, needs)
        return self._samples(self._prefilled(passage), self._queries(passage, needs))

    def _samples_with_gradients(self, passage: Tensor, needs: Collection[str]) -> Iterator[Sample]:
        """Take two prompts: nearly all of the passage, and half of that.

        Each is continued in two ways: by the text that follows, and by a repeat of some of the prompt, which the model
        can copy only from the cache.
        """
        new = min(_CONTINUATION_TOKENS, len(passage) // 4)
        longest = len(passage) - new
        cache = self._prefilled(passage[:longest])
        queries = self._queries(passage[:longest], needs)
        for length in (longest, longest // 2):
            prompt = passage[:length]
            if length < longest:
                cache = self._shortened(cache, prompt, longest - length)
            repeat_start = int(torch.randint(max(length - 2 * new, 1), (), generator=self.generator))
            for start in (length, repeat_start):
                ids = torch.cat([prompt, passage[start : start + new]])
                gradients = self._gradients(cache, ids, new)
                for sample, found in zip(self._samples(cache, queries), gradients):
                    repeats = start != length
                    yield replace(sample, key_gradients=found.keys, value_gradients=found.values, repeats=repeats)

    def _shortened(self, cache: Any, prompt: Tensor, excess: int) -> Any:
        """A cache that holds `prompt`, from one that holds so many tokens more."""
        if hasattr(cache, "can_crop") and cache.can_crop(excess):
            cache.crop(-excess)
            return cache
        return self._prefilled(prompt)

    @torch.no_grad()
    def _prefilled(self, ids: Tensor, plan: Plan | None = None) -> Any:
        cache = build.build_cache(plan or self._plan)
        continuation_logits(self._model, cache, ids[None], len(ids), 1)
        return cache

    def _filled_layers(self, cache: Any) -> list[Any]:
        """A looping model has several for one index."""
        layers = getattr(decoder_cache(cache), "layers", ())
        return [layer for layer in layers if layer.plan.layer.index in self._layers and layer.kv.seen]

    def _samples(self, cache: Any, queries: dict[int, Tensor]) -> Iterator[Sample]:
        for layer in self._filled_layers(cache):
            index = layer.plan.layer.index
            keys, values = map(_only_row, layer.kv.read())
            if not (keys.isfinite().all() and values.isfinite().all()):
                raise _not_finite(f"keys or values in layer {index}")
            own_queries = queries[index][:, : keys.shape[1]] if index in queries else None
            yield Sample(layer=layer.plan.layer, keys=keys, values=values, queries=own_queries)

    def _queries(self, ids: Tensor, needs: Collection[str]) -> dict[int, Tensor]:
        """By layer, if they are needed. They take a prefill of their own, under the probe."""
        probe = _QueryProbe()
        if "queries" in needs:
            self._prefilled(ids, replace(self._plan, layers=tuple(_probed(plan, probe) for plan in self._plan.layers)))
        return probe.found

    def _gradients(self, cache: Any, ids: Tensor, new: int) -> Iterator[_Gradients]:
        """For each filled layer, those of the likelihood of the last `new` tokens. The cache stays as it is."""
        scales = _FLOAT16_LOSS_SCALES if self._model.dtype == torch.float16 else (1.0,)
        for scale in scales:
            with repacked.differentiable(self._model):
                found = self._scaled_gradients(copy.deepcopy(cache), ids, new, scale)
            if not any(bool(x.any()) for x in found):  # torch takes zero for a kernel without a backward pass
                raise _no_gradient()
            if all(bool(x.isfinite().all()) for x in found):
                by_layer = zip(found[::2], found[1::2])
                return (_Gradients(_only_row(keys) / scale, _only_row(values) / scale) for keys, values in by_layer)
        raise _not_finite("gradients")

    @torch.enable_grad()
    def _scaled_gradients(self, cache: Any, ids: Tensor, new: int, scale: float) -> Sequence[Tensor]:
        """By the first layer's keys, then by its values, then by the second layer's keys, and so on."""
        leaves = [x.requires_grad_() for layer in self._filled_layers(cache) for x in (layer.keys, layer.values)]
        takes_chunks = "restarts" not in self._scans and not self.architecture.session_obstacle
        step = new if takes_chunks else 1
        ends = range(len(ids) - new + step, len(ids) + 1, step)
        # A recurrent layer that goes token by token writes over its state, which the backward pass still needs.
        overwrites_state = any(scan != "resumes" for scan in self._scans)
        with torch.autograd.graph.allow_mutation_on_saved_tensors() if overwrites_state else nullcontext():
            logits = [continuation_logits(self._model, cache, ids[None, :end], step, step)[0] for end in ends]
            log_probabilities = torch.cat(logits).float().log_softmax(1)
            labels = self._drawn(log_probabilities.detach().cpu()).to(log_probabilities.device)
            likelihood = log_probabilities.gather(1, labels.unsqueeze(1)).sum() * scale
            if not likelihood.requires_grad:
                raise _no_gradient()
            # Autograd computes only what leads to the leaves, so the weights get no gradients, whatever they require.
            return torch.autograd.grad(likelihood, leaves, allow_unused=True, materialize_grads=True)

    def _drawn(self, logits: Tensor) -> Tensor:
        """A token for each row of `[rows, vocabulary]`. It is several times faster than `torch.multinomial`."""
        totals = logits.softmax(1).cumsum(1)
        if not bool(totals[:, -1].isfinite().all()):
            raise _not_finite("logits")
        chances = torch.rand(len(totals), 1, generator=self.generator, dtype=totals.dtype) * totals[:, -1:]
        return torch.searchsorted(totals, chances, right=True)[:, 0].clamp_max(totals.shape[1] - 1)


def _probed(plan: LayerPlan, probe: Score) -> LayerPlan:
    """With the probe as its retention, if a score can have this layer's queries."""
    layer = plan.layer
    if plan.retention is None or layer.window is not None or layer.cross_attention or not layer.can_evict:
        return plan
    probed = replace(plan, retention=probe, peers=(layer.index,))
    try:
        check_layer(probed, {"retention": "calibrate"})
    except KVPluginsError:
        return plan
    return probed


def _only_row(x: Tensor) -> Tensor:
    """As a `Sample` has it: float32 on the CPU."""
    return x.detach()[0].to("cpu", torch.float32)


def _no_gradient() -> KVPluginsError:
    return KVPluginsError(
        "No gradient reaches this model's cache, and this calibration needs gradients. If its weights are quantized, "
        "calibrate it without that. The result serves the quantized model too."
    )


def _not_finite(what: str) -> KVPluginsError:
    return KVPluginsError(f"The model's {what} are not finite. Load it in bfloat16 or float32 to calibrate it.")
