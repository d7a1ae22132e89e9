"""The planner's checks. Each raises an error that says why the chosen policies cannot serve, and what to use instead.

An `_obstacle_to_...` returns the second half of such a message, or None if there is no obstacle.
"""

import math
from collections.abc import Mapping, Sequence

from ._architecture import Architecture, Layer
from ._calibratable import Calibratable
from ._errors import KVPluginsError
from ._eviction import declarations
from ._masks import host_masks
from ._plan import LayerPlan
from ._policy import Policy, Retention, Score, Selection, Window
from ._storage.coding import sealing

_HIDDEN_ATTENTION = (
    "this model's attention does not hand the cached keys, unchanged, to one of transformers' attention functions"
)


def check_tolerance(policy: Policy) -> None:
    tolerance = policy.tolerance
    if not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise KVPluginsError(
            f"{type(policy).__name__}: tolerance must be a number from 0 up, as an attribute or a @property, "
            f"not {tolerance!r:.80}."
        )


def check_layer(plan: LayerPlan, labels: Mapping[str, str]) -> None:
    """`labels` names the policies for the errors: the layer's `retention`, and its `selection` if it has one."""

    def refuse(slot: str, obstacle: str | None) -> None:
        if obstacle:
            raise KVPluginsError(f"{labels[slot]} cannot serve layer {plan.layer.index}: {obstacle}")

    _check_numbers(plan)
    retention = plan.retention
    if isinstance(retention, Score):
        declarations.check_options(retention, labels["retention"])
        refuse("retention", _obstacle_to_score(plan, retention))
    elif isinstance(retention, Window) and retention.reposition:
        refuse("retention", _obstacle_to_reposition(plan.layer, retention))
    if plan.selection:
        refuse("selection", _obstacle_to_selection(plan, plan.selection))


def check_model(plans: Sequence[LayerPlan]) -> None:
    repositioned = [plan for plan in plans if isinstance(plan.retention, Window) and plan.retention.reposition]
    if repositioned and not any(plan.layer.rotation and plan.layer.rotation.frequencies for plan in plans):
        raise KVPluginsError(
            f"{repositioned[0].policy} cannot apply: this model does not rotate its keys by position, so the sinks "
            "cannot be moved. Drop reposition."
        )


def check_cross_attention(policies: Sequence[Policy], decoder: Sequence[LayerPlan]) -> None:
    if any(isinstance(policy, Calibratable) for policy in policies):
        raise KVPluginsError("cross_attention cannot take a calibrated policy: it is not measured there. Use 'kivi'.")
    if any(policy.compileable for plan in decoder for policy in plan.parts):
        raise KVPluginsError("cross_attention cannot be compiled, as the decoder's fixed shapes would be. Drop one.")


def serves_nothing(label: str, layers: Sequence[Layer], architecture: Architecture) -> KVPluginsError:
    """The error for a policy that applies to none of the `layers` that it was given."""
    if not architecture.takes_cache:
        return KVPluginsError(
            f"{label} cannot apply: this model takes no cache, and keeps its own state if any. Use 'auto'."
        )
    if not layers:
        return KVPluginsError(f"{label} serves no layer, because layers overrides all of them. Use 'auto' as the spec.")
    kinds = ", ".join(sorted({layer.kind for layer in layers}))
    sentences = [f"{label} serves no layer: it does not apply to these {kinds} layers with these options."]
    if not any(layer.can_evict for layer in layers):
        sentences.append("They address tokens by place, so none can be evicted.")
    if not any(layer.can_preallocate for layer in layers):
        sentences.append("They cannot use fixed-shape buffers.")
    sentences.append("Use 'auto' or another policy; `kvplugins list` describes them.")
    return KVPluginsError(" ".join(sentences))


def _check_numbers(plan: LayerPlan) -> None:
    codec, retention, layer = plan.codec, plan.retention, plan.layer
    if isinstance(retention, Window) and retention.size is not None:
        if retention.sinks and layer.window:
            raise KVPluginsError(f"Layer {layer.index} cannot have sinks: the model's own sliding mask hides them.")
        _check_at_least(retention, size=1, sinks=0)
    if codec and codec.residual is not None:
        _check_at_least(codec, block_tokens=1, residual=0, exact_first=0)
    if isinstance(retention, Retention) and not isinstance(retention, Score):
        _check_at_least(retention, budget=1)
    if plan.selection:
        _check_at_least(plan.selection, budget=3, block_tokens=1)


def _check_at_least(policy: object, **minimums: int) -> None:
    for name, minimum in minimums.items():
        value = getattr(policy, name, None)
        if not isinstance(value, int) or value < minimum:
            raise KVPluginsError(
                f"{type(policy).__name__}: {name} must be an integer from {minimum} up, not {value!r}."
            )


def _obstacle_to_score(plan: LayerPlan, score: Score) -> str | None:
    layer = plan.layer
    if not host_masks(layer):
        if declarations.sees_queries(score):
            return f"it needs queries, but {_HIDDEN_ATTENTION}. Use keydiff or knorm, which need none."
        if not declarations.is_uniform(score):
            return f"uneven counts need masks of the host's, but {_HIDDEN_ATTENTION}. Use uniform ones."
        if score.budget and sealing(plan.codec):
            return f"a budget with a codec needs masks of the host's, but {_HIDDEN_ATTENTION}. Use keep."
    if layer.position_bias and declarations.sees_queries(score):
        return "the model adds a bias to its attention, which a score does not see. Use keydiff or knorm."
    if "rotation" in score.needs and layer.rotation is None:
        return _unknown_rotation("Use a score that needs none")
    return None


def _obstacle_to_reposition(layer: Layer, window: Window) -> str | None:
    if not (window.size and window.sinks):
        return "reposition moves the sinks of a window, and there are none. Add sinks=4, or drop reposition."
    if layer.position_bias:
        return "the model adds a bias by position, which the sinks cannot escape. Drop reposition."
    if layer.rotation is None:
        return _unknown_rotation("Drop reposition")
    return None


def _obstacle_to_selection(plan: LayerPlan, selection: Selection) -> str | None:
    if selection.budget < 3 * selection.block_tokens:
        return f"the budget must be at least three blocks, {3 * selection.block_tokens} tokens. Raise it."
    if plan.retention != Window():
        return "a selection reads among all tokens, so it cannot be combined with one that evicts. Drop one."
    if not host_masks(plan.layer):
        return f"it needs queries, but {_HIDDEN_ATTENTION}. Use a codec or a window."
    return None


def _unknown_rotation(fix: str) -> str:
    return (
        "it needs the rotation of the layer's keys, but no adapter knows that, or it changes with the length or with "
        f"images. {fix}, or set Layer.rotation in an adapter."
    )
