import json
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from kvplugins_keynorm import KeyNorm
from typer.testing import CliRunner

import kvplugins
from kvplugins._registry import registry
from kvplugins_cli import app
from models import layers_config, noise

CONFIG = layers_config("full")


def fails_to_import():
    raise ImportError("no module named fast_things")


def registers(**members):
    return lambda: SimpleNamespace(
        register_policies=kvplugins.hookimpl(lambda: {"mine": type("Mine", (KeyNorm,), members)})
    )


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (fails_to_import, "fast_things"),
        (lambda: exit(3), "SystemExit"),
        (lambda: SimpleNamespace(register_policies=lambda: {}), "registers nothing"),
        (lambda: SimpleNamespace(register_policy=kvplugins.hookimpl(lambda: {})), "unknown hook"),
        (lambda: SimpleNamespace(register_policies=kvplugins.hookimpl(lambda: {"mine": KeyNorm, "x": 3})), "subclass"),
        (lambda: SimpleNamespace(register_policies=kvplugins.hookimpl(lambda: {"my-name": KeyNorm})), "letters"),
        (registers(status=lambda self: "ready"), "@classmethod"),
        (registers(examples={"budget": 3}), "list of dicts"),
    ],
)
def test_a_broken_plugin_is_reported_and_disables_only_itself(install, caplog, load, reason):
    registry().add("kvplugins-broken", load)
    assert "kvplugins-broken" in caplog.text and reason in caplog.text
    assert kvplugins.plan(CONFIG, "kivi").spec == "kivi"
    with pytest.raises(kvplugins.KVPluginsError, match="Unknown cache policy 'mine'.*kvplugins-broken failed"):
        kvplugins.plan(CONFIG, "mine")


def test_a_name_claimed_twice_fails_only_when_used(install):
    install(package="kvplugins-rival", kivi=KeyNorm)
    assert kvplugins.plan(CONFIG, "full").spec == "full"
    with pytest.raises(kvplugins.KVPluginsError, match="claimed by kvplugins and kvplugins-rival"):
        kvplugins.plan(CONFIG, "kivi")


def test_a_package_keeps_its_name_against_a_later_built_in(install):
    install(package="kvplugins-early", snapkv=KeyNorm)
    assert kvplugins.installed_policies()["snapkv"] is KeyNorm
    assert type(kvplugins.plan(CONFIG, "snapkv(budget=8, recent=2)").layers[0].retention) is KeyNorm
    listed = json.loads(CliRunner().invoke(app, ["list", "--json"]).stdout)
    assert [policy["package"] for policy in listed["policies"] if policy["name"] == "snapkv"] == ["kvplugins-early"]
    assert "kvplugins-early, which keeps it" in listed["problems"][0]


def test_a_required_option_is_asked_for_with_an_example(install):
    install(keynorm=KeyNorm)
    with pytest.raises(kvplugins.KVPluginsError, match=r"needs the option budget, as in keynorm\(budget=12"):
        kvplugins.plan(CONFIG, "keynorm")
    with pytest.raises(kvplugins.KVPluginsError, match="budget must be an integer from 1 up"):
        kvplugins.plan(CONFIG, "keynorm(budget=0)")


def test_a_forgotten_dataclass_is_named(install):
    class Plain(kvplugins.Retention):
        budget: int = 12

        def score(self, view):
            return view.positions

    install(plain=Plain)
    with pytest.raises(kvplugins.KVPluginsError, match="Plain needs @dataclass"):
        kvplugins.plan(CONFIG, "plain(budget=3)")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"for_layer": lambda self, layer: kvplugins.Window}, "Return an instance"),
        ({"for_layer": lambda self, layer: "kivi"}, "returned 'kivi'"),
        ({"for_layer": lambda self, layer: [self, None]}, "returned None"),
        ({"tolerance": lambda self: 0.1}, "@property"),
        ({"tolerance": float("nan")}, "tolerance must be a number"),
    ],
)
def test_a_wrong_declaration_is_named(install, members, message):
    install(mine=type("Mine", (KeyNorm,), members))
    with pytest.raises(kvplugins.KVPluginsError, match=message):
        kvplugins.plan(CONFIG, "mine(budget=8)")


def test_a_codec_that_breaks_the_contract_is_told_before_anything_is_stored(install):
    @dataclass(frozen=True)
    class Flat(kvplugins.Codec):
        def encode(self, x, site):
            return {"codes": x.flatten()}

        def decode(self, parts, site):
            return parts["codes"]

    install(flat=Flat)
    cache = kvplugins.make_cache(CONFIG, "flat")
    with pytest.raises(kvplugins.KVPluginsError, match="first three axes"):
        cache.update(noise(1), noise(1), 0)
    assert cache.get_seq_length() == 0
