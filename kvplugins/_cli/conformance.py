"""`kvplugins conformance`: runs the checks of `kvplugins_conformance`, and reports them."""

import os
from dataclasses import asdict
from importlib.util import find_spec
from itertools import groupby
from textwrap import shorten
from typing import Any

import torch
import transformers
import typer

from kvplugins_cli.commands import ConformanceOptions

from .._errors import KVPluginsError
from .._registry import registry
from .loading import checked_device, load_config, load_model
from .progress import showing_progress
from .terminal import show, show_json, show_table

_STATUSES = ("passed", "failed", "skipped")


def run(options: ConformanceOptions) -> None:
    if not (options.specs or options.every):
        raise KVPluginsError("Name at least one spec, or pass --all.")
    if find_spec("hypothesis") is None:
        raise KVPluginsError(
            "This needs hypothesis. Run pip install 'kvplugins[conformance]' (or pip install hypothesis)."
        )
    # Otherwise hypothesis leaves a folder in the working directory.
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", os.path.expanduser("~/.cache/kvplugins-hypothesis"))
    from kvplugins_conformance import cases

    checked_device(options.device)
    transformers.logging.set_verbosity_error()  # its advice on faster kernels does not concern the tiny models
    model = None
    if options.model is None:
        torch.set_num_threads(1)  # the tensors are tiny
    else:
        model = load_model(options.model, load_config(options.model, options.dtype), options.dtype, options.device)

    named = cases(*options.specs, device=options.device, model=model) if options.specs else []
    installed = cases(device=options.device, model=model) if options.every else []
    results = _results(_matching(named + installed, options.keyword))

    problems = list(registry().failures) if options.every else []
    problems += _unchecked([case.spec for case in named], results)
    totals = {status: sum(result.status == status for result in results) for status in _STATUSES}
    if options.as_json:
        show_json({**totals, "results": [asdict(result) for result in results], "problems": problems})
    else:
        _show_report(results, problems, totals)
    if totals["failed"] or problems:
        raise typer.Exit(1)


def _matching(cases: list[Any], keyword: str) -> list[Any]:
    chosen = [case for case in cases if keyword in case.check]
    if not chosen:
        names = ", ".join(dict.fromkeys(case.check for case in cases))
        raise KVPluginsError(f"No check has {keyword!r} in its name. The checks are: {names}.")
    return chosen


def _results(cases: list[Any]) -> list[Any]:
    results: list[Any] = []
    with showing_progress() as progress:
        for spec, cases_of_spec in groupby(cases, lambda case: case.spec):
            progress.stage(f"Checking {spec}")
            for case in cases_of_spec:
                progress.detail(f"{case.check} (check {len(results) + 1} of {len(cases)})")
                results.append(case.result())
    return results


def _unchecked(named_specs: list[str], results: list[Any]) -> list[str]:
    """A line for each named spec whose checks were all skipped. If none is named, all policies count as one."""
    groups = {spec: [result for result in results if result.spec == spec] for spec in dict.fromkeys(named_specs)}
    if not groups:
        groups = {"any policy": results}
    return [
        f"No check ran on {spec}, so this is no pass. The first was skipped because: {group[0].message}"
        for spec, group in groups.items()
        if all(result.status == "skipped" for result in group)
    ]


def _show_report(results: list[Any], problems: list[str], totals: dict[str, int]) -> None:
    rows = []
    for result in results:
        first_line = result.message.split("\n")[0]
        rows.append((result.spec, result.check, result.status, shorten(first_line, 110, placeholder=" ...")))
    show_table(("spec", "check", "result", "reason"), rows)
    for result in results:
        if result.status == "failed":
            show(f"\nFAILED {result.check} on {result.spec}\n{result.message}")
    show("")
    for problem in problems:
        show(problem)
    show(", ".join(f"{count} {status}" for status, count in totals.items()))
