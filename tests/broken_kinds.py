"""Faults that only show across blocks, caches or processes, or at real sizes. And sound plugins that look faulty."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from kvplugins_pages import PagedKV, Pages

import kvplugins
from broken import BROKEN, Int8, Windowed, caught_by
from kvplugins_policies.indexed import IndexStreams
from kvplugins_policies.kivi import Kivi
from kvplugins_policies.linear import LinearState
from parts import policy_for


@caught_by("codec.blocks")
class SharesScalesAcrossBlocks(Int8):
    def scale(self, x):
        return super().scale(x).amax(2, keepdim=True)


@caught_by("codec.positions")
class CountsOnFromABlocksStart(Int8):
    """Stores keys without their rotation, and of each block only where its positions start."""

    needs_positions = True

    def encode(self, x, site):
        if site.role == "values":
            return super().encode(x, site)
        offsets, is_real = torch.arange(x.shape[3]), site.positions >= 0
        start = torch.where(is_real, site.positions - offsets, -(10**6)).amax(3, keepdim=True)
        positions = torch.where(is_real, site.positions, start + offsets)
        return super().encode(site.layer.rotation.undo(x.float(), positions), site) | {"start": start}

    def decode(self, parts, site):
        x = super().decode(parts, site)
        return site.layer.rotation.apply(x, parts["start"] + torch.arange(x.shape[3])) if "start" in parts else x


@caught_by("codec.scored")
class CountsOnUnderAScore(CountsOnFromABlocksStart):
    """The same fault, as the host's own positions show it."""


@caught_by("codec.pure")
class DecodesInPlace(Int8):
    def decode(self, parts, site):
        return parts["codes"] * parts["scale"].mul_(1.001)


@caught_by("state.process")
class FlipsSignsByAHash(Int8):
    """Python hashes a string differently in each process."""

    def signs(self, site):
        generator = torch.Generator().manual_seed(hash(site.role) % 2**31)
        return torch.randint(2, (site.width,), generator=generator) * 2 - 1

    def encode(self, x, site):
        return super().encode(x * self.signs(site), site)

    def decode(self, parts, site):
        return super().decode(parts, site) * self.signs(site)


@caught_by("sizes.heads")
class KnowsEightHeads(Int8):
    def decode(self, parts, site):
        x = super().decode(parts, site)
        return x[:, torch.arange(x.shape[1]) % 8]


@caught_by("sizes.heads")
class KnowsChannelsUpTo256(Int8):
    def decode(self, parts, site):
        return super().decode(parts, site)[..., torch.arange(site.width) % 256]


@caught_by("sizes.rows")
class KnowsSixteenRows(PagedKV):
    def select(self, rows):
        super().select(rows % 16)


@caught_by("sizes.length")
class CountsInSixteenBits(PagedKV):
    @property
    def seen(self):
        return super().seen % 2**16


@caught_by("sizes.magnitudes")
class ClampsLargeNumbers(Int8):
    def encode(self, x, site):
        return super().encode(x.clamp(-1000, 1000), site)


@caught_by("sizes.magnitudes")
class FlushesSmallNumbers(Int8):
    def scale(self, x):
        return super().scale(x).clamp_min(2e-4)


@caught_by("layers.deep")
class KnowsSixtyFourLayers(Int8):
    def decode(self, parts, site):
        return super().decode(parts, site) * (site.layer.index < 64)


@dataclass(frozen=True)
class SmallKivi(Kivi):
    group_size: int = 8
    residual: int = 4
    examples = ()


@caught_by("attention.fused")
class AttentionDropsBiases(SmallKivi):
    def attend(self, attention):
        if attention.mask is not None and attention.mask.is_floating_point():
            attention.mask = attention.mask > -1e4
        return super().attend(attention)


@caught_by("attention.fused")
class AttentionAlwaysDeclines(SmallKivi):
    def attend(self, attention):
        return None


@caught_by("attention.fused")
class AttentionIgnoresTheSoftcap(SmallKivi):
    def attend(self, attention):
        return super().attend(replace(attention, softcap=None))

    def understands(self, layer):
        return ("softcap",)


@caught_by("independence.caches")
class ReturnsASharedBuffer(PagedKV):
    buffers: ClassVar = {}

    def update(self, keys, values):
        keys, values = super().update(keys, values)
        return self.buffers.setdefault(keys.shape, keys).copy_(keys), values


@caught_by("codec.pure")
class RemembersTheLargestScale(Int8):
    largest = 0.0

    def scale(self, x):
        type(self).largest = max(self.largest, float(super().scale(x).max()))
        return torch.full_like(x[..., :1], self.largest)


@caught_by("memory.released")
class KeepsItsLastInput(Int8):
    def encode(self, x, site):
        type(self).last = x.clone()
        return super().encode(x, site)


@caught_by("boundary.window")
class WindowOfARealSizeIsOneShort(Windowed):
    window = kvplugins.Window(4096)

    def __init__(self, choices):
        super().__init__(choices._replace(retention=kvplugins.Window(4095)))


@caught_by("part.appends")
class JoinsItsHistoryAtEachStep(PagedKV):
    def update(self, keys, values):
        self.pages = [super().update(keys, values)]
        return self.pages[0]


@caught_by("part.compileable")
class ClaimsToBeCompileable(Pages):
    compileable = True


@caught_by("part.estimate")
class EstimatesOnlyTheKeys(Pages):
    def nbytes(self, layer, tokens):
        return tokens * layer.heads * layer.key_dim * layer.dtype.itemsize


@caught_by("part.slots")
class NarrowsTheRecurrentState(LinearState):
    def update_recurrent(self, states, slot):
        return super().update_recurrent([x.to(self.conv(0).dtype) for x in states], slot)


@caught_by("part.slots")
class ReturnsACopyOfTheRecurrentState(LinearState):
    def recurrent(self, slot):
        return None if (state := super().recurrent(slot)) is None else state.clone()


@caught_by("part.slots")
class CountsTokensOnAnySlot(LinearState):
    def advance(self, slot):
        super().advance(0)


@caught_by("part.streams")
class WidensItsStreams(IndexStreams):
    def update(self, update):
        return super().update(replace(update, entries=update.entries.float()))


@caught_by("part.gradients")
class DetachesItsStreams(IndexStreams):
    def update(self, update):
        return super().update(update).detach()


@caught_by("plan.real")
class ServesNoRealModel(Int8):
    def for_layer(self, layer):
        return self if layer.count == 3 else None


class ClampsOutliers(Int8):
    """Right on noise of any size. A real model has channels that are far larger than the rest."""

    def encode(self, x, site):
        typical = x.float().abs().median(-1, keepdim=True).values
        return super().encode(x.float().clamp(-30 * typical, 30 * typical) if site.width > 8 else x, site)


class Signs(kvplugins.Codec):
    """So coarse that a decoded token may look more like another."""

    tolerance = 0.95
    block_tokens = residual = 2

    def encode(self, x, site):
        return {"signs": x[..., ::4] > 0, "size": x.float().abs().mean(-1, keepdim=True)}

    def decode(self, parts, site):
        x = parts["size"].new_zeros(*parts["size"].shape[:4], site.width)
        x[..., ::4] = (2 * parts["signs"] - 1) * parts["size"]
        return x


class Page(torch.nn.Module):
    def __init__(self, keys, values):
        super().__init__()
        self.register_buffer("keys", keys)
        self.register_buffer("values", values)

    def __iter__(self):
        return iter((self.keys, self.values))


class PagesInModules(PagedKV):
    def update(self, keys, values):
        self.pages.append(Page(keys.clone(), values.clone()))
        return self.read()


UNUSUAL = {"signs": Signs, "modules": policy_for(PagesInModules)}


@kvplugins.hookimpl
def register_policies():
    """For a new process, which finds policies only through entry points."""
    return {name: policy for name, (policy, _) in BROKEN.items()}
