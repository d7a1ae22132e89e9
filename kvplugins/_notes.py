"""What a plan says about its layers."""

from collections.abc import Iterator, Sequence

from ._attention.reader import attends, understood_by
from ._eviction.declarations import has_own_counts
from ._eviction.schedule import interval
from ._plan import LayerPlan
from ._policy import Retention, Score, Window


def compilation_notes(planned: Sequence[LayerPlan]) -> list[str]:
    """A note if some parts have fixed shapes in vain: a cache is compiled only if all have."""
    fixed = [{policy.part for policy in plan.parts if policy.compileable} for plan in planned]
    growing = [plan.layer.index for plan, parts in zip(planned, fixed) if parts != set(plan.layer.parts or ())]
    if not (any(fixed) and growing):
        return []
    return [
        f"Not compiled: the shapes are not fixed on layer{'s' * (len(growing) > 1)} {', '.join(map(str, growing))}. "
        "So generate runs eagerly, as under auto, and torch.compile cannot make one graph of a step."
    ]


def engine_notes(plan: LayerPlan) -> Iterator[str]:
    layer, codec, retention = plan.layer, plan.codec, plan.retention
    if layer.window and retention == Window(layer.window):
        yield f"keeps its own window of {layer.window}"
    if isinstance(retention, Score):
        yield _score_note(retention)
    elif isinstance(retention, Retention):
        yield f"lossy: keeps {retention.budget} tokens by score"
    elif retention and retention.size not in (None, layer.window):
        yield f"lossy: forced window of {retention.size}"
    if plan.selection:
        yield f"lossy: a step reads {plan.selection.budget} tokens"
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


def _score_note(score: Score) -> str:
    when = f"every {interval(score)} tokens" if score.budget else "after the first prompt"
    if has_own_counts(score):
        return f"lossy: keeps what the score counts, {when}; estimated as all tokens"
    amount = f"{score.budget} tokens" if score.budget else f"{score.keep:g} of the tokens"
    is_mean = (score.per_layer, score.per_head) != ("uniform", "uniform")
    return f"lossy: keeps {amount}{' on average' * is_mean} by score, {when}"
