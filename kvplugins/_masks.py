"""Which tokens the model's own mask must cover, since transformers makes one for all the layers of a kind."""

from collections import defaultdict
from collections.abc import Sequence

from ._errors import KVPluginsError
from ._plan import LayerPlan, uses_engine
from ._policy import PartPolicy, Window
from ._storage.coding import sealing


def wider_masks(plans: Sequence[LayerPlan]) -> dict[int, Window]:
    """For each layer that needs a mask of its own, the window that the model's mask must cover.

    Layers need one if those of their kind hold different numbers of tokens, or if the true positions of the held
    tokens matter. The host cuts it from the model's mask, and this raises where it could not.
    """
    plans = [plan for plan in plans if plan.retention is not None and not plan.layer.cross_attention]
    kinds: dict[int | None, list[LayerPlan]] = defaultdict(list)
    for plan in plans:
        if (_fixed(plan) is None) != (_fixed(plans[0]) is None):
            raise _conflict(plans[0], plan, "fixed-shape buffers need their own kind of mask on every layer")
        kinds[plan.layer.window].append(plan)

    windows = {}
    for peers in kinds.values():
        is_even = all(_extent(plan) == _extent(peers[0]) for plan in peers)
        if is_even and not any(plan.layer.position_bias and _skips_tokens(plan) for plan in peers):
            continue
        widest = _covering(peers)
        for plan in peers:
            if reason := _obstacle(plan, widest):
                if is_even:
                    raise KVPluginsError(
                        f"{plan.policy} cannot serve layer {plan.layer.index}: the model biases attention by position, "
                        f"and {reason}, so tokens that are kept from far back would get wrong ones. Use a plain window."
                    )
                other = next(peer for peer in peers if _extent(peer) != _extent(plan))
                raise _conflict(
                    other, plan, f"they share one attention mask, but hold different numbers of tokens, and {reason}"
                )
            windows[plan.layer.index] = widest
    return windows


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
    """Why the layer cannot work under a mask that covers these positions."""
    if _fixed(plan):
        return "the host cannot make the mask of a fixed-shape buffer"
    if plan.retention == covered:
        return None
    if not uses_engine(plan):
        return "the host cannot make the mask of a whole part"
    if not (plan.layer.fusable and plan.layer.host_attends):
        return "this model's attention does not let the host make a mask for each layer"
    return None


def _conflict(one: LayerPlan, other: LayerPlan, reason: str) -> KVPluginsError:
    one, other = sorted((one, other), key=lambda plan: plan.layer.index)
    return KVPluginsError(
        f"Layer {one.layer.index} ({one.policy}) and layer {other.layer.index} ({other.policy}) cannot work "
        f"together: {reason}. Give them the same window, budget or length."
    )


def _fixed(plan: LayerPlan) -> PartPolicy | None:
    return next((policy for policy in plan.parts if policy.part == "kv" and policy.compileable), None)


def _extent(plan: LayerPlan) -> object:
    """What decides how many tokens a layer returns."""
    if isinstance(plan.retention, Window):
        return plan.retention.held, _fixed(plan)
    codec = sealing(plan.codec)
    return "score", plan.retention and plan.retention.budget, codec and (codec.block_tokens, codec.residual)
