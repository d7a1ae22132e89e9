"""Matches the policies of a spec to the layers of a model, and refuses what cannot work."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ._architecture import Architecture, Layer
from ._attention.reader import attends, understood_by
from ._errors import KVPluginsError
from ._masks import wider_masks
from ._options import instantiate, plain
from ._plan import LayerPlan, Plan
from ._policy import Codec, PartPolicy, Placement, Policy, Retention, Window
from ._registry import registry
from ._spec import Term, parse

_ENGINE_CHOICES = ("codec", "retention", "placement")
_MAX_DELEGATIONS = 16


@dataclass(frozen=True)
class _Choice:
    """A policy that needs no further resolving, and the registered policy that it came from."""

    label: str
    policy: Any
    origin: Policy


def make_plan(architecture: Architecture, spec: str, options: Mapping[str, Any]) -> Plan:
    """Plan `spec` for a model. `options` are those of a one-policy spec, and `layers`."""
    options = dict(options)
    overrides = options.pop("layers", None)
    terms = _with_options(parse(spec), options)
    shared = _instantiate(terms)
    overridden = _overrides({} if overrides is None else overrides, len(architecture.layers))
    groups = [(shared, [layer for layer in architecture.layers if layer.index not in overridden])]
    for key, text in (overrides or {}).items():
        layers = [layer for layer in architecture.layers if overridden.get(layer.index) == key]
        groups.append((_instantiate(parse(text)), layers))

    auto = instantiate(registry().policy("auto"), Term("auto", {}))
    planned: list[LayerPlan] = []
    for policies, layers in groups:
        served: set[str] = set()
        planned += [_plan_layer(layer, policies, auto, served) for layer in layers]
        for label, _ in policies:
            if label not in served:
                raise KVPluginsError(_serves_nothing(label, layers, architecture))
    planned.sort(key=lambda plan: plan.layer.index)
    wider_masks(planned)  # raises if there are none

    notes = []
    if not architecture.takes_cache:
        notes.append("This model takes no cache: it keeps its own state, if any, as it does without kvplugins.")
    if architecture.encoder_decoder:
        notes.append("Cross-attention keys and values stay exact and in memory; estimates leave them out.")
    notes += _compilation_notes(planned)
    return Plan(
        spec="+".join(map(str, terms)),
        overrides={str(key): text for key, text in (overrides or {}).items()},
        architecture=architecture,
        layers=tuple(planned),
        notes=tuple(notes),
    )


def _compilation_notes(planned: list[LayerPlan]) -> list[str]:
    """A note if some parts have fixed shapes in vain: a cache is compiled only if all have."""
    fixed = [{policy.part for policy in plan.parts if policy.compileable} for plan in planned]
    growing = [plan.layer.index for plan, parts in zip(planned, fixed) if parts != set(plan.layer.parts or ())]
    if not (any(fixed) and growing):
        return []
    return [
        f"Not compiled: the shapes are not fixed on layer{'s' * (len(growing) > 1)} {', '.join(map(str, growing))}. "
        "So generate runs eagerly, as under auto, and torch.compile cannot make one graph of a step."
    ]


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


def _resolve(choice: _Choice, layer: Layer, depth: int = 0) -> Iterator[_Choice]:
    """Follow `for_layer` until each policy answers with one of its own class."""
    if depth > _MAX_DELEGATIONS:
        raise KVPluginsError(f"The for_layer of {choice.label} never settles on a policy.")
    answer = choice.policy.for_layer(layer)
    for policy in answer if isinstance(answer, list | tuple) else [] if answer is None else [answer]:
        if not isinstance(policy, Policy):
            raise KVPluginsError(
                f"The for_layer of {choice.label} returned {policy!r:.80}. Return an instance of a policy, such as "
                "self or kvplugins.Window(64), a list of them, or None."
            )
        if type(policy) is type(choice.policy):
            origin = policy if choice.origin is choice.policy else choice.origin
            yield _Choice(choice.label, policy, origin)
        elif name := registry().name_of(policy):
            defaults = {key: getattr(type(policy), key, ...) for key in vars(policy)}
            label = str(Term(name, {key: value for key, value in vars(policy).items() if value != defaults[key]}))
            yield from _resolve(_Choice(label, policy, policy), layer, depth + 1)
        else:
            yield from _resolve(_Choice(choice.label, policy, choice.origin), layer, depth + 1)


def _slots(policy: Policy, layer: Layer) -> list[str]:
    """The choices that `policy` makes on `layer`."""
    parts = layer.parts or ()
    if isinstance(policy, PartPolicy):
        return [] if policy.part not in parts else ["kv", *_ENGINE_CHOICES] if policy.part == "kv" else [policy.part]
    if not isinstance(policy, Codec | Window | Retention | Placement):
        raise KVPluginsError(
            f"{type(policy).__name__} sets nothing. Derive it from Codec, Retention, Placement or PartPolicy, "
            "or return such policies from its for_layer."
        )
    if isinstance(policy, Retention):  # the model's own sliding mask would hide what a score keeps
        retains = layer.can_evict and layer.window is None
    else:
        retains = isinstance(policy, Window) and (layer.can_evict or policy in (Window(), Window(layer.window)))
    sets = (isinstance(policy, Codec), retains, isinstance(policy, Placement))
    return [slot for slot, is_set in zip(_ENGINE_CHOICES, sets) if is_set and "kv" in parts]


def _plan_layer(layer: Layer, policies: list[tuple[str, Policy]], auto: Policy, served: set[str]) -> LayerPlan:
    """Merge the choices of `policies`, add their labels to `served` if they made any, and let `auto` make the rest."""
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
        for choice in _resolve(_Choice(label, policy, policy), layer):
            _check_tolerance(choice.policy)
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
    for choice in _resolve(_Choice("auto", auto, auto), layer):
        for slot in _slots(choice.policy, layer):
            chosen.setdefault(slot, choice)

    choices = list({id(choice): choice for choice in chosen.values()}.values())
    parts = tuple(choice.policy for choice in choices if isinstance(choice.policy, PartPolicy))
    engine = {} if "kv" in chosen else {slot: chosen[slot].policy for slot in _ENGINE_CHOICES if slot in chosen}
    if "kv" in chosen:
        engine["retention"] = chosen["kv"].policy.keeps(layer)
    _check_declarations(layer, engine.get("codec"), engine.get("retention"))
    notes += _engine_notes(layer, engine.get("codec"), engine.get("retention"))
    if "kv" in chosen and not chosen["kv"].policy.compileable:
        notes.append("no fused kernel: the model attends to what the part returns")
    remarks = [policy.remark(layer) for choice in choices for policy in (choice.origin, choice.policy)]
    labels = dict.fromkeys(choice.label for choice in choices if choice.label != "auto")
    return LayerPlan(
        layer=layer,
        policy="+".join(labels) or "none",
        notes=tuple(dict.fromkeys(filter(None, [*notes, *remarks]))) if layer.parts else ("stores nothing",),
        parts=parts,
        **engine,
    )


def _check_tolerance(policy: Policy) -> None:
    if not (isinstance(tolerance := policy.tolerance, int | float) and 0 <= tolerance < math.inf):
        raise KVPluginsError(
            f"{type(policy).__name__}: tolerance must be a number from 0 up, as an attribute or a @property, "
            f"not {tolerance!r:.80}."
        )


def _check_declarations(layer: Layer, codec: Codec | None, retention: Window | Retention | None) -> None:
    least: list[tuple[Policy, str, int]] = []
    if codec and codec.residual is not None:
        least += [(codec, "block_tokens", 1), (codec, "residual", 0), (codec, "exact_first", 0)]
    if isinstance(retention, Retention):
        least.append((retention, "budget", 1))
    elif retention and retention.size is not None:
        least += [(retention, "size", 1), (retention, "sinks", 0)]
        if retention.sinks and layer.window:
            raise KVPluginsError(f"Layer {layer.index} cannot have sinks: the model's own sliding mask hides them.")
    for policy, name, minimum in least:
        if not isinstance(value := getattr(policy, name, None), int) or value < minimum:
            raise KVPluginsError(
                f"{type(policy).__name__}: {name} must be an integer from {minimum} up, not {value!r}."
            )


def _engine_notes(layer: Layer, codec: Codec | None, retention: Window | Retention | None) -> Iterator[str]:
    if layer.window and retention == Window(layer.window):
        yield f"keeps its own window of {layer.window}"
    if isinstance(retention, Retention):
        yield f"lossy: keeps {retention.budget} tokens by score"
    elif retention and retention.size not in (None, layer.window):
        yield f"lossy: forced window of {retention.size}"
    if codec is None or retention is None:
        return
    most = retention.budget if isinstance(retention, Retention) else retention.held
    if codec.residual is not None and most is not None and most < codec.residual + codec.block_tokens:
        yield f"too short ever to be quantized: holds {most} tokens, needs {codec.residual + codec.block_tokens}"
    elif codec.tolerance:
        yield "lossy: quantized"
    if not layer.fusable:
        yield "no fused kernel: the model's own attention runs on the decoded cache"
    elif not attends(codec):
        yield "no fused kernel: the codec has none"
    elif missing := set(layer.attention_needs) - understood_by(codec, layer):
        yield f"no fused kernel where the model uses {' or '.join(sorted(missing))}: the codec's does not know that"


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
