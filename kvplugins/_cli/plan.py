"""`kvplugins plan`: each layer's policy and bytes under a spec. `budget.py` has the search for specs that fit."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

from kvplugins_cli.commands import PlanOptions

from .._errors import KVPluginsError
from .._plan import LayerPlan, Plan, layer_bytes, lengths
from .._sizes import parse_size
from ..hf import build
from ..hf.layers import position_limit
from ..hf.stack import LayerStack
from .budget import Fitter, show_what_fits
from .loading import load_config
from .progress import showing_progress
from .sizing import UNBOUNDED, Sizer
from .terminal import show, show_json, show_table, size

_WEIGHTS_ASIDE = "The budget is the cache's alone: leave room for the weights and for a step's activations."


def run(options: PlanOptions) -> None:
    budget = None if options.budget is None else parse_size(options.budget, "--budget")
    config = load_config(options.model, options.dtype)
    exact = build.plan(config)
    if options.encoder_tokens and not (exact.cross_layers or _attends_to_images(exact)):
        raise KVPluginsError(f"{options.model!r} has no cross-attention. Drop --encoder-tokens.")
    sizer = Sizer(config, options.batch, options.encoder_tokens)
    if budget is not None and not options.given_specs:
        _list_what_fits(options, sizer, exact, budget)
    else:
        _plan_each_spec(options, sizer, exact, budget)


def _list_what_fits(options: PlanOptions, sizer: Sizer, exact: Plan, budget: int) -> None:
    if not exact.layers:
        raise KVPluginsError(f"{options.model!r} takes no cache: it keeps its own state, which no spec changes.")
    report = {"model": options.model, "tokens": options.tokens, "batch": options.batch, "budget": budget}
    with showing_progress() as progress:
        findings = Fitter(sizer, options.tokens, budget, options.cross_attention).findings(progress)
    findings["notes"] += [*_length_notes(options, sizer.config, exact), _WEIGHTS_ASIDE]
    if options.as_json:
        show_json(report | findings)
    else:
        show_what_fits(report | findings, _asked(options))


def _plan_each_spec(options: PlanOptions, sizer: Sizer, exact: Plan, budget: int | None) -> None:
    specs = options.given_specs or [options.policy]
    reports = [_report(spec, options, sizer, exact, budget) for spec in specs]
    if options.as_json:
        show_json(reports if len(reports) > 1 else reports[0])
        return
    for number, report in enumerate(reports):
        if number:
            show("")
        _show_report(report, _asked(options))


def _report(spec: str, options: PlanOptions, sizer: Sizer, exact: Plan, budget: int | None) -> dict[str, Any]:
    """One spec, as --json gives it."""
    plan = sizer.plan(spec, options.cross_attention)
    tokens = options.tokens
    layer_lengths = lengths(plan, tokens, options.encoder_tokens)
    report: dict[str, Any] = {
        "model": options.model,
        "tokens": tokens,
        "batch": options.batch,
        "spec": plan.spec,
        "nbytes": sizer.after_prefill(plan, tokens),
        "disk_nbytes": options.batch * plan.disk_nbytes(tokens),
        "auto_nbytes": sizer.after_prefill(exact, tokens),
        "layers": [_layer_report(item, length, options.batch) for item, length in layer_lengths],
        "notes": [*plan.notes, *_overflow(plan, tokens), *_length_notes(options, sizer.config, exact)],
    }
    if budget is not None:
        peak = sizer.peak(plan, tokens)
        report |= {"budget": budget, "peak_nbytes": peak, "fits": _fits(report["nbytes"], peak, budget)}
    return report


def _asked(options: PlanOptions) -> str:
    rows = "one row" if options.batch == 1 else f"{options.batch:,} rows"
    return f"{rows} of {options.tokens:,} tokens"


def _attends_to_images(plan: Plan) -> bool:
    """Whether cross-attention layers stand among the decoder's own, as in Mllama."""
    return any(item.layer.cross_attention for item in plan.layers)


def _fits(nbytes: int, peak: int | None, budget: int) -> bool | None:
    """None if only a run can tell."""
    if peak is not None:
        return peak <= budget
    return False if nbytes > budget else None


def _verdict(report: dict[str, Any]) -> str:
    budget = size(report["budget"])
    if report["fits"] is None:
        return f"It may not fit in {budget}. {UNBOUNDED}"
    verdict = f"It {'fits' if report['fits'] else 'does not fit'} in {budget}"
    if report["peak_nbytes"] is None:
        return f"{verdict}."
    return f"{verdict}: between steps it takes up to {size(report['peak_nbytes'])}."


def _layer_report(item: LayerPlan, tokens: int, batch: int) -> dict[str, Any]:
    memory, disk = layer_bytes(item, tokens)
    return {
        "index": item.layer.index,
        "kind": item.layer.kind,
        "policy": item.policy,
        "notes": item.notes,
        "nbytes": None if memory is None else batch * memory,
        "disk_nbytes": batch * disk,
    }


def _length_notes(options: PlanOptions, config: Any, exact: Plan) -> list[str]:
    notes = []
    limit = position_limit(config)
    if limit and options.tokens > limit:
        notes.append(f"Warning: {options.tokens:,} tokens are more than the {limit:,} that this model was built for.")
    if not (options.encoder_tokens or exact.architecture.encoder_tokens):
        if exact.cross_layers:
            notes.append("The encoder is assumed to have as many tokens. Give its own with --encoder-tokens.")
        elif _attends_to_images(exact):
            notes.append("Images are left out. Give their tokens with --encoder-tokens.")
    return notes


def _overflow(plan: Plan, tokens: int) -> list[str]:
    """A note, if the cache could not hold `tokens`."""
    try:
        limit = LayerStack(plan).length_limit
    except KVPluginsError:  # `static` without max_length, which only generate would set
        return []
    if limit and limit < tokens:
        return [f"{tokens:,} tokens do not fit: max_length is {limit:,}."]
    return []


def _show_layers(layers: list[dict[str, Any]]) -> None:
    """Layers of the same kind, policy and notes share a row."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)
    for layer in layers:
        groups[layer["kind"], layer["policy"], layer["notes"]].append(layer)
    rows = []
    for (kind, policy, notes), group in groups.items():
        sizes = [layer["nbytes"] for layer in group]
        memory = "unknown" if None in sizes else size(sum(sizes))
        disk = sum(layer["disk_nbytes"] for layer in group)
        indices = _folded([layer["index"] for layer in group])
        rows.append((indices, kind, policy, memory, size(disk) if disk else "-", "; ".join(notes)))
    show_table(("layers", "kind", "policy", "memory", "disk", "notes"), rows, numeric=(3, 4))


def _show_report(report: dict[str, Any], asked: str) -> None:
    _show_layers(report["layers"])
    at_least = "at least " if any(layer["nbytes"] is None for layer in report["layers"]) else ""
    on_disk = f" and {size(report['disk_nbytes'])} on disk" if report["disk_nbytes"] else ""
    show(
        f"\n{report['spec']}, {asked}: {at_least}{size(report['nbytes'])} in memory"
        f"{on_disk} (auto: {size(report['auto_nbytes'])})"
    )
    if "fits" in report:
        show(f"{_verdict(report)} {_WEIGHTS_ASIDE}")
    for note in report["notes"]:
        show(note)


def _folded(indices: list[int]) -> str:
    """As in `0-29`, or `0-4, 6-10, ..., 24-28` if the spans repeat evenly."""
    spans: list[list[int]] = []  # of consecutive indices
    for index in indices:
        if spans and index == spans[-1][-1] + 1:
            spans[-1].append(index)
        else:
            spans.append([index])
    texts = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    strides_and_lengths = {(following[0] - span[0], len(span)) for span, following in pairwise(spans)}
    if len(strides_and_lengths) == 1 and len(spans) > 4:
        texts = [*texts[:2], "...", texts[-1]]
    return ", ".join(texts)
