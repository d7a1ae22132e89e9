"""The named tensors of a layer's keys and values, as files have them. They say nothing of segments or sharing.

seen, blocks, evicted_at    scalars: tokens fed, blocks sealed, and the length at the last eviction by score
<role>.blocks.<name>        what the codec's `encode` made of the sealed blocks, `[batch, heads, blocks, ...]`
<role>.tail                 all the exact tokens that follow them, `[batch, heads, tokens, dim]`
<role>.first                each row's first real tokens, if a codec or sinks keep any aside
real                        boolean `[batch, positions]`, up to the last update that had padding, if any had
positions                   under a score, int32 `[batch, heads, stored tokens]`

Version 2 adds these. A `Score` has `positions` from its first eviction on, with -1 for a column that holds no token.

score.<mark>                scalars: `prompt_end`, `checked`, `settled` and `observed`, which are lengths
score.asked.<name>          the `queries` and `sink_logits` before the length `end`, with their `scale` and `softcap`
score.summed_attention      `[batch, heads, tokens up to the last scoring]`
score.state.<name>          the score's own, likewise
score.row_state.<name>      the score's own, `[batch, ...]`
summaries.<name>            what a selection's `summarize` made, `[batch, heads, blocks, ...]`
<role>.blocks.<name>@<head> what `encode` made for one head alone, `[batch, 1, blocks, ...]`
shifts                      int64 `[batch, positions]`: position ids less ranks, to their last change, unless all are 0
frequencies                 float32 `[batch, pairs]`: those of the layer's rotation, if the codec needs positions
calibration                 a scalar: the first 60 bits of the digest of the codec's calibration, if it has one

The roles are `keys` and `values`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._architecture import Layer
from .._calibratable import Calibratable, calibration_of
from .._policy import Codec, Retention, Score, Window
from .._rounding import BETWEEN_MACHINES
from .._storage.entries import KEYS, VALUES, Entries, count_of, named, of_role

_ROLES = ("keys", "values")


@dataclass(frozen=True, kw_only=True)
class Record:
    """All that a layer needs to continue. The table above says what each field is."""

    seen: int
    evicted_at: int
    sealed: Entries
    """Empty without a codec that seals."""
    exact: Entries
    first: Entries
    real: Tensor | None
    positions: Tensor | None
    shifts: Tensor | None
    frequencies: Tensor | None
    calibration: int | None
    score: dict[str, Tensor] = field(default_factory=dict)
    summaries: Entries = field(default_factory=dict)

    @property
    def blocks(self) -> int:
        return count_of(self.sealed) if self.sealed else 0


def calibration_mark(codec: Codec | None) -> int | None:
    """Codes mean nothing under another calibration, so a record says which it had."""
    return int(calibration_of(codec).digest[:15], 16) if isinstance(codec, Calibratable) else None


def frequencies_of(layer: Layer, codec: Codec | None, rows: int) -> Tensor | None:
    """Keys that a codec has turned back come out wrong under another rotation, so a record says which it had."""
    if not (codec and codec.needs_positions and layer.rotation and layer.rotation.frequencies):
        return None
    return torch.tensor(layer.rotation.frequencies, dtype=torch.float32, device="cpu").repeat(rows, 1)


def to_tensors(record: Record) -> dict[str, Tensor]:
    counts = {"seen": record.seen, "blocks": record.blocks, "evicted_at": record.evicted_at}
    tensors = {name: torch.tensor(count) for name, count in counts.items()}
    for role in _ROLES:
        tensors[f"{role}.tail"] = record.exact[f"{role}.tokens"]
        tensors |= named(f"{role}.blocks", of_role(role, record.sealed))
        if record.first:
            tensors[f"{role}.first"] = record.first[f"{role}.tokens"]
    optional = {
        "real": record.real,
        "positions": record.positions,
        "shifts": record.shifts,
        "frequencies": record.frequencies,
    }
    tensors |= {name: x for name, x in optional.items() if x is not None}
    if record.calibration is not None:
        tensors["calibration"] = torch.tensor(record.calibration)
    return tensors | named("score", record.score) | named("summaries", record.summaries)


def from_tensors(tensors: Mapping[str, Tensor]) -> Record:
    """Invert `to_tensors`. The record is not to be trusted before `check`."""
    record = Record(
        seen=int(tensors["seen"]),
        evicted_at=int(tensors["evicted_at"]),
        sealed=named("keys", of_role("keys.blocks", tensors)) | named("values", of_role("values.blocks", tensors)),
        exact={f"{role}.tokens": tensors[f"{role}.tail"] for role in _ROLES},
        first={f"{role}.tokens": tensors[f"{role}.first"] for role in _ROLES if f"{role}.first" in tensors},
        real=tensors.get("real"),
        positions=tensors.get("positions"),
        shifts=tensors.get("shifts"),
        frequencies=tensors.get("frequencies"),
        calibration=int(tensors["calibration"]) if "calibration" in tensors else None,
        score=of_role("score", tensors),
        summaries=of_role("summaries", tensors),
    )
    if record.blocks != int(tensors["blocks"]):
        raise ValueError(f"it has {record.blocks} blocks, and says {int(tensors['blocks'])}")
    if unknown := tensors.keys() - to_tensors(record).keys():
        raise ValueError(f"it has an unknown tensor {min(unknown)}")
    return record


def check_coding(record: Record, layer: Layer, codec: Codec | None) -> None:
    """Raise a `ValueError` unless `codec`, which seals, would read the record's blocks as they were meant."""
    check_marks(record.calibration, record.frequencies, len(record.exact[KEYS]), layer, codec)


def check_marks(
    calibration: int | None, frequencies: Tensor | None, rows: int, layer: Layer, codec: Codec | None
) -> None:
    """The same, given what a file has under `calibration` and `frequencies`."""
    if calibration != calibration_mark(codec):
        raise ValueError("it was made with another calibration")
    if not _same_frequencies(frequencies, frequencies_of(layer, codec, rows)):
        raise ValueError("it was made with another rotation; note that model.to(dtype) rounds a model's own")


def _same_frequencies(theirs: Tensor | None, ours: Tensor | None) -> bool:
    if theirs is None or ours is None:
        return theirs is None and ours is None
    return theirs.shape == ours.shape and theirs.cpu().allclose(ours, rtol=BETWEEN_MACHINES, atol=0)


def check(
    record: Record, *, empty_blocks: Entries, first_tokens: int, retention: Window | Retention, codec: Codec | None
) -> None:
    """Raise a `ValueError` unless the record is one that such a layer can have written. `codec` is one that seals."""
    _, _, stored, _ = record.exact[KEYS].shape
    if codec:
        stored += record.blocks * codec.block_tokens
    expect_like("blocks", record.sealed, empty_blocks, record.blocks)
    tokens = {KEYS: record.exact[KEYS], VALUES: record.exact[VALUES]} if first_tokens else {}
    expect_like("first tokens", record.first, tokens, first_tokens)

    is_score = isinstance(retention, Score)
    if is_score != bool(record.score):
        raise ValueError("it was made with another kind of retention")
    # A plain `Retention` always has positions, and a `Score` from its first eviction on.
    has_positions = record.positions is not None if is_score else isinstance(retention, Retention)
    may_have_holes = is_score and has_positions  # those take columns too
    if has_positions:
        least = 0
    elif isinstance(retention, Window):
        least = record.seen - retention.start(record.seen)
    else:
        least = record.seen
    if stored < least or (stored > record.seen and not may_have_holes):
        raise ValueError(f"{stored} stored tokens do not fit a length of {record.seen}")

    if record.real is not None and not _has_columns(record, record.real, torch.bool):
        raise ValueError("the padding marks do not fit the keys")
    if record.shifts is not None:
        fits = _has_columns(record, record.shifts, torch.int64) and record.shifts.shape[1] > 0
        if not (fits and codec and codec.needs_positions):
            raise ValueError("the position ids do not fit the keys")
    if has_positions:
        _check_positions(record, stored, lowest=-1 if may_have_holes else 0)


def _has_columns(record: Record, x: Tensor, dtype: torch.dtype) -> bool:
    """Whether `x` is `[batch, positions]`, for no more positions than the layer has seen."""
    return x.dtype == dtype and x.ndim == 2 and len(x) == len(record.exact[KEYS]) and x.shape[1] <= record.seen


def _check_positions(record: Record, stored: int, lowest: int) -> None:
    rows, heads = record.exact[KEYS].shape[:2]
    positions = record.positions
    if positions is None or positions.shape != (rows, heads, stored):
        raise ValueError("the positions do not fit the keys")
    if bool(((positions < lowest) | (positions >= record.seen)).any()):
        raise ValueError(f"the positions do not lie within a length of {record.seen}")


def form_of(x: Tensor, count: int | None = None) -> tuple[object, ...]:
    """The dtype and the shape of `x`, which is `[batch, heads, entries, ...]`; with `count`, for so many entries."""
    if count is None:
        return (x.dtype, *x.shape)
    return (x.dtype, *x.shape[:2], count, *x.shape[3:])


def expect_like(what: str, found: Entries, like: Entries, count: int) -> None:
    """Raise a `ValueError` unless `found` has the names, dtypes and shapes of `like`, for `count` entries."""
    expected = {name: form_of(x, count) for name, x in like.items()}
    actual = {name: form_of(x) for name, x in found.items()}
    if actual != expected:
        raise ValueError(f"the {what} should be {expected}, but are {actual}")
