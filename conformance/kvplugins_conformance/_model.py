"""Plays the model: feeds one step to each part of a cache in the way that transformers' models do."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ._oracle import CONV_WIDTH, DECAY, FEATURES, GROUP, Format, Token, features, mask_of, scale_of
from ._subject import attends, has_plain_retention, sealing


@dataclass
class Answer:
    """What one layer of a cache answered."""

    span: tuple[int, int] = (0, 0)
    kv: tuple[Tensor, Tensor] | None = None
    others: dict[str, Tensor] = field(default_factory=dict)
    inputs: list[Tensor] = field(default_factory=list)
    positions: Tensor | None = None
    """Under a score and a codec, where the held tokens say they are from. The host's own mask goes by this."""
    query: Tensor | None = None
    """Under a `Score` or a `Selection`, the layer attends too."""
    output: Tensor | None = None
    """`[batch, query heads, queries, value dim]`."""
    _plain: tuple[Tensor, Tensor] | None = field(default=None, init=False)

    def plain(self) -> tuple[Tensor, Tensor]:
        """The keys and values, decoded and on the CPU."""
        if self._plain is None:
            assert self.kv is not None
            self._plain = self.kv[0].detach().cpu().clone(), self.kv[1].detach().cpu().clone()
        return self._plain


def feed(
    cache: Any,
    earlier: list[list[Token]],
    new: list[list[Token]],
    form: Format,
    device: torch.device,
    grad: bool = False,
) -> list[Answer]:
    count = len(new[0])
    mask = mask_of(earlier, new).to(device)
    cache.set_attention_mask(mask)
    cache.get_mask_sizes(count, 0)  # where a cache refuses a step whole
    spans = {at: cache.get_mask_sizes(count, at) for at, layer in enumerate(cache.layers) if attends(layer.plan)}
    answers = [Answer(layer.get_mask_sizes(count)) for layer in cache.layers]
    for index, (layer, answer) in enumerate(zip(cache.layers, answers)):
        if "state" in layer.parts or "index" in layer.parts:
            x = torch.stack([features(row) for row in new]).to(device)
        if "state" in layer.parts:
            _feed_state(cache, index, x.clone().requires_grad_(grad), answer)
        if "kv" in layer.parts and not layer.plan.layer.cross_attention:
            own = form.of_layer(layer.plan)
            sides = zip(*(own.contents(row) for row in new))
            keys, values = (torch.stack(side).to(device).requires_grad_(grad) for side in sides)
            if has_plain_retention(layer.plan) and sealing(layer.plan):
                answer.positions = layer.parts["kv"].state().get("positions")
            answer.kv = cache.update(keys, values, index)
            answer.inputs[:0] = keys, values
            if attends(layer.plan) and own.keys == own.values:
                query = torch.stack([own.queries(row) for row in new]).to(device)
                _attend(query, _causal(mask, count, *spans[index]), answer)
        if "index" in layer.parts:
            _feed_stream(cache, index, x, mask, "indexer", 1, answer)
            _feed_stream(cache, index, x, mask, "compressor", GROUP, answer)
    return answers


def _causal(mask: Tensor, count: int, length: int, offset: int) -> Tensor:
    """`[batch, 1, count, length]`, as transformers makes it from the padding `mask` and the mask sizes."""
    columns = torch.arange(offset, offset + length, device=mask.device)
    return (columns <= columns[-count:, None]) & mask[:, None, None, columns]


def _attend(query: Tensor, visible: Tensor, answer: Answer) -> None:
    assert answer.kv is not None
    attend = ALL_ATTENTION_FUNCTIONS.get_interface("sdpa", None)
    module = SimpleNamespace(
        num_key_value_groups=query.shape[1] // answer.kv[0].shape[1], is_causal=True, training=False
    )
    answer.query = query.clone()
    answer.output = attend(module, query, *answer.kv, visible, scaling=scale_of(query))[0].transpose(1, 2)
    answer.inputs.append(query)


def _feed_state(cache: Any, index: int, x: Tensor, answer: Answer) -> None:
    conv, state = cache.get_conv_state(index), cache.get_recurrent_state(index)
    inputs = x.mT
    if conv is not None and x.shape[1] == 1 and not cache.is_recording_past(index) and not x.requires_grad:
        conv.copy_(torch.cat([conv[..., 1:], inputs], -1))
        cache.increase_count(index, 0)
    else:
        joined = cache.update_conv_state(inputs, index, conv_kernel_size=CONV_WIDTH)
        answer.others["convolution inputs"] = joined.clone()
    # The state after each token, of which a model hands over all while the past is recorded, and else the last.
    decays = DECAY ** torch.arange(x.shape[1] + 1.0, device=x.device)
    state = x.new_zeros(len(x), FEATURES) if state is None else state
    ends = range(1, x.shape[1] + 1) if cache.is_recording_past(index) else [x.shape[1]]
    states = [decays[end] * state + decays[:end].flip(0) @ x[:, :end] for end in ends]
    cache.update_recurrent_state(states if len(states) > 1 else states[0], index)
    answer.others["convolution state"] = cache.get_conv_state(index).clone()
    answer.others["recurrent state"] = cache.get_recurrent_state(index).clone()
    answer.inputs += [inputs, *states]


def _feed_stream(cache: Any, index: int, x: Tensor, mask: Tensor, name: str, group: int, answer: Answer) -> None:
    """Each entry is the sum of a group of real tokens. Only streams of larger groups have a tail."""
    count = x.shape[1]
    counts = torch.nn.functional.pad(mask.cumsum(1), (1, 0))
    held = cache.get_compression_tail(index, name)
    groups, tail = x.new_zeros(len(x), -(-count // group) + 1, group, FEATURES), x.new_zeros(len(x), group, FEATURES)
    for row in range(len(x)):
        open_tokens = x[row, :0] if held is None else held[row, : int(counts[row, -count - 1]) % group]
        raw = torch.cat([open_tokens, x[row, mask[row, -count:]]])
        groups[row].view(-1, FEATURES)[: len(raw)] = raw
        tail[row] = groups[row, len(raw) // group]
    groups = groups[:, :-1]
    entries, extras = groups.sum(2), {"tail": tail, "groups": groups} if group > 1 else {}
    answer.others[name] = cache.update_compressed_states(entries, index, counts, count, group, name, **extras).clone()
    answer.inputs += [entries, tail]
