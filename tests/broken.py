"""Policies with one planted fault each. `BROKEN` names the check that must catch it."""

from collections import deque
from dataclasses import dataclass

import torch
from kvplugins_pages import PagedKV

import kvplugins
from kvplugins._storage.engine import Engine
from kvplugins_policies.indexed import IndexStreams
from kvplugins_policies.kivi import Kivi
from kvplugins_policies.linear import LinearState
from kvplugins_policies.static import StaticKV
from parts import Quantized, policy_for

BROKEN = {}


def caught_by(check):
    """Register a policy, or a part, for which a policy is made."""

    def register(faulty):
        BROKEN[faulty.__name__] = (faulty if issubclass(faulty, kvplugins.Policy) else policy_for(faulty)), check
        return faulty

    return register


def entry_point(folder, *modules):
    """Make `folder` install these plugins, in any new process that has it on its path."""
    (info := folder / "faults-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faults\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(["[kvplugins]", *(f"{name} = {name}" for name in modules)]))
    return folder


class Windowed(Engine):
    window = kvplugins.Window(4)


@dataclass(frozen=True)
class Int8(kvplugins.Codec):
    tolerance = 0.02
    block_tokens = residual = 4

    def scale(self, x):
        return x.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 127

    def encode(self, x, site):
        scale = self.scale(x.float())
        return {"codes": (x / scale).round().clamp(-127, 127).to(torch.int8), "scale": scale.expand(*x.shape[:4], 1)}

    def decode(self, parts, site):
        return parts["codes"] * parts["scale"]


@caught_by("boundary.window")
class ShiftsOneStepEarly(Windowed):
    def update(self, keys, values):
        keys, values = super().update(keys, values)
        if self.seen == 4:
            keys, values = (torch.cat([x[:, :, 1:], x[:, :, -1:]], 2) for x in (keys, values))
        return keys, values


@caught_by("boundary.window")
class WindowOfOneKeepsAll(PagedKV):
    window = kvplugins.Window(1)


@caught_by("boundary.window")
class TruncatesLongChunks(Windowed):
    def update(self, keys, values):
        return tuple(x[:, :, -4:] for x in super().update(keys, values))


@caught_by("memory.bounded")
class KeepsThePrefillAlive(Windowed):
    def update(self, keys, values):
        if not self.seen:
            self.latest = keys[:, :, -3:]
        return super().update(keys, values)


@caught_by("memory.bounded")
class NeverStopsRecording(Windowed):
    def stop_recording(self):
        pass


@caught_by("mask.sizes")
class CountsHeldTokensAsSeen(Windowed):
    def mask_span(self, tokens):
        return self.held + tokens, 0


@caught_by("mask.overflow")
class CountsAnOverflow(StaticKV):
    def mask_span(self, tokens):
        return self.max_length, 0

    def update(self, keys, values):
        if self.seen and self.seen + keys.shape[2] > self.max_length:
            self._buffers.seen.set(self.seen + keys.shape[2])
        return super().update(keys, values)


@caught_by("reset.empty")
class ZeroesButKeepsTheLength(PagedKV):
    def reset(self):
        self.pages = [(keys * 0, values * 0) for keys, values in getattr(self, "pages", [])]


@caught_by("reset.stale")
class ResetForgetsTheCodes(Quantized):
    def reset(self):
        self.stale = self.state()["keys.blocks.codes"] if getattr(self, "_history", None) and self.blocks else None
        super().reset()

    def update(self, keys, values):
        result = super().update(keys, values)
        if self.stale is not None and self.blocks:
            self._history.store.sealed.pieces[0].stored["keys.codes"][:, :, :1] = self.stale[:, :, :1]
        return result


@caught_by("reset.stale")
class ResetForgetsTheStreams(IndexStreams):
    def reset(self):
        streams = getattr(self, "_streams", {})
        super().reset()
        self.stale = {name: stream.entries[:, :1].clone() for name, stream in streams.items()}

    def update(self, update):
        stream = super().update(update)
        stream[:, :1] += self.stale.pop(update.name, 0)
        return stream


@caught_by("reset.stale")
class ResetForgetsTheRecurrentState(LinearState):
    def reset(self):
        recurrent = self._recurrent
        super().reset()
        self._recurrent = recurrent


@caught_by("reset.new_shape")
class ResetKeepsTheBatchSize(PagedKV):
    def reset(self):
        self.pages = [(keys[:, :, :0], values[:, :, :0]) for keys, values in getattr(self, "pages", [])[:1]]


@caught_by("reset.recording")
class ResetKeepsRecording(Windowed):
    def reset(self):
        recording = getattr(self, "_recording", False)
        super().reset()
        self._recording = recording


@caught_by("dtype.kept")
class DowncastsFloat32Keys(PagedKV):
    def update(self, keys, values):
        return super().update(keys.half().to(keys.dtype), values)


@caught_by("dtype.mixed")
class GivesValuesTheDtypeOfKeys(PagedKV):
    def update(self, keys, values):
        return super().update(keys, values.to(keys.dtype))


@caught_by("crop.sealed")
class CropMissesSealedBlocks(Quantized):
    def crop(self, tokens):
        missed = max(tokens - self._history.store.exact.length, 0) if self._history else 0
        super().crop(tokens - missed)
        if missed:
            self._history.seen -= missed


@caught_by("crop.latest")
class CropDropsWholePages(PagedKV):
    def crop(self, tokens):
        self.pages = self.pages[:-1] if tokens else self.pages


@caught_by("crop.refused")
class CropsAWindowThatHasMovedOn(Windowed):
    def can_crop(self, tokens):
        return tokens <= self.seen


@caught_by("crop.refused")
class CropsStateThatWasNotRecorded(LinearState):
    def can_crop(self, tokens):
        return True

    def crop(self, tokens):
        super().crop(tokens) if super().can_crop(tokens) else self._count(-tokens)


@caught_by("crop.recorded")
class EvictsWhileRecording(Windowed):
    def start_recording(self):
        pass


@caught_by("crop.recorded")
class CropForgetsTheTail(IndexStreams):
    def rewind(self, seen, checkpoint):
        super().rewind(seen, {})


@caught_by("rows.select")
class MovesOnlyTheTail(Quantized):
    def select(self, rows):
        unmoved = self._history.store.sealed.fork()
        super().select(rows)
        self._history.store.sealed = unmoved


@caught_by("rows.recorded")
class LeavesTheRecordedPastBehind(LinearState):
    def _groups(self):
        return [self._conv, self._recurrent]


@caught_by("independence.rows")
class SharesScalesAcrossRows(Int8):
    def scale(self, x):
        return super().scale(x).amax(0, keepdim=True)


@caught_by("independence.padding")
class LetsPaddingIntoScales(Quantized):
    def mark_padding(self, real):
        pass


@caught_by("independence.padding")
class TakesPaddingForSinks(Engine):
    window = kvplugins.Window(4, sinks=2)

    def mark_padding(self, real):
        pass


@caught_by("error.tolerance")
class ClaimsToBeExact(Int8):
    tolerance = 0


@caught_by("error.tolerance")
class UnderstatesItsError(Int8):
    tolerance = 0.001


@caught_by("error.tolerance")
class ReturnsNewTokensQuantized(Quantized):
    def update(self, keys, values):
        super().update(keys, values)
        return self.read()


@caught_by("error.range")
class DividesByZero(Int8):
    def encode(self, x, site):
        scale = x.float().abs().amax(-1, keepdim=True)
        return {"codes": (x / scale).half(), "scale": scale}


@caught_by("error.range")
class HasAFixedScale(Int8):
    def scale(self, x):
        return torch.full_like(x[..., :1], 5 / 127)


@caught_by("error.drift")
class EncodesEverythingAgain(Quantized):
    def update(self, keys, values):
        if self.blocks:
            held = [x.clone() for x in self.read()]
            self.reset()
            super().update(*held)
        return super().update(keys, values)


@caught_by("inputs.shapes")
class NeedsHeadsInMultiplesOfEight(Int8):
    def scale(self, x):
        return super().scale(x.unflatten(-1, (-1, 8)).flatten(-2))


@caught_by("inputs.unchanged")
class KeepsAViewOfItsInputs(PagedKV):
    def update(self, keys, values):
        self.pages.append((keys, values))
        return self.read()


@caught_by("inputs.unchanged")
class OverwritesItsInputs(PagedKV):
    def update(self, keys, values):
        result = super().update(keys, values)
        keys.zero_()
        return result


@caught_by("inputs.modes")
class CutsGradients(PagedKV):
    def update(self, keys, values):
        return super().update(keys.detach(), values.detach())


@caught_by("state.copy")
class CopiesShareStorage(PagedKV):
    def __deepcopy__(self, memo):
        return self


@caught_by("state.round_trip")
class StateLeavesOutThePadding(Engine):
    window = kvplugins.Window(4, sinks=2)

    def state(self):
        return {name: x for name, x in super().state().items() if name != "real"}


@caught_by("state.checkpoint")
class CheckpointsAreViews(LinearState):
    def checkpoint(self):
        return self.state()


@caught_by("memory.nbytes")
class HidesItsSpareRoom(Engine):
    @property
    def nbytes(self):
        return sum(x.nbytes for x in self.state().values())


@caught_by("attention.fused")
@dataclass(frozen=True)
class AttentionIgnoresTheMask(Kivi):
    examples = ()

    def attend(self, attention):
        attention.mask = None
        return super().attend(attention)


@caught_by("attention.fused")
@dataclass(frozen=True)
class AttentionIgnoresSinks(Kivi):
    examples = ()
    exact_first: int = 0

    def attend(self, attention):
        attention.first_columns = attention.keys.first = attention.values.first = None
        return super().attend(attention)


@caught_by("attention.fused")
@dataclass(frozen=True)
class AttentionMasksAllHeadsAlike(Kivi):
    examples = ()

    def attend(self, attention):
        attention.mask = None if attention.mask is None else attention.mask[:, :1]
        return super().attend(attention)


@caught_by("error.range")
class SquaresInFloat16(Int8):
    def scale(self, x):
        return x.square().amax(-1, keepdim=True).sqrt().float().clamp_min(1e-12) / 127

    def encode(self, x, site):
        scale = self.scale(x)
        return {"codes": (x / scale).round().clamp(-127, 127).to(torch.int8), "scale": scale}


@caught_by("boundary.long")
class CountsInFloat16(PagedKV):
    @property
    def seen(self):
        return int(torch.tensor(super().seen).half())


@caught_by("independence.alone")
class KeepsTheFirstColumns(kvplugins.Retention):
    budget = 12

    def score(self, view):
        columns = torch.arange(view.positions.shape[2]).expand_as(view.positions)
        return columns + 1e6 * (columns < 2)


@caught_by("inputs.random_state")
class SeedsTheGlobalGenerator(Int8):
    def encode(self, x, site):
        torch.manual_seed(0)
        return super().encode(x, site)


@caught_by("state.read")
class ReadsOnlyTheTail(Quantized):
    def read(self):
        return tuple(self._history.store.exact.read().values()) if self._history else None


@caught_by("layers.deep")
class IsCoarseOnDeepLayers(Int8):
    def decode(self, parts, site):
        return super().decode(parts, site).round(decimals=0 if site.layer.index > 10 else 4)


@caught_by("memory.nbytes")
class HidesAQueue(PagedKV):
    def update(self, keys, values):
        self.latest = deque([keys.detach().float().numpy().copy()], maxlen=1)
        return super().update(keys, values)


@caught_by("generate.full")
class ScalesValuesOfOneHeadSize(PagedKV):
    def update(self, keys, values):
        return super().update(keys, values * (1 if keys.shape[3] != 8 else 1.1))


@caught_by("programs.random")
class LosesRowsAfterACrop(PagedKV):
    cropped = False

    def crop(self, tokens):
        self.cropped |= tokens > 0
        super().crop(tokens)

    def select(self, rows):
        super().select(rows * 0 if self.cropped else rows)
