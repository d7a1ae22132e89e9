"""Thirty policies with one mistake each, of which one breaks no rule, and fifteen that are odd but sound."""

import copy
import math
import weakref
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import normalize, pad

import kvplugins
from kvplugins_policies.indexed import Indexed, IndexStreams
from kvplugins_policies.linear import Linear, LinearState

policy = dataclass(frozen=True)

# ---------------------------------------------------------------- sound bases


def token_scale(x):
    return x.float().abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127


@policy
class Int8(kvplugins.Codec):
    """Eight bits, with a scale for each token."""

    block_tokens: int = 4
    residual: int = 3
    exact_first: int = 0

    tolerance = 0.03

    def noise(self, x):
        return 0

    def encode(self, x, site):
        scale = token_scale(x)
        return {"codes": (x.float() / scale + self.noise(x)).round().clamp(-127, 127).to(torch.int8), "scale": scale}

    def decode(self, parts, site):
        return parts["codes"] * parts["scale"]


@policy
class PreRope(Int8):
    """Quantizes keys with their rotation undone."""

    needs_positions = True

    def stored(self, positions):
        return positions.clone()

    def encode(self, x, site):
        if site.role == "values" or site.layer.rotation is None:
            return super().encode(x, site)
        positions = site.positions.clamp_min(0)
        return super().encode(site.layer.rotation.undo(x.float(), positions), site) | {"at": self.stored(positions)}

    def decode(self, parts, site):
        x = super().decode(parts, site)
        return site.layer.rotation.apply(x, parts["at"].long()) if "at" in parts else x


@policy
class Smoothed(Int8, kvplugins.Calibratable):
    """Divides each channel by a calibrated factor from 1/2 to 2 before it quantizes."""

    tolerance = 0.06

    @classmethod
    def measure(cls, sample):
        return {"keys": sample.keys.square().sum((0, 1)), "values": sample.values.square().sum((0, 1))}

    @classmethod
    def conclude(cls, sums, layer):
        return {role: (x / x.mean().clamp_min(1e-30)).sqrt().clamp(0.5, 2).float() for role, x in sums.items()}

    def factors(self, site, device):
        table = self.calibration[site.layer.index][site.role]
        return table.to(device) if len(table) == site.width else torch.ones(site.width, device=device)

    def encode(self, x, site):
        return super().encode(x.float() / self.factors(site, x.device), site)

    def decode(self, parts, site):
        return super().decode(parts, site) * self.factors(site, parts["codes"].device)


@policy
class Fused(Int8):
    """Int8 with attention of its own, in small steps."""

    def understands(self, layer):
        return ("segments", "softcap", "sink_logits")

    def unpack(self, segment, site):
        parts = getattr(segment, site.role)
        return self.decode(parts, site).flatten(2, 3).to(site.dtype) if segment.sealed else parts["tokens"]

    def read(self, segment, site, batch):
        x = self.unpack(segment, site)
        return x if segment.rows is None else x[list(segment.rows)]

    def first_columns(self, attention):
        return attention.first_columns

    def columns(self, attention, stored):
        runs = [self.read(segment, stored.site, len(attention.query)) for segment in attention.segments]
        if stored.blocks:
            runs.append(self.decode(stored.blocks, stored.site).flatten(2, 3).to(stored.site.dtype))
        x = torch.cat([*runs, stored.tail], 2)[:, :, attention.skip :].float()
        if attention.first_columns is None or stored.first is None:
            return x
        at = self.first_columns(attention).expand(stored.first.shape[:3])
        at = at.masked_fill((at < 0) | (at >= attention.length), attention.length)
        spare = pad(x, (0, 0, 0, 1))
        return spare.scatter(2, at[..., None].expand_as(stored.first), stored.first.float())[:, :, :-1]

    def bias(self, attention):
        mask, shape = attention.mask, (*attention.query.shape[:3], attention.length)
        if mask is None:
            return torch.zeros(shape, device=attention.query.device)
        if mask.dtype == torch.bool:
            return torch.where(mask, 0.0, -torch.inf).expand(shape)
        return mask.float().masked_fill(mask <= torch.finfo(mask.dtype).min / 2, -torch.inf).expand(shape)

    def sinks(self, attention):
        return attention.sink_logits.float()

    def attend(self, attention):
        query, bias = attention.query, self.bias(attention)
        sides = [self.columns(attention, stored) for stored in (attention.keys, attention.values)]
        keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in sides)
        logits = query.float() @ keys.mT * attention.scale
        if attention.softcap is not None:
            logits = (logits / attention.softcap).tanh() * attention.softcap
        hidden = bias.isneginf()
        logits = (logits + bias).masked_fill(hidden, -torch.inf)
        if attention.sink_logits is not None:
            logits = torch.cat([logits, self.sinks(attention).expand(query.shape[:3])[..., None]], 3)
        weights = logits.softmax(3)[..., : attention.length].masked_fill(hidden, 0)
        return (weights @ values.masked_fill(hidden.all(2)[..., None], 0)).to(query.dtype)


@policy
class Attended(kvplugins.Score):
    """Keeps what the latest queries attend to."""

    window: int = 3

    needs = ("queries",)

    def score(self, view):
        return view.attention()


@policy
class MeanKey(kvplugins.Selection):
    """Reads the blocks whose mean key fits the query."""

    budget: int = 16

    def summarize(self, keys):
        return {"mean": keys.float().mean(3)}

    def products(self, query, summaries):
        return (query.float()[:, :, :, None] * summaries["mean"][:, :, None]).sum(4)

    def rank(self, query, summaries):
        return self.products(query, summaries).amax(2)


def with_room(x, room):
    with torch.inference_mode(False):
        buffer = torch.zeros(*x.shape[:2], x.shape[2] + room, x.shape[3], dtype=x.dtype, device=x.device)
    buffer.data[:, :, : x.shape[2]] = x.detach()
    return buffer


class FlatKV(kvplugins.KVPart):
    """Two buffers that grow by a quarter."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.buffers, self.length = (), 0

    @property
    def seen(self):
        return self.length

    def read(self):
        return tuple(x[:, :, : self.length] for x in self.buffers) or None

    def append(self, buffer, new):
        held, end = buffer[:, :, : self.length], self.length + new.shape[2]
        if torch.is_grad_enabled() and (buffer.requires_grad or new.requires_grad):
            return torch.cat([held, new], 2)
        if buffer.requires_grad or end > buffer.shape[2]:
            buffer = with_room(held, new.shape[2] + end // 4 + 4)
        buffer.data[:, :, self.length : end] = new.detach()
        return buffer

    def update(self, keys, values):
        pairs = list(zip(self.buffers or [with_room(x[:, :, :0], 0) for x in (keys, values)], (keys, values)))
        if any((a.shape[:2], a.shape[3], a.dtype) != (b.shape[:2], b.shape[3], b.dtype) for a, b in pairs):
            raise kvplugins.KVPluginsError("These tokens do not fit those held. Call cache.reset() first.")
        self.buffers = tuple(self.append(buffer, new) for buffer, new in pairs)
        self.length += keys.shape[2]
        return self.read()

    def can_crop(self, tokens):
        return tokens <= self.length

    def crop(self, tokens):
        self.length -= tokens
        if not self.length:
            self.buffers = ()

    def select(self, rows):
        chosen = (x[rows.to(x.device)] for x in self.buffers)
        self.buffers = tuple(x if x.requires_grad else with_room(x, 0) for x in chosen)

    def state(self):
        return dict(zip(("keys", "values"), self.read() or ()))

    def load_state(self, state):
        if state and state["keys"].shape[:3] != state["values"].shape[:3]:
            raise ValueError("the keys and the values do not fit together")
        self.buffers = tuple(with_room(state[role], 0) for role in ("keys", "values")) if state else ()
        self.length = state["keys"].shape[2] if state else 0


@policy
class Flat(kvplugins.PartPolicy):
    """Every token, exact."""

    made = FlatKV

    def build(self, layer):
        return self.made()


# ---------------------------------------------------------------- faults: codecs


class BatchDither(Int8):
    """Draws seeded rounding noise for the whole tensor, so a row's codes depend on its place in the batch (rule 7)."""

    def noise(self, x):
        return torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device) - 0.5


class HalfDecodeInPlace(Int8):
    """Decodes by `.to(dtype).mul_()`, which in float16 alone rescales the sealed blocks at each read (immutability)."""

    def encode(self, x, site):
        peak = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-30)
        return {"unit": (x / peak).half(), "peak": peak}

    def decode(self, parts, site):
        return parts["unit"].to(site.dtype).mul_(parts["peak"])


class ShortPositions(PreRope):
    """Stores position ids as int16, so keys past 32,767 come back wrongly turned (tolerance)."""

    def stored(self, positions):
        return positions.to(torch.int16)


class FirstHeadPositions(PreRope):
    """Stores head 0's position ids for all heads and ignores `site.scattered`: wrong under a score (tolerance)."""

    def stored(self, positions):
        return positions[:, :1].expand_as(positions).clone()


class OnlineCalibration(Smoothed):
    """Widens the shared calibration in place on an outlier, so blocks sealed earlier change (never write to it)."""

    def encode(self, x, site):
        factors = self.factors(site, x.device)
        factors.data.copy_(torch.maximum(factors, x.detach().float().abs().amax((0, 1, 2, 3)) / 16))
        return super().encode(x, site)


# ---------------------------------------------------------------- faults: attend


class RowsOnlyIfFewer(Fused):
    """Follows `segment.rows` only if the stored rows are not as many as the batch: wrong for reordered beams."""

    def read(self, segment, site, batch):
        x = self.unpack(segment, site)
        return x if len(x) == batch else x[list(segment.rows)]


_BY_STORAGE = weakref.WeakKeyDictionary()


class MemoByStorage(Fused):
    """Memoizes by storage, not by segment, with `rows` applied: stale after a reorder, or in a fork (`rows`)."""

    def read(self, segment, site, batch):
        if not segment.sealed:
            return super().read(segment, site, batch)
        codes = getattr(segment, site.role)["codes"]
        storage, key = codes.untyped_storage(), (site.role, codes.storage_offset(), codes.shape, batch)
        if storage not in _BY_STORAGE or _BY_STORAGE[storage][0] != key:
            _BY_STORAGE[storage] = key, super().read(segment, site, batch)
        return _BY_STORAGE[storage][1]


class ClampsExactSegments(Fused):
    """Clips outliers over 30 in place in exact segments, which forks share (never write to a segment)."""

    def unpack(self, segment, site):
        x = super().unpack(segment, site)
        return x if segment.sealed else x.data.clamp_(-30, 30)


_EVER_DECODED = {}


class StrongMemo(Fused):
    """Memoizes in a plain dict, so segments and their decoded copies outlive the cache (use a WeakKeyDictionary)."""

    def unpack(self, segment, site):
        if not segment.sealed:
            return super().unpack(segment, site)
        if (segment, site.role) not in _EVER_DECODED:
            if len(_EVER_DECODED) >= 1024:
                del _EVER_DECODED[next(iter(_EVER_DECODED))]
            _EVER_DECODED[segment, site.role] = super().unpack(segment, site)
        return _EVER_DECODED[segment, site.role]


class SinkPerSegment(Fused):
    """Counts the learned sink once for each sealed segment, as a split softmax would (one more score in each)."""

    def sinks(self, attention):
        return super().sinks(attention) + math.log(max(sum(segment.sealed for segment in attention.segments), 1))


class WrappedFirstColumns(Fused):
    """Indexes with negative `first_columns`, so first tokens that a window passed overwrite late ones (range)."""

    def first_columns(self, attention):
        at = attention.first_columns
        return torch.where(at < 0, at + attention.length, at)


class MaskOfFirstHead(Fused):
    """Takes head 0's mask for all heads: wrong for uneven heads or a position bias (the mask broadcasts)."""

    def bias(self, attention):
        bias = super().bias(attention)
        return bias[:, :1].expand_as(bias)


class MaskOfFirstTile(Fused):
    """Reuses the first 16 queries' mask for each tile of 16: wrong for updates of 17 to 64 (mask is causality)."""

    def bias(self, attention):
        bias = super().bias(attention)
        return bias[:, :, torch.arange(bias.shape[2], device=bias.device) % 16]


# ---------------------------------------------------------------- faults: windows, retentions and scores


@policy
class WindowLessOne(kvplugins.Policy):
    """Claims to be the model's exact window, but forgets that `Window.size` counts the current token (tolerance 0)."""

    def for_layer(self, layer):
        return kvplugins.Window(max(layer.window - 1, 1)) if layer.window else None


@policy
class RecentOfLongestRow(kvplugins.Retention):
    """Measures recency from the batch's largest position, so shorter rows lose their latest tokens (rule 7)."""

    budget: int = 12

    def score(self, view):
        norms = view.keys.float().norm(dim=3).bfloat16().float()
        return torch.where(view.positions > view.positions.max() - 4, torch.inf, -norms)


class TiledHeads(Attended):
    """Pairs query head `h` with stored head `h % heads`; but consecutive query heads share a stored head."""

    def score(self, view):
        heads = view.keys.shape[1]
        return replace(view, queries=view.queries.unflatten(1, (-1, heads)).transpose(1, 2).flatten(1, 2)).attention()


@policy
class UnrotatesByColumn(kvplugins.Score):
    """Undoes the rotation by column, not by `view.positions`, so a row depends on its batch's padding (rule 7)."""

    needs = ("rotation",)

    def score(self, view):
        columns = torch.arange(view.keys.shape[2], device=view.keys.device)
        return view.rotation.undo(view.keys.float(), columns).abs().sum(3)


_RUNNING_QUERY = {}


class StateByLayer(Attended):
    """Keeps its running query in a global by layer, so forks, beams and interleaved caches mix (holds no state)."""

    def observe(self, view):
        latest = view.queries[:, :, -1:].float()
        before = _RUNNING_QUERY.get(view.layer.index)
        fresh = view.since_prompt <= 0 or before is None or before.shape != latest.shape
        _RUNNING_QUERY[view.layer.index] = latest if fresh else 0.8 * before.to(latest.device) + 0.2 * latest
        return view

    def score(self, view):
        query = _RUNNING_QUERY[view.layer.index].unflatten(1, (view.keys.shape[1], -1)).mean(2)
        return (view.keys.float() * query).sum(3)


class HoardsQueries(Attended):
    """Appends every query to `row_state` to take their mean, so memory under a budget grows without bound (rule 8)."""

    def observe(self, view):
        new = view.queries.float() * (view.query_positions >= 0)[..., None]
        return replace(view, row_state={"all": torch.cat([view.row_state.get("all", new[:, :, :0]), new], 2)})

    def score(self, view):
        direction = normalize(view.row_state["all"].unflatten(1, (view.keys.shape[1], -1)).sum((2, 3)), dim=2)
        return (view.keys.float() * direction[:, :, None]).sum(3)


class MergesPadding(Attended):
    """Adds the mean evicted value to the best token, but counts padding among the evicted (rule 7)."""

    def rewrite(self, view, stays):
        gone = ~stays[..., None]
        mean = (view.values.float() * gone).sum(2, keepdim=True) / gone.sum(2, keepdim=True).clamp_min(1)
        best = view.attention().masked_fill(~stays, -1).argmax(2, keepdim=True)
        target = torch.zeros_like(stays).scatter(2, best, True)[..., None]
        return replace(view, values=(view.values + mean * target).to(view.values.dtype))


class BatchThreshold(Attended):
    """Its `head_counts` keeps what beats the mean score of the whole batch, so rows depend on each other (rule 7)."""

    def head_counts(self, view, scores):
        finite = scores.isfinite()
        mean = scores.masked_fill(~finite, 0).sum() / finite.sum().clamp_min(1)
        return (scores > mean).sum(2, keepdim=True).minimum(view.count)


# ---------------------------------------------------------------- faults: selections and placements


class SoftmaxOverBlocks(MeanKey):
    """Normalizes each query head's ranks over the blocks that it happens to get (treat each block on its own)."""

    def rank(self, query, summaries):
        return (self.products(query, summaries) / math.sqrt(query.shape[3])).softmax(3).sum(2)


class RankInPlace(MeanKey):
    """Its fast path for ungrouped heads multiplies the summaries in place (never write to the summaries)."""

    def rank(self, query, summaries):
        if query.shape[2] == 1:
            return summaries["mean"].data.mul_(query.detach().float()).sum(3)
        return super().rank(query, summaries)


_RING = {}


@policy
class RecyclingRing(kvplugins.Placement):
    """Hands out a ring of 24 buffers for each shape, in use or not, so deep models and many caches alias (allocate)."""

    def allocate(self, shape, dtype, device):
        key = tuple(shape), dtype, device
        if key not in _RING and len(_RING) >= 64:
            del _RING[next(iter(_RING))]
        ring = _RING.setdefault(key, [])
        with torch.inference_mode(False):
            ring.append(ring.pop(0) if len(ring) >= 24 else torch.empty(shape, dtype=dtype, device=device))
        return ring[-1]


# ---------------------------------------------------------------- faults: whole parts


class SharedRoomKV(FlatKV):
    def __deepcopy__(self, memo):
        return copy.copy(self)


class SharedRoom(Flat):
    """A deep copy shares the buffers and their spare room, so two forks overwrite each other's new tokens (rule 1)."""

    made = SharedRoomKV


class HalfPickleKV(FlatKV):
    def __deepcopy__(self, memo):
        twin = type(self)()
        twin.load_state(self.state())
        return twin

    def __getstate__(self):
        return {"small": {role: (x.detach().half(), x.dtype) for role, x in self.state().items()}}

    def __setstate__(self, state):
        self.load_state({role: x.to(dtype) for role, (x, dtype) in state["small"].items()})


class HalfPickle(Flat):
    """Pickles its tokens as float16, although it claims to be exact (tolerance 0)."""

    made = HalfPickleKV


class KeysTwiceKV(FlatKV):
    @property
    def nbytes(self):
        return 2 * self.buffers[0].untyped_storage().nbytes() if self.buffers else 0


class KeysTwice(Flat):
    """Counts its bytes as twice the keys', although values may differ in width and dtype (`nbytes`, rule 6)."""

    made = KeysTwiceKV


class UnselectedPastState(LinearState):
    def select(self, rows):
        recorded = self._states
        if all(len(x) == len(rows) for x in self._conv.values()):
            self._states = {}  # nothing to resize
        super().select(rows)
        self._states = recorded


class UnselectedPast(Linear):
    """Reordering rows skips the recorded recurrent states, so a later crop restores another row's (`select`)."""

    def build(self, layer):
        return UnselectedPastState()


class AdoptsCheckpointState(LinearState):
    def rewind(self, seen, checkpoint):
        super().rewind(seen, checkpoint)
        for slot in self._recurrent if checkpoint else ():
            if not (x := checkpoint[f"recurrent.{slot}"]).is_inference():
                self._recurrent[slot] = x


class AdoptsCheckpoint(Linear):
    """`rewind` adopts the checkpoint's recurrent tensors, so a second rewind to it is wrong (copy what you load)."""

    def build(self, layer):
        return AdoptsCheckpointState()


class NoCheckpointStreams(IndexStreams):
    def checkpoint(self):
        return {}


class NoCheckpoint(Indexed):
    """Its checkpoint is `{}` though no crop can rebuild an unrecorded tail, so `rewind` keeps a later one."""

    def build(self, layer):
        return NoCheckpointStreams()


# ---------------------------------------------------------------- sound, but unusual


@policy
class ReversedBytes(kvplugins.Codec):
    """Exact: stores each token's raw bytes backwards, in blocks of one token, with no residual."""

    block_tokens = 1
    residual = 0

    def encode(self, x, site):
        flat = x.detach().clone(memory_format=torch.contiguous_format).flatten()
        return {"bytes": flat.view(torch.uint8).view(*x.shape[:4], x.shape[4] * x.element_size()).flip(4)}

    def decode(self, parts, site):
        raw = parts["bytes"]
        return raw.flip(4).flatten().view(site.dtype).view(*raw.shape[:4], site.width)


class HeadsApart(Int8):
    """Each head has tensors of its own, `codes@h`, and odd heads store theirs as int16."""

    def encode(self, x, site):
        parts = super().encode(x, site)
        heads = enumerate(parts.pop("codes").split(1, 1))
        return parts | {f"codes@{h}": codes.to(torch.int16 if h % 2 else torch.int8, copy=True) for h, codes in heads}

    def decode(self, parts, site):
        return torch.cat([parts[f"codes@{h}"] for h in range(parts["scale"].shape[1])], 1) * parts["scale"]


class ChannelDither(Int8):
    """Rounds with random noise, but from its own generator, and the same for every token."""

    def noise(self, x):
        return torch.rand(x.shape[4], generator=torch.Generator().manual_seed(7)).to(x.device) - 0.5


class NegatedPositions(PreRope):
    """Stores keys unrotated, and each position id negated, as float64."""

    def stored(self, positions):
        return -positions.double()

    def decode(self, parts, site):
        return super().decode({name: -x if name == "at" else x for name, x in parts.items()}, site)


_TABLES = weakref.WeakKeyDictionary()


class DerivedTables(Smoothed):
    """Fills a module-level table as it runs, but a weak one, with the calibration as its key."""

    def factors(self, site, device):
        tables, key = _TABLES.setdefault(self.calibration, {}), (site.layer.index, site.role, site.width, device)
        if key not in tables:
            with torch.inference_mode(False):
                tables[key] = super().factors(site, device).clone()
        return tables[key]


class Moody(Fused):
    """Declines to attend whenever the length is a multiple of three, and returns a tensor that is not contiguous."""

    def understands(self, layer):
        return ("segments", "softcap", "sink_logits")

    def attend(self, attention):
        return super().attend(attention).mT.contiguous().mT if attention.length % 3 else None


_SCALES = weakref.WeakKeyDictionary()


class WeakMemo(Fused):
    """Keeps a copy of each sealed segment's scales in a WeakKeyDictionary, and reads that from then on."""

    def unpack(self, segment, site):
        if not segment.sealed:
            return super().unpack(segment, site)
        parts, memo = getattr(segment, site.role), _SCALES.setdefault(segment, {})
        if site.role not in memo:
            memo[site.role] = parts["scale"].clone()
        return (parts["codes"] * memo[site.role]).flatten(2, 3).to(site.dtype)


@policy
class AllTie(kvplugins.Score):
    """Gives all heads one integer score, the same for every token, so that the later ones stay."""

    sinks: int = 2

    def score(self, view):
        return torch.full_like(view.positions[:, :1], -5)


@policy
class Scribbler(kvplugins.Score):
    """Uses the view's keys as scratch space in `score`, as it may, since a view holds copies."""

    def score(self, view):
        return view.keys.abs_().float().sum(3).neg_()


class CountsFromTable(Attended):
    """Under `keep=1`, `head_counts` gives heads 0, 7 or a million tokens by a table, which the host must bound."""

    def head_counts(self, view, scores):
        table = torch.tensor([7, 0, 10**6], device=scores.device)
        return table[(torch.arange(view.keys.shape[1], device=scores.device) + view.layer.index) % 3].view(1, -1, 1)


@policy
class FadesOnce(kvplugins.Score):
    """Halves the value of every third token that survives an eviction, once, and notes that in a boolean state."""

    window: int = 2

    def observe(self, view):
        return replace(view, state={"faded": view.state.get("faded", torch.zeros_like(view.positions, dtype=bool))})

    def score(self, view):
        return (view.positions * 37 % 101).float()

    def rewrite(self, view, stays):
        loses = (~stays & (view.positions >= 0)).any(2, keepdim=True)
        older = view.positions <= view.positions[..., -1:] - self.window
        fades = stays & loses & older & ~view.state["faded"] & (view.positions % 3 == 1)
        values = torch.where(fades[..., None], view.values / 2, view.values)
        return replace(view, values=values, state={"faded": view.state["faded"] | fades})


class SignVotes(MeanKey):
    """Has blocks of three, boolean summaries, and whole negative ranks that often tie."""

    block_tokens = 3

    def summarize(self, keys):
        return {"signs": (keys > 0).sum(3) >= 2}

    def rank(self, query, summaries):
        return -((query > 0)[:, :, :, None] != summaries["signs"][:, :, None]).sum((2, 4)).float()


@policy
class DirtyMemory(kvplugins.Placement):
    """Returns empty tensors whose bytes are all ones, which is NaN in any float dtype."""

    def allocate(self, shape, dtype, device):
        made = torch.empty(shape, dtype=dtype, device=device)
        return made.fill_(torch.nan if dtype.is_floating_point else 255 if dtype == torch.uint8 else -1)


@policy
class Staircase(kvplugins.Policy):
    """Forces another window and number of sinks on each full layer, down to a window of one."""

    def for_layer(self, layer):
        return None if layer.window else kvplugins.Window(1 + 5 * (layer.index % 3), layer.index % 2)


class TokenMajorKV(FlatKV):
    def state(self):
        state = {f"t.{role}": x.transpose(1, 2) for role, x in super().state().items()}
        return state | {"format": torch.tensor(2.5)} if state else {}

    def load_state(self, state):
        super().load_state({role: state[f"t.{role}"].transpose(1, 2) for role in ("keys", "values")} if state else {})

    def checkpoint(self):
        return {}

    def __len__(self):
        return self.length


class TokenMajor(Flat):
    """Its state is transposed views and a float scalar, its checkpoints are empty, and it has a `__len__`."""

    made = TokenMajorKV


FAULTS = {
    "batch_dither": (BatchDither, "{name}"),
    "half_decode_in_place": (HalfDecodeInPlace, "{name}"),
    "short_positions": (ShortPositions, "{name}"),
    "first_head_positions": (FirstHeadPositions, "{name}+knorm(keep=0.5)"),
    "online_calibration": (OnlineCalibration, "{name}"),
    "rows_only_if_fewer": (RowsOnlyIfFewer, "{name}"),
    "memo_by_storage": (MemoByStorage, "{name}"),
    "clamps_exact_segments": (ClampsExactSegments, "{name}(residual=96)"),
    "strong_memo": (StrongMemo, "{name}"),
    "sink_per_segment": (SinkPerSegment, "{name}"),
    "wrapped_first_columns": (WrappedFirstColumns, "{name}(exact_first=2)"),
    "mask_of_first_head": (MaskOfFirstHead, "{name}"),
    "mask_of_first_tile": (MaskOfFirstTile, "{name}"),
    "window_less_one": (WindowLessOne, "{name}"),
    "recent_of_longest_row": (RecentOfLongestRow, "{name}(budget=12)"),
    "unrotates_by_column": (UnrotatesByColumn, "{name}(keep=0.5)"),
    "state_by_layer": (StateByLayer, "{name}(budget=12)"),
    "hoards_queries": (HoardsQueries, "{name}(budget=12)"),
    "merges_padding": (MergesPadding, "{name}(keep=0.5)"),
    "batch_threshold": (BatchThreshold, "{name}(keep=0.75)"),
    "softmax_over_blocks": (SoftmaxOverBlocks, "{name}(budget=16)"),
    "rank_in_place": (RankInPlace, "{name}(budget=16)"),
    "recycling_ring": (RecyclingRing, "{name}"),
    "shared_room": (SharedRoom, "{name}"),
    "half_pickle": (HalfPickle, "{name}"),
    "keys_twice": (KeysTwice, "{name}"),
    "unselected_past": (UnselectedPast, "{name}"),
    "adopts_checkpoint": (AdoptsCheckpoint, "{name}"),
    "no_checkpoint": (NoCheckpoint, "{name}"),
}

SOUND = {
    "reversed_bytes": (ReversedBytes, "{name}"),
    "heads_apart": (HeadsApart, "{name}"),
    "channel_dither": (ChannelDither, "{name}(block_tokens=5, residual=0, exact_first=7)"),
    "negated_positions": (NegatedPositions, "{name}+knorm(keep=0.5)"),
    "derived_tables": (DerivedTables, "{name}"),
    "moody": (Moody, "{name}(exact_first=2)"),
    "weak_memo": (WeakMemo, "{name}"),
    "all_tie": (AllTie, "{name}(budget=12)+kivi(group_size=4, residual=3)"),
    "scribbler": (Scribbler, "{name}(budget=12)"),
    "counts_from_table": (CountsFromTable, "{name}(keep=1)"),
    "fades_once": (FadesOnce, "{name}(budget=12)"),
    "sign_votes": (SignVotes, "{name}(budget=15)"),
    "dirty_memory": (DirtyMemory, "{name}"),
    "staircase": (Staircase, "{name}"),
    "token_major": (TokenMajor, "{name}"),
    # Written as a fault, but it keeps every rule: a score may rank tokens by any queries of its row, however poorly.
    "tiled_heads": (TiledHeads, "{name}(keep=0.5)"),
}
