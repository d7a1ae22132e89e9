"""Writes a new plugin package."""

import keyword
import re
import shutil
from pathlib import Path
from string import Template

from .._errors import KVPluginsError
from .._registry import installed_policies

_TAKEN_MODULES = {"policies", "adapters", "conformance"}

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

_MODULE = '''\
from dataclasses import dataclass

import torch
from torch import Tensor

import kvplugins


@dataclass(frozen=True)
class $cls(kvplugins.Codec):
    """Symmetric 8-bit storage with one scale per token."""

    residual: int = 16  # an option: how many of the latest tokens stay exact

    tolerance = 0.02  # a bound on the relative L2 error
    examples = ({}, {"residual": 0})  # the options that the conformance suite tries

    def encode(self, x: Tensor, site: kvplugins.Site) -> dict[str, Tensor]:
        # x is [batch, heads, blocks, block_tokens, dim]. Every tensor returned keeps the first three axes.
        scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-12) / 127
        return {"codes": (x / scale).round().to(torch.int8), "scale": scale}

    def decode(self, parts: dict[str, Tensor], site: kvplugins.Site) -> Tensor:
        return parts["codes"] * parts["scale"]


@kvplugins.hookimpl
def register_policies() -> dict[str, type[kvplugins.Policy]]:
    return {"$policy": $cls}
'''

_TEST = """\
import pytest

from kvplugins_conformance import cases


@pytest.mark.parametrize("case", cases("$policy"), ids=str)
def test_conformance(case):
    case.run()
"""

_README = """\
# kvplugins-$name

The `$policy` cache policy for kvplugins. It stores keys and values in 8 bits, with one scale per token.

```sh
pip install -e ".[test]"
kvplugins conformance $policy    # or: pytest
```

```python
import kvplugins

model.generate(**inputs, cache_implementation="plugin:$policy")
```

The policy is in `kvplugins_$policy.py`. Fields of its dataclass become options, as in `$policy(residual=64)`.
"""


def write_plugin(name: str, parent: Path) -> tuple[Path, str]:
    """Write `parent/kvplugins-<name>`. Return that folder and the policy's name, where hyphens become underscores."""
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
    fields = {"name": name, "policy": policy, "cls": policy.title().replace("_", "") + "Codec"}
    files = {
        "pyproject.toml": _PYPROJECT,
        f"kvplugins_{policy}.py": _MODULE,
        f"test_{policy}.py": _TEST,
        "README.md": _README,
    }
    folder.mkdir()
    try:
        for filename, template in files.items():
            (folder / filename).write_text(Template(template).substitute(fields), encoding="utf-8")
    except OSError:
        shutil.rmtree(folder)
        raise
    return folder, policy
