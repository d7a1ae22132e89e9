"""Which tokens the model's own mask must cover. This is decided once, from the plan.

transformers makes one mask for all the layers of a kind, and takes each row's held tokens to be its latest ones. Where
that is not so, the cache has the mask cover more positions, and `_attention/masks.py` cuts each layer's own from it.
"""

from collections import defaultdict
from collections.abc import Sequence

from ._architecture import Layer
from ._errors import KVPluginsError
from ._eviction.declarations import is_uniform
from ._eviction.schedule import interval
from ._plan import LayerPlan, uses_engine
from ._policy import PartPolicy, Retention, Score, Window
from ._storage.coding import sealing


def host_masks(layer: Layer) -> bool:
    """Whether the host sees the layer's attention, and can give it a mask."""
    return layer.fusable and layer.host_attends


def takes_no_padding(plan: LayerPlan) -> bool:
    """Whether padding would stay where only a mask of the host's could hide it, and there can be none."""
    return _may_hold_fewer(plan) and not host_masks(plan.layer)


def _may_hold_fewer(plan: LayerPlan) -> bool:
    """Whether a row may hold fewer tokens than the model's mask expects there."""
    rule = plan.retention
    if isinstance(rule, Score) and (rule.keep or not is_uniform(rule)):
        return True
    return isinstance(rule, Retention) and sealing(plan.codec) is not None


def wider_masks(plans: Sequence[LayerPlan]) -> dict[int, Window]:
    """For each layer that needs a mask of its own, the window that the model's mask must cover.

    Layers need one if those of their kind hold different numbers of tokens, or if the true positions of the held
    tokens matter. The host cuts it from the model's mask, and this raises where it could not.
    """
    plans = [plan for plan in plans if plan.retention is not None and not plan.layer.cross_attention]
    kinds: dict[int | None, list[LayerPlan]] = defaultdict(list)
    for plan in plans:
        if _is_fixed(plan) != _is_fixed(plans[0]):
            raise _conflict(plans[0], plan, "fixed-shape buffers need their own kind of mask on every layer")
        kinds[plan.layer.window].append(plan)

    windows = {}
    for peers in kinds.values():
        hold_as_many = all(_extent(plan) == _extent(peers[0]) for plan in peers)
        if hold_as_many and not any(map(needs_true_positions, peers)):
            continue
        widest = _covering(peers)
        for plan in peers:
            if reason := _obstacle(plan, widest):
                raise _refusal(plan, peers, reason)
            windows[plan.layer.index] = widest
    return windows


def needs_true_positions(plan: LayerPlan) -> bool:
    """Whether the host must cut the layer's mask from one that covers the whole sequence."""
    if plan.selection or (plan.layer.position_bias and _skips_tokens(plan)):
        return True
    return isinstance(plan.retention, Score) and _may_hold_fewer(plan) and host_masks(plan.layer)


def _skips_tokens(plan: LayerPlan) -> bool:
    """Whether the layer may hold tokens from before some that it has dropped."""
    return not isinstance(plan.retention, Window) or plan.retention.sinks > 0


def _covering(plans: list[LayerPlan]) -> Window:
    """The narrowest window that has every position that any of these layers may hold."""
    sizes = []
    for plan in plans:
        if _skips_tokens(plan) or not isinstance(plan.retention, Window) or plan.retention.size is None:
            return Window()
        sizes.append(plan.retention.size)
    return Window(max(sizes))


def _obstacle(plan: LayerPlan, covered: Window) -> str | None:
    """Why the layer cannot work under a mask that covers these positions. None if it can."""
    if _is_fixed(plan):
        return "the host cannot make the mask of a fixed-shape buffer"
    if plan.retention == covered:
        return None
    if not uses_engine(plan):
        return "the host cannot make the mask of a whole part"
    if not host_masks(plan.layer):
        return "this model's attention does not let the host make a mask for each layer"
    return None


def _refusal(plan: LayerPlan, peers: list[LayerPlan], reason: str) -> KVPluginsError:
    """For a layer that needs a mask of its own, and cannot get one. `peers` share the model's mask with it."""
    for other in peers:
        if _extent(other) != _extent(plan):
            return _conflict(
                other, plan, f"they share one attention mask, but hold different numbers of tokens, and {reason}"
            )
    return KVPluginsError(
        f"{plan.policy} cannot serve layer {plan.layer.index}: the model biases attention by position, "
        f"and {reason}, so tokens that are kept from far back would get wrong ones. Use a plain window."
    )


def _conflict(one: LayerPlan, other: LayerPlan, reason: str) -> KVPluginsError:
    one, other = sorted((one, other), key=lambda plan: plan.layer.index)
    return KVPluginsError(
        f"Layer {one.layer.index} ({one.policy}) and layer {other.layer.index} ({other.policy}) cannot work "
        f"together: {reason}. Give them the same window, budget or length."
    )


def _fixed_policy(plan: LayerPlan) -> PartPolicy | None:
    """The policy that gives the layer's keys and values fixed shapes, if one does."""
    return next((policy for policy in plan.parts if policy.part == "kv" and policy.compileable), None)


def _is_fixed(plan: LayerPlan) -> bool:
    return _fixed_policy(plan) is not None


def _extent(plan: LayerPlan) -> object:
    """All that decides how many tokens a layer returns. Layers with equal extents always return equally many."""
    rule = plan.retention
    assert rule is not None
    if isinstance(rule, Window):
        return "window", rule.held, _fixed_policy(plan)
    if isinstance(rule, Score):
        if not is_uniform(rule):
            return "like no other layer", plan.layer.index
        return "score", rule.keep, rule.budget, interval(rule), rule.window + rule.sinks
    codec = sealing(plan.codec)
    if codec is None:
        return "best tokens", rule.budget
    return "best blocks", rule.budget, codec.block_tokens, codec.residual
