"""Fills an empty prefix from what a file held, after checking that its tensors fit together."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import KVPluginsError
from .._format.paths import AnyPath
from .._format.session import Saved
from ..hf.layers import layer_devices
from .checkpoint import Checkpoint
from .prefix import MAX_CHECKPOINTS, Prefix
from .prompt import PADDING


def restore(path: AnyPath, saved: Saved, prefix: Prefix, model: Any, probe: Mapping[str, Tensor] | None) -> None:
    """`probe` is from `Served.probe`: for a model with a state of its own, it shows the shapes that this must have."""
    cache = prefix.cache
    devices = layer_devices(model, len(cache.layers))
    try:
        _check_tokens(saved)
        cache.load_state(saved.cache, devices)
        _check_cache(saved, prefix, probe)
        part_devices = {}
        for name, _ in cache.named_parts():
            layer = cache.layers[int(name.split(".")[0])]
            part_devices[name] = devices[layer.plan.layer.index]  # a looping model has several layers for one index
        prefix.checkpoints = {
            length: Checkpoint.from_tensors(tensors, cache, part_devices)
            for length, tensors in saved.checkpoints.items()
        }
        for length, checkpoint in prefix.checkpoints.items():
            if any(engine.seen != length for engine in checkpoint.engines.values()):
                raise KVPluginsError("Its checkpoints do not hold their tokens.")
    except (KVPluginsError, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise KVPluginsError(f"Cannot restore the session in {os.fspath(path)!r}. {error}") from error
    prefix.tokens = saved.tokens.clone()


def _check_tokens(saved: Saved) -> None:
    tokens = saved.tokens
    if tokens.dtype != torch.long or tokens.ndim != 2 or (saved.version == 1 and bool((tokens < PADDING).any())):
        raise KVPluginsError("Its tokens are not ids of [batch, length].")
    if len(saved.checkpoints) > MAX_CHECKPOINTS or not all(0 < at <= tokens.shape[1] for at in saved.checkpoints):
        raise KVPluginsError("Its checkpoints do not lie within its tokens.")
    if any(x.ndim and len(x) != len(tokens) for group in saved.checkpoints.values() for x in group.values()):
        raise KVPluginsError("Its checkpoints have other rows than its tokens.")


def _check_cache(saved: Saved, prefix: Prefix, probe: Mapping[str, Tensor] | None) -> None:
    cache = prefix.cache
    rows, length = saved.tokens.shape
    lengths = {layer.get_seq_length() for layer in cache.layers if layer.parts and not layer.plan.layer.cross_attention}
    if cache.get_seq_length() != length or lengths - {0, length} or (length and cache.batch_size != rows):
        raise KVPluginsError("Its cache does not hold its tokens.")
    if probe and length:
        for state in (cache.checkpoint(), *saved.checkpoints.values()):
            if _row_shapes(state) != _row_shapes(probe):
                raise KVPluginsError("Its state has other shapes than the model's.")


def _row_shapes(state: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: (x.shape[1:], x.dtype) for name, x in state.items()}
