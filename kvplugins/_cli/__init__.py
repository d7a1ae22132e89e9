"""The `kvplugins` command."""

import sys

import typer

from .._errors import KVPluginsError
from .author import conformance, new
from .calibrate import calibrate
from .compare import compare
from .diff import diff
from .evaluate import evaluate
from .generate import generate
from .inspect import list_policies
from .plan import plan
from .repeats import Command, ManyPolicies
from .serve import ServeCommand, serve
from .terminal import tell

app = typer.Typer(
    help="Pluggable per-layer KV caches for Hugging Face transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("list", cls=Command)(list_policies)
app.command(cls=ManyPolicies)(plan)
for _command in (calibrate, generate, compare, diff, conformance, new):
    app.command(cls=Command)(_command)
app.command(cls=ServeCommand)(serve)
app.command("eval", cls=Command)(evaluate)


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 for success, 1 for a failed check or a divergence, and 2 for a mistake in the input."""
    try:
        app(arguments, prog_name="kvplugins")
    except (KVPluginsError, OSError) as error:
        tell(f"Error: {error}")
        sys.exit(2)
