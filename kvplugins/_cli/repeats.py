"""Options that are given twice. The parser would keep the last value, and drop the others in silence."""

import copy
from typing import Any, ClassVar

from typer.core import TyperCommand

from .._errors import KVPluginsError


class Command(TyperCommand):
    """Refuses different values for an option that takes one."""

    serves_all: ClassVar[tuple[str, ...]] = ()
    """Options that are declared with one value, but whose values the command reads from `context.meta`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self._all_values(ctx, args)
        rest = super().parse_args(ctx, args)  # first, for --help and for its own errors
        for option in self.params:
            if option.param_type_name != "option" or option.multiple or option.name not in given:
                continue
            values = list(dict.fromkeys(given[option.name]))
            if option.name in self.serves_all:
                ctx.meta[option.name] = values
            elif len(values) > 1:
                raise KVPluginsError(
                    f"{'/'.join([option.opts[0], *option.secondary_opts])} takes one value, but got "
                    f"{' and '.join(f'{value!r:.60}' for value in values)}. Give it once, or run the command for each."
                )
        return rest

    def _all_values(self, ctx: Any, args: list[str]) -> dict[str, Any]:
        """Parse as if every option could be repeated."""
        twin = copy.copy(self)
        twin.params = [copy.copy(parameter) for parameter in self.params]
        for parameter in twin.params:
            parameter.multiple = parameter.param_type_name == "option"
        return twin.make_parser(ctx).parse_args(list(args))[0]


class ManyPolicies(Command):
    serves_all = ("policy",)
