"""How a declared command is parsed, and how it reaches its work in `kvplugins/_cli/`."""

import copy
import sys
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

from typer.core import TyperCommand

from .messages import UsageError, tell

PASSED_ON = "options of transformers serve"  # a key of the context's `meta`


class Command(TyperCommand):
    """Parses its options into the dataclass that declares them, and hands that to `run` in the module of its name.

    It refuses different values for an option that takes one. The parser would keep the last in silence.
    """

    repeatable: ClassVar[tuple[str, ...]] = ()
    """Options that are declared with one value but may get several. `context.meta` has all that were given."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self._all_values(ctx, args)
        rest = super().parse_args(ctx, args)  # first, for --help and for its own errors
        for option in self.params:
            if option.param_type_name != "option" or option.multiple or option.name not in given:
                continue
            values = list(dict.fromkeys(given[option.name]))
            if option.name in self.repeatable:
                ctx.meta[option.name] = values
            elif len(values) > 1:
                flags = "/".join([option.opts[0], *option.secondary_opts])
                listed = " and ".join(f"{value!r:.60}" for value in values)
                raise UsageError(
                    f"{flags} takes one value, but got {listed}. Give it once, or run the command for each."
                )
        return rest

    def invoke(self, ctx: Any) -> None:
        options = super().invoke(ctx)
        self._import_work().run(options)

    def _import_work(self) -> ModuleType:
        if "kvplugins" not in sys.modules:
            tell("Importing torch and transformers")
        return import_module(f"kvplugins._cli.{self.name}")

    def _all_values(self, ctx: Any, args: list[str]) -> dict[str, Any]:
        """Parse as if every option could be repeated."""
        twin = copy.copy(self)
        twin.params = [copy.copy(parameter) for parameter in self.params]
        for parameter in twin.params:
            parameter.multiple = parameter.param_type_name == "option"
        values, _, _ = twin.make_parser(ctx).parse_args(list(args))
        return values


class PlanCommand(Command):
    repeatable = ("policy",)


class ServeCommand(Command):
    """Also takes the options of `transformers serve`, and leaves their values in `context.meta`.

    Only transformers knows which those are. So help leaves them out, and any other use has to import it.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--help" in args:
            return super().parse_args(ctx, ["--help"])
        if not args:
            return super().parse_args(ctx, args)  # which says that MODEL is missing
        theirs = self._import_work().options_of_transformers()
        names = [option.name for option in theirs]
        ours = [parameter for parameter in self.params if parameter.name not in names]  # it may have parsed before
        self.params = ours + theirs
        rest = super().parse_args(ctx, args)
        ctx.meta[PASSED_ON] = {name: ctx.params.pop(name) for name in names}
        return rest
