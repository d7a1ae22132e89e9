"""Finds policies and adapters through the `kvplugins` entry points.

Each entry point names a module with the hook `register_policies`, `register_adapters` or both. The built-in ones arrive
in the same way. A plugin that fails to load is disabled, and the others keep working.
"""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import pluggy

from ._architecture import Adapter
from ._errors import KVPluginsError, unknown
from ._policy import Policy

hookimpl = pluggy.HookimplMarker("kvplugins")
_hookspec = pluggy.HookspecMarker("kvplugins")
_log = logging.getLogger("kvplugins")
_OWN_PACKAGE = "kvplugins"
_NAMES_OF_FIRST_RELEASE = ("auto", "full", "indexed", "kivi", "linear", "nf4", "offloaded", "sliding", "static")


class _Hooks:
    @_hookspec
    def register_policies(self) -> None:
        """Return a dict from names to `Policy` subclasses."""

    @_hookspec
    def register_adapters(self) -> None:
        """Return a dict from names to `Adapter` subclasses."""


@dataclass(frozen=True)
class Claim:
    """A name that a package registered."""

    name: str
    package: str
    value: Any
    """A policy's class, or an instance of an adapter."""


class Registry:
    """What the installed plugins offer, and which of them failed to load."""

    def __init__(self) -> None:
        self.policies: list[Claim] = []
        self.adapters: list[Claim] = []
        self.failures: list[str] = []

    def add(self, package: str, load: Callable[[], object]) -> None:
        """Register the plugin module that `load` returns: all that it offers, or nothing if any of it is broken."""
        # A manager for each plugin, so that one failure cannot end another's hook call.
        manager = pluggy.PluginManager("kvplugins")
        manager.add_hookspecs(_Hooks)
        try:
            manager.register(load(), package)
            manager.check_pending()
            policies = _claims(manager.hook.register_policies(), Policy, package)
            adapters = _claims(manager.hook.register_adapters(), Adapter, package)
            for claim in policies:
                _check_policy(claim)
            if not (policies or adapters):
                raise ValueError("it registers nothing; is its hook marked with @kvplugins.hookimpl?")
            adapters = [Claim(claim.name, package, claim.value()) for claim in adapters]
        except (Exception, SystemExit) as error:
            failure = f"The plugin {package} failed to load and is disabled: {error!r}."
            self.failures.append(failure)
            _log.warning("%s", failure)
        else:
            self.policies += policies
            self.adapters += adapters

    def policy(self, name: str) -> type[Policy]:
        """The one policy class of this name."""
        claims = [claim for claim in self.policies if claim.name == name and not self.gives_way(claim)]
        if not claims:
            message = unknown("cache policy", name, {claim.name for claim in self.policies}, "Installed")
            raise KVPluginsError(" ".join([message, *self.failures]))
        if len(claims) > 1:
            packages = " and ".join(claim.package for claim in claims)
            raise KVPluginsError(f"The policy name {name!r} is claimed by {packages}. Uninstall all but one.")
        return claims[0].value

    def gives_way(self, claim: Claim) -> bool:
        """Whether this is a built-in policy that leaves its name to another package.

        Those added after 0.1.0 do, so that an upgrade never breaks a plugin that had the name first.
        """
        if claim.package != _OWN_PACKAGE or claim.name in _NAMES_OF_FIRST_RELEASE:
            return False
        return any(other.name == claim.name and other.package != _OWN_PACKAGE for other in self.policies)

    def name_of(self, policy: Policy) -> str | None:
        """The name under which the class of `policy` is registered."""
        for claim in self.policies:
            if claim.value is type(policy):
                return claim.name
        return None


def _claims(results: list[Any], base: type, package: str) -> list[Claim]:
    """Check the dicts that a hook returned, whose values must be subclasses of `base`."""
    claims = [Claim(name, package, value) for result in results for name, value in result.items()]
    for claim in claims:
        if not (isinstance(claim.name, str) and claim.name.isidentifier()):
            raise ValueError(f"the name {claim.name!r} must consist of letters, digits and underscores")
        if not (isinstance(claim.value, type) and issubclass(claim.value, base)):
            raise TypeError(f"{claim.name!r} must be a subclass of kvplugins.{base.__name__}")
    return claims


def _check_policy(claim: Claim) -> None:
    """Check the members that the host reads from the class, without an instance."""
    if not isinstance(inspect.getattr_static(claim.value, "status"), classmethod | staticmethod):
        raise TypeError(f"the status of {claim.name!r} must be a @classmethod")
    examples = claim.value.examples
    if not (isinstance(examples, Sequence) and all(isinstance(example, Mapping) for example in examples)):
        raise TypeError(f"the examples of {claim.name!r} must be a list of dicts, as in examples = [{{'bits': 4}}]")


@cache
def registry() -> Registry:
    """The installed plugins, discovered on first use."""
    found = Registry()
    for point in entry_points(group="kvplugins"):
        package = point.dist.name if point.dist else point.name
        found.add(package, point.load)
    return found


def installed_policies() -> dict[str, type[Policy]]:
    """The installed policy classes, by name."""
    claims = [claim for claim in registry().policies if not registry().gives_way(claim)]
    return {claim.name: claim.value for claim in sorted(claims, key=lambda claim: claim.name)}
