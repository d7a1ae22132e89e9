"""What a plan has chosen for the keys and values of one layer."""

from typing import NamedTuple

from .._architecture import Layer
from .._policy import Codec, Placement, Retention, Selection, Window


class Depth(NamedTuple):
    """A layer is number `rank`, from 0, of the `layers` that one score serves. A pyramid budget shrinks with it."""

    rank: int = 0
    layers: int = 1


class Choices(NamedTuple):
    layer: Layer
    codec: Codec | None
    retention: Window | Retention
    placement: Placement | None
    selection: Selection | None = None
    depth: Depth = Depth()
