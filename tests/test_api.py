"""The public names and signatures are frozen. As a script, this rewrites data/api.txt; lines may only be added."""

import dataclasses
import inspect
from pathlib import Path

import typer

import kvplugins
import kvplugins_conformance
from kvplugins._cli import app
from kvplugins._tools.diff import Divergence, Report
from kvplugins_conformance._cases import Case, Result
from models import layers_config

PINNED = Path(__file__).parent / "data" / "api.txt"
CACHE_EXTRAS = "nbytes disk_nbytes can_crop stop_recording set_attention_mask state load_state checkpoint rewind"


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def members(name, cls, only=None):
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    if "__init__" in vars(cls) and only is None:
        yield f"{name}{signature(cls)}"
    for member in only or sorted(fields | {member for member in vars(cls) if not member.startswith("_")}):
        value = getattr(cls, member, None)
        mark = " (abstract)" if getattr(value, "__isabstractmethod__", False) else ""
        yield f"{name}.{member}{signature(value) if inspect.isroutine(value) else ''}{mark}"


def surface():
    for module in (kvplugins, kvplugins_conformance):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + (signature(value) if inspect.isfunction(value) else "")
            yield from members(path, value) if inspect.isclass(value) else ()
    plan = kvplugins.plan(layers_config("full"))
    yield from members("cache", type(kvplugins.make_cache(layers_config("full"))), CACHE_EXTRAS.split())
    for result in (type(plan), type(plan.layers[0]), Report, Divergence, Case, Result):
        yield from (line for line in members(result.__name__, result) if line.startswith(f"{result.__name__}."))
    for name, policy in kvplugins.installed_policies().items():
        if policy.__module__.startswith("kvplugins_policies"):
            yield f"plugin:{name}{signature(policy)}"
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"kvplugins {name} {option}" for p in command.params for option in p.opts if option.startswith("-"))


def test_the_public_api_is_as_pinned():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_nothing_else_looks_public():
    assert {name for name in vars(kvplugins) if not name.startswith("_")} == {*kvplugins.__all__, "hf"}


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
