"""What a program has really tested. It keeps a check from passing a policy that it never put to work."""

from dataclasses import dataclass, field
from unittest import SkipTest

from ._subject import Subject, sealing, seals
from ._verdicts import expect


@dataclass
class Coverage:
    longest: int = 0
    """The most tokens that a row has had."""
    choices: int = 0
    """How often a score or a selection had to choose among the tokens of a row."""
    asked_codecs: set[type] = field(default_factory=set)
    """The classes of the codecs that were asked to attend."""
    fused_codecs: set[type] = field(default_factory=set)
    """Those of them that did."""


def skip_unless_sealed(subject: Subject, tokens: int) -> None:
    """Skip if the spec has codecs that seal, but none does so within `tokens`."""
    layers = [layer for layer in subject.layers() if sealing(layer)]
    if layers and not any(seals(layer, tokens) for layer in layers):
        needed = min(layer.codec.residual + layer.codec.block_tokens for layer in layers)
        raise SkipTest(
            f"nothing was sealed in {tokens:,} tokens: a layer must hold {needed:,} for that. Try a smaller residual"
        )


def expect_an_answer(subject: Subject, coverages: list[Coverage]) -> None:
    """A codec that never attends has not been checked. That is a failure, unless its `remark` gives the reason."""
    asked = {codec for coverage in coverages for codec in coverage.asked_codecs}
    fused = {codec for coverage in coverages for codec in coverage.fused_codecs}
    for layer in subject.layers():
        if type(layer.codec) in asked - fused:
            if reason := layer.codec.remark(layer.layer):
                raise SkipTest(f"attend declined every call: {reason}")
            expect(
                type(layer.codec) in subject.choices_of_auto,  # its kernel leaves to torch what torch does faster
                f"{type(layer.codec).__name__}.attend on {subject.device}",
                "an answer to some call, or a remark that says why it declines here",
                "None every time, so that it is unchecked",
            )
