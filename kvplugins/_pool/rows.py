"""A pool keeps single rows. This takes a batch apart, and puts the caches of its rows together again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._architecture import rope_switch_length
from .._errors import Unservable
from .._parts import KVPart, Part
from .._plan import LayerPlan, Plan
from .._policy import Retention, Window
from .._session.prefix import Prefix
from .._session.prompt import Prompt
from .._storage.engine import Engine
from ..hf.forward import takes_position_ids

# The rows compute their prompts one after another, which many short ones would not repay.
_MANY_ROWS = 16
_SHORT_TOKENS = 128
_CANNOT_PAD = "padding, on a model or under a policy that cannot add it to a kept row"


def is_single(prompt: Prompt) -> bool:
    """Whether it is as the pool keeps prompts: one row, without padding."""
    return len(prompt.ids) == 1 and bool(prompt.mask.all())


def taken_apart(model: Any, plan: Plan, prompt: Prompt) -> list[Prompt]:
    """Each row without its padding. Raises `Unservable` if their caches could not be put together."""
    architecture = plan.architecture
    mask = prompt.mask.cpu().bool()
    is_padded = not mask.all()
    lengths = mask.sum(1).tolist()
    if prompt.images:
        raise Unservable("images, in a batch or with padding")
    if (mask[:, :-1] & ~mask[:, 1:]).any():
        raise Unservable("padding after a real token")
    if min(lengths) < 2 or (len(lengths) > _MANY_ROWS and sum(lengths) < _SHORT_TOKENS * len(lengths)):
        raise Unservable("a batch of short rows")
    if rope_switch_length(architecture, mask) and (architecture.rope_drifts or is_padded):
        raise Unservable("a batch whose longest row changes the rotation of all")
    if is_padded and not _can_pad_model(model, plan):
        raise Unservable(_CANNOT_PAD)
    return [
        Prompt(model, prompt.ids[row : row + 1, -length:], prompt.mask[row : row + 1, -length:])
        for row, length in enumerate(lengths)
    ]


def _can_pad_model(model: Any, plan: Plan) -> bool:
    """Whether a row that was computed without padding is right once padding is put before it."""
    has_keys = any(layer.retention is not None for layer in plan.layers)
    if has_keys and not takes_position_ids(model):  # it would count the padding among the positions
        return False
    carrier = plan.architecture.carrier
    if carrier is not None and carrier.reads_mask:
        return False
    return all(_can_pad(layer) for layer in plan.layers)


def _can_pad(layer: LayerPlan) -> bool:
    return not isinstance(layer.retention, Retention) and "index" not in (layer.layer.parts or ())


def put_together(batch: Prefix, rows: Sequence[Prefix], prompt: Prompt) -> None:
    """Fill an empty prefix with all columns of `prompt` but the last, from `rows` that hold their part of those."""
    cache = batch.cache
    width = len(prompt) - 1
    is_padded = not bool(prompt.mask.all())
    lack_one_token = [len(row) + 1 for row in rows] == prompt.mask.sum(1).tolist()
    if not lack_one_token or len(rows[0].cache.layers) != len(cache.layers):
        raise Unservable("a batch, on a model whose rows cannot be put together")
    cache.set_attention_mask(prompt.mask[:, :width])
    for index, layer in enumerate(cache.layers):
        for name, part in layer.parts.items():
            sources = [row.cache.layers[index].parts[name] for row in rows]
            if not sources[0].seen:
                continue
            # States are joined as they are stored, if they can be. Other keys and values are read and written again.
            needs_padding = is_padded and name == "kv"
            state = None if needs_padding else _joined_states(sources, width)
            if state:
                part.load_state(state)
            elif name == "kv" and _can_pad(layer.plan):
                keys, values = zip(*(_all_columns(source, layer.plan, width) for source in sources))
                cache.update(torch.cat(keys), torch.cat(values), index)
            else:
                raise Unservable("a batch, under a policy whose rows cannot be put together")
    cache.set_attention_mask(None)
    cache.status.rows = len(rows)
    batch.fed(prompt.tokens[:, :width])


def _joined_states(parts: Sequence[Part], width: int) -> dict[str, Tensor] | None:
    """The parts' states as one, if they have the same shapes. A scalar that is each one's length becomes `width`."""
    states = [part.state() for part in parts]
    shapes = [{name: x.shape for name, x in state.items()} for state in states]
    if any(others != shapes[0] for others in shapes):
        return None
    device = parts[0].device if isinstance(parts[0], Engine) else None  # an offloaded state lies elsewhere
    joined = {}
    for name, first in states[0].items():
        tensors = [state[name] for state in states]
        if first.ndim:
            joined[name] = torch.cat(tensors).to(device)
        elif all(x == part.seen for x, part in zip(tensors, parts)):
            joined[name] = torch.full_like(first, width)
        elif all(x == first for x in tensors):
            joined[name] = first
        else:
            return None
    return joined


def _all_columns(part: KVPart, plan: LayerPlan, width: int) -> tuple[Tensor, Tensor]:
    """Keys and values for `width` columns. Padding, and tokens that a window has passed, repeat a held token."""
    tokens = part.read()
    if tokens is None:
        raise Unservable(_CANNOT_PAD)
    keys, values = tokens
    evicted = part.seen - keys.shape[2]
    if evicted and not isinstance(part, Engine):  # only of the host's storage is it known which tokens went
        raise Unservable(_CANNOT_PAD)
    sinks = plan.retention.sinks if isinstance(plan.retention, Window) else 0
    positions = torch.arange(part.seen - width, part.seen, device=keys.device).clamp_min(0)
    columns = torch.where(positions < sinks, positions, (positions - evicted).clamp_min(sinks))
    return keys.index_select(2, columns), values.index_select(2, columns)
