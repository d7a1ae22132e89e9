"""What a score asks of the host, by its `needs` and by the methods that it overrides; and the check of its options."""

from .._errors import KVPluginsError
from .._policy import Score

_NEEDS = ("queries", "summed_attention", "rotation")


def sees_queries(score: Score) -> bool:
    return "queries" in score.needs or "summed_attention" in score.needs


def observes(score: Score) -> bool:
    return "summed_attention" in score.needs or type(score).observe is not Score.observe


def rewrites(score: Score) -> bool:
    return type(score).rewrite is not Score.rewrite


def has_own_counts(score: Score) -> bool:
    return type(score).head_counts is not Score.head_counts


def has_uneven_heads(score: Score) -> bool:
    return score.per_head == "adaptive" or has_own_counts(score)


def is_uniform(score: Score) -> bool:
    """Whether all the heads of all its layers keep as many tokens."""
    return score.per_layer == "uniform" and not has_uneven_heads(score)


def check_options(score: Score, label: str) -> None:
    if problem := _problem(score):
        raise KVPluginsError(f"{label}: {problem}")


def _problem(score: Score) -> str | None:
    if isinstance(score.needs, str) or set(score.needs) - set(_NEEDS):
        return f"needs must be a tuple with any of {', '.join(map(repr, _NEEDS))}, not {score.needs!r:.80}."
    for name in ("window", "sinks"):
        value = getattr(score, name)
        if not isinstance(value, int) or value < 0:
            return f"{name} must be an integer from 0 up, not {value!r:.80}."
    if (score.keep is None) == (score.budget is None):
        return (
            f"give keep or budget{'' if score.keep is None else ', not both'}. keep=0.5 halves the prompt once, and "
            "budget=1024 holds about that many tokens throughout."
        )
    if score.keep is not None and not 0 < score.keep <= 1:
        return f"keep is a share of the prompt, above 0 and at most 1, not {score.keep}. budget counts tokens."
    if score.keep is not None and score.every is not None:
        return "every applies to a budget only, since keep scores once. Drop every, or give a budget."
    if score.budget is not None and score.budget < 1:
        return f"budget must be at least 1, not {score.budget}."
    if score.budget is not None and score.budget < score.window + score.sinks:
        return (
            f"a budget of {score.budget} is below the window of {score.window} and the {score.sinks} sinks, which "
            "always stay. Raise the budget, or make those smaller."
        )
    if score.every is not None and score.every < 1:
        return f"every must be at least 1, not {score.every}."
    if score.per_layer not in ("uniform", "pyramid", "adaptive") or score.per_head not in ("uniform", "adaptive"):
        return "per_layer must be 'uniform', 'pyramid' or 'adaptive', and per_head 'uniform' or 'adaptive'."
    if has_own_counts(score) and "adaptive" in (score.per_layer, score.per_head):
        return "it counts the tokens of each head itself, so per_layer and per_head cannot be 'adaptive'."
    return None
