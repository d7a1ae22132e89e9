"""`kvplugins conformance` and `kvplugins new`."""

import os
from collections import Counter
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Annotated, Any

import torch
import transformers
import typer

from .._errors import KVPluginsError
from .._registry import registry
from .._tools.scaffold import write_plugin
from .loading import AsJson, Device, Dtype, checked_device, load_config, load_model
from .terminal import progress, show, show_json, show_table


def conformance(
    specs: Annotated[
        list[str] | None, typer.Argument(metavar="SPEC...", help="A bare name tries its examples.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Check every installed policy.")] = False,
    keyword: Annotated[str, typer.Option("-k", metavar="TEXT", help="Only checks whose names contain this.")] = "",
    model_name: Annotated[
        str | None,
        typer.Option(
            "--model", metavar="MODEL", help="A hub id or a folder. Also check on its shapes and activations."
        ),
    ] = None,
    dtype: Dtype = "auto",
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Check that policies keep the rules. Exits with 1 if a check fails, or if all are skipped."""
    if not (specs or every):
        raise KVPluginsError("Name at least one spec, or pass --all.")
    if find_spec("hypothesis") is None:
        raise KVPluginsError(
            "This needs hypothesis. Run pip install 'kvplugins[conformance]' (or pip install hypothesis)."
        )
    # Otherwise hypothesis leaves a folder in the working directory.
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", os.path.expanduser("~/.cache/kvplugins-hypothesis"))
    from kvplugins_conformance import cases

    checked_device(device)
    if model_name is None:
        torch.set_num_threads(1)  # the tensors are tiny
    transformers.logging.set_verbosity_error()  # its advice on faster kernels does not concern the tiny models
    model = None if model_name is None else load_model(model_name, load_config(model_name, dtype), dtype, device)
    named = cases(*specs, device=device, model=model) if specs else []
    selected = named + (cases(device=device, model=model) if every else [])
    if not (chosen := [case for case in selected if keyword in case.check]):
        names = ", ".join(dict.fromkeys(case.check for case in selected))
        raise KVPluginsError(f"No check has {keyword!r} in its name. The checks are: {names}.")
    results, current = [], None
    with progress() as stage:
        for case in chosen:
            if case.spec != current:
                stage(f"Checking {(current := case.spec)}")
            results.append(case.result())

    counts, problems = Counter(result.status for result in results), list(registry().failures) if every else []
    groups = {case.spec: [result for result in results if result.spec == case.spec] for case in named}
    problems += _unchecked(groups or {"any policy": results})
    totals = {status: counts[status] for status in ("passed", "failed", "skipped")}
    if as_json:
        show_json({**totals, "results": list(map(asdict, results)), "problems": problems})
    else:
        rows = [
            (r.spec, r.check, r.status, shorten(r.message.split("\n")[0], 110, placeholder=" ...")) for r in results
        ]
        show_table(("spec", "check", "result", "reason"), rows)
        for result in results:
            if result.status == "failed":
                show(f"\nFAILED {result.check} on {result.spec}\n{result.message}")
        show("\n".join(["", *problems, ", ".join(f"{count} {status}" for status, count in totals.items())]))
    if counts["failed"] or problems:
        raise typer.Exit(1)


def _unchecked(groups: dict[str, list[Any]]) -> list[str]:
    """A line for each spec whose results are all skips."""
    return [
        f"No check ran on {spec}, so this is no pass. The first was skipped because: {results[0].message}"
        for spec, results in groups.items()
        if all(result.status == "skipped" for result in results)
    ]


def new(name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the new policy.")]) -> None:
    """Write ./kvplugins-NAME, a package with a working quantizer and its test. Never overwrites."""
    folder, policy = write_plugin(name, Path())
    show(f'Wrote {folder}. Next:\n  pip install -e "./{folder}[test]"\n  kvplugins conformance {policy}')
