"""The checks of a `Codec`: of its `encode` and `decode`, which they call directly, and of its own attention."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Literal, NamedTuple
from unittest import SkipTest

import torch
from torch import Tensor

import kvplugins

from ._coverage import expect_an_answer, skip_unless_sealed
from ._fused import calls_of_attend, has_attend, understood
from ._programs import run
from ._register import Checks, Programs, run_all
from ._subject import HEADS, LONGEST, WIDTH, Subject, bound, score_of, sealing
from ._verdicts import expect, expect_close, random_state_kept

CHECKS = Checks()

_ROWS, _BLOCKS = 3, 5
_KEEPS_A_SHARE = "knorm(keep=0.6)"
_KEEPS_UNEVEN_HEADS = "knorm(keep=0.6, per_head='adaptive')"
_ROLES: tuple[Literal["keys", "values"], ...] = ("keys", "values")


class _Sample(NamedTuple):
    codec: kvplugins.Codec
    x: Tensor
    """`[rows, heads, blocks, block_tokens, dim]`."""
    site: kvplugins.Site


def _samples(subject: Subject, *dtypes: torch.dtype) -> Iterator[_Sample]:
    """Each codec with random blocks of keys and of values."""
    layers = {repr(layer.codec): layer for kind in subject.kinds() for layer in subject.layers(kind) if sealing(layer)}
    if not layers:
        raise SkipTest("no codec seals blocks")
    generator = torch.Generator().manual_seed(0)
    for layer in layers.values():
        size = layer.codec.block_tokens
        for role, dtype in product(_ROLES, dtypes):
            x = torch.randn(_ROWS, HEADS, _BLOCKS, size, WIDTH, generator=generator).to(subject.device, dtype)
            site = kvplugins.Site(role=role, layer=layer.layer, width=WIDTH, dtype=x.dtype)
            yield _Sample(layer.codec, x, site)


def _encoded(codec: kvplugins.Codec, x: Tensor, site: kvplugins.Site) -> dict[str, Tensor]:
    if codec.needs_positions:
        positions = torch.arange(x.shape[2] * x.shape[3], device=x.device).view(x.shape[2:4])
        site = replace(site, positions=positions.expand(x.shape[:4]))
    return codec.encode(x, site)


def _round_trip(codec: kvplugins.Codec, x: Tensor, site: kvplugins.Site) -> Tensor:
    return codec.decode(_encoded(codec, x.clone(), site), site).clone()


@CHECKS.add("codec.blocks")
@torch.no_grad()
def _codec_blocks(subject: Subject) -> None:
    """A block does not depend on the blocks and rows sealed with it, and decodes alike in any run of them."""
    for codec, x, site in _samples(subject, torch.float32):
        parts = _encoded(codec, x.clone(), site)
        together = codec.decode({name: part.clone() for name, part in parts.items()}, site).clone()
        for gain in (1e4, 1e-4):
            beside_others = gain * x.flip(3, 4)
            beside_others[1, :, 2] = x[1, :, 2]
            found = _round_trip(codec, beside_others, site)[1, :, 2]
            expect_close(f"a block of {site.role}, sealed beside other blocks and rows", together[1, :, 2], found, 1e-5)
        # Another shape may round a few numbers the other way, which is far less than the codec's whole error.
        limit = float((together[2:] - x[2:]).norm()) / 2 + 1e-4
        difference = float((_round_trip(codec, x[2:], site) - together[2:]).norm())
        what = f"the last row's {site.role}, sealed alone"
        expect(difference <= limit, what, f"a difference of at most {limit:.2g}", f"{difference:.3g}")
        rounding = 1e-4 if together.dtype == torch.float32 else 4e-2
        for rows, blocks in ((slice(1, 3), slice(1, 4)), (slice(2, 3), slice(4, 5)), (slice(None), slice(0, 2))):
            found = codec.decode({name: part[rows, :, blocks] for name, part in parts.items()}, site)
            what = f"some blocks of {site.role}, decoded without the rest"
            expect_close(what, together[rows, :, blocks], found, rounding)


@CHECKS.add("codec.pure")
@torch.no_grad()
def _codec_pure(subject: Subject) -> None:
    """A codec changes nothing that it is given, keeps nothing between calls, and leaves the global generator alone."""
    for codec, x, site in _samples(subject, torch.float32, torch.bfloat16, torch.float16):
        with random_state_kept():
            given = x.clone()
            parts = _encoded(codec, given, site)
            expect_close(f"the {site.role} that encode was given", x, given)
            before = {name: part.clone() for name, part in parts.items()}
            first = codec.decode(parts, site).clone()
            _round_trip(codec, 9 * x.flip(0, 3), site)
            for name, part in parts.items():
                expect_close(f"the encoded {name!r} after later calls", before[name], part)
            expect_close(f"the {site.role}, decoded again after other calls", first, codec.decode(parts, site))
            expect_close(f"the {site.role}, encoded again after other calls", first, _round_trip(codec, x, site))


def _attending(subject: Subject, kind: str) -> Programs:
    layers = [layer for layer in subject.layers(kind) if has_attend(layer)]
    if not layers:
        return
    prompt = _prompt_to_attend(subject)
    steps = [("mode", "attend"), ("steps", 1)]
    # Rows go on sharing their exact tokens until a short step is decoded, so the first ones here are longer.
    beams = [("select", 1, 1, 0), ("mode", "attend"), ("update", 37), ("select", 2, 0, 1), ("update", 9)]
    swaps = [("select", 1, 2, 0), ("steps", 1), ("select", 1, 2, 0), ("steps", 1)]  # one seals no block
    yield [("reset", 2, "float32", "float32", 32, 32, 2, 6), prompt, *beams, *steps, *swaps, ("update", 3)]
    yield [("reset", 2, "bfloat16", "bfloat16", 16, 8, 2, 6), ("pad", 0, 5), prompt, *steps, ("update", 3)]
    yield [("reset", 2), ("gain", 20.0), prompt, ("select", 1, 1, 0), ("mode", "attend"), ("update", 9)]
    # As a window begins to slide, it has passed the first tokens of one row, and not yet those of a padded one.
    for held in sorted({held for held in map(bound, layers) if held}):
        if held <= LONGEST:
            yield [("reset", 2), ("pad", 0, 3), ("update", held + 1), ("mode", "attend"), ("steps", 2)]


def _prompt_to_attend(subject: Subject) -> tuple[str, int]:
    return "update", max(subject.long, 140)  # the host asks no codec about an exact history under 128 tokens


@CHECKS.add("attention.fused")
def _attention_fused(subject: Subject) -> None:
    """A policy's own attention equals attention on its decoded tensors, and does not always decline."""
    coverages = run_all(subject, _attending)
    if not any(coverage.asked_codecs for coverage in coverages):
        raise SkipTest("the policy brings no attention of its own")
    kind = next(kind for kind in subject.main_kinds() if any(map(has_attend, subject.layers(kind))))
    for dtype, width in (("float32", 64), ("float16", 128), ("bfloat16", 128)):  # what a kernel may be written for
        start = ("reset", 1, dtype, dtype, width, width)
        coverages.append(run(subject, kind, [start, _prompt_to_attend(subject), ("mode", "attend"), ("steps", 1)]))
    with_sinks = Subject(f"{subject.spec}+sliding(window={subject.sealed + 2}, sinks=2)", str(subject.device))
    if "full" in with_sinks.plans:  # unless the spec has a retention of its own
        coverages += [run(with_sinks, "full", program) for program in _attending(with_sinks, "full")]
    expect_an_answer(subject, coverages)


def _numberings(tokens: int) -> Iterator[tuple[str, Tensor, bool]]:
    """A description, position ids `[rows, heads or 1, tokens]`, and whether only a score leads to such ids."""
    counted, rows = torch.arange(tokens), torch.arange(_ROWS).view(-1, 1, 1)
    yield "start again, as in packed sequences", counted % (3 + rows), False
    yield "jump", counted + 500 * (counted // (3 + rows)), False
    yield "repeat, as those of an image may", counted // (2 + rows), False
    gaps = torch.randint(1, 9, (_ROWS, HEADS, tokens), generator=torch.Generator().manual_seed(0))
    yield "differ by head, as a score leaves them", gaps.cumsum(2), True


@CHECKS.add("codec.positions")
@torch.no_grad()
def _codec_positions(subject: Subject) -> None:
    """A codec that needs positions is as good where they restart, jump, repeat or differ by head."""
    samples = [sample for sample in _samples(subject, torch.float32) if sample.codec.needs_positions]
    if not samples:
        raise SkipTest("no codec needs positions")
    for codec, x, site in samples:
        usual = float((_round_trip(codec, x, site) - x).norm() / x.norm())
        limit = 1.5 * max(codec.tolerance, usual) + 1e-3
        for what, ids, is_scattered in _numberings(x.shape[2] * x.shape[3]):
            if is_scattered and "full" not in _under_a_score(subject, _KEEPS_A_SHARE).plans:
                continue
            own = replace(site, scattered=is_scattered)
            positions = ids.to(x.device).unflatten(2, x.shape[2:4]).expand(x.shape[:4])
            found = codec.decode(codec.encode(x.clone(), replace(own, positions=positions)), own)
            error = float((found - x).norm() / x.norm())
            described = f"the relative error of {site.role} whose position ids {what}"
            expect(error <= limit, described, f"at most {limit:.2g}", f"{error:.3g}")


def _under_a_score(subject: Subject, score: str) -> Subject:
    """With `score`, unless the spec has its own. It serves no full model if the spec cannot take a score."""
    if any(map(score_of, subject.layers("full"))):
        return subject
    return Subject(f"{subject.spec}+{score}", str(subject.device))


@CHECKS.add("codec.scored")
def _codec_scored(subject: Subject) -> None:
    """A codec is right on the scattered tokens that a score keeps, and when its blocks are evicted."""
    subject.kinds()
    for score in (_KEEPS_A_SHARE, f"knorm(budget={subject.sealed})"):
        scored = _under_a_score(subject, score)
        if not any(map(sealing, scored.layers("full"))):
            raise SkipTest("no codec seals blocks under a score with this spec")
        prompt = min(2 * max(scored.long, scored.sealing_prompt), LONGEST)
        start = [("reset", 2), ("pad", 0, 3), ("update", prompt), ("steps", 1)]
        run(scored, "full", [*start, ("update", min(subject.sealed, 200)), ("select", 1, 0), ("steps", 1)])
        skip_unless_sealed(scored, prompt)
        if scored is subject:  # it has its own score, so a second round would be the same
            return


@CHECKS.add("attention.starts")
def _attention_starts(subject: Subject) -> None:
    """A codec that understands `starts` attends right where heads and rows keep different numbers of tokens."""
    subject.kinds()
    codecs = [layer.codec for layer in subject.layers("full") if "starts" in understood(layer)]
    if not codecs:
        raise SkipTest('no codec understands "starts"')
    scored = _under_a_score(subject, _KEEPS_UNEVEN_HEADS)
    prompt = min(max(2 * scored.long, 300), LONGEST)
    rest = [("pad", 0, prompt // 3), ("update", prompt), ("steps", 2), ("update", 3), ("select", 1, 0, 1), ("steps", 1)]
    with calls_of_attend(codecs[0]) as calls:
        if "full" in scored.plans:
            for dtype in ("float32", "bfloat16"):
                run(scored, "full", [("reset", 2, dtype, dtype), *rest])
    uneven = [call for call in calls if any(segment.starts is not None for segment in call.attention.segments)]
    if not any(call.is_answered for call in uneven):
        raise SkipTest("no codec attends to uneven heads under this spec")
