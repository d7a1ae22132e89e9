"""Matches the policies of a spec to the layers of a model, and refuses what cannot work."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ._architecture import Architecture, Layer
from ._calibratable import ATTACHED, Calibratable
from ._calibration.source import Kept, Source
from ._calibration.value import Calibration
from ._errors import KVPluginsError
from ._masks import wider_masks
from ._notes import compilation_notes, engine_notes
from ._options import fields_of, instantiate, plain
from ._plan import CROSS_ATTENTION, LayerPlan, Plan
from ._policy import Codec, PartPolicy, Placement, Policy, Retention, Score, Selection, Window
from ._refusals import check_cross_attention, check_layer, check_model, check_tolerance
from ._registry import registry
from ._spec import Term, parse

_ENGINE_CHOICES = ("codec", "retention", "selection", "placement")
_MAX_DELEGATIONS = 16


@dataclass(frozen=True)
class _Choice:
    """A policy that needs no further resolving, and the registered policy that it came from."""

    label: str
    policy: Any
    origin: Policy


def make_plan(model: Any, architecture: Architecture, spec: str, options: Mapping[str, Any]) -> Plan:
    """Plan `spec` for a model or a config. `options` are those of a one-policy spec, and the host's own."""
    options, terms = dict(options), parse(spec)
    overrides = options.pop("layers", None)
    calibration = _pop_own_option("calibration", terms, options)
    cross_spec = _pop_own_option("cross_attention", terms, options)
    source = Source(model, architecture, calibration)
    terms = _with_options(terms, options)
    shared = _instantiate(terms)
    overridden = _overrides({} if overrides is None else overrides, len(architecture.layers))
    groups = [(shared, [layer for layer in architecture.layers if layer.index not in overridden])]
    for key, text in (overrides or {}).items():
        layers = [layer for layer in architecture.layers if overridden.get(layer.index) == key]
        groups.append((_instantiate(parse(text)), layers))

    auto = instantiate(registry().policy("auto"), Term("auto", {}))
    planned: list[LayerPlan] = []
    scored_by: dict[int, str] = {}
    for policies, layers in groups:
        served: set[str] = set()
        planned += [_plan_layer(layer, policies, auto, source, served, scored_by) for layer in layers]
        for label, _ in policies:
            if label not in served:
                raise KVPluginsError(_serves_nothing(label, layers, architecture))
    planned = _with_peers(sorted(planned, key=lambda plan: plan.layer.index), scored_by)
    check_model(planned)
    wider_masks(planned)  # raises if there are none
    if calibration is not None and not isinstance(calibration, Kept) and not source.found:
        raise KVPluginsError(f"{spec} needs no calibration, but was given one. Drop the option calibration.")

    notes = []
    if not architecture.takes_cache:
        notes.append("This model takes no cache: it keeps its own state, if any, as it does without kvplugins.")
    if architecture.encoder_decoder and cross_spec is None:
        notes.append("Cross-attention stays exact and in memory, unless the option cross_attention names a codec.")
    if source.has_stand_ins:
        notes.append("A calibration is found by the weights. Without them, it is assumed to treat all layers alike.")
    notes += compilation_notes(planned)
    return Plan(
        spec="+".join(map(str, terms)),
        overrides={str(key): text for key, text in (overrides or {}).items()},
        architecture=architecture,
        layers=tuple(planned),
        notes=tuple(notes),
        calibrations=source.found,
        has_stand_ins=source.has_stand_ins,
        cross_layers=_plan_cross_attention(cross_spec, planned, auto, source, architecture),
    )


def options_like(overrides: Mapping[str, str], calibrations: Iterable[Calibration]) -> dict[str, Any]:
    """Those that make a plan again from its `spec`, given these fields of it."""
    kept = tuple(calibrations)
    return {"layers": overrides, "calibration": Kept(kept)} if kept else {"layers": overrides}


def _pop_own_option(name: str, terms: list[Term], options: dict[str, Any]) -> object:
    """The host's option of this name. A policy that has one of its own keeps it."""
    if name not in options:
        return None
    is_the_policys = len(terms) == 1 and name in fields_of(registry().policy(terms[0].name))
    return None if is_the_policys and not isinstance(options[name], Kept) else options.pop(name)


def _plan_cross_attention(
    spec: object, decoder: list[LayerPlan], auto: Policy, source: Source, architecture: Architecture
) -> tuple[LayerPlan, ...]:
    """An encoder-decoder has it beside each layer, with the same heads, but no window and no positions."""
    if not architecture.encoder_decoder:
        if spec is not None:
            raise KVPluginsError("cross_attention is an option for encoder-decoders, and this model is none. Drop it.")
        return ()
    changes: dict[str, Any] = {"kind": CROSS_ATTENTION, "parts": ("kv",), "window": None, "rotation": None}
    layers = [replace(plan.layer, **changes) for plan in decoder]
    if spec is None:
        return tuple(LayerPlan(layer=replace(layer, cross_attention=True), policy="exact") for layer in layers)
    policies, served = _instantiate(parse(spec)), set[str]()
    check_cross_attention([policy for _, policy in policies], decoder)
    plans = [_plan_layer(layer, policies, auto, source, served, {}) for layer in layers]
    if idle := [label for label, _ in policies if label not in served]:
        raise KVPluginsError(_serves_nothing(idle[0], layers, architecture))
    if any(plan.parts or plan.selection or plan.placement or plan.retention != Window() for plan in plans):
        raise KVPluginsError(f"cross_attention takes a codec alone, such as 'kivi', and not {spec!r:.80}.")
    return tuple(replace(plan, layer=replace(plan.layer, cross_attention=True)) for plan in plans)


def _with_peers(planned: list[LayerPlan], scored_by: Mapping[int, str]) -> list[LayerPlan]:
    """Tell each layer under a score which layers that serves. `scored_by` has the label of each one's."""
    result = []
    for plan in planned:
        if (label := scored_by.get(plan.layer.index)) is not None:
            plan = replace(plan, peers=tuple(sorted(index for index, other in scored_by.items() if other == label)))
        result.append(plan)
    return result


def _with_options(terms: list[Term], options: dict[str, Any]) -> list[Term]:
    if not options:
        return terms
    if len(terms) > 1:
        raise KVPluginsError(
            f"The options {', '.join(map(str, options))} are ambiguous, because the spec joins several policies. "
            "Write them in the spec, as in 'kivi(bits=2)+offloaded'."
        )
    if twice := options.keys() & terms[0].options.keys():
        raise KVPluginsError(f"The option {min(twice)} is given both in the spec and beside it. Give it once.")
    return [Term(terms[0].name, terms[0].options | {str(name): plain(value) for name, value in options.items()})]


def _instantiate(terms: list[Term]) -> list[tuple[str, Policy]]:
    """Make the policies of a spec, but for `auto`, which fills in after the others on every layer."""
    policies = [(term, instantiate(registry().policy(term.name), term)) for term in terms]
    return [(str(term), policy) for term, policy in policies if term.name != "auto"]


def _overrides(overrides: object, count: int) -> dict[int, object]:
    """Map each overridden layer to the key that names it."""
    if not isinstance(overrides, Mapping):
        raise KVPluginsError("layers must map indices or slices to specs, as in {'0': 'auto', '-2:': 'kivi(bits=8)'}.")
    keys: dict[int, object] = {}
    for key in overrides:
        for index in _indices(key, count):
            if keys.setdefault(index, key) != key:
                raise KVPluginsError(f"The layers keys {keys[index]!r} and {key!r} overlap at layer {index}.")
    return keys


def _indices(key: object, count: int) -> range:
    fields = [field.strip() for field in str(key).split(":")]
    if len(fields) > 3 or fields == [""] or not all(re.fullmatch(r"(-?[0-9]{1,9})?", field) for field in fields):
        raise KVPluginsError(f"The layers key {key!r:.80} is neither an index nor a slice such as '2:5' or '-2:'.")
    numbers = [int(field) if field else None for field in fields]
    if len(numbers) == 1:
        index = int(fields[0])
        indices = range(count)[index : index + 1 or None] if -count <= index < count else range(0)
    else:
        indices = range(0) if numbers[2:] == [0] else range(count)[slice(*numbers)]
    if not indices:
        raise KVPluginsError(f"The layers key {key!r} is out of range: it selects none of the model's {count} layers.")
    return indices


def _resolve(choice: _Choice, layer: Layer, source: Source, depth: int = 0) -> Iterator[_Choice]:
    """Follow `for_layer` until each policy answers with one of its own class."""
    if depth > _MAX_DELEGATIONS:
        raise KVPluginsError(f"The for_layer of {choice.label} never settles on a policy.")
    choice = _calibrated(choice, source)
    answer = choice.policy.for_layer(layer)
    for policy in answer if isinstance(answer, list | tuple) else [] if answer is None else [answer]:
        if not isinstance(policy, Policy):
            raise KVPluginsError(
                f"The for_layer of {choice.label} returned {policy!r:.80}. Return an instance of a policy, such as "
                "self or kvplugins.Window(64), a list of them, or None."
            )
        if type(policy) is type(choice.policy):
            origin = policy if choice.origin is choice.policy else choice.origin
            yield _calibrated(_Choice(choice.label, policy, origin), source)
        elif name := registry().name_of(policy):
            own = {key: value for key, value in vars(policy).items() if key != ATTACHED}
            label = str(Term(name, {key: x for key, x in own.items() if x != getattr(type(policy), key, ...)}))
            yield from _resolve(_Choice(label, policy, policy), layer, source, depth + 1)
        else:
            yield from _resolve(_Choice(choice.label, policy, choice.origin), layer, source, depth + 1)


def _calibrated(choice: _Choice, source: Source) -> _Choice:
    """With a policy that has its calibration, if it needs one."""
    if not isinstance(choice.policy, Calibratable):
        return choice
    policy = source.attached(choice.policy, choice.label)
    return _Choice(choice.label, policy, policy if choice.origin is choice.policy else choice.origin)


def _slots(policy: Policy, layer: Layer) -> list[str]:
    """The choices that `policy` makes on `layer`."""
    parts = layer.parts or ()
    if isinstance(policy, PartPolicy):
        if policy.part not in parts:
            return []
        if policy.part != "kv":
            return [policy.part]
        return ["kv", *(slot for slot in _ENGINE_CHOICES if slot != "codec" or not _takes_codec(policy))]
    if not isinstance(policy, Codec | Window | Retention | Selection | Placement):
        raise KVPluginsError(
            f"{type(policy).__name__} sets nothing. Derive it from Codec, Score, Selection, Placement or PartPolicy, "
            "or return such policies from its for_layer."
        )
    if isinstance(policy, Retention):  # the model's own sliding mask would hide what a score keeps
        retains = layer.can_evict and layer.window is None
    else:
        retains = isinstance(policy, Window) and (layer.can_evict or policy in (Window(), Window(layer.window)))
    selects = isinstance(policy, Selection) and layer.can_evict and layer.window is None
    sets = (isinstance(policy, Codec), retains, selects, isinstance(policy, Placement))
    return [slot for slot, is_set in zip(_ENGINE_CHOICES, sets) if is_set and "kv" in parts]


def _takes_codec(policy: PartPolicy) -> bool:
    """A `with_codec` that was written for a base class's `build` does not count."""
    for cls in type(policy).__mro__:
        if "with_codec" in vars(cls):
            return cls is not PartPolicy
        if "build" in vars(cls):
            break
    return False


def _plan_layer(
    layer: Layer,
    policies: list[tuple[str, Policy]],
    auto: Policy,
    source: Source,
    served: set[str],
    scored_by: dict[int, str],
) -> LayerPlan:
    """Merge the choices of `policies`, and let `auto` make the rest.

    It adds to `served` the labels of those that made any, and to `scored_by` that of the layer's score.
    """
    if layer.parts is None:
        raise KVPluginsError(
            f"Layer {layer.index} has the type {layer.kind!r}, which no installed adapter knows. Write one: derive "
            "from kvplugins.Adapter, set the layer's parts in adapt(), and return the class from a register_adapters "
            "hook. See docs/writing-a-policy.md and examples/adapter."
        )
    chosen: dict[str, _Choice] = {}
    notes = ["cross-attention stays exact"] if layer.cross_attention else []
    for label, policy in [] if layer.cross_attention else policies:
        before = len(chosen)
        for choice in _resolve(_Choice(label, policy, policy), layer, source):
            check_tolerance(choice.policy)
            for slot in _slots(choice.policy, layer):
                if slot in chosen:
                    raise KVPluginsError(
                        f"{chosen[slot].label} and {label} cannot be combined: both set the "
                        f"{slot if slot in _ENGINE_CHOICES else slot + ' part'} of layer {layer.index}. Drop one."
                    )
                chosen[slot] = choice
        if len(chosen) > before:
            served.add(label)
        elif layer.parts:
            notes.append(f"{label} does not apply, so auto fills in")
    for choice in _resolve(_Choice("auto", auto, auto), layer, source):
        for slot in _slots(choice.policy, layer):
            chosen.setdefault(slot, choice)

    choices = list({id(choice): choice for choice in chosen.values()}.values())
    parts = tuple(choice.policy for choice in choices if isinstance(choice.policy, PartPolicy))
    engine = {} if "kv" in chosen else {slot: chosen[slot].policy for slot in _ENGINE_CHOICES if slot in chosen}
    if "kv" in chosen:
        whole = chosen["kv"].policy
        engine["retention"] = whole.keeps(layer)
        if _takes_codec(whole):
            engine["codec"] = chosen["codec"].policy
            parts = tuple(part.with_codec(engine["codec"]) if part is whole else part for part in parts)
    labels = dict.fromkeys(choice.label for choice in choices if choice.label != "auto")
    plan = LayerPlan(layer=layer, policy="+".join(labels) or "none", parts=parts, **engine)
    check_layer(plan, {slot: choice.label for slot, choice in chosen.items()})
    if isinstance(plan.retention, Score):
        scored_by[layer.index] = chosen["retention"].label
    notes += engine_notes(plan)
    if "kv" in chosen and not chosen["kv"].policy.compileable:
        notes.append("no fused kernel: the model attends to what the part returns")
    remarks = [policy.remark(layer) for choice in choices for policy in (choice.origin, choice.policy)]
    return replace(
        plan, notes=tuple(dict.fromkeys(filter(None, [*notes, *remarks]))) if layer.parts else ("stores nothing",)
    )


def _serves_nothing(label: str, layers: list[Layer], architecture: Architecture) -> str:
    if not architecture.takes_cache:
        return f"{label} cannot apply: this model takes no cache, and keeps its own state if any. Use 'auto'."
    if not layers:
        return f"{label} serves no layer, because layers overrides all of them. Use 'auto' as the spec."
    kinds = ", ".join(sorted({layer.kind for layer in layers}))
    reasons = [
        reason
        for reason, holds in (
            (" They address tokens by place, so none can be evicted.", not any(layer.can_evict for layer in layers)),
            (" They cannot use fixed-shape buffers.", not any(layer.can_preallocate for layer in layers)),
        )
        if holds
    ]
    return (
        f"{label} serves no layer: it does not apply to these {kinds} layers with these options.{''.join(reasons)} "
        "Use 'auto' or another policy; `kvplugins list` describes them."
    )
