"""The checks of a `Selection`. All but the first call its two methods directly."""

from collections.abc import Iterator
from itertools import product
from unittest import SkipTest

import torch
from torch import Tensor

import kvplugins

from ._programs import run
from ._register import Checks
from ._subject import HEADS, LONGEST, QUERY_HEADS, Subject
from ._verdicts import expect, expect_close, expect_equal, random_state_kept

CHECKS = Checks()

_ROWS, _BLOCKS, _DIM = 3, 6, 16


def _served(subject: Subject) -> dict[str, kvplugins.Selection]:
    """A selection for each kind of model that has one."""
    found = {kind: layer.selection for kind in subject.kinds() for layer in subject.layers(kind) if layer.selection}
    if not found:
        raise SkipTest("the policy is no Selection")
    return found


def _samples(subject: Subject) -> Iterator[tuple[kvplugins.Selection, Tensor, Tensor]]:
    """Selections with keys and a query. Rows and blocks differ in size, so that a statistic over them shows."""
    for selection, group in product(_served(subject).values(), (QUERY_HEADS // HEADS, 1)):
        generator = torch.Generator().manual_seed(0)
        keys = torch.randn(_ROWS, HEADS, _BLOCKS, selection.block_tokens, _DIM, generator=generator)
        keys *= 0.5 + torch.rand(_ROWS, 1, _BLOCKS, 1, 1, generator=generator)
        query = torch.randn(_ROWS, HEADS, group, _DIM, generator=generator)
        yield selection, keys.to(subject.device), query.to(subject.device)


def _results(selection: kvplugins.Selection, keys: Tensor, query: Tensor) -> dict[str, Tensor]:
    """The summaries and the ranks, each `[batch, heads, blocks, ...]`."""
    with torch.no_grad():
        summaries = selection.summarize(keys.clone())
        results = {f"the summary {name!r}": x.clone() for name, x in summaries.items()}
        results["the ranks"] = selection.rank(query.clone(), summaries)
    for name, x in results.items():
        expect_equal(f"the first axes of {name}", tuple(keys.shape[:3]), tuple(x.shape[:3]))
    return results


def _expect_alike(what: str, expected: Tensor, found: Tensor, tolerance: float) -> None:
    """`tolerance` is relative to the largest finite number. A rank may be infinite, and must then be so in both."""
    expected, found = expected.double().clamp(-1e30, 1e30), found.double().clamp(-1e30, 1e30)
    largest = float(expected.abs().where(expected.abs() < 1e30, 0).max())
    expect_close(what, expected, found, tolerance * largest)


@CHECKS.add("selection.reads")
def _reads(subject: Subject) -> None:
    """A step attends to the first block, the latest tokens and the best others, in any row, after any operation."""
    kind, selection = next(iter(_served(subject).items()))
    size = selection.block_tokens
    long = ("update", min(2 * subject.long + 9, LONGEST))
    start = [("reset", 3), ("pad", 0, size + 1, subject.long + 9), long, ("steps", min(size + 1, 17))]
    loud = [("gain", 9.0), ("update", 3 * size), ("gain", 1.0)]  # a summary that outlived them would win
    drafts = [("record",), *loud, ("crop", 3 * size), ("stop",), ("update", 3 * size)]
    moves = [("select", 2, 1), ("steps", 1), ("copy",), ("steps", 1), ("reload",), *drafts, ("steps", 2)]
    choices = run(subject, kind, [*start, *moves]).choices
    expect(choices, f"no row of up to {LONGEST} tokens had to choose", "a smaller budget, or `examples`", "none")


@CHECKS.add("selection.blocks")
def _blocks(subject: Subject) -> None:
    """The summary and the rank of a block are the same in any run of blocks."""
    for selection, keys, query in _samples(subject):
        together = _results(selection, keys, query)
        for some in (slice(0, 1), slice(2, 5), slice(5, 6)):
            for name, x in _results(selection, keys[:, :, some], query).items():
                _expect_alike(f"{name} of a run of blocks, against all", together[name][:, :, some], x, _noise(x))


@CHECKS.add("selection.rows")
def _rows(subject: Subject) -> None:
    """The summaries and the ranks of a row are the same alone."""
    for selection, keys, query in _samples(subject):
        together = _results(selection, keys, query)
        for row in range(_ROWS):
            for name, x in _results(selection, keys[[row]], query[[row]]).items():
                _expect_alike(f"{name} of a row alone, against its batch", together[name][[row]], x, _noise(x))


def _noise(x: Tensor) -> float:
    return 2e-2 if x.dtype in (torch.float16, torch.bfloat16) else 1e-4


@CHECKS.add("selection.pure")
def _pure(subject: Subject) -> None:
    """A selection keeps nothing between calls, changes no summary, and leaves the global generator alone."""
    for selection, keys, query in _samples(subject):
        with random_state_kept(), torch.no_grad():
            first = _results(selection, keys, query)
            summaries = selection.summarize(keys.clone())
            _results(selection, 3 * keys.flip(2), query.flip(0))
            selection.rank(query.flip(0), summaries)
            again = {f"the summary {name!r}": x for name, x in summaries.items()}
            again["the ranks"] = selection.rank(query.clone(), summaries)
        for name, x in again.items():
            _expect_alike(f"{name} after other calls, against before", first[name], x, 0)


@CHECKS.add("selection.finite")
def _finite(subject: Subject) -> None:
    """No summary or rank is NaN: on zeros, on constant blocks, in bfloat16, or on large keys in float16."""
    for selection, keys, query in _samples(subject):
        for what, given in (
            ("zeros", keys * 0),
            ("constant blocks", torch.ones_like(keys)),
            ("bfloat16", keys.bfloat16()),
            ("large keys in float16", (keys * 80).half()),
        ):
            for name, x in _results(selection, given, query.to(given.dtype)).items():
                expect(not x.isnan().any(), f"{name} of {what}", "numbers", "NaN")
