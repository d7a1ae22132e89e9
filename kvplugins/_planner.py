"""Turns a spec into a `Plan`: which policies serve each layer of a model.

This file reads the options, gives each layer the spec or its override, and checks the model as a whole.
`_layer_planner.py` plans one layer, `_refusals.py` says what cannot work, and `_notes.py` words the notes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ._architecture import Architecture, Layer
from ._calibration.source import Kept, Source
from ._calibration.value import Calibration
from ._errors import KVPluginsError
from ._layer_planner import Labelled, LayerPlanner, PlannedLayer
from ._masks import wider_masks
from ._notes import compilation_notes
from ._options import as_spec_value, fields_of, instantiate
from ._overrides import Override, read_overrides
from ._plan import CROSS_ATTENTION, LayerPlan, Plan
from ._policy import Window
from ._refusals import check_cross_attention, check_model, serves_nothing
from ._registry import registry
from ._spec import Term, parse


class _Group(NamedTuple):
    """The policies of one spec, and the layers that it is for."""

    policies: list[Labelled]
    layers: list[Layer]


def make_plan(model: Any, architecture: Architecture, spec: str, options: Mapping[str, Any]) -> Plan:
    """Plan `spec` for a model or a config.

    `options` are the host's own (`layers`, `calibration` and `cross_attention`), and those of a one-policy spec.
    """
    terms = parse(spec)
    options = dict(options)
    layers_option = options.pop("layers", None)
    calibration = _pop_own_option("calibration", terms, options)
    cross_spec = _pop_own_option("cross_attention", terms, options)
    terms = _with_options(terms, options)
    policies = _instantiate(terms)
    overrides = read_overrides(layers_option, len(architecture.layers))
    groups = _groups(policies, overrides, architecture.layers)

    source = Source(model, architecture, calibration)
    planner = LayerPlanner(source)
    planned = []
    for group in groups:
        planned += _plan_group(planner, group, architecture)
    layers = _with_peers(planned)
    check_model(layers)
    wider_masks(layers)  # raises if no masks can serve all these layers
    if source.names_a_file and not source.found:
        raise KVPluginsError(f"{spec} needs no calibration, but was given one. Drop the option calibration.")

    notes = []
    if not architecture.takes_cache:
        notes.append("This model takes no cache: it keeps its own state, if any, as it does without kvplugins.")
    if architecture.encoder_decoder and cross_spec is None:
        notes.append("Cross-attention stays exact and in memory, unless the option cross_attention names a codec.")
    if source.has_stand_ins:
        notes.append("A calibration is found by the weights. Without them, it is assumed to treat all layers alike.")
    notes += compilation_notes(layers)
    return Plan(
        spec="+".join(map(str, terms)),
        overrides={override.key: override.spec for override in overrides},
        architecture=architecture,
        layers=layers,
        notes=tuple(notes),
        calibrations=source.found,
        has_stand_ins=source.has_stand_ins,
        cross_layers=_plan_cross_attention(planner, cross_spec, layers, architecture),
    )


def options_like(overrides: Mapping[str, str], calibrations: Iterable[Calibration]) -> dict[str, Any]:
    """The options that make an earlier plan again from its `spec`, given its `overrides` and `calibrations`."""
    options: dict[str, Any] = {"layers": overrides}
    if kept := tuple(calibrations):
        options["calibration"] = Kept(kept)
    return options


def _pop_own_option(name: str, terms: list[Term], options: dict[str, Any]) -> object:
    """Take out the host's option of this name, or return None. A policy that has an option of that name keeps it."""
    if name not in options:
        return None
    is_the_policys = len(terms) == 1 and name in fields_of(registry().policy(terms[0].name))
    if is_the_policys and not isinstance(options[name], Kept):
        return None
    return options.pop(name)


def _with_options(terms: list[Term], options: dict[str, Any]) -> list[Term]:
    """Write into the spec the options that were given beside it."""
    if not options:
        return terms
    if len(terms) > 1:
        raise KVPluginsError(
            f"The options {', '.join(map(str, options))} are ambiguous, because the spec joins several policies. "
            "Write them in the spec, as in 'kivi(bits=2)+offloaded'."
        )
    (term,) = terms
    if twice := options.keys() & term.options.keys():
        raise KVPluginsError(f"The option {min(twice)} is given both in the spec and beside it. Give it once.")
    added = {str(name): as_spec_value(value) for name, value in options.items()}
    return [Term(term.name, term.options | added)]


def _instantiate(terms: list[Term]) -> list[Labelled]:
    """Make the policies of a spec. `auto` is only checked, since it fills in after the others on every layer."""
    policies = []
    for term in terms:
        policy = instantiate(registry().policy(term.name), term)
        if term.name != "auto":
            policies.append(Labelled(str(term), policy))
    return policies


def _groups(policies: list[Labelled], overrides: list[Override], layers: Sequence[Layer]) -> list[_Group]:
    """First the spec's own policies with the layers that are left to them, and then each override."""
    overridden = {index for override in overrides for index in override.indices}
    groups = [_Group(policies, [layer for layer in layers if layer.index not in overridden])]
    for override in overrides:
        its_layers = [layer for layer in layers if layer.index in override.indices]
        groups.append(_Group(_instantiate(parse(override.spec)), its_layers))
    return groups


def _plan_group(planner: LayerPlanner, group: _Group, architecture: Architecture) -> list[PlannedLayer]:
    """A policy may skip some layers, but one that skips all is a mistake in the spec."""
    planned = [planner.plan(layer, group.policies) for layer in group.layers]
    for label, _ in group.policies:
        if not any(label in layer.applied for layer in planned):
            raise serves_nothing(label, group.layers, architecture)
    return planned


def _with_peers(planned: list[PlannedLayer]) -> tuple[LayerPlan, ...]:
    """The plans in the model's order. Each under a score learns which layers that same score serves."""
    in_order = sorted(planned, key=lambda layer: layer.plan.layer.index)
    plans = []
    for plan, _, score_label in in_order:
        if score_label is not None:
            peers = tuple(other.plan.layer.index for other in in_order if other.score_label == score_label)
            plan = replace(plan, peers=peers)
        plans.append(plan)
    return tuple(plans)


def _plan_cross_attention(
    planner: LayerPlanner, spec: object, decoder: Sequence[LayerPlan], architecture: Architecture
) -> tuple[LayerPlan, ...]:
    """An encoder-decoder has it beside each layer, with the same heads, but no window and no positions."""
    if not architecture.encoder_decoder:
        if spec is not None:
            raise KVPluginsError("cross_attention is an option for encoder-decoders, and this model is none. Drop it.")
        return ()
    layers = [replace(plan.layer, kind=CROSS_ATTENTION, parts=("kv",), window=None, rotation=None) for plan in decoder]
    if spec is None:
        plans = [LayerPlan(layer=layer, policy="exact") for layer in layers]
    else:
        policies = _instantiate(parse(spec))
        check_cross_attention([policy for _, policy in policies], decoder)
        plans = [layer.plan for layer in _plan_group(planner, _Group(policies, layers), architecture)]
        if any(plan.parts or plan.selection or plan.placement or plan.retention != Window() for plan in plans):
            raise KVPluginsError(f"cross_attention takes a codec alone, such as 'kivi', and not {spec!r:.80}.")
    # They are marked only now, since the planner leaves a marked layer exact.
    return tuple(replace(plan, layer=replace(plan.layer, cross_attention=True)) for plan in plans)
