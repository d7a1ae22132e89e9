"""The tables of `calibrated`, rearranged on their device for the Triton kernel. They are made once for a layer."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from .transform import Coder, Transform
from .triton_variant import width_of

HEADROOM = 256.0
"""Numbers of about 1 are multiplied by this before they become float16, so that small ones keep their digits."""


class Bases(NamedTuple):
    """Addresses. Key channels are in pairs that turn together, `[2, pairs]`; the others make pairs that do not turn.

    The pairs are filled up with channels that the keys do not have, and whose basis is 0.
    """

    channels: int
    """int32 `[2, pairs]`."""
    rates: int
    """int32 `[pairs]`."""
    fast_pairs: int
    """A number, not an address."""
    key_basis: int
    """`[heads, 2, pairs, key width]`, divided by `key_gains`. It is float16 unless the products are float32."""
    key_gains: int
    """float32 `[heads, 2, pairs]`."""
    key_mean: int
    """float32 `[heads, 2, pairs]`: the calibration's mean, in channels."""
    value_basis: int
    """float32 `[heads, dim, dim]`."""
    value_mean: int
    """float32 `[heads, dim]`, in coordinates."""
    head_bytes: int
    """int32 `[2, heads]`, for keys and values."""


NO_BASES = Bases(*[0] * len(Bases._fields))


@dataclass
class _Made:
    bases: Bases
    alive: list[Tensor]
    done: "torch.cuda.Event | None"
    streams: set[int]
    """Those whose work is sure to come after the tables are written."""


_known: WeakKeyDictionary[Transform, dict[bool, _Made]] = WeakKeyDictionary()


def bases_of(transform: Transform, is_float32: bool, stream: int) -> Bases | None:
    """None if they would have to be made while a CUDA graph is captured, which would only record the making."""
    known = _known.get(transform) or _known.setdefault(transform, {})
    made = known.get(is_float32)
    if made is None or stream not in made.streams:
        if transform.keys.basis.is_cuda and torch.cuda.is_current_stream_capturing():
            return made.bases if made else None  # torch waits for the device before it captures
        made = made or known.setdefault(is_float32, _made_to_last(transform, is_float32))
        if made.done:
            made.done.wait()  # the stream waits, and not the host
        made.streams.add(stream)
    return made.bases


def _made_to_last(transform: Transform, is_float32: bool) -> _Made:
    """On CUDA another thread makes the tables.

    While `torch.compile` warms up a CUDA graph, this thread allocates from the graph's pool, where nothing lasts.
    """
    device = transform.keys.basis.device
    if device.type != "cuda":
        return _made(transform, is_float32)

    def make(stream: "torch.cuda.Stream") -> _Made:
        with torch.cuda.stream(stream):
            return _made(transform, is_float32)

    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(make, torch.cuda.current_stream(device)).result()


def _made(transform: Transform, is_float32: bool) -> _Made:
    keys, values, device = transform.keys, transform.values, transform.keys.basis.device
    dim = keys.basis.shape[1]
    channels, rates = _in_pairs(keys)
    basis = pad(keys.basis, (0, channels.numel() - dim)).index_select(2, channels.flatten()).mT
    gains = (basis.abs().amax(2) / HEADROOM).clamp_min(torch.finfo(torch.float32).tiny)
    scaled = pad(basis / gains.unsqueeze(2), (0, width_of(dim) - dim))
    head_bytes = torch.tensor([keys.head_bytes, values.head_bytes], dtype=torch.int32, device="cpu")
    tensors = {
        "channels": channels.int(),
        "rates": rates,
        "key_basis": scaled if is_float32 else scaled.half(),
        "key_gains": gains,
        "key_mean": (basis * keys.mean.unsqueeze(1)).sum(2),
        "value_basis": values.basis,
        "value_mean": values.mean,
        "head_bytes": (head_bytes.pin_memory() if device.type == "cuda" else head_bytes).to(device, non_blocking=True),
    }
    tensors = {name: x.contiguous() for name, x in tensors.items()}
    addresses = {name: x.data_ptr() for name, x in tensors.items()}
    done = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
    bases = Bases(fast_pairs=keys.turning.fast_pairs if keys.turning else 0, **addresses)
    return _Made(bases, [*tensors.values()], done, set())


def _in_pairs(keys: Coder) -> tuple[Tensor, Tensor]:
    """The channels `[2, pairs]`, and their rates."""
    pairs, device = width_of(width_of(keys.basis.shape[1]) // 2), keys.basis.device
    if keys.turning is None:
        return torch.arange(2 * pairs, device=device).view(2, -1), torch.zeros(pairs, dtype=torch.int32, device=device)
    turning = keys.turning.channels
    turns = torch.zeros(2 * pairs, dtype=torch.int32, device=device).index_fill_(0, turning.flatten(), 1)
    others = turns.argsort(stable=True)[: 2 * pairs - turning.numel()]
    return torch.cat([turning, others.view(-1, 2)]).T, pad(keys.turning.rates, (0, pairs - len(turning)))
