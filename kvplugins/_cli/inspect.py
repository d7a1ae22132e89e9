"""`kvplugins list`."""

import dataclasses
import inspect
from itertools import groupby
from typing import Any

from .._options import default_of, fields_of
from .._registry import Claim, registry
from .loading import AsJson
from .terminal import show, show_json, show_table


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
