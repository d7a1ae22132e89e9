"""Caches on the meta device, which stands for a GPU, and what each of their updates asks of it."""

import random
from dataclasses import dataclass
from functools import cache

import torch

import kvplugins
from counting import counting, meta_as_cuda
from kvplugins._storage.choices import Choices
from kvplugins._storage.engine import Engine
from kvplugins_policies.calibrated import Calibrated
from kvplugins_policies.kernels.transform import Coder
from kvplugins_policies.kernels.turning import turning_of

META = torch.device("meta")
LAYER = kvplugins.Layer(index=0, count=1, kind="full_attention", parts=("kv",), fusable=True)


def rotation(dim):
    return kvplugins.Rotation(frequencies=tuple(1e4 ** (-2 * pair / dim) for pair in range(dim // 2)))


@cache
def meta_coder(heads, dim, turns):
    """With the tables that a first use derives, since those need contents."""
    on_cpu = turning_of(rotation(dim), torch.device("cpu"))
    turning = turning_of(rotation(dim), META)
    vars(turning)["by_channel"] = on_cpu.by_channel.to(META)
    basis = torch.empty(heads, dim, dim, device=META)
    head_bytes = tuple(random.Random(0).choices(range(1, dim // 2), k=heads))
    coder = Coder(basis=basis, mean=basis[:, 0].clone(), head_bytes=head_bytes, turning=turning if turns else None)
    vars(coder)["analysis"] = basis
    return coder


@dataclass(frozen=True)
class MetaCalibrated(Calibrated):
    def _coder(self, site, x):
        return meta_coder(x.shape[1], site.width, site.role == "keys")


def counted_updates(codec, lengths, rows=16, heads=8, dim=128, padding=0, window=None):
    """The counts of each update. Tokens and position ids come as a model gives them. `padding` is in columns."""
    engine, found = Engine(Choices(LAYER, codec, window or kvplugins.Window(), None)), []
    for length in lengths:
        keys, values = torch.empty(2, rows, length, heads, dim, dtype=torch.bfloat16, device=META).transpose(2, 3)
        if engine.seen < padding:
            engine.mark_padding(torch.empty(rows, length, dtype=torch.bool, device=META))
        engine.mark_position_ids(torch.empty(rows, length, dtype=torch.int64, device=META))
        with meta_as_cuda(), counting() as counts:
            engine.update(keys, values)
        found.append(counts)
    return found
