"""`kvplugins list`: what the registry has found, and what went wrong in finding it."""

import dataclasses
import inspect
from itertools import groupby
from typing import Any

from kvplugins_cli.commands import ListOptions

from .._options import default_of, fields_of
from .._registry import Claim, registry
from .terminal import show, show_json, show_table


def run(options: ListOptions) -> None:
    found = registry()
    claims = sorted(found.policies, key=lambda claim: claim.name)
    policies = [_described(claim) for claim in claims if not found.gives_way(claim)]
    hidden_names = [claim.name for claim in claims if found.gives_way(claim)]
    problems = [*found.failures, *_name_clashes(policies, hidden_names)]
    if options.as_json:
        adapters = [{"name": claim.name, "package": claim.package} for claim in found.adapters]
        show_json({"policies": policies, "adapters": adapters, "problems": problems})
        return

    rows = [(policy["name"], policy["package"], _options_cell(policy), policy["summary"]) for policy in policies]
    show_table(("policy", "package", "options", "holds"), rows)
    show(f"\nadapters from: {', '.join(dict.fromkeys(claim.package for claim in found.adapters))}")
    statuses = [policy["status"] for policy in policies if policy["status"]]
    for line in dict.fromkeys(statuses + problems):
        show(line)


def _described(claim: Claim) -> dict[str, Any]:
    """A policy as --json gives it."""
    defaults = {name: default_of(field) for name, field in fields_of(claim.value).items()}
    first_paragraph = inspect.cleandoc(claim.value.__doc__ or "").split("\n\n")[0]
    return {
        "name": claim.name,
        "package": claim.package,
        "summary": " ".join(first_paragraph.split()),
        "options": {name: None if value is dataclasses.MISSING else value for name, value in defaults.items()},
        "required": [name for name, value in defaults.items() if value is dataclasses.MISSING],
        "status": _status(claim),
    }


def _status(claim: Claim) -> str | None:
    try:
        return claim.value.status()
    except Exception as error:  # one plugin's fault must not hide the others
        return f"The status of {claim.name}, from {claim.package}, failed: {error!r}."


def _name_clashes(policies: list[dict[str, Any]], hidden_names: list[str]) -> list[str]:
    """`policies` are sorted by name. `hidden_names` are those of built-in policies that gave way to a plugin's."""
    lines = []
    for name in hidden_names:
        package = next(policy["package"] for policy in policies if policy["name"] == name)
        lines.append(f"The name {name!r} is that of {package}, which keeps it. The built-in {name} is hidden.")
    for name, namesakes in groupby(policies, lambda policy: policy["name"]):
        packages = [policy["package"] for policy in namesakes]
        if len(packages) > 1:
            lines.append(f"The name {name!r} is claimed by {' and '.join(packages)}, and cannot be used.")
    return lines


def _options_cell(policy: dict[str, Any]) -> str:
    texts = []
    for name, default in policy["options"].items():
        texts.append(f"{name} (required)" if name in policy["required"] else f"{name}={default!r}")
    return ", ".join(texts)
