"""What a fixed-shape layer stores. It does not depend on `max_length`, nor on where in the rings the tokens lie.

    seen                      a scalar
    keys, values              the held tokens that are exact, in order

A layer that can seal has these too:

    sealed                    a scalar: the position after the last sealed token
    blocks.<role>.<name>      what the codec made of the held blocks, oldest first
    labels                    int64 [rows, 1, exact tokens]: position ids, and -1 for padding and first tokens
    first.keys, first.values  each row's first real tokens
    first.positions           int64 [rows, 1, first tokens]: where those are, or -1
    skew                      int64 [rows, 1]: the latest token's id less its position
    calibration, frequencies  as in `layer.py`
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._fixed.blocks import LABELS
from .._fixed.buffers import Buffers
from .._fixed.rings import Span
from .._storage.entries import KEYS, VALUES, named, of_role
from . import layer as layer_format

_TAIL_NAMES = {KEYS: "keys", VALUES: "values", LABELS: "labels"}


def to_tensors(buffers: Buffers) -> dict[str, Tensor]:
    span = buffers.span(buffers.seen.get())
    tensors = {"seen": torch.tensor(span.end)} | {_TAIL_NAMES[name]: x for name, x in buffers.exact_tokens().items()}
    if buffers.blocks is None or buffers.coder is None:
        return tensors
    codec, rows = buffers.coder.codec, len(tensors["keys"])
    tensors |= {"sealed": torch.tensor(span.sealed), **buffers.blocks.by_row}
    if (calibration := layer_format.calibration_mark(codec)) is not None:
        tensors["calibration"] = torch.tensor(calibration)
    if (frequencies := layer_format.frequencies_of(buffers.coder.layer, codec, rows)) is not None:
        tensors["frequencies"] = frequencies
    return tensors | named("blocks", buffers.blocks.live(span, buffers.tail))


def restore(buffers: Buffers, tensors: Mapping[str, Tensor]) -> None:
    """Fill empty buffers with copies, or raise a `ValueError` before any change."""
    rings, blocks = buffers.rings, buffers.blocks
    seen = int(tensors["seen"])
    sealed = int(tensors["sealed"]) if blocks else 0
    span = Span(rings, buffers.device, rings.window.start(seen), sealed, seen)
    exact_from = max(span.start, span.sealed)
    if not 0 <= span.sealed <= seen <= rings.max_length or (blocks and not _could_have_sealed(span)):
        raise ValueError(f"the keys and values do not fit a length of {seen}")

    expected = {_TAIL_NAMES[name]: layer_format.form_of(x, seen - exact_from) for name, x in buffers.tail.items()}
    live = blocks.live(span, buffers.tail) if blocks else {}
    if blocks and buffers.coder:
        expected |= {name: layer_format.form_of(x) for name, x in (blocks.by_row | named("blocks", live)).items()}
        calibration = int(tensors["calibration"]) if "calibration" in tensors else None
        rows = len(tensors["keys"])
        coder = buffers.coder
        layer_format.check_marks(calibration, tensors.get("frequencies"), rows, coder.layer, coder.codec)
    checked_already = ("seen", "sealed", "calibration", "frequencies") if blocks else ("seen",)
    found = {name: layer_format.form_of(x) for name, x in tensors.items() if name not in checked_already}
    if found != expected:
        raise ValueError(f"a length of {seen} needs the tensors {expected}, but they are {found}")

    tail = {name: tensors[_TAIL_NAMES[name]].detach() for name in buffers.tail}
    buffers.write_tail(tail, torch.arange(exact_from, seen, device=buffers.device))
    if blocks:
        stored = of_role("blocks", tensors)
        blocks.restore(span, {name: stored[name] for name in live}, {name: tensors[name] for name in blocks.by_row})
    buffers.seen.set(seen)


def _could_have_sealed(span: Span) -> bool:
    """Whether rings of this size can come to have so many sealed and exact tokens."""
    rings = span.rings
    is_aligned = span.start > 0 or span.sealed % rings.block_tokens == 0
    fits_blocks = span.sealed - span.start <= rings.room - rings.residual
    fits_tail = span.end - span.sealed < rings.residual + rings.block_tokens
    return is_aligned and fits_blocks and fits_tail
