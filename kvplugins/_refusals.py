"""Why the policies that were chosen for a layer cannot serve it."""

import math
from collections.abc import Mapping, Sequence

from ._architecture import Layer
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
    if not (isinstance(tolerance := policy.tolerance, int | float) and 0 <= tolerance < math.inf):
        raise KVPluginsError(
            f"{type(policy).__name__}: tolerance must be a number from 0 up, as an attribute or a @property, "
            f"not {tolerance!r:.80}."
        )


def check_layer(plan: LayerPlan, labels: Mapping[str, str]) -> None:
    """`labels` names the policy that has made each choice."""
    _check_numbers(plan)
    retention, layer, obstacle = plan.retention, plan.layer, None
    if isinstance(retention, Score):
        declarations.check_options(retention, labels["retention"])
        obstacle = _obstacle_to_score(plan, retention)
    elif isinstance(retention, Window) and retention.reposition:
        obstacle = _obstacle_to_reposition(layer, retention)
    if obstacle:
        raise KVPluginsError(f"{labels['retention']} cannot serve layer {layer.index}: {obstacle}")
    if plan.selection and (obstacle := _obstacle_to_selection(plan, plan.selection)):
        raise KVPluginsError(f"{labels['selection']} cannot serve layer {layer.index}: {obstacle}")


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


def _check_numbers(plan: LayerPlan) -> None:
    codec, retention, layer = plan.codec, plan.retention, plan.layer
    least: list[tuple[Policy, str, int]] = []
    if codec and codec.residual is not None:
        least += [(codec, "block_tokens", 1), (codec, "residual", 0), (codec, "exact_first", 0)]
    if isinstance(retention, Retention) and not isinstance(retention, Score):
        least.append((retention, "budget", 1))
    if isinstance(retention, Window) and retention.size is not None:
        least += [(retention, "size", 1), (retention, "sinks", 0)]
        if retention.sinks and layer.window:
            raise KVPluginsError(f"Layer {layer.index} cannot have sinks: the model's own sliding mask hides them.")
    if plan.selection:
        least += [(plan.selection, "budget", 3), (plan.selection, "block_tokens", 1)]
    for policy, name, minimum in least:
        if not isinstance(value := getattr(policy, name, None), int) or value < minimum:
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
    return _unknown_rotation("Drop reposition") if layer.rotation is None else None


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
