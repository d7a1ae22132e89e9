"""Faults and sound but unusual plugins, which models wrote from the contract without a look at the checks.

Each set has the dicts `FAULTS` and `SOUND`, from a name to a policy and a spec that has `{name}` in place of its name.
"""

import kvplugins

from . import first, second

SETS = {"first": first, "second": second}


@kvplugins.hookimpl
def register_policies():
    return {
        f"{prefix}_{name}": policy
        for prefix, module in SETS.items()
        for name, (policy, _) in (module.FAULTS | module.SOUND).items()
    }


def specs(prefix, group):
    """The specs of a set's `FAULTS` or `SOUND`, by the names under which they are registered."""
    plugins = getattr(SETS[prefix], group).items()
    return {f"{prefix}_{name}": spec.replace("{name}", f"{prefix}_{name}") for name, (_, spec) in plugins}
