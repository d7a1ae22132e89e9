"""`kvplugins new`: writes the package of a new policy."""

from pathlib import Path

from kvplugins_cli.commands import NewOptions

from .._tools.scaffold import write_plugin
from .terminal import show


def run(options: NewOptions) -> None:
    folder, policy = write_plugin(options.name, Path(), kind=options.kind)
    show(f'Wrote {folder}. Next:\n  pip install -e "./{folder}[test]"\n  kvplugins conformance {policy}')
