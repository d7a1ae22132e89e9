"""A spec on a loaded model: its plan, its calibration, and what it gives its cache for a passage of English."""

import argparse
import difflib
from functools import cached_property
from typing import Any
from unittest import SkipTest, mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoTokenizer

import kvplugins

from ._oracle import Activations
from ._subject import Subject

KIND = "real"
_SHORTEST = 256
_LATER_TOKENS = 32  # that the checks feed after their prompt


class RealSubject(Subject):
    """Its one kind of model is `KIND`. The number of a token is its place in the passage, from 1."""

    def __init__(self, spec: str, model: Any) -> None:
        self.model = model
        super().__init__(spec, str(model.device))

    def _plan(self) -> None:
        try:
            self.plans[KIND] = kvplugins.plan(self.model, self.spec)
        except kvplugins.KVPluginsError as error:
            self._errors.append(error)

    def check_usable(self) -> None:
        super().check_usable()
        if self.plans[KIND].architecture.encoder_decoder:
            raise kvplugins.KVPluginsError("The conformance suite takes no encoder-decoder. Name a causal model.")

    def kinds(self) -> list[str]:
        if not self.plans:
            raise SkipTest(str(self._errors[0]))
        self.check_usable()
        return [KIND]

    def cache(self, kind: str, width: int = 0, heads: int = 0) -> Any:
        return kvplugins.make_cache(self.model, self.spec)

    def reproduction(self, kind: str, program: list[Any]) -> str:
        return (
            f"    from kvplugins_conformance import replay\n    replay({self.spec!r}, {kind!r}, {program}, model=model)"
        )

    @cached_property
    def ids(self) -> Tensor:
        """`[1, tokens]`: a passage past every boundary of the spec, if the model has positions for that."""
        config = self.model.config.get_text_config(decoder=True)
        length = max(self.long, self.sealing_prompt, _SHORTEST) + _LATER_TOKENS
        length = min(length, getattr(config, "max_position_embeddings", None) or length)
        return _passage(self.model, config.vocab_size, length).unsqueeze(0).to(self.device)

    @cached_property
    def activations(self) -> dict[int, Activations]:
        return _recorded(self.model, self.ids)


def _passage(model: Any, vocabulary: int, length: int) -> Tensor:
    """Prose from Python's own library. A model that has no tokenizer beside it gets random ids."""
    text = "\n\n".join(x.__doc__ or "" for x in (difflib.SequenceMatcher, argparse, difflib.Differ, difflib.ndiff))
    try:
        ids = AutoTokenizer.from_pretrained(model.name_or_path, local_files_only=True)(text).input_ids
    except Exception:  # the hub and each kind of tokenizer have types of their own
        ids = []
    if len(set(ids)) < 20 or max(ids) >= vocabulary:
        return torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(0))
    return torch.tensor(ids).repeat(length // len(ids) + 1)[:length]


class _Recorder(TorchFunctionMode):
    """Notes the first keys and values of each layer, and the queries of the attention that follows them."""

    def __init__(self, cache: Any) -> None:
        super().__init__()
        self._update, self._layer = cache.update, -1
        self.tokens: dict[int, tuple[Tensor, Tensor]] = {}
        self.queries: dict[int, Tensor] = {}

    def update(self, keys: Tensor | None, values: Tensor | None, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if keys is not None and values is not None:
            self._layer = layer_idx
            self.tokens.setdefault(layer_idx, (keys.clone(), values.clone()))
        return self._update(keys, values, layer_idx, *args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention and args:
            self.queries.setdefault(self._layer, args[0].clone())
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def _recorded(model: Any, ids: Tensor) -> dict[int, Activations]:
    cache = kvplugins.make_cache(model)
    recorder = _Recorder(cache)
    with mock.patch.object(cache, "update", recorder.update), recorder:
        model(ids, cache=cache, use_cache=True)
    recorded = {}
    for index, (keys, values) in recorder.tokens.items():
        queries = recorder.queries.get(index)
        if queries is None or queries.shape[2:] != keys.shape[2:] or queries.shape[1] % keys.shape[1]:
            queries = keys.roll(1, 2)  # as under eager or latent attention, where no queries meet these keys in SDPA
        # Token number 1 is the first of the passage.
        recorded[index] = Activations(*(x[0].transpose(0, 1).roll(1, 0).cpu() for x in (keys, values, queries)))
    return recorded
