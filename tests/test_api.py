"""All that data/api.txt lists is still offered, and whatever else is public is listed in data/api-added.txt.

A line is a name, perhaps followed by a signature, by ` (abstract)`, or for the command by `: ` and how it is used.
"""

import ast
import inspect
import re
import typing
from functools import cache
from typing import NamedTuple

import pytest
import typer

import kvplugins
import kvplugins_conformance
from fixtures import DATA
from kvplugins_cli import app
from models import SMALL_KIVI, config, layers_config, tiny, tokens

LINE = re.compile(r"(?P<name>[^(:]+?(?::\w+)?)(?P<signature>\(.*?\))?(?P<abstract> \(abstract\))?(?:: (?P<usage>.+))?")
# A cache also has the members of transformers' class, and some for the host's own use. Only listed ones are promised.
CACHE_OBJECTS = ("cache.", "cache_layer.", "encoder_decoder_cache.")
# Exported for annotations. Users do not construct them, and `results` and `caches` list their members.
RESULTS = (
    "Case",
    "DiffReport",
    "Divergence",
    "LayerPlan",
    "Plan",
    "PluginCache",
    "PluginEncoderDecoderCache",
    "Result",
)


class Entry(NamedTuple):
    name: str
    signature: str | None = None
    abstract: bool = False
    usage: str | None = None
    inherited: bool = False
    """From another public class, which lists it."""


class Parameter(NamedTuple):
    name: str
    kind: str
    default: str | None = None


def parse(line):
    match = LINE.fullmatch(line)
    return Entry(match["name"], match["signature"], bool(match["abstract"]), match["usage"])


def listed(file):
    lines = (DATA / file).read_text().splitlines()
    return [parse(line) for line in lines if line and not line.startswith("#")]


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(
        r"<[^<>]*>", "...", str(inspect.Signature(parameters))
    )  # a default such as <factory> cannot be parsed


def member(prefix, cls, name, inherited=False):
    value = getattr(cls, name, None)
    abstract = getattr(value, "__isabstractmethod__", False)
    return Entry(f"{prefix}.{name}", signature(value) if inspect.isroutine(value) else None, abstract, None, inherited)


def member_names(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("kvplugins")]
    return {name for base in ours for name in (*vars(base), *inspect.get_annotations(base)) if not name.startswith("_")}


def members(prefix, cls):
    public_bases = [base for base in cls.__mro__[1:] if getattr(kvplugins, base.__name__, None) is base]
    inherited = {name for base in public_bases for name in member_names(base)}
    return [member(prefix, cls, name, name in inherited) for name in sorted(member_names(cls))]


def exports():
    if hasattr(kvplugins, "__version__"):  # it is not in __all__, so that `import *` leaves it out
        yield Entry("kvplugins.__version__")
    for module in (kvplugins, kvplugins_conformance):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_result = name in RESULTS
            has_signature = inspect.isfunction(value.__init__ if inspect.isclass(value) else value) and not is_result
            yield Entry(path, signature(value) if has_signature else None)
            if inspect.isclass(value) and not is_result:
                yield from members(path, value)


def results():
    """What the public functions return. The prefixes are the labels that api.txt uses for their classes."""
    plan = kvplugins.plan(layers_config("full"))
    report = kvplugins.diff(tiny("llama"), tokens(8), SMALL_KIVI, steps=1, tolerance=1e-9)
    case = kvplugins_conformance.cases("auto")[0]
    yield from members("Plan", type(plan))
    yield from members("LayerPlan", type(plan.layers[0]))
    yield from members("Report", type(report))
    yield from members("Divergence", type(report.divergence))
    yield from members("Case", type(case))
    yield from members("Result", type(case.result()))


def caches():
    made = kvplugins.make_cache(layers_config("full"))
    for prefix, value in zip(CACHE_OBJECTS, (made, made.layers[0], kvplugins.make_cache(config("bart")))):
        yield from (member(prefix[:-1], type(value), name) for name in dir(value) if not name.startswith("_"))


def policies():
    for name, policy in kvplugins.installed_policies().items():
        if policy.__module__.startswith("kvplugins_policies"):
            yield Entry(f"plugin:{name}", signature(policy))


def usage(parameter):
    text = "required" if parameter.required else f"default {parameter.default!r}"
    return f"{text}, repeats" if parameter.multiple or parameter.nargs == -1 else text


def commands():
    group = typer.main.get_command(app)
    yield from (Entry(f"kvplugins {option.opts[0]}") for option in group.params)
    for name, command in group.commands.items():
        yield Entry(f"kvplugins {name}")
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for place, argument in enumerate(arguments, 1):
            yield Entry(f"kvplugins {name} argument {place}", usage=f"{argument.name}, {usage(argument)}")
        for option in command.params:
            if option not in arguments:
                flag, *aliases = option.opts
                yield Entry(f"kvplugins {name} {flag}", usage=usage(option))
                yield from (Entry(f"kvplugins {name} {alias}", usage=f"same as {flag}") for alias in aliases)
                yield from (Entry(f"kvplugins {name} {no}", usage=f"negates {flag}") for no in option.secondary_opts)


@cache
def offered():
    return {entry.name: entry for source in (exports, results, caches, policies, commands) for entry in source()}


def parameters(signature):
    args = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [(arg, "positional only") for arg in args.posonlyargs] + [(arg, "positional") for arg in args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
    named = positional + [(arg, "keyword") for arg in args.kwonlyargs]
    found = [Parameter(arg.arg, kind, value and ast.unparse(value)) for (arg, kind), value in zip(named, defaults)]
    return found + [Parameter(stars, "variadic", "") for stars, arg in (("*", args.vararg), ("**", args.kwarg)) if arg]


def accepts(new, old):
    """Whether the signature `new` is `old` with nothing but optional parameters added, none before a positional one."""
    new, old = parameters(new), parameters(old)
    positional = [parameter for parameter in old if parameter.kind.startswith("positional")]
    added = [parameter for parameter in new if parameter not in old]
    takes_from_star = any(p.name == "*" for p in old) and any(p.kind.startswith("positional") for p in added)
    return (
        [parameter for parameter in new if parameter in old] == old
        and new[: len(positional)] == positional
        and all(parameter.default is not None for parameter in added)
        and not takes_from_star
    )


def keeps(found, promised):
    if found is None or (found.abstract and not promised.abstract):
        return False
    if promised.signature and not (found.signature and accepts(found.signature, promised.signature)):
        return False
    return promised.usage in (None, "required", found.usage)  # what was required may get a default


@pytest.mark.parametrize("file", ["api.txt", "api-added.txt"])
def test_all_that_is_listed_is_offered(file):
    pairs = [(promised, offered().get(promised.name)) for promised in listed(file)]
    broken = [f"{promised} is now {found}" for promised, found in pairs if not keeps(found, promised)]
    assert not broken, "\n".join(broken)


def additions():
    released = {entry.name for entry in listed("api.txt")}
    return [entry for entry in offered().values() if entry.name not in released and not entry.inherited]


def test_nothing_is_public_by_accident():
    added = {entry.name for entry in listed("api-added.txt")}
    unlisted = [entry.name for entry in additions() if entry.name not in added]
    unlisted = [name for name in unlisted if not name.startswith(CACHE_OBJECTS)]
    assert not unlisted, f"Make these private, or add them to data/api-added.txt: {unlisted}"


def test_no_addition_asks_more_of_a_released_class_or_command():
    released = listed("api.txt")
    names = {entry.name for entry in released}
    was_abstract = {entry.name.rpartition(".")[2] for entry in released if entry.abstract}
    for entry in offered().values():
        owner, _, name = entry.name.rpartition(".")
        if entry.name not in names and owner in names and entry.abstract:
            assert entry.inherited and name in was_abstract, f"{entry.name} is new, so it needs a default"
        if entry.name not in names and " ".join(entry.name.split()[:2]) in names:
            assert "required" not in (entry.usage or ""), f"{entry.name} is new, so it needs a default"


@pytest.mark.parametrize("module", [kvplugins, kvplugins_conformance])
def test_our_classes_that_public_functions_return_are_exported(module):
    for function in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
        returned = inspect.get_annotations(function, eval_str=True)["return"]
        assert returned is not typing.Any, function
        for cls in (returned, *typing.get_args(returned)):
            if inspect.isclass(cls) and cls.__module__.startswith("kvplugins"):
                assert getattr(module, cls.__name__, None) is cls


def test_nothing_else_looks_public():
    assert {name for name in vars(kvplugins) if not name.startswith("_")} - {"hf"} == set(kvplugins.__all__)


@pytest.mark.parametrize(
    ("new", "is_accepted"),
    [
        ("(a, b=1, *, c=2, **options)", True),
        ("(a, b=1, d=None, *, e=3, c=2, **others)", True),
        ("(a, d=None, b=1, *, c=2, **options)", False),
        ("(a, b=1, *, c=2, d, **options)", False),
        ("(a, b=2, *, c=2, **options)", False),
        ("(a, b, *, c=2, **options)", False),
        ("(a, *, b=1, c=2, **options)", False),
        ("(x, b=1, *, c=2, **options)", False),
        ("(a, b=1, **options)", False),
        ("(a, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, is_accepted):
    assert accepts(new, "(a, b=1, *, c=2, **options)") == is_accepted
