"""Fills the tox environment whose Python runs this. It links kvplugins and torch from .venv, and installs the rest.

So torch is installed once and the kernel is compiled once, and yet nothing else in .venv can be imported.
"""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import Distribution
from pathlib import Path

ROOT = Path(__file__).parents[1]
VENV = ROOT / ".venv"
OUR_SITE = Path(sysconfig.get_path("purelib"))
VENV_SITE = Path(sysconfig.get_path("purelib", vars={"base": VENV}))


def borrow(name: str) -> str:
    """Make a package of .venv count as installed here, and return its version."""
    found = next(iter(Distribution.discover(name=name, path=[str(VENV_SITE)])), None)
    if found is None:
        sys.exit(f"{VENV_SITE} has no {name}. Run `make install` first.")
    for stale in OUR_SITE.glob(f"{name}-*.dist-info"):
        shutil.rmtree(stale)
    for entry in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
        if entry.endswith(".dist-info"):
            shutil.copytree(VENV_SITE / entry, OUR_SITE / entry)  # uv would pass over a link
        else:
            (OUR_SITE / entry).unlink(missing_ok=True)
            (OUR_SITE / entry).symlink_to(VENV_SITE / entry)
    return found.version


def declared() -> dict[str, list[str]]:
    """The requirements in pyproject.toml, by group: build, torch, core (the other dependencies) and each extra."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    dependencies = settings["project"]["dependencies"]
    torch = [requirement for requirement in dependencies if re.match(r"torch\b", requirement)]
    return {
        "build": settings["build-system"]["requires"],
        "torch": torch,
        "core": [requirement for requirement in dependencies if requirement not in torch],
        **settings["project"]["optional-dependencies"],
    }


def main() -> None:
    groups = declared()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements", nargs="*", help="more packages, or exact versions")
    parser.add_argument("--lowest", nargs="+", default=[], choices=groups, help="groups to take at their lower bounds")
    arguments = parser.parse_args()

    requirements = [*groups["core"], *groups["conformance"], *arguments.requirements]
    for group in arguments.lowest:
        requirements += [requirement.replace(">=", "==") for requirement in groups[group]]
    borrow("kvplugins")
    if "torch" not in arguments.lowest:
        requirements.append(f"torch=={borrow('torch')}")  # pinned, so that uv never writes through the links
    uv = [VENV / "bin" / "uv", "pip", "install", "--python", sys.executable]
    sys.exit(subprocess.run([*uv, *requirements]).returncode)


if __name__ == "__main__":
    main()
