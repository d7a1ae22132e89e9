"""Plans one layer: asks each policy of a spec what it does there, and lets `auto` decide the rest.

A *slot* is one decision about a layer, which only one policy may make. The host's storage of keys and values has four:
`codec`, `retention`, `selection` and `placement`. Each whole part has one: `kv`, `index` and `state`. So
`kivi+offloaded` works, since they fill `codec` and `placement`, and `kivi+nf4` is refused.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ._architecture import Layer
from ._calibratable import ATTACHED, Calibratable
from ._calibration.source import Source
from ._errors import KVPluginsError
from ._notes import engine_notes
from ._options import instantiate
from ._plan import LayerPlan
from ._policy import Codec, PartPolicy, Placement, Policy, Retention, Score, Selection, Window
from ._refusals import check_layer, check_tolerance
from ._registry import registry
from ._spec import Term

_ENGINE_SLOTS = ("codec", "retention", "selection", "placement")
_MAX_DELEGATIONS = 16


class Labelled(NamedTuple):
    """A policy, and what plans and errors call it: its term of the spec, such as `kivi(bits=2)`."""

    label: str
    policy: Policy


class PlannedLayer(NamedTuple):
    plan: LayerPlan
    """Without its `peers`, which depend on the other layers."""
    applied: set[str]
    """The labels of the spec's policies that filled a slot."""
    score_label: str | None
    """The label of the layer's score, if it has one."""


@dataclass(frozen=True, eq=False)
class _Choice:
    """A policy on its way from the spec to a slot."""

    label: str
    policy: Any
    origin: Policy
    """The registered policy whose `for_layer` led to `policy`, or `policy` itself. Both may leave a remark."""

    def with_policy(self, policy: Policy) -> "_Choice":
        """With a variant of the policy in its place."""
        origin = policy if self.origin is self.policy else self.origin
        return _Choice(self.label, policy, origin)


class LayerPlanner:
    """Plans the layers of one model. `source` finds their calibrations."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._auto = instantiate(registry().policy("auto"), Term("auto", {}))

    def plan(self, layer: Layer, policies: Sequence[Labelled]) -> PlannedLayer:
        if layer.parts is None:
            raise KVPluginsError(
                f"Layer {layer.index} has the type {layer.kind!r}, which no installed adapter knows. Write one: derive "
                "from kvplugins.Adapter, set the layer's parts in adapt(), and return the class from a "
                "register_adapters hook. See docs/writing-a-policy.md and examples/adapter."
            )
        notes = []
        if layer.cross_attention:
            notes.append("cross-attention stays exact")
            policies = ()

        slots: dict[str, _Choice] = {}
        applied = set()
        for label, policy in policies:
            if self._fill(slots, label, policy, layer):
                applied.add(label)
            else:
                notes.append(f"{label} does not apply, so auto fills in")
        for choice in self._resolve(_Choice("auto", self._auto, self._auto), layer):
            for slot in _slots_of(choice.policy, layer):
                slots.setdefault(slot, choice)

        plan = _merged(layer, slots)
        check_layer(plan, {slot: choice.label for slot, choice in slots.items()})
        notes += _notes_on(plan, slots)
        if not layer.parts:
            notes = ["stores nothing"]
        score_label = slots["retention"].label if isinstance(plan.retention, Score) else None
        return PlannedLayer(replace(plan, notes=tuple(dict.fromkeys(notes))), applied, score_label)

    def _fill(self, slots: dict[str, _Choice], label: str, policy: Policy, layer: Layer) -> bool:
        """Put one policy of the spec in its slots. Return whether it has any on this layer."""
        applies = False
        for choice in self._resolve(_Choice(label, policy, policy), layer):
            check_tolerance(choice.policy)
            for slot in _slots_of(choice.policy, layer):
                if slot in slots:
                    raise _clash(slots[slot], choice, slot, layer)
                slots[slot] = choice
                applies = True
        return applies

    def _resolve(self, choice: _Choice, layer: Layer, depth: int = 0) -> Iterator[_Choice]:
        """Follow `for_layer` until each policy answers with one of its own class."""
        if depth > _MAX_DELEGATIONS:
            raise KVPluginsError(f"The for_layer of {choice.label} never settles on a policy.")
        choice = self._with_calibration(choice)
        for policy in _as_list(choice.policy.for_layer(layer)):
            if not isinstance(policy, Policy):
                raise KVPluginsError(
                    f"The for_layer of {choice.label} returned {policy!r:.80}. Return an instance of a policy, such as "
                    "self or kvplugins.Window(64), a list of them, or None."
                )
            if type(policy) is type(choice.policy):
                yield self._with_calibration(choice.with_policy(policy))
            elif name := registry().name_of(policy):  # a registered policy shows in the plan under its own name
                yield from self._resolve(_Choice(_label_of(name, policy), policy, policy), layer, depth + 1)
            else:
                yield from self._resolve(_Choice(choice.label, policy, choice.origin), layer, depth + 1)

    def _with_calibration(self, choice: _Choice) -> _Choice:
        if not isinstance(choice.policy, Calibratable):
            return choice
        return choice.with_policy(self._source.attached(choice.policy, choice.label))


def _as_list(answer: object) -> Sequence[object]:
    """`for_layer` may answer with one policy, several or None."""
    if answer is None:
        return []
    return answer if isinstance(answer, list | tuple) else [answer]


def _label_of(name: str, policy: Policy) -> str:
    """The term of a spec that makes `policy`, without the options that have their defaults."""
    options = {}
    for option, value in vars(policy).items():
        if option != ATTACHED and value != getattr(type(policy), option, ...):
            options[option] = value
    return str(Term(name, options))


def _clash(first: _Choice, second: _Choice, slot: str, layer: Layer) -> KVPluginsError:
    """The error for two policies that want the same slot."""
    whole_parts = [choice for choice in (first, second) if isinstance(choice.policy, PartPolicy)]
    if slot not in _ENGINE_SLOTS:
        cause = f"both set the {slot} part of layer {layer.index}"
    elif len(whole_parts) == 1:
        cause = f"{whole_parts[0].label} stores layer {layer.index} by itself, and takes no {slot}"
    else:
        cause = f"both set the {slot} of layer {layer.index}"
    return KVPluginsError(f"{first.label} and {second.label} cannot be combined: {cause}. Drop one.")


def _slots_of(policy: Policy, layer: Layer) -> list[str]:
    """The slots that `policy` fills on `layer`."""
    if isinstance(policy, PartPolicy):
        return _slots_of_part(policy, layer)
    if not isinstance(policy, Codec | Window | Retention | Selection | Placement):
        raise KVPluginsError(
            f"{type(policy).__name__} sets nothing. Derive it from Codec, Score, Selection, Placement or PartPolicy, "
            "or return such policies from its for_layer."
        )
    if "kv" not in (layer.parts or ()):
        return []
    # The model's own sliding mask would hide the tokens that a score keeps or a selection reads.
    can_choose_tokens = layer.can_evict and layer.window is None
    slots = []
    if isinstance(policy, Codec):
        slots.append("codec")
    if isinstance(policy, Retention):
        if can_choose_tokens:
            slots.append("retention")
    elif isinstance(policy, Window) and (layer.can_evict or policy in (Window(), Window(layer.window))):
        slots.append("retention")
    if isinstance(policy, Selection) and can_choose_tokens:
        slots.append("selection")
    if isinstance(policy, Placement):
        slots.append("placement")
    return slots


def _slots_of_part(policy: PartPolicy, layer: Layer) -> list[str]:
    """A whole part for keys and values replaces the host's storage, and so takes the slots of that too."""
    if policy.part not in (layer.parts or ()):
        return []
    if policy.part != "kv":
        return [policy.part]
    slots = ["kv", *_ENGINE_SLOTS]
    if _takes_codec(policy):
        slots.remove("codec")
    return slots


def _takes_codec(policy: PartPolicy) -> bool:
    """A `with_codec` that was written for a base class's `build` does not count."""
    for cls in type(policy).__mro__:
        if "with_codec" in vars(cls):
            return cls is not PartPolicy
        if "build" in vars(cls):
            break
    return False


def _distinct(slots: Mapping[str, _Choice]) -> list[_Choice]:
    """Each choice once, though it may fill several slots."""
    return list(dict.fromkeys(slots.values()))


def _merged(layer: Layer, slots: Mapping[str, _Choice]) -> LayerPlan:
    """The plan that the filled slots amount to, without notes."""
    choices = _distinct(slots)
    labels = dict.fromkeys(choice.label for choice in choices if choice.label != "auto")
    spec = "+".join(labels) if labels else "none"
    parts = tuple(choice.policy for choice in choices if isinstance(choice.policy, PartPolicy))
    if "kv" not in slots:
        engine = {slot: slots[slot].policy for slot in _ENGINE_SLOTS if slot in slots}
        return LayerPlan(layer=layer, policy=spec, parts=parts, **engine)

    kv_part = slots["kv"].policy
    retention = kv_part.keeps(layer)
    codec = None
    if _takes_codec(kv_part):
        codec = slots["codec"].policy
        parts = tuple(part.with_codec(codec) if part is kv_part else part for part in parts)
    return LayerPlan(layer=layer, policy=spec, parts=parts, retention=retention, codec=codec)


def _notes_on(plan: LayerPlan, slots: Mapping[str, _Choice]) -> Iterator[str]:
    """The host's notes, and then the policies' own remarks."""
    yield from engine_notes(plan)
    if "kv" in slots and not slots["kv"].policy.compileable:
        yield "no fused kernel: the model attends to what the part returns"
    for choice in _distinct(slots):
        for policy in (choice.origin, choice.policy):
            if remark := policy.remark(plan.layer):
                yield remark
