"""`kvplugins list` and `kvplugins plan`."""

import dataclasses
import inspect
from itertools import groupby
from typing import Annotated, Any

import typer

from .._errors import KVPluginsError
from .._options import default_of, fields_of
from .._plan import Plan, layer_bytes
from .._registry import Claim, registry
from ..hf import build
from ..hf.stack import LayerStack
from .loading import AsJson, Dtype, Model, load_config
from .terminal import show, show_json, show_table, size


def _described(claim: Claim) -> dict[str, Any]:
    defaults = {name: default_of(field) for name, field in fields_of(claim.value).items()}
    return {
        "name": claim.name,
        "package": claim.package,
        "summary": " ".join(inspect.cleandoc(claim.value.__doc__ or "").split("\n\n")[0].split()),
        "options": {name: None if value is dataclasses.MISSING else value for name, value in defaults.items()},
        "required": [name for name, value in defaults.items() if value is dataclasses.MISSING],
        "status": _status(claim),
    }


def _status(claim: Claim) -> str | None:
    try:
        return claim.value.status()
    except Exception as error:  # one plugin's fault must not hide the others
        return f"The status of {claim.name}, from {claim.package}, failed: {error!r}."


def list_policies(as_json: AsJson = False) -> None:
    """List the installed policies, their options and packages, and the kernel in use."""
    found = registry()
    claims = sorted(found.policies, key=lambda claim: claim.name)
    policies = [_described(claim) for claim in claims if not found.gives_way(claim)]
    problems = list(found.failures)
    for name in (claim.name for claim in claims if found.gives_way(claim)):
        package = next(policy["package"] for policy in policies if policy["name"] == name)
        problems.append(f"The name {name!r} is that of {package}, which keeps it. The built-in {name} is hidden.")
    for name, namesakes in groupby(policies, lambda policy: policy["name"]):
        if len(packages := [policy["package"] for policy in namesakes]) > 1:
            problems.append(f"The name {name!r} is claimed by {' and '.join(packages)}, and cannot be used.")
    if as_json:
        adapters = [{"name": claim.name, "package": claim.package} for claim in found.adapters]
        show_json({"policies": policies, "adapters": adapters, "problems": problems})
        return

    def options(policy: dict[str, Any]) -> str:
        items = policy["options"].items()
        return ", ".join(
            f"{name} (required)" if name in policy["required"] else f"{name}={value!r}" for name, value in items
        )

    rows = [(policy["name"], policy["package"], options(policy), policy["summary"]) for policy in policies]
    show_table(("policy", "package", "options", "holds"), rows)
    show(f"\nadapters from: {', '.join(dict.fromkeys(claim.package for claim in found.adapters))}")
    for line in dict.fromkeys(filter(None, [*(policy["status"] for policy in policies), *problems])):
        show(line)


def plan(
    context: typer.Context,
    model: Model,
    policy: Annotated[
        str,
        typer.Option("--policy", "-p", metavar="SPEC", help="Such as 'kivi(bits=2)+offloaded'. Repeatable."),
    ] = "auto",
    tokens: Annotated[int, typer.Option(min=1, max=2**40, help="The length to estimate bytes for.")] = 4096,
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Show each layer's policy and bytes. Reads the config alone."""
    config = load_config(model, dtype)
    exact = build.plan(config).nbytes(tokens)
    specs = context.meta.get("policy", [policy])
    reports = [_report(model, build.plan(config, spec), tokens, exact) for spec in specs]
    if as_json:
        show_json(reports if len(reports) > 1 else reports[0])
        return
    for number, report in enumerate(reports):
        if number:
            show("")
        _show_report(report)


def _report(model: str, planned: Plan, tokens: int, exact: int) -> dict[str, Any]:
    layers = [
        {"index": item.layer.index, "kind": item.layer.kind, "policy": item.policy, "notes": item.notes}
        | dict(zip(("nbytes", "disk_nbytes"), layer_bytes(item, tokens)))
        for item in planned.layers
    ]
    totals = {"nbytes": planned.nbytes(tokens), "disk_nbytes": planned.disk_nbytes(tokens), "auto_nbytes": exact}
    notes = [*planned.notes, *_overflow(planned, tokens)]
    return {"model": model, "spec": planned.spec, "tokens": tokens, **totals, "layers": layers, "notes": notes}


def _show_report(report: dict[str, Any]) -> None:
    rows = [
        (
            *(str(layer["index"]), layer["kind"], layer["policy"]),
            "unknown" if layer["nbytes"] is None else size(layer["nbytes"]),
            size(layer["disk_nbytes"]) if layer["disk_nbytes"] else "-",
            "; ".join(layer["notes"]),
        )
        for layer in report["layers"]
    ]
    show_table(("layer", "kind", "policy", "memory", "disk", "notes"), rows, numeric=(0, 3, 4))
    known = "at least " if any(layer["nbytes"] is None for layer in report["layers"]) else ""
    on_disk = f" and {size(report['disk_nbytes'])} on disk" if report["disk_nbytes"] else ""
    show(
        f"\n{report['spec']}, one row of {report['tokens']:,} tokens: {known}{size(report['nbytes'])} in memory"
        f"{on_disk} (auto: {size(report['auto_nbytes'])})"
    )
    for note in report["notes"]:
        show(note)


def _overflow(planned: Plan, tokens: int) -> list[str]:
    """A note, if the cache could not hold `tokens`."""
    try:
        limit = LayerStack(planned).length_limit
    except KVPluginsError:  # it leaves its length to generate
        return []
    return [f"{tokens:,} tokens do not fit: max_length is {limit:,}."] if limit and limit < tokens else []
