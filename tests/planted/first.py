"""Test plugins for kvplugins: policies with one mistake each, and unusual ones that keep every rule."""

import math
import tempfile
import weakref
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import normalize, pad

import kvplugins
from kvplugins_policies.indexed import IndexStreams
from kvplugins_policies.linear import LinearState

policy = dataclass(frozen=True)


# Sound bases


@policy
class Bytes(kvplugins.Codec):
    """Eight bits a number, with one scale for each token."""

    block_tokens = 4
    residual = 3
    tolerance = 0.02

    def peak(self, x):
        return x.abs().amax(-1, keepdim=True).clamp_min(1e-30)

    def rounded(self, x):
        return x.round()

    def encode(self, x, site):
        x = x.float()
        peak = self.peak(x)
        return {"codes": self.rounded(x / peak * 127).clamp(-127, 127).to(torch.int8), "peak": peak}

    def decode(self, parts, site):
        return parts["codes"].float() / 127 * parts["peak"].float()


@policy
class Unturned(Bytes):
    """Undoes the keys' rotation before it rounds them."""

    needs_positions = True
    position_dtype = torch.int32

    def encode(self, x, site):
        if site.role == "values" or site.layer.rotation is None:
            return super().encode(x, site)
        parts = super().encode(site.layer.rotation.undo(x.float(), site.positions), site)
        return parts | {"positions": site.positions.to(self.position_dtype, copy=True)}

    def decode(self, parts, site):
        x = super().decode(parts, site)
        return site.layer.rotation.apply(x, parts["positions"].long()) if "positions" in parts else x


@policy
class Fused(Bytes):
    """Bytes, with attention of its own in small steps."""

    exact_first = 2

    def understands(self, layer):
        return ("segments", "softcap", "sink_logits")

    def unpack(self, parts, site):
        return self.decode(parts, site).to(site.dtype).flatten(2, 3)

    def tokens_of(self, segment, site):
        parts = getattr(segment, site.role)
        return self.unpack(parts, site) if segment.sealed else parts["tokens"]

    def rows_of(self, x, segment):
        return x if segment.rows is None else x[list(segment.rows)]

    def skipped(self, attention):
        return attention.skip

    def first_columns(self, attention):
        return attention.first_columns

    def side(self, attention, stored):
        runs = [self.unpack(stored.blocks, stored.site)] if stored.blocks else []
        runs += [self.rows_of(self.tokens_of(one, stored.site), one) for one in attention.segments or ()]
        x = torch.cat([*runs, stored.tail], 2)[:, :, self.skipped(attention) :][:, :, : attention.length].float()
        if attention.first_columns is not None:
            columns, places = self.first_columns(attention), torch.arange(x.shape[2], device=x.device)
            for i in range(min(columns.shape[2], stored.first.shape[2])):
                x = torch.where((columns[:, :, i, None] == places)[..., None], stored.first[:, :, i, None].float(), x)
        return x.repeat_interleave(attention.query.shape[1] // x.shape[1], 1)

    def products(self, attention, keys):
        return attention.query.float() @ keys.mT * attention.scale

    def capped(self, attention, scores):
        return scores if attention.softcap is None else attention.softcap * (scores / attention.softcap).tanh()

    def masked(self, attention, scores):
        if (mask := attention.mask) is None:
            return scores
        if mask.dtype == torch.bool:
            return scores.masked_fill(~mask, -torch.inf)
        return (scores + mask).masked_fill(mask <= torch.finfo(mask.dtype).min, -torch.inf)

    def weights(self, attention, scores):
        total = scores.logsumexp(3)
        if attention.sink_logits is not None:
            total = torch.logaddexp(total, attention.sink_logits.float())
        return (scores - total.masked_fill(total == -torch.inf, 0)[..., None]).exp()

    def attend(self, attention):
        keys, values = self.side(attention, attention.keys), self.side(attention, attention.values)
        scores = self.masked(attention, self.capped(attention, self.products(attention, keys)))
        return (self.weights(attention, scores) @ values).to(attention.query.dtype)


@policy
class Loud(kvplugins.Score):
    """Keeps the tokens with the longest keys."""

    window = 2
    sinks = 1

    def score(self, view):
        return view.keys.float().norm(dim=3)


@policy
class MeanKey(kvplugins.Selection):
    """Reads the blocks whose mean key fits the query."""

    budget: int = 16

    def summarize(self, keys):
        return {"mean": keys.float().mean(3)}

    def rank(self, query, summaries):
        return (query.float() @ summaries["mean"].mT).amax(2)


class Joined(kvplugins.KVPart):
    """Every token, exact, in a list of runs."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.runs = []

    @property
    def seen(self):
        return sum(keys.shape[2] for keys, _ in self.runs)

    def taken(self, x):
        return x.clone()

    def read(self):
        return tuple(torch.cat(side, 2) for side in zip(*self.runs)) or None

    def update(self, keys, values):
        self.runs.append((self.taken(keys), self.taken(values)))
        return self.read()

    def can_crop(self, tokens):
        return tokens <= self.seen

    def crop(self, tokens):
        if tokens:
            kept = self.seen - tokens
            self.runs = [tuple(x[:, :, :kept].clone() for x in self.read())] if kept else []

    def select(self, rows):
        self.runs = [tuple(x[rows.to(x.device)] for x in run) for run in self.runs]

    def state(self):
        return dict(zip(("keys", "values"), self.read() or ()))

    def load_state(self, state):
        self.runs = [(state["keys"].clone(), state["values"].clone())] if state else []


def bringing(made, kind="kv"):
    """The policy that builds a part, under that part's name and docstring."""
    members = {"__doc__": made.__doc__, "__module__": __name__, "part": kind, "build": lambda self, layer: made()}
    return policy(type(f"{made.__name__}Policy", (kvplugins.PartPolicy,), members))


# Faults: codecs


@policy
class HalfPeak(Bytes):
    """Stores scales as float16, which overflow on finite input past 65,504: breaks its tolerance."""

    def encode(self, x, site):
        parts = super().encode(x, site)
        return parts | {"peak": parts["peak"].half()}


@policy
class BatchFloor(Bytes):
    """Guards its division by a thousandth of the whole call's peak, so a loud row coarsens the others (rule 7)."""

    def peak(self, x):
        peak = super().peak(x)
        return peak.maximum(peak.max() / 1000)


@policy
class Reseeding(Bytes):
    """Makes its dither repeatable with torch.manual_seed, which resets the user's random state (rule 10)."""

    def rounded(self, x):
        generator = torch.manual_seed(1234)
        return (x + (torch.rand(x.shape[-1], generator=generator).to(x.device) - 0.5) / 2).round()


@policy
class BytePositions(Unturned):
    """Stores positions in a byte, so keys past position 255 are turned back wrongly: breaks its tolerance."""

    position_dtype = torch.uint8


# Faults: a codec's own attention


@policy
class RowsByCount(Fused):
    """Skips a segment's `rows` when it stores as many rows as the batch has, so reordered rows read another's past."""

    def rows_of(self, x, segment):
        return x if segment.rows is None or len(segment.rows) == len(x) else x[list(segment.rows)]


@policy
class ScalesSegment(Fused):
    """Scales the keys of exact segments down in place, which for float32 writes to a shared, immutable segment."""

    residual = None
    exact_first = 0

    def tokens_of(self, segment, site):
        tokens = super().tokens_of(segment, site).float()
        return tokens.mul_(site.width**-0.5) if site.role == "keys" else tokens

    def products(self, attention, keys):
        scores = super().products(attention, keys)
        scores[..., : attention.length - attention.keys.tail.shape[2]] *= attention.keys.site.width**0.5
        return scores


@policy
class SkipIfPlain(Fused):
    """Forgets `skip` on the path with first tokens, so under a window it reads columns that are shifted."""

    def skipped(self, attention):
        return attention.skip if attention.first_columns is None else 0


@policy
class FirstOfRowZero(Fused):
    """Takes row 0's `first_columns` for all rows, which is wrong where rows have different left padding (rule 7)."""

    def first_columns(self, attention):
        return attention.first_columns[:1]


@policy
class MaskOfHeadZero(Fused):
    """Takes head 0's mask for all heads, which is wrong where heads keep different numbers of tokens."""

    def masked(self, attention, scores):
        mask = attention.mask
        return super().masked(
            replace(attention, mask=mask[:, :1]) if getattr(mask, "ndim", 0) == 4 else attention, scores
        )


@policy
class CapBeforeScale(Fused):
    """Applies the softcap to the raw products and scales afterwards; the contract caps the scaled scores."""

    def capped(self, attention, scores):
        return super().capped(attention, scores / attention.scale) * attention.scale


@policy
class SinkPerTile(Fused):
    """Counts the learned sink once for each tile of 64 columns, where the contract has one in each softmax."""

    def weights(self, attention, scores):
        if attention.sink_logits is not None:
            tiles = math.ceil(attention.length / 64)
            attention = replace(attention, sink_logits=attention.sink_logits.float() + math.log(tiles))
        return super().weights(attention, scores)


@policy
class EightQueries(Fused):
    """Reuses the first tile's mask for each tile of 8 queries, though `segments` brings updates of up to 64."""

    def masked(self, attention, scores):
        mask = attention.mask
        if mask is not None and mask.shape[-2] > 8:
            attention = replace(attention, mask=mask[..., torch.arange(mask.shape[-2], device=mask.device) % 8, :])
        return super().masked(attention, scores)


@policy
class BiasDropped(Fused):
    """Reads an additive mask only as shown or hidden, so a position bias in it is lost."""

    def masked(self, attention, scores):
        mask = attention.mask
        if mask is not None and mask.dtype != torch.bool:
            attention = replace(attention, mask=mask > torch.finfo(mask.dtype).min / 2)
        return super().masked(attention, scores)


# Faults: windows and retentions


@policy
class ShortWindow(kvplugins.Policy):
    """Claims to be the model's own window, exact, but subtracts the current token that `Window` already counts."""

    def for_layer(self, layer):
        return kvplugins.Window(max(layer.window - 1, 1)) if layer.window else kvplugins.Window()


@policy
class EveryFourthColumn(kvplugins.Retention):
    """Favours every fourth column and not every fourth position, so padding changes what a row keeps (rule 7)."""

    budget: int = 12

    def score(self, view):
        columns = torch.arange(view.positions.shape[2], device=view.positions.device)
        return view.positions.float() + 1e4 * (columns % 4 == 0)


# Faults: scores


@policy
class MeanOnPolicy(Loud):
    """Keeps its running mean key on the policy and not in `row_state`, so caches, forks and beams mix theirs up."""

    def __post_init__(self):
        object.__setattr__(self, "means", {})

    def observe(self, view):
        latest, earlier = view.keys[:, :, -1:].float(), self.means.get(view.layer.index)
        goes_on = view.new < view.keys.shape[2] and earlier is not None
        fits = goes_on and (earlier.shape, earlier.device) == (latest.shape, latest.device)
        self.means[view.layer.index] = 0.8 * earlier + 0.2 * latest if fits else latest
        return view

    def score(self, view):
        return (view.keys.float() - self.means[view.layer.index]).norm(dim=3)


@policy
class PaddedMean(Loud):
    """Its `observe` counts padding columns in the mean key of `row_state`, so a row depends on its batch (rule 7)."""

    def observe(self, view):
        new = view.keys[:, :, view.keys.shape[2] - view.new :].float()
        total = view.row_state.get("total", 0) + new.sum(2, keepdim=True)
        count = view.row_state.get("count", 0) + torch.full_like(total[..., :1], view.new)
        return replace(view, row_state={"total": total, "count": count})

    def score(self, view):
        return (view.keys.float() - view.row_state["total"] / view.row_state["count"].clamp_min(1)).norm(dim=3)


@policy
class BatchThreshold(Loud):
    """Its `head_counts` takes the threshold over the whole batch, so a row's count depends on the others (rule 7)."""

    def head_counts(self, view, scores):
        finite = scores.isfinite()
        threshold = scores.masked_fill(~finite, 0).sum() / finite.sum().clamp_min(1)
        return (scores > threshold).sum(2, keepdim=True).minimum(view.count)


@policy
class MergesPadding(Loud):
    """Its `rewrite` counts padding among the evicted values that it averages into a kept one (rule 7)."""

    def rewrite(self, view, stays):
        goes, values = ~stays[..., None], view.values.float()
        mean = (values * goes).sum(2, keepdim=True) / goes.sum(2, keepdim=True).clamp_min(1)
        merged = values + 0.5 * mean * (view.positions == 0)[..., None]
        return replace(view, values=merged.to(view.values.dtype))


@policy
class NoisyLater(Loud):
    """Breaks ties with torch's global generator, but only in scorings after the prompt (rule 10)."""

    def score(self, view):
        scores = super().score(view)
        return scores + 1e-12 * torch.rand_like(scores) if view.since_prompt > 0 else scores


# Faults: selections


@policy
class Centred(MeanKey):
    """Centres summaries over the blocks of the call, though each block must be treated on its own."""

    def summarize(self, keys):
        mean = keys.float().mean(3)
        return {"mean": mean - mean.mean(2, keepdim=True)}


@policy
class WeighsInPlace(MeanKey):
    """Multiplies summaries by the query in place where they are float32 already; it must never write to them."""

    def summarize(self, keys):
        return {"mean": keys.mean(3)}

    def rank(self, query, summaries):
        return summaries["mean"].float().mul_(query.float().mean(2, keepdim=True).sign()).sum(3)


@policy
class SoftRanks(MeanKey):
    """Takes a softmax over the blocks of the call before it sums query heads, so a rank depends on other blocks."""

    def rank(self, query, summaries):
        return (query.float() @ summaries["mean"].mT).softmax(3).sum(2)


# Faults: placements


@policy
class Recycling(kvplugins.Placement):
    """Takes turns among four buffers of each shape, in use or not, so forks and deep models overwrite held tokens."""

    on_disk = False

    def __post_init__(self):
        object.__setattr__(self, "rings", {})

    def allocate(self, shape, dtype, device):
        ring = self.rings.setdefault((tuple(shape), dtype, device), [])
        with torch.inference_mode(False):
            ring.append(ring.pop(0) if len(ring) == 4 else torch.empty(shape, dtype=dtype, device=device))
        return ring[-1]


@policy
class SmallInMemory(kvplugins.Placement):
    """Says `on_disk`, but keeps buffers under 64 KiB in memory to save files: the user's memory is counted wrongly."""

    on_disk = True

    def allocate(self, shape, dtype, device):
        if math.prod(shape) * dtype.itemsize < 65536:
            return torch.empty(shape, dtype=dtype)
        with tempfile.NamedTemporaryFile() as file:
            return torch.from_file(file.name, shared=True, size=math.prod(shape), dtype=dtype).view(shape)


# Faults: whole parts


class KeepsCallers(Joined):
    """Takes `.contiguous()` for a copy, so it keeps contiguous inputs, which the caller may reuse."""

    def taken(self, x):
        return x.contiguous()


class SameCountSelect(Joined):
    """Its `select` takes sorted rows of the same number for the identity, so beams such as [0, 0, 2] go wrong."""

    def select(self, rows):
        if not (self.runs and len(rows) == len(self.runs[0][0]) and bool((rows.diff() >= 0).all())):
            super().select(rows)


class PastUnselected(LinearState):
    """Its `select` leaves the recorded states in their old order, so a crop after a reorder restores another row's."""

    def select(self, rows):
        held = next(iter(self._conv.values()), None)
        recorded = {length: {slot: x.clone() for slot, x in slots.items()} for length, slots in self._states.items()}
        super().select(rows)
        if held is not None and len(held) == len(rows):
            self._states = recorded


class StillRecording(LinearState):
    """Goes on recording after `reset`, so its memory grows with every token (rule 4)."""

    def reset(self):
        recording = self._recording
        super().reset()
        self._recording = recording


class StaleTail(IndexStreams):
    """Its `rewind` ignores the checkpoint and keeps the latest tail, so the next entry has the wrong tokens."""

    def crop(self, tokens):
        target = self.seen - tokens
        streams = self._streams.items() if tokens and target else ()
        super().rewind(target, {name: one.tail_at(target) for name, one in streams if one.tail is not None})

    def rewind(self, seen, checkpoint):
        super().rewind(seen, {})


# Sound, but unusual


@policy
class Signs(kvplugins.Codec):
    """One boolean a number, in blocks of 7, under a very coarse tolerance that is honest."""

    block_tokens = 7
    residual = 0
    tolerance = 0.95

    def encode(self, x, site):
        return {"positive": x > 0, "size": (x.float().abs() / x.shape[-1]).sum(-1, keepdim=True)}

    def decode(self, parts, site):
        return torch.where(parts["positive"], parts["size"], -parts["size"])


@policy
class RawBytes(kvplugins.Codec):
    """Exact: stores the raw bytes as integers, in blocks of one token."""

    block_tokens = 1
    residual = 1

    def encode(self, x, site):
        return {"bytes": x.detach().flatten().clone().view(torch.uint8).view(*x.shape[:-1], -1)}

    def decode(self, parts, site):
        raw = parts["bytes"]
        return raw.flatten().clone().view(site.dtype).view(*raw.shape[:-1], site.width)


@policy
class Sideways(kvplugins.Codec):
    """Exact: stores blocks of 5 reversed and transposed beside a part with only three axes; returns strided views."""

    block_tokens = 5
    residual = 2
    exact_first = 3

    def encode(self, x, site):
        return {"turned": x.flip(3).mT, "used": torch.ones(x.shape[:3], dtype=torch.bool, device=x.device)}

    def decode(self, parts, site):
        return parts["turned"].flip(4).mT


@policy
class ByHead(Bytes):
    """Stores each head in tensors of its own, the first of them exact."""

    block_tokens = 3

    def encode(self, x, site):
        parts = {"exact@0": x[:, :1].clone()}
        for head in range(1, x.shape[1]):
            for name, part in super().encode(x[:, head : head + 1], site).items():
                parts[f"{name}@{head}"] = part
        return parts

    def decode(self, parts, site):
        heads = [parts["exact@0"]]
        for head in range(1, len(parts) // 2 + 1):
            own = {name: parts[f"{name}@{head}"] for name in ("codes", "peak")}
            heads.append(super().decode(own, site).to(site.dtype))
        return torch.cat(heads, 1)


@policy
class Choosy(Fused):
    """Declines at every third length and for two queries, and otherwise returns a tensor that is not contiguous."""

    block_tokens = 3

    def attend(self, attention):
        if attention.length % 3 == 0 or attention.query.shape[2] == 2:
            return None
        return super().attend(attention).mT.contiguous().mT


_DECODED = weakref.WeakKeyDictionary()


@policy
class Remembering(Fused):
    """Keeps what it decodes from a sealed segment in a WeakKeyDictionary, as the contract allows."""

    block_tokens = 6
    residual = 0

    def tokens_of(self, segment, site):
        if not segment.sealed:
            return super().tokens_of(segment, site)
        known = _DECODED.setdefault(segment, {})
        if site.role not in known:
            known[site.role] = super().tokens_of(segment, site)
        return known[site.role]


@policy
class Staircase(kvplugins.Policy):
    """Gives each full layer another window, from one token up, and more sinks than window."""

    def for_layer(self, layer):
        return kvplugins.Window(layer.window) if layer.window else kvplugins.Window(1 + 4 * (layer.index % 3), 10)


@policy
class AllTied(kvplugins.Score):
    """Gives every token the same huge negative score, as a float64 view of one number for all heads."""

    sinks = 2

    def score(self, view):
        one = torch.tensor(-1e30, dtype=torch.float64, device=view.keys.device)
        return one.expand(len(view.keys), 1, view.keys.shape[2])


@policy
class Tallied(kvplugins.Score):
    """Has integer and boolean state, negative integer scores, and a table of head counts that starts at 0."""

    window = 1

    def observe(self, view):
        marks = {"odd": view.positions % 2 == 1, "third": (view.positions % 3).to(torch.int8)}
        return replace(view, state=marks, row_state={"last": view.positions.amax((1, 2))})

    def score(self, view):
        age = view.row_state["last"][:, None, None] - view.positions
        return -age - 5 * view.state["odd"] - 2 * view.state["third"]

    def head_counts(self, view, scores):
        heads = torch.arange(view.keys.shape[1], device=scores.device).view(1, -1, 1)
        return (heads * 7).minimum(view.count)


@policy
class Fading(Loud):
    """Its `rewrite` halves the first token's value and fills the tokens that go with large junk."""

    def rewrite(self, view, stays):
        values = torch.where((view.positions == 0)[..., None], view.values / 2, view.values)
        return replace(view, values=values.masked_fill((~stays & (view.positions >= 0))[..., None], 1e4))


@policy
class SignVotes(kvplugins.Selection):
    """Has boolean summaries of blocks of 3, and negative whole ranks that often tie."""

    budget: int = 13
    block_tokens = 3

    def summarize(self, keys):
        return {"positive": keys[:, :, :, 1] > 0}

    def rank(self, query, summaries):
        return -((query[:, :, :1] > 0) != summaries["positive"]).sum(3).float()


@policy
class Directions(MeanKey):
    """Ranks by minus the cosine with a block's last key, from float64 summaries of blocks of 5."""

    budget: int = 21
    block_tokens = 5

    def summarize(self, keys):
        return {"last": normalize(keys[:, :, :, -1].double(), dim=-1)}

    def rank(self, query, summaries):
        return -(normalize(query.double(), dim=-1) @ summaries["last"].mT).mean(2).float()


@policy
class Dirty(kvplugins.Placement):
    """Its empty tensors are full of NaN or other junk, which is as empty as the contract asks."""

    on_disk = False

    def allocate(self, shape, dtype, device):
        return torch.full(shape, torch.nan if dtype.is_floating_point else 1, dtype=dtype, device=device)


class Backwards(Joined):
    """Saves its tokens last and newest first, with a scalar beside them, and returns strided tensors."""

    def read(self):
        return tuple(pad(x, (0, 1))[..., :-1] for x in super().read() or ()) or None

    def state(self):
        state = {f"reversed_{name}": x.flip(2).mT.contiguous() for name, x in super().state().items()}
        return state | {"format": torch.tensor(2)} if state else {}

    def load_state(self, state):
        names = ("keys", "values") if state else ()
        super().load_state({name: state[f"reversed_{name}"].mT.flip(2).contiguous() for name in names})

    @property
    def nbytes(self):
        return sum(x.untyped_storage().nbytes() for run in self.runs for x in run)


class Renamed(LinearState):
    """Saves its state under other names, beside a boolean scalar."""

    def state(self):
        state = {f"mine_{name}": x for name, x in super().state().items()}
        return state | {"warm": torch.tensor(True)} if state else {}

    def load_state(self, state):
        super().load_state({name.removeprefix("mine_"): x for name, x in state.items() if name != "warm"})


ALONE = "{name}"
BUDGET = "{name}(budget=12)"

FAULTS = {
    "half_peak": (HalfPeak, ALONE),
    "batch_floor": (BatchFloor, ALONE),
    "reseeding": (Reseeding, ALONE),
    "byte_positions": (BytePositions, ALONE),
    "rows_by_count": (RowsByCount, ALONE),
    "scales_segment": (ScalesSegment, ALONE),
    "skip_if_plain": (SkipIfPlain, "{name}+sliding(window=14, sinks=2)"),
    "first_of_row_zero": (FirstOfRowZero, ALONE),
    "mask_of_head_zero": (MaskOfHeadZero, "{name}+knorm(keep=0.5, per_head='adaptive')"),
    "cap_before_scale": (CapBeforeScale, ALONE),
    "sink_per_tile": (SinkPerTile, ALONE),
    "eight_queries": (EightQueries, ALONE),
    "bias_dropped": (BiasDropped, ALONE),
    "short_window": (ShortWindow, ALONE),
    "every_fourth_column": (EveryFourthColumn, BUDGET),
    "mean_on_policy": (MeanOnPolicy, BUDGET),
    "padded_mean": (PaddedMean, BUDGET),
    "batch_threshold": (BatchThreshold, "{name}(keep=1.0)"),
    "merges_padding": (MergesPadding, "{name}(keep=0.5)"),
    "noisy_later": (NoisyLater, BUDGET),
    "centred": (Centred, ALONE),
    "weighs_in_place": (WeighsInPlace, ALONE),
    "soft_ranks": (SoftRanks, ALONE),
    "recycling": (Recycling, ALONE),
    "small_in_memory": (SmallInMemory, ALONE),
    "keeps_callers": (bringing(KeepsCallers), ALONE),
    "same_count_select": (bringing(SameCountSelect), ALONE),
    "past_unselected": (bringing(PastUnselected, "state"), ALONE),
    "still_recording": (bringing(StillRecording, "state"), ALONE),
    "stale_tail": (bringing(StaleTail, "index"), ALONE),
}

SOUND = {
    "signs": (Signs, ALONE),
    "raw_bytes": (RawBytes, ALONE),
    "sideways": (Sideways, ALONE),
    "by_head": (ByHead, ALONE),
    "choosy": (Choosy, ALONE),
    "remembering": (Remembering, ALONE),
    "staircase": (Staircase, ALONE),
    "all_tied": (AllTied, "{name}(budget=12)+kivi(group_size=4, residual=3)"),
    "tallied": (Tallied, BUDGET),
    "fading": (Fading, "{name}(keep=0.5)"),
    "sign_votes": (SignVotes, ALONE),
    "directions": (Directions, ALONE),
    "dirty": (Dirty, ALONE),
    "backwards": (bringing(Backwards), ALONE),
    "renamed": (bringing(Renamed, "state"), ALONE),
}
