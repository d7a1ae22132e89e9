"""Runs one side of a diff, and notes what its cache hands to the model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._plan import Plan
from ..hf.build import build_cache
from ..hf.cache import PluginCache
from ..hf.forward import feed

Place = tuple[int | None, str]
"""A layer and a part."""
Span = tuple[int, Tensor]
"""A position among a row's real tokens, and `[positions, features]` from there on."""
Observation = dict[Place, list[Span]]
"""For each place, in the order of the model, a span for each row."""


class Side:
    """A batch on one cache, or with `alone`, each row without its padding on a cache of its own."""

    def __init__(self, model: Any, plan: Plan, mask: Tensor, alone: bool = False, one_by_one: bool = False) -> None:
        paddings = (mask == 0).sum(1).tolist()
        self._one_by_one = one_by_one
        if alone:
            self._runs = [(_Run(model, plan, [0]), slice(row, row + 1), skip) for row, skip in enumerate(paddings)]
        else:
            self._runs = [(_Run(model, plan, paddings), slice(None), 0)]

    def advance(self, ids: Tensor) -> Observation:
        """Feed the tokens of `ids` that are new."""
        observation: Observation = {}
        for run, rows, skip in self._runs:
            for place, spans in run.advance(ids[rows, skip:], self._one_by_one).items():
                observation.setdefault(place, []).extend(spans)
        return dict(sorted(observation.items(), key=lambda item: torch.inf if item[0][0] is None else item[0][0]))


class _Run:
    def __init__(self, model: Any, plan: Plan, paddings: list[int]) -> None:
        self._model, self._paddings, self._length = model, paddings, 0
        self._cache: Any = build_cache(plan)
        self._cache.update, self._cache.update_compressed_states = self._update, self._update_stream
        self._seen: Observation = {}

    def advance(self, ids: Tensor, one_by_one: bool) -> Observation:
        self._seen, length = {}, ids.shape[1]
        mask = (torch.arange(length) >= torch.tensor(self._paddings).unsqueeze(1)).long().to(ids.device)
        for end in range(self._length + 1, length + 1) if one_by_one else [length]:
            logits = feed(self._model, self._cache, ids[:, :end], mask[:, :end], end - self._length)
            self._length = end
        latest = partial(self._note, offset=length - 1)
        for index, layer in enumerate(self._cache.layers):
            for name, x in layer.parts["state"].state().items() if "state" in layer.parts else ():
                if x.ndim > 1 and x.is_floating_point():
                    latest((index, f"state {name}"), x.unsqueeze(1))
        latest((None, "logits"), logits)
        return self._seen

    def _note(self, place: Place, x: Tensor, offset: int) -> None:
        """Note `[batch, tokens, ...]` that starts at the column `offset`, after what earlier forwards gave."""
        spans = []
        for row, padding in enumerate(self._paddings):
            start = max(offset - padding, 0)
            tokens = x[row, max(padding - offset, 0) :].flatten(1).to("cpu", torch.float32, copy=True)
            if place in self._seen:
                earlier_start, earlier = self._seen[place][row]
                start, tokens = earlier_start, torch.cat([earlier[: start - earlier_start], tokens])
            spans.append((start, tokens))
        self._seen[place] = spans

    def _update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if key_states is None:
            return key_states, value_states
        layer = self._cache.layers[layer_idx]
        offset = layer.get_mask_sizes(key_states.shape[2])[1]
        result = PluginCache.update(self._cache, key_states, value_states, layer_idx)
        for role, x in zip(("keys", "values"), result):
            self._note((layer_idx, role), x[:, :, : layer.get_seq_length() - offset].transpose(1, 2), offset)
        return result

    def _update_stream(
        self, states: Tensor, layer_idx: int, attention_mask: Tensor, query_length: int, group_size: int = 1,
        name: str = "indexer", **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        stream = PluginCache.update_compressed_states(
            self._cache, states, layer_idx, attention_mask, query_length, group_size, name, **kwargs
        )
        # Streams hold no padding. Only complete groups count, and each stands for the positions of its tokens.
        complete = (attention_mask[:, -1] // group_size).tolist()
        self._seen[layer_idx, f"index {name}"] = [
            (0, entries[:count].float().cpu().repeat_interleave(group_size, 0))
            for entries, count in zip(stream, complete)
        ]
        return stream
