"""The result of planning: what each layer will store, and how.

`Plan` and `LayerPlan` are what users see. The functions below them are the host's: they estimate a plan's bytes, and
make its empty parts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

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
    """The choices made for one layer: an item of `Plan.layers`."""

    layer: Layer
    policy: str
    """The policies that serve the layer, as a spec."""
    notes: tuple[str, ...] = ()
    """What a user should know, such as that the layer is lossy or has no fused kernel."""
    codec: Codec | None = None
    """How keys and values are encoded."""
    retention: Window | Retention | None = None
    """Which keys and values stay. None if the layer has none."""
    selection: Selection | None = None
    """Which of them a decode step reads. None for all."""
    placement: Placement | None = None
    """Where they lie. None for the model's device."""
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
        if self.tolerance or self.selection:
            return False
        return self.retention in (None, Window(), Window(self.layer.window))


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Which policy each layer of a model gets, and why. `print` shows it as a table.

    `kvplugins.plan` returns one. A cache and a session have theirs as `plan`.
    """

    spec: str
    """The spec, with its options written out."""
    overrides: dict[str, str]
    """The option `layers`: specs by index or slice."""
    architecture: Architecture
    layers: tuple[LayerPlan, ...]
    notes: tuple[str, ...] = ()
    """About the model as a whole. Each layer has its own too."""
    calibrations: Mapping[type[Calibratable], Calibration] = field(default_factory=dict)
    """For each class of policy that needs one, its tensors by layer and name."""
    has_stand_ins: bool = False
    """Whether noise stands in for those, as a config has no weights to find them by. That gives sizes, but no cache."""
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
        sizes = [layer_bytes(layer, length) for layer, length in lengths(self, tokens, encoder_tokens)]
        return sum(size.memory for size in sizes if size.memory is not None)

    def disk_nbytes(self, tokens: int) -> int:
        """Estimate the bytes on disk for one row of `tokens`."""
        return sum(layer_bytes(layer, length).disk for layer, length in lengths(self, tokens, None))

    def __str__(self) -> str:
        lines = [f"Plan for {self.spec}"]
        layers = (*self.layers, *self.cross_layers)
        for (kind, policy, notes), run in groupby(layers, lambda item: (item.layer.kind, item.policy, item.notes)):
            first, *others = (item.layer.index for item in run)
            span = f"layers {first}-{others[-1]}" if others else f"layer {first}"
            line = f"  {span:<13} {kind:<18} {policy}"
            if notes:
                line += f"  ({'; '.join(notes)})"
            lines.append(line)
        return "\n".join([*lines, *self.notes])


class LayerBytes(NamedTuple):
    memory: int | None
    """None if a part does not know its size."""
    disk: int


def lengths(plan: Plan, tokens: int, encoder_tokens: int | None) -> list[tuple[LayerPlan, int]]:
    """Each layer, with the number of tokens that it sees."""
    architecture = plan.architecture
    if encoder_tokens is None:
        if architecture.encoder_tokens:
            encoder_tokens = architecture.encoder_tokens
        elif architecture.encoder_decoder:
            encoder_tokens = tokens
        else:
            encoder_tokens = 0  # such a model's cross-attention is for an image, and none is assumed
    own_tokens = tokens + architecture.prefix_tokens
    layers = (*plan.layers, *plan.cross_layers)
    return [(item, encoder_tokens if item.layer.cross_attention else own_tokens) for item in layers]


def uses_engine(plan: LayerPlan) -> bool:
    """Whether the host's storage engine holds the layer's keys and values."""
    return plan.retention is not None and all(policy.part != "kv" for policy in plan.parts)


def _uses_stock_cache(plan: LayerPlan) -> bool:
    """Whether transformers' own cache holds them, with no spare room: cross-attention that has no codec."""
    return plan.layer.kind == CROSS_ATTENTION and plan.codec is None


def _choices(plan: LayerPlan) -> Choices:
    depth = Depth(plan.peers.index(plan.layer.index), len(plan.peers)) if plan.peers else Depth()
    return Choices(plan.layer, plan.codec, plan.retention or Window(), plan.placement, plan.selection, depth)


def exact_token_bytes(layer: Layer) -> int:
    """The bytes of one token's keys and values, as the model makes them."""
    return layer.heads * (layer.key_dim + layer.value_dim) * layer.dtype.itemsize


def layer_bytes(plan: LayerPlan, tokens: int) -> LayerBytes:
    """Estimate a layer's bytes for one row of `tokens`."""
    memory = disk = 0
    if _uses_stock_cache(plan):
        memory = tokens * exact_token_bytes(plan.layer)
    elif uses_engine(plan):
        memory, disk = estimate_bytes(_choices(plan), tokens)
    for policy in plan.parts:
        size = policy.nbytes(plan.layer, tokens)
        if size is None:
            return LayerBytes(None, disk)
        memory += size
    return LayerBytes(plan.layer.passes * memory, plan.layer.passes * disk)


def peak_nbytes(plan: Plan, tokens: int, encoder_tokens: int | None, rows: int) -> int | None:
    """The most bytes in memory between two steps, while `rows` grow to `tokens` each. None if that has no known bound.

    Policies that bring whole parts are taken at their word.
    """
    total = 0
    for item, length in lengths(plan, tokens, encoder_tokens):
        if uses_engine(item) and not _uses_stock_cache(item):
            in_engine = peak_bytes(_choices(item), length, is_padded=rows > 1)
            if in_engine is None:
                return None
            in_parts = sum(policy.nbytes(item.layer, length) or 0 for policy in item.parts)
            total += item.layer.passes * (in_engine + in_parts)
        else:
            total += layer_bytes(item, length).memory or 0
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
