import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvplugins
from kvplugins._spec import Term, parse
from models import layers_config

CONFIG = layers_config("full", "full")


def test_terms_and_literals():
    assert parse(" plugin:kivi(bits=2) + other(to='a+b', low=-1.5, on=True, none=None, some=[1, (2,)])") == [
        Term("kivi", {"bits": 2}),
        Term("other", {"to": "a+b", "low": -1.5, "on": True, "none": None, "some": (1, (2,))}),
    ]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("kivy", "Did you mean 'kivi'.*Installed: auto, .*full"),
        ("kivi(bit=2)", "Did you mean 'bits'"),
        ("auto(bits=2)", "Unknown auto option 'bits'"),
        ("kivi(bits=3)", "bits must be one of 2, 4, 8, not 3"),
        ("kivi(bits=4.0)", "bits must be one of"),
        ("kivi(residual=True)", "residual must be an integer"),
        ("kivi(residual=-1)", "residual must not be negative"),
        ("kivi(residual=1e999)", "out of range"),
        (f"kivi(residual={'9' * 400})", "out of range"),
        ("kivi(group_size=0)", "group_size must be from 1"),
        ("sliding(window=0)", "window must be at least 1"),
        ("sliding(sinks=4)", "sinks need a forced window"),
        ("static(max_length=0)", "max_length must be from 1"),
        ("offloaded(to='gpu')", "one of 'cpu', 'disk'"),
        ("offloaded(to=disk)", "quoted string"),
        ("offloaded(directory='/no/such/folder')", "does not exist"),
        ("kivi+kivi(bits=2)", "both set the codec"),
        ("sliding(window=4)+static", "static stores layer 0 by itself, and takes no retention"),
        ("full+sliding(window=4)", "both set the retention"),
        ("linear", "serves no layer"),
        ("sliding", "serves no layer"),
        ("", "Malformed"),
        ("kivi(2)", "needs its name"),
        ("kivi(bits=2, bits=4)", "Malformed"),
        ("kivi(**{})", "Malformed"),
        ("kivi+", "Malformed"),
        ("kivi\0", "Malformed"),
        ("kivi(x='\ud800')", "Malformed"),
        ("os.getcwd()", "Malformed"),
        ("kivi(bits=len('ab'))", "Malformed"),
        ("(" * 900 + "kivi" + ")" * 900, "Malformed"),
        ("-" * 1990 + "a", "Malformed"),
        ("kivi+" * 9 + "kivi", "more than 8"),
        ("k" * 2001, "too long"),
        (None, "is a string"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_specs_are_explained(spec, message):
    with pytest.raises(kvplugins.KVPluginsError, match=message):
        kvplugins.make_cache(CONFIG, spec)


PIECES = [
    "kivi",
    "sliding",
    "auto",
    "static",
    "(",
    ")",
    "+",
    ",",
    "=",
    "bits",
    "window",
    "4",
    "-",
    "'",
    "[",
    "]",
    "None",
]


@settings(derandomize=True, database=None, max_examples=400, deadline=None)
@given(st.text(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=9).map("".join))
def test_any_text_is_a_plan_that_reads_back_or_our_error(text):
    try:
        plan = kvplugins.plan(CONFIG, text)
    except kvplugins.KVPluginsError as error:
        assert str(error)
    else:
        assert kvplugins.plan(CONFIG, plan.spec) == plan
