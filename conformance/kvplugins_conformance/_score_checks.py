"""The checks of a `Score`. In every program the driver holds each row against that row alone; these add pressure."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any
from unittest import SkipTest

import torch

import kvplugins

from ._counts import interval, least_count, overrides, scores_of
from ._generation import generate, tiny_model
from ._programs import run
from ._register import Checks, Programs
from ._subject import LONGEST, Subject
from ._verdicts import expect, expect_close

CHECKS = Checks()

ScoreWriter = Callable[[Subject, kvplugins.Score], Programs]
_NO_CHOICE = f"no row of up to {LONGEST} tokens had to lose any"


def _scored_kind(subject: Subject) -> str:
    """The first kind of model that has a layer under a score."""
    for kind in subject.kinds():
        if scores_of(subject.layers(kind)):
            return kind
    raise SkipTest("the policy is no Score")


def _score(subject: Subject) -> kvplugins.Score:
    """The first score on that model."""
    return scores_of(subject.layers(_scored_kind(subject)))[0]


def _choices_in(subject: Subject, writer: ScoreWriter) -> int:
    """Run the writer's programs, and return how often the score had to choose."""
    kind = _scored_kind(subject)
    return sum(run(subject, kind, program).choices for program in writer(subject, _score(subject)))


def _add_score_writer(name: str, method: str | None = None) -> Callable[[ScoreWriter], ScoreWriter]:
    """Add a check that is skipped unless the score has to choose, and, given a `method`, unless it overrides that."""

    def register(writer: ScoreWriter) -> ScoreWriter:
        @CHECKS.add(name)
        def check(subject: Subject) -> None:
            if method and not overrides(_score(subject), method):
                raise SkipTest(f"the score has no {method}")
            if not _choices_in(subject, writer):
                raise SkipTest(_NO_CHOICE)

        return writer

    return register


def _prompt(subject: Subject) -> int:
    """A length of which many tokens go."""
    return min(2 * subject.long + 9, LONGEST)


def _past_a_scoring(score: kvplugins.Score) -> list[tuple[Any, ...]]:
    """Operations that lead from one scoring to one token after the next. The last few tokens come singly."""
    every = interval(score)
    if every > 3:
        return [("update", every - 2), ("steps", 3)]
    return [("steps", every + 1)]


def _best(subject: Subject, score: kvplugins.Score) -> Programs:
    yield [("update", _prompt(subject)), *_past_a_scoring(score), ("update", subject.long), ("steps", 1)]


@CHECKS.add("score.best")
def _score_best(subject: Subject) -> None:
    """The best tokens stay, with the window and the sinks, and attention sees just those. Some have to go."""
    choices = _choices_in(subject, _best)
    expect(choices, _NO_CHOICE, "options, or `examples`, under which the score is asked", "none")


@_add_score_writer("score.schedule")
def _schedule(subject: Subject, score: kvplugins.Score) -> Programs:
    """Tokens go when the docs say, and as many: after the prompt, and under a budget after every `every` more."""
    edge = least_count(score) if score.budget is None else score.budget
    for prompt in sorted({1, edge, edge + 1, subject.long}):
        if prompt <= LONGEST:
            yield [("update", prompt), *_past_a_scoring(score), ("update", interval(score) + 1), ("steps", 1)]


@_add_score_writer("score.padding")
def _padding(subject: Subject, score: kvplugins.Score) -> Programs:
    """A padded row keeps what it keeps alone, also if it has one real token at first, or none."""
    prompt = _prompt(subject)
    start = [("reset", 4), ("pad", 2, subject.long, prompt - 1, prompt + 2)]
    yield [*start, ("update", prompt), ("update", prompt), *_past_a_scoring(score)]


@_add_score_writer("score.rows")
def _rows(subject: Subject, score: kvplugins.Score) -> Programs:
    """A row keeps what it keeps alone, beside rows that are longer, shorter or 50 times larger."""
    rest = [("update", _prompt(subject)), *_past_a_scoring(score)]
    yield [("reset", 2), ("twin", "rows"), *rest]
    yield [("reset", 3), ("pad", 5, 0, subject.long), *rest]


@_add_score_writer("score.state")
def _state(subject: Subject, score: kvplugins.Score) -> Programs:
    """State follows its tokens and rows through evictions, selects, copies, saving and recorded crops."""
    later = ("update", interval(score) + 1)
    drafts = [("record",), ("update", interval(score) + 3), ("select", 1, 0), ("copy",), ("crop", 2), ("stop",)]
    start = [("reset", 3), ("pad", 0, 2, 5)]
    moves = [("select", 2, 0), later, ("copy",), later, ("reload",), later, *drafts, later]
    yield [*start, ("update", _prompt(subject)), *moves]
    yield [*start, ("record",), ("update", _prompt(subject)), ("select", 2, 0), ("copy",), ("crop", 2), *drafts]


@_add_score_writer("score.pure")
def _pure(subject: Subject, score: kvplugins.Score) -> Programs:
    """A score keeps nothing outside the view, gives the same each time, and leaves the global generator alone."""
    rest = [("update", _prompt(subject)), *_past_a_scoring(score)]
    yield [("mode", "seeded"), ("twin", "same"), *rest, ("reset",), ("twin", "same"), *rest]


@_add_score_writer("score.finite")
def _finite(subject: Subject, score: kvplugins.Score) -> Programs:
    """No score or state of a real token is NaN: after one token, on zeros, or on large ones in float16."""
    rest = [("update", _prompt(subject)), ("steps", 1)]
    yield [("update", 1), *rest]
    yield [("gain", 0.0), *rest]
    yield [("reset", 1, "float16", "float16"), ("gain", 80.0), *rest]


@_add_score_writer("score.head_counts", method="head_counts")
def _head_counts(subject: Subject, score: kvplugins.Score) -> Programs:
    """Each head keeps as many tokens as `head_counts` gives its row alone, and the window and the sinks."""
    rest = [("update", _prompt(subject)), *_past_a_scoring(score), ("update", subject.long), ("steps", 1)]
    yield [("reset", 3), ("pad", 0, 3, subject.long), *rest]
    yield [("reset", 2, "bfloat16", "bfloat16"), *rest]


@_add_score_writer("score.rewrite", method="rewrite")
def _rewrite(subject: Subject, score: kvplugins.Score) -> Programs:
    """The tokens that stay become what `rewrite` makes of their row alone, and attention sees them so."""
    return _head_counts(subject, score)


@_add_score_writer("score.memory")
def _memory(subject: Subject, score: kvplugins.Score) -> Programs:
    """Evicted tokens are freed. Under a budget, the bytes stop growing."""
    long = min(4 * subject.long + 200, LONGEST // 2)
    yield [("reset", 1, "float32", "float32", 64, 64), ("update", long), ("bounded",), ("steps", 1), ("bounded",)]
    if score.budget and not overrides(score, "head_counts"):
        yield [("update", _prompt(subject)), ("steady", long)]


def _with_options(subject: Subject, score: kvplugins.Score, options: dict[str, Any]) -> Subject | None:
    """The subject with other options of the host's, if a term of its spec names the score and takes them."""
    terms = subject.spec.removeprefix("plugin:").split("+")
    for index, term in enumerate(terms):
        name = term.split("(")[0].strip()
        if kvplugins.installed_policies().get(name) is type(score):
            own_options = {field.name: getattr(score, field.name) for field in fields(score) if field.init}
            text = ", ".join(f"{option}={value!r}" for option, value in (own_options | options).items())
            terms[index] = f"{name}({text})"
            varied = Subject("+".join(terms), str(subject.device))
            return varied if varied.plans else None
    return None


def _variants(subject: Subject) -> Iterator[Subject]:
    score = _score(subject)
    budget = {"keep": None, "budget": 2 * least_count(score) + subject.sealed + 3, "every": 2}
    keep = {"keep": 0.4, "budget": None, "every": None}
    for options in (
        budget | {"per_layer": "uniform", "per_head": "adaptive"},
        budget | {"per_layer": "pyramid", "per_head": "uniform"},
        keep | {"per_layer": "adaptive", "per_head": "uniform"},
        keep | {"per_layer": "pyramid", "per_head": "adaptive"},
    ):
        if overrides(score, "head_counts"):
            options |= {"per_head": "uniform"}
        if varied := _with_options(subject, score, options):
            yield varied


def _uneven(subject: Subject, score: kvplugins.Score) -> Programs:
    later = [("update", 5), ("steps", 2)] if score.budget else []
    yield [("reset", 2), ("pad", 0, 5), ("update", _prompt(subject)), *later, ("steps", 1)]


@CHECKS.add("score.options")
def _score_options(subject: Subject) -> None:
    """The score works under the host's other options too: `keep` and `budget`, pyramids and adaptive budgets."""
    if not sum(_choices_in(varied, _uneven) for varied in _variants(subject)):
        raise SkipTest("the spec does not name a score that takes the host's options")


@CHECKS.add("score.chunks")
@torch.no_grad()
def _score_chunks(subject: Subject) -> None:
    """Under `keep`, the tokens that stay do not depend on how `generate` chunks a padded prompt."""
    score = _score(subject)
    varied = subject if score.keep else _with_options(subject, score, {"keep": 0.5, "budget": None, "every": None})
    if varied is None or "full" not in varied.plans:
        raise SkipTest("the score does not take keep on a model of few layers")
    model = tiny_model("full", subject.device)
    length = min(_prompt(varied), 300)
    try:
        is_lossy = any(layer.tolerance for layer in kvplugins.plan(model.config, varied.spec).layers)
    except kvplugins.KVPluginsError as refusal:
        raise SkipTest(str(refusal)) from None
    ids = torch.randint(3, 64, (2, length), generator=torch.Generator().manual_seed(0)).to(subject.device)
    chunk = length // 4 + 1
    ids[1, : chunk + 2] = 0  # padding that fills the first chunk
    whole = generate(model, varied.spec, ids, prefill_chunk_size=None)
    chunked = generate(model, varied.spec, ids, prefill_chunk_size=chunk)
    what = f"of {varied.spec} with prefill_chunk_size={chunk}, against one chunk"
    state = chunked.cache.state()
    for name, positions in whole.cache.state().items():
        if name.endswith(".positions"):
            expect_close(f"the positions that layer {name.split('.')[0]} keeps {what}", positions, state[name])
    if not is_lossy:  # a codec can turn a rounding into a step
        expect_close(f"the logits {what}", whole.logits, chunked.logits, 2e-3)
