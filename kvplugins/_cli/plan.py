"""`kvplugins plan`."""

from collections import defaultdict
from itertools import groupby, pairwise
from typing import Annotated, Any

import typer

from .._errors import KVPluginsError
from .._plan import LayerPlan, Plan, layer_bytes, lengths, peak_nbytes
from .._sizes import parse_size
from ..hf import build
from ..hf.layers import position_limit
from ..hf.stack import LayerStack
from . import budget as budgeting
from .loading import AsJson, Dtype, Model, load_config, token_count
from .terminal import show, show_json, show_table, size

_MAX_ROWS = 2**20
_WEIGHTS_ASIDE = "The budget is the cache's alone: leave room for the weights and for a step's activations."


def plan(
    context: typer.Context,
    model: Model,
    policy: Annotated[
        str,
        typer.Option("--policy", "-p", metavar="SPEC", help="Such as 'kivi(bits=2)+offloaded'. Repeatable."),
    ] = "auto",
    tokens: Annotated[int, token_count("--tokens", "In each row, such as 8000 or 32k.")] = 4096,
    batch: Annotated[int, typer.Option(min=1, max=_MAX_ROWS, help="The number of rows.")] = 1,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Such as 4GiB. Without --policy, list the specs that fit.")
    ] = None,
    cross_attention: Annotated[
        str | None, typer.Option(metavar="SPEC", help="A codec for an encoder-decoder's cross-attention.")
    ] = None,
    encoder_tokens: Annotated[
        int | None,
        token_count("--encoder-tokens", "The tokens that cross-attention holds."),
    ] = None,
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Show each layer's policy and bytes, or the specs that fit a budget. Reads the config alone."""
    most = None if budget is None else parse_size(budget, "--budget")
    config = load_config(model, dtype)
    exact = build.plan(config)
    if encoder_tokens and not (exact.cross_layers or any(item.layer.cross_attention for item in exact.layers)):
        raise KVPluginsError(f"{model!r} has no cross-attention. Drop --encoder-tokens.")
    asked = f"{'one row' if batch == 1 else f'{batch:,} rows'} of {tokens:,} tokens"
    common: dict[str, Any] = {"model": model, "tokens": tokens, "batch": batch}
    warnings = _length_notes(config, exact, tokens, encoder_tokens)

    def plan_for(spec: str, cross_spec: str | None) -> Plan:
        return build.plan(config, spec, **({} if cross_spec is None else {"cross_attention": cross_spec}))

    def measure(planned: Plan, length: int) -> int:
        return batch * planned.nbytes(length, encoder_tokens)

    def peak(planned: Plan, length: int) -> int | None:
        return peak_nbytes(planned, length, encoder_tokens, batch)

    report: dict[str, Any]
    if most is not None and "policy" not in context.meta:
        if not exact.layers:
            raise KVPluginsError(f"{model!r} takes no cache: it keeps its own state, which no spec changes.")
        fitter = budgeting.Fitter(plan_for, measure, peak, tokens, most, cross_attention)
        report = common | {"budget": most} | fitter.report()
        report["notes"] += [*warnings, _WEIGHTS_ASIDE]
        show_json(report) if as_json else budgeting.show_report(report, asked)
        return

    reports = []
    for spec in context.meta.get("policy", [policy]):
        planned = plan_for(spec, cross_attention)
        report = common | {"spec": planned.spec, "nbytes": measure(planned, tokens)}
        report |= {"disk_nbytes": batch * planned.disk_nbytes(tokens), "auto_nbytes": measure(exact, tokens)}
        report["layers"] = [_layer(item, length, batch) for item, length in lengths(planned, tokens, encoder_tokens)]
        report["notes"] = [*planned.notes, *_overflow(planned, tokens), *warnings]
        if most is not None:
            report |= {"budget": most, "peak_nbytes": peak(planned, tokens)}
            report["fits"] = _fits(report["nbytes"], report["peak_nbytes"], most)
        reports.append(report)
    if as_json:
        show_json(reports if len(reports) > 1 else reports[0])
        return
    for number, report in enumerate(reports):
        if number:
            show("")
        _show_report(report, asked)


def _fits(nbytes: int, peak: int | None, budget: int) -> bool | None:
    """None if only a run can tell."""
    if peak is not None:
        return peak <= budget
    return False if nbytes > budget else None


def _verdict(report: dict[str, Any]) -> str:
    budget = size(report["budget"])
    if report["fits"] is None:
        return f"It may not fit in {budget}. {budgeting.UNBOUNDED}"
    verdict = f"It {'fits' if report['fits'] else 'does not fit'} in {budget}"
    if report["peak_nbytes"] is None:
        return f"{verdict}."
    return f"{verdict}: between steps it takes up to {size(report['peak_nbytes'])}."


def _layer(item: LayerPlan, tokens: int, batch: int) -> dict[str, Any]:
    memory, disk = layer_bytes(item, tokens)
    names = {"index": item.layer.index, "kind": item.layer.kind, "policy": item.policy, "notes": item.notes}
    return names | {"nbytes": None if memory is None else batch * memory, "disk_nbytes": batch * disk}


def _length_notes(config: Any, exact: Plan, tokens: int, encoder_tokens: int | None) -> list[str]:
    notes = []
    if (limit := position_limit(config)) and tokens > limit:
        notes.append(f"Warning: {tokens:,} tokens are more than the {limit:,} that this model was built for.")
    if not (encoder_tokens or exact.architecture.encoder_tokens):
        if exact.cross_layers:
            notes.append("The encoder is assumed to have as many tokens. Give its own with --encoder-tokens.")
        elif any(item.layer.cross_attention for item in exact.layers):
            notes.append("Images are left out. Give their tokens with --encoder-tokens.")
    return notes


def _overflow(planned: Plan, tokens: int) -> list[str]:
    """A note, if the cache could not hold `tokens`."""
    try:
        limit = LayerStack(planned).length_limit
    except KVPluginsError:  # it leaves its length to generate
        return []
    return [f"{tokens:,} tokens do not fit: max_length is {limit:,}."] if limit and limit < tokens else []


def _show_report(report: dict[str, Any], asked: str) -> None:
    alike: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)
    for layer in report["layers"]:
        alike[layer["kind"], layer["policy"], layer["notes"]].append(layer)
    rows = []
    for (kind, policy, notes), layers in alike.items():
        sizes, disk = [layer["nbytes"] for layer in layers], sum(layer["disk_nbytes"] for layer in layers)
        memory = "unknown" if None in sizes else size(sum(sizes))
        indices = _folded([layer["index"] for layer in layers])
        rows.append((indices, kind, policy, memory, size(disk) if disk else "-", "; ".join(notes)))
    show_table(("layers", "kind", "policy", "memory", "disk", "notes"), rows, numeric=(3, 4))
    known = "at least " if any(layer["nbytes"] is None for layer in report["layers"]) else ""
    on_disk = f" and {size(report['disk_nbytes'])} on disk" if report["disk_nbytes"] else ""
    show(
        f"\n{report['spec']}, {asked}: {known}{size(report['nbytes'])} in memory"
        f"{on_disk} (auto: {size(report['auto_nbytes'])})"
    )
    if "fits" in report:
        show(f"{_verdict(report)} {_WEIGHTS_ASIDE}")
    for note in report["notes"]:
        show(note)


def _folded(indices: list[int]) -> str:
    """As in `0-29`, or `0-4, 6-10, ..., 24-28` if the runs repeat evenly."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    is_even = len({(after[0] - run[0], len(run)) for run, after in pairwise(runs)}) == 1
    return ", ".join([*texts[:2], "...", texts[-1]] if is_even and len(runs) > 4 else texts)
