"""Writes a new plugin package, for `kvplugins new`.

The package's module is a copy of `template_<kind>.py` beside this file, with the policy's name in place of the words
`template` and `Template`. The templates are working plugins, so the linters check them like any other source.
"""

import keyword
import re
import shutil
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import NamedTuple

from .._errors import KVPluginsError, unknown
from .._registry import installed_policies

_TAKEN_MODULES = {"policies", "adapters", "conformance"}  # kvplugins itself installs kvplugins_policies, and so on


class _Kind(NamedTuple):
    """What the README says of a template."""

    summary: str
    needed_options: str = ""
    """What a spec must add to the policy's name."""


KINDS = {
    "codec": _Kind("It stores keys and values in 8 bits, with one scale per token."),
    "score": _Kind("It keeps the tokens that add the most to attention.", needed_options="(keep=0.5)"),
    "part": _Kind("It stores keys and values itself, in a list of pages."),
}

_PYPROJECT = """\
[build-system]
requires = ["setuptools>=68"]
build-backend = "setuptools.build_meta"

[project]
name = "kvplugins-$name"
version = "0.1.0"
description = "The $policy cache policy for kvplugins"
readme = "README.md"
requires-python = ">=3.11"
dependencies = ["kvplugins"]

[project.optional-dependencies]
test = ["kvplugins[conformance]"]

[project.entry-points.kvplugins]
$policy = "kvplugins_$policy"

[tool.setuptools]
py-modules = ["kvplugins_$policy"]
"""

_TEST = """\
import pytest

from kvplugins_conformance import cases


@pytest.mark.parametrize("case", cases("$policy"), ids=str)
def test_conformance(case):
    case.run()
"""

_README = """\
# kvplugins-$name

The `$policy` cache policy for kvplugins. $summary

Run this in an environment that already has kvplugins. It is on no package index, so pip cannot fetch it.

```sh
pip install -e ".[test]"
kvplugins conformance $policy    # or: pytest
```

```python
import kvplugins

model.generate(**inputs, cache_implementation="plugin:$policy$needed_options")
```

The policy is in `kvplugins_$policy.py`. Replace the lines marked `YOUR IDEA`, and run the checks again.
Fields of its dataclass become options, which a spec sets as in `$policy(option=value)`.
"""


def write_plugin(name: str, parent: Path, kind: str = "codec") -> tuple[Path, str]:
    """Write `parent/kvplugins-<name>`. Return that folder and the policy's name, where hyphens become underscores."""
    if kind not in KINDS:
        raise KVPluginsError(unknown("kind of plugin", kind, KINDS, "The kinds"))
    policy = name.replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 64 or keyword.iskeyword(policy):
        raise KVPluginsError(
            f"{name[:80]!r} cannot name a policy. Use up to 64 lowercase letters, digits, '_' and '-', starting with a "
            "letter, and no Python keyword."
        )
    folder = parent / f"kvplugins-{name}"
    if folder.exists() or folder.is_symlink():
        raise KVPluginsError(f"{str(folder)!r} already exists, and nothing was written. Choose another name.")
    if policy in installed_policies() or policy in _TAKEN_MODULES:
        raise KVPluginsError(f"The name {policy!r} is already taken by an installed package. Choose another.")

    contents = _contents(name, policy, kind)
    folder.mkdir()
    try:
        for filename, text in contents.items():
            (folder / filename).write_text(text, encoding="utf-8")
    except OSError:
        shutil.rmtree(folder)
        raise
    return folder, policy


def _contents(name: str, policy: str, kind: str) -> dict[str, str]:
    """The text of each file of the package, by its name."""
    module = files("kvplugins._tools").joinpath(f"template_{kind}.py").read_text(encoding="utf-8")
    class_prefix = policy.title().replace("_", "")
    module = re.sub("[Tt]emplate", lambda word: policy if word[0] == "template" else class_prefix, module)
    fields = {"name": name, "policy": policy, **KINDS[kind]._asdict()}
    return {
        "pyproject.toml": Template(_PYPROJECT).substitute(fields),
        f"kvplugins_{policy}.py": module,
        f"test_{policy}.py": Template(_TEST).substitute(fields),
        "README.md": Template(_README).substitute(fields),
    }
