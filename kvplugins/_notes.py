"""Words the notes that a plan shows beside its layers: what is lossy, and what will be slow."""

from collections.abc import Iterator, Sequence

from ._architecture import Layer
from ._attention.reader import attends, understood_by
from ._eviction.declarations import has_own_counts
from ._eviction.schedule import interval
from ._plan import LayerPlan
from ._policy import Codec, Retention, Score, Window


def compilation_notes(planned: Sequence[LayerPlan]) -> list[str]:
    """A note if some parts have fixed shapes in vain: a cache is compiled only if all have."""
    if not any(_fixed_parts(plan) for plan in planned):
        return []
    growing = [str(plan.layer.index) for plan in planned if _fixed_parts(plan) != set(plan.layer.parts or ())]
    if not growing:
        return []
    noun = "layer" if len(growing) == 1 else "layers"
    return [
        f"Not compiled: the shapes are not fixed on {noun} {', '.join(growing)}. "
        "So generate runs eagerly, as under auto, and torch.compile cannot make one graph of a step."
    ]


def _fixed_parts(plan: LayerPlan) -> set[str]:
    return {policy.part for policy in plan.parts if policy.compileable}


def engine_notes(plan: LayerPlan) -> Iterator[str]:
    """About a layer's retention, selection and codec."""
    layer, retention = plan.layer, plan.retention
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
    if plan.codec is not None and retention is not None:
        yield from _codec_notes(plan.codec, retention, layer)


def _codec_notes(codec: Codec, retention: Window | Retention, layer: Layer) -> Iterator[str]:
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
    if score.per_layer != "uniform" or score.per_head != "uniform":
        amount += " on average"
    return f"lossy: keeps {amount} by score, {when}"
