"""The result of planning: what each layer will store, and how."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from ._architecture import Architecture, Layer, PartName
from ._calibratable import Calibratable
from ._calibration.value import Calibration
from ._errors import KVPluginsError
from ._parts import IndexPart, KVPart, Part, StatePart
from ._policy import Codec, PartPolicy, Placement, Retention, Selection, Window
from ._storage.choices import Choices, Depth
from ._storage.engine import Engine
from ._storage.estimate import estimate_bytes, peak_bytes

CROSS_ATTENTION = "cross_attention"
"""The kind of the layers in `Plan.cross_layers`."""
_CONTRACTS: dict[PartName, type] = {"kv": KVPart, "index": IndexPart, "state": StatePart}


@dataclass(frozen=True, kw_only=True)
class LayerPlan:
    """The choices made for one layer."""

    layer: Layer
    policy: str
    """The policies that serve the layer, as a spec."""
    notes: tuple[str, ...] = ()
    codec: Codec | None = None
    retention: Window | Retention | None = None
    """Which keys and values stay. None if the layer has none."""
    selection: Selection | None = None
    placement: Placement | None = None
    peers: tuple[int, ...] = ()
    """Under a `Score`: the layers that it serves, among which `per_layer` shares the tokens."""
    parts: tuple[PartPolicy, ...] = ()
    """The policies that bring whole parts."""

    @property
    def tolerance(self) -> float:
        """The declared bound on the relative error of what the layer keeps."""
        return max((policy.tolerance for policy in (self.codec, *self.parts) if policy), default=0.0)

    @property
    def exact(self) -> bool:
        """Whether the model computes what it would without a cache."""
        return not (self.tolerance or self.selection) and self.retention in (None, Window(), Window(self.layer.window))


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Each layer's policy, and why. Print it."""

    spec: str
    """The spec, with its options written out."""
    overrides: dict[str, str]
    architecture: Architecture
    layers: tuple[LayerPlan, ...]
    notes: tuple[str, ...] = ()
    calibrations: Mapping[type[Calibratable], Calibration] = field(default_factory=dict)
    """For each class of policy that needs one."""
    has_stand_ins: bool = False
    """Whether those were made from noise, since a config has no weights. Such a plan gives sizes, but no cache."""

    cross_layers: tuple[LayerPlan, ...] = ()
    """In an encoder-decoder, each layer's cross-attention."""

    @property
    def exact(self) -> bool:
        """Whether every layer is exact."""
        return all(layer.exact for layer in (*self.layers, *self.cross_layers))

    def nbytes(self, tokens: int, encoder_tokens: int | None = None) -> int:
        """Estimate the bytes in memory for one row of `tokens`. State whose size no adapter knows is left out.

        Cross-attention holds `encoder_tokens`: by default the model's fixed number, or else `tokens`, or no image.
        """
        return sum(layer_bytes(*pair)[0] or 0 for pair in lengths(self, tokens, encoder_tokens))

    def disk_nbytes(self, tokens: int) -> int:
        """Estimate the bytes on disk for one row of `tokens`."""
        return sum(layer_bytes(*pair)[1] for pair in lengths(self, tokens, None))

    def __str__(self) -> str:
        lines = [f"Plan for {self.spec}"]
        layers = (*self.layers, *self.cross_layers)
        for (kind, policy, notes), run in groupby(layers, lambda item: (item.layer.kind, item.policy, item.notes)):
            first, *others = (item.layer.index for item in run)
            span = f"layers {first}-{others[-1]}" if others else f"layer {first}"
            lines.append(f"  {span:<13} {kind:<18} {policy}" + (f"  ({'; '.join(notes)})" if notes else ""))
        return "\n".join([*lines, *self.notes])


def lengths(plan: Plan, tokens: int, encoder_tokens: int | None) -> list[tuple[LayerPlan, int]]:
    """Each layer, with the tokens that it sees."""
    architecture = plan.architecture
    if encoder_tokens is None:
        encoder_tokens = architecture.encoder_tokens or (tokens if architecture.encoder_decoder else 0)
    own = tokens + architecture.prefix_tokens
    return [
        (item, encoder_tokens if item.layer.cross_attention else own) for item in (*plan.layers, *plan.cross_layers)
    ]


def uses_engine(plan: LayerPlan) -> bool:
    """Whether the host's storage engine holds the layer's keys and values."""
    return plan.retention is not None and all(policy.part != "kv" for policy in plan.parts)


def _choices(plan: LayerPlan) -> Choices:
    depth = Depth(plan.peers.index(plan.layer.index), len(plan.peers)) if plan.peers else Depth()
    return Choices(plan.layer, plan.codec, plan.retention or Window(), plan.placement, plan.selection, depth)


def layer_bytes(plan: LayerPlan, tokens: int) -> tuple[int | None, int]:
    """Estimate a layer's bytes in memory (None if unknown) and on disk."""
    memory = disk = 0
    if plan.layer.kind == CROSS_ATTENTION and plan.codec is None:  # transformers' own cache, with no spare room
        layer = plan.layer
        memory = tokens * layer.heads * (layer.key_dim + layer.value_dim) * layer.dtype.itemsize
    elif uses_engine(plan):
        memory, disk = estimate_bytes(_choices(plan), tokens)
    for policy in plan.parts:
        if (size := policy.nbytes(plan.layer, tokens)) is None:
            return None, disk
        memory += size
    return plan.layer.passes * memory, plan.layer.passes * disk


def peak_nbytes(plan: Plan, tokens: int, encoder_tokens: int | None, rows: int) -> int | None:
    """The most bytes in memory between two steps, while `rows` grow to `tokens` each. None if that has no known bound.

    Policies that bring whole parts are taken at their word.
    """
    total = 0
    for item, length in lengths(plan, tokens, encoder_tokens):
        is_stock = item.layer.kind == CROSS_ATTENTION and item.codec is None
        if uses_engine(item) and not is_stock:
            if (peak := peak_bytes(_choices(item), length, is_padded=rows > 1)) is None:
                return None
            in_parts = sum(policy.nbytes(item.layer, length) or 0 for policy in item.parts)
            total += item.layer.passes * (peak + in_parts)
        else:
            total += layer_bytes(item, length)[0] or 0
    return rows * total


def build_parts(plan: LayerPlan) -> dict[PartName, Any]:
    """Make the empty parts of a layer."""
    parts: dict[PartName, Part] = {}
    if uses_engine(plan):
        parts["kv"] = Engine(_choices(plan))
    for policy in plan.parts:
        parts[policy.part] = policy.build(plan.layer)
        contract = _CONTRACTS[policy.part] if plan.layer.parts else Part  # a model's own state is no layer's part
        if not isinstance(parts[policy.part], contract):
            raise KVPluginsError(f"{type(policy).__name__}.build must return a kvplugins.{contract.__name__}.")
    return parts
