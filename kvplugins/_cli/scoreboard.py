"""The table of `kvplugins eval`: a row for each metric of each task, and a column for each policy."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from .terminal import show_table

_DIRECTIONS = {True: "higher", False: "lower", None: ""}


def show_scores(
    scores: Mapping[str, Mapping[str, Mapping[str, Any]]],
    documents: Mapping[str, int],
    higher_is_better: Mapping[str, Mapping[str, bool | None]],
) -> None:
    """`scores[spec][task]` is the harness's: it has keys such as `acc,none`, a metric and the filter that it read."""
    rows = []
    first_policy = next(iter(scores.values()))  # all have the same tasks and metrics
    for task, metrics in first_policy.items():
        for key in metrics:
            metric, comma, answer_filter = key.partition(",")
            if not comma or metric.endswith("_stderr"):
                continue
            label = metric if answer_filter == "none" else f"{metric} ({answer_filter})"
            better = _DIRECTIONS[higher_is_better.get(task, {}).get(metric)]
            error_key = f"{metric}_stderr,{answer_filter}"
            cells = [_cell(tasks[task][key], tasks[task].get(error_key)) for tasks in scores.values()]
            rows.append((task, str(documents.get(task, "")), label, better, *cells))
    show_table(("task", "documents", "metric", "better", *scores), rows, numeric=(1, *range(4, 4 + len(scores))))


def _cell(score: Any, standard_error: Any) -> str:
    if not isinstance(score, Real):
        return str(score)
    text = f"{score:.4f}" if abs(float(score)) < 1e6 else f"{score:.4g}"  # a perplexity can be huge
    return f"{text} +- {standard_error:.4f}" if isinstance(standard_error, Real) else text
