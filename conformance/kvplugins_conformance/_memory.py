"""Holds the memory that a cache's parts keep alive against what they claim, and against what they should need."""

from typing import Any

from ._eviction import ScoredLayer
from ._oracle import CONV_WIDTH, FEATURES, Format
from ._storages import reachable_bytes
from ._subject import bound, sealing
from ._verdicts import expect

_FLOAT32_BYTES = 4


def check_nbytes(index: int, layer: Any) -> None:
    """Each part of a cache's layer reports the bytes that it keeps alive."""
    for name, part in layer.parts.items():
        alive = reachable_bytes(part)
        claimed = part.nbytes + part.disk_nbytes
        expect(abs(alive - claimed) <= 64 + alive // 100, f"nbytes of layer {index}'s {name} part", alive, claimed)


def check_bounded(index: int, layer: Any, scored: ScoredLayer | None, rows: int, form: Format) -> None:
    """A part has room for no more than twice what it holds, and a little. Under a score, for only a quarter more."""
    limits = {"state": 4 * rows * FEATURES * (CONV_WIDTH + 1) * _FLOAT32_BYTES}
    spare = spare_bytes(layer.plan, rows, form)
    if scored is not None:
        limits["kv"] = scored.needed_bytes() * 5 // 4 + spare
    elif (tokens := bound(layer.plan)) is not None:
        limits["kv"] = 2 * tokens * _token_bytes(rows, form) + spare
    for name, limit in limits.items():
        if name in layer.parts:
            alive = reachable_bytes(layer.parts[name])
            expect(alive <= limit, f"the bytes of layer {index}'s {name} part", f"at most {limit}", alive)


def spare_bytes(plan: Any, rows: int, form: Format) -> int:
    """What a planned layer may allocate beyond its tokens."""
    tokens = 40
    if codec := sealing(plan):
        tokens += 2 * (codec.block_tokens + codec.exact_first)
    return tokens * _token_bytes(rows, form)


def _token_bytes(rows: int, form: Format) -> int:
    """For a key, a value and a position, in every row and head."""
    return rows * form.heads * (form.key_dim + form.value_dim + 1) * _FLOAT32_BYTES
