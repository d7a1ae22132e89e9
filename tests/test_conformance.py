from pathlib import Path
from runpy import run_path
from textwrap import dedent

import kvplugins_keynorm
import kvplugins_pages
import kvplugins_tapered
import pytest
import torch

import kvplugins
import planted
from broken import BROKEN, entry_point
from broken_kinds import UNUSUAL, ClampsOutliers
from broken_scores import SOUND
from kvplugins_conformance import cases, replay
from kvplugins_conformance._cases import CHECKS, MODEL_CHECKS, Case
from kvplugins_policies.kivi import Kivi
from models import build
from parts import policy_for
from planted.checks import CAUGHT_BY, ONCE_BLAMED_BY
from test_codec_dtypes import Float8

SMALL = "kivi(group_size=4, residual=3)"
COMPOSITIONS = [
    f"{SMALL}+static(max_length=96)",
    f"{SMALL}+sliding(window=12, sinks=2)",
    f"{SMALL}+offloaded",
    "sliding(window=6, sinks=2)+offloaded",
    "nf4(residual=2)+sliding(window=80)+offloaded",
]
EXAMPLES = ["keynorm(budget=12, recent=2)", "pages"]
EXAMPLES_OVER_KIVI = ["tapered(edge=1, residual=4)", f"keynorm(budget=20)+{SMALL}+offloaded"]

# Scores and selections are slow to check, so a few get the whole suite and the others only some of it.
CHOOSING = [
    name
    for name, policy in kvplugins.installed_policies().items()
    if issubclass(policy, kvplugins.Score | kvplugins.Selection)
]
CHOOSING_IN_FULL = [
    f"expected_attention(budget=16, future=8, sinks=2, per_head='adaptive')+{SMALL}",
    "quest(budget=8, whole_layers=2)",
]
CHOOSING_COMPOSITIONS = [
    f"snapkv(keep=0.5, window=4)+{SMALL}+offloaded",
    f"quest(budget=12, whole_layers=0)+{SMALL}+offloaded",
]
STORAGE_CHECKS = [
    check
    for check in CHECKS
    if not check.startswith(("score.", "selection.")) and check not in ("attention.starts", "window.reposition")
]


def is_storage(case):
    return case.spec.split("(")[0] not in CHOOSING


def applies_in_brief(case):
    if case.spec.startswith("quest"):
        return case.check.startswith("selection.")
    return case.check in ("score.best", "score.padding", "score.finite")


# These take seconds each, so only the specs that name them below get them.
SLOW = ("state.process", "sizes.length", "layers.deep")
# Enough for a spec whose code another spec takes through every check. benchmarks/conformance.py runs all on all.
BRIEF = (
    "attention.fused",
    "crop.sealed",
    "error.tolerance",
    "generate.full",
    "independence.padding",
    "memory.bounded",
    "memory.nbytes",
    "memory.released",
    "programs.random",
    "rows.select",
    "state.round_trip",
)
IN_BRIEF = ["full", "linear", "indexed", "sliding", "kivi", "calibrated", "nf4", *COMPOSITIONS]
IN_BRIEF += ["sliding(window=6, sinks=2)"]
# What a codec can get wrong by itself. The rest is the storage engine's, which kivi takes through every check.
OF_A_CODEC = ("calibration.", "codec.", "dtype.", "error.", "inputs.random_state", "sizes.heads", "sizes.magnitudes")


def applies(case):
    if case.spec in IN_BRIEF:
        return case.check in BRIEF
    if case.spec.startswith("calibrated("):
        return case.check == "attention.fused" or case.check.startswith(OF_A_CODEC)
    return is_storage(case) and case.check in STORAGE_CHECKS and case.check not in SLOW


CASES = [
    *filter(applies, cases() + cases(*COMPOSITIONS)),
    *(case for case in cases(*CHOOSING_IN_FULL) if not case.check.startswith(("boundary.", *SLOW))),
    *filter(applies_in_brief, cases(*CHOOSING, *CHOOSING_COMPOSITIONS)),
]


def repeats_other_cases(case):
    """Whether it is slow, and another spec takes most of the same code through the same check."""
    if case.spec.startswith("expected_attention(budget=16"):
        return not case.check.startswith("score.")
    if case.spec in ("offloaded", "sliding(window=1)", "sliding(window=5, sinks=2, reposition=True)"):
        return not case.check.startswith(("boundary.", "placement.", "memory.", "error.tolerance"))
    if case.spec in ("kivi", "nf4", "calibrated", "full", "sliding") or "+offloaded" in case.spec:
        return case.check in ("attention.fused", "programs.random")
    return False


@pytest.mark.thorough_if(when=repeats_other_cases)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_installed_policies_and_compositions_conform(case):
    case.run()


@pytest.mark.parametrize(
    ("spec", "check"),
    [
        ("auto", "attention.starts"),
        ("auto", "sizes.length"),
        ("kivi", "sizes.length"),
        ("nf4", "sizes.heads"),
        ("calibrated", "sizes.heads"),
        ("nf4", "error.range"),
        (SMALL, "layers.deep"),
        ("snapkv(keep=0.5, window=4, per_layer='pyramid')", "layers.deep"),
        pytest.param(f"h2o(budget=20)+{SMALL}", "state.process", marks=pytest.mark.slow),
        (SMALL, "attention.starts"),
        ("sliding(window=5, sinks=2, reposition=True)", "window.reposition"),
        (f"sliding(window=12, sinks=2, reposition=True)+{SMALL}+offloaded", "window.reposition"),
        ("h2o(budget=12, per_layer='adaptive')", "score.state"),
        ("h2o(keep=0.5)", "score.chunks"),
        ("tova(keep=0.5)", "score.options"),
        ("merging", "score.rewrite"),
        ("merging", "score.state"),
        ("merging", "score.options"),
        (f"merging(budget=20)+{SMALL}", "score.rewrite"),
        ("threshold", "score.head_counts"),
        ("threshold", "score.memory"),
        ("both", "score.state"),
        ("both", "error.drift"),
    ],
)
def test_a_check_of_a_seam_is_not_skipped_and_passes(install, spec, check):
    install(**SOUND)
    assert Case(spec, check).result().status == "passed"


@pytest.mark.thorough_if(when=lambda spec, check: spec in EXAMPLES_OVER_KIVI or check not in BRIEF)
@pytest.mark.parametrize(
    ("spec", "check"),
    [
        *((spec, check) for spec in EXAMPLES for check in STORAGE_CHECKS if check not in SLOW),
        *((spec, check) for spec in EXAMPLES_OVER_KIVI for check in BRIEF),
    ],
)
def test_examples_conform(install, spec, check):
    for module in (kvplugins_keynorm, kvplugins_pages, kvplugins_tapered):
        install(module)
    Case(spec, check).run()


@pytest.mark.thorough_if(when=lambda name: name == "FlipsSignsByAHash")
# Shrinking takes long, so test_a_random_failure_is_shrunk alone has that fault.
@pytest.mark.parametrize("name", [name for name in BROKEN if name != "LosesRowsAfterACrop"])
def test_the_named_check_catches_each_broken_policy(install, name, tmp_path, monkeypatch):
    policy, check = BROKEN[name]
    install(**{name: policy})
    if check == "state.process":
        monkeypatch.syspath_prepend(entry_point(tmp_path, policy.__module__))
    result = Case(name, check).result()
    assert result.status == "failed"
    assert "expected" in result.message and "got" in result.message and "To reproduce:" in result.message
    assert "kvplugins_conformance/_verdicts.py" not in result.message  # a crash of the suite catches nothing
    assert "tests/parts.py" not in result.message  # nor does a part that cannot be built


PLANTED = {name: spec for prefix in planted.SETS for name, spec in planted.specs(prefix, "FAULTS").items()}
SOUND_PLANTED = {name: spec for prefix in planted.SETS for name, spec in planted.specs(prefix, "SOUND").items()}


@pytest.mark.parametrize("name", PLANTED)
def test_the_named_check_catches_each_planted_fault(install, name):
    install(planted)
    result = Case(PLANTED[name], CAUGHT_BY[name]).result()
    assert result.status == "failed"
    assert "kvplugins_conformance/_" not in result.message  # a crash of the suite catches nothing


@pytest.mark.parametrize(("name", "check"), [(name, x) for name, checks in ONCE_BLAMED_BY.items() for x in checks])
def test_a_sound_plugin_is_no_longer_blamed(install, name, check):
    install(planted)
    assert Case(SOUND_PLANTED[name], check).result().status == "passed"


class OnlyDeep(Kivi):
    def for_layer(self, layer):
        return self if layer.index >= 8 else None


class Limited(kvplugins_pages.PagedKV):
    max_length = 20


@pytest.mark.parametrize(
    ("spec", "check"),
    [
        ("kivi(group_size=1, residual=0)", "crop.sealed"),
        ("deep(group_size=4, residual=2)", "crop.sealed"),
        ("limited", "mask.overflow"),
        ("limited", "error.tolerance"),
        ("signs+keynorm(budget=12)", "error.tolerance"),
        ("modules", "memory.nbytes"),
        ("float8", "state.pickle"),
        ("float8", "codec.scored"),
    ],
)
def test_unusual_policies_are_checked_and_not_blamed(install, spec, check):
    install(float8=Float8, deep=OnlyDeep, limited=policy_for(Limited), **UNUSUAL)
    install(kvplugins_keynorm)
    assert Case(spec, check).result().status == "passed"


def test_the_docs_give_every_check():
    page = (Path(__file__).parents[1] / "docs" / "conformance.md").read_text()
    assert [check for check in CHECKS | MODEL_CHECKS if f"`{check}`" not in page] == []


@pytest.mark.parametrize("name", ["ShiftsOneStepEarly", "ScalesValuesOfOneHeadSize"])
def test_a_failure_prints_a_snippet_that_fails_alike(install, name, tmp_path):
    policy, check = BROKEN[name]
    install(**{name: policy})
    message = Case(name, check).result().message
    (tmp_path / "again.py").write_text(dedent(message.split("To reproduce:\n")[1]))
    with pytest.raises(AssertionError) as again:
        run_path(tmp_path / "again.py")
    assert str(again.value) == message


def test_a_failure_shows_tokens_and_the_step(install):
    install(early=BROKEN["ShiftsOneStepEarly"][0])
    message = Case("early", "boundary.window").result().message
    assert (
        "after 3 tokens" in message and "expected the tokens [1, 2, 3, 4], got what looks like [2, 3, 4, 4]" in message
    )


@pytest.mark.thorough
def test_a_random_failure_is_shrunk(install):
    install(rows=BROKEN["LosesRowsAfterACrop"][0])
    program = Case("rows", "programs.random").result().message.splitlines()[-1]
    assert "'crop'" in program and "'select'" in program and program.count("('") <= 7


def test_a_missing_tolerance_is_named(install):
    install(lossy=BROKEN["ClaimsToBeExact"][0])
    assert "the policy declares no tolerance" in Case("lossy", "error.tolerance").result().message


def test_every_check_of_a_seam_has_a_fault_to_catch():
    assert set(CHECKS) - set(STORAGE_CHECKS) <= {check for _, check in BROKEN.values()}


def test_a_skip_gives_its_reason():
    result = Case("full", "boundary.block").result()
    assert (result.status, result.message) == ("skipped", "no codec seals blocks at the lengths tried")


def model_results(spec, model):
    return {case.check: case.result() for case in cases(spec, model=model) if case.check in MODEL_CHECKS}


@pytest.mark.parametrize(
    ("name", "spec"),
    [("llama", "snapkv(keep=0.5, window=4)"), ("llama", "static(max_length=64)"), ("falcon_h1", SMALL)],
)
def test_sound_policies_pass_on_a_model(name, spec):
    results = model_results(spec, build(name))
    assert [result for result in results.values() if result.status == "failed"] == []
    assert results["model.tokens"].status == "passed"


def test_a_codec_that_sealed_nothing_is_skipped():
    spec = "kivi(residual=4096)"
    results = [*model_results(spec, build("llama", max_position_embeddings=64)).values()]
    results.append(Case(spec, "error.tolerance").result())
    assert {result.status for result in results} == {"skipped"} and "nothing was sealed" in results[0].message


def test_a_model_brings_its_own_calibration(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model, spec = build("llama", head_dim=16), "calibrated(bits=4)"
    with pytest.raises(kvplugins.KVPluginsError, match="kvplugins calibrate"):
        cases(spec, model=model)
    kvplugins.calibrate(model, text=torch.arange(256) % 40 + 3, progress=False)
    assert {result.status for result in model_results(spec, model).values()} == {"passed"}


def test_a_fault_that_needs_real_activations(install):
    install(clamps=ClampsOutliers)
    model = build("llama", head_dim=16)
    model.model.layers[1].self_attn.v_proj.weight[3] *= 500
    assert [Case("clamps", check).result().status for check in ("error.tolerance", "sizes.magnitudes")] == [
        "passed"
    ] * 2
    message = model_results("clamps", model)["model.tokens"].message
    assert message.startswith("layer 1") and "the relative error of the values" in message
    with pytest.raises(AssertionError) as again:
        eval(message.splitlines()[-1], {"replay": replay, "model": model})
    assert str(again.value) == message
