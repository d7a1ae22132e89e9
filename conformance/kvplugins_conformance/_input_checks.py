"""The checks of how an update treats its inputs, and of the modes and shapes in which they may come."""

from typing import Any

from ._counts import scores_of
from ._register import Checks, Programs
from ._reposition import repositions
from ._subject import Subject, score_of, sealing

CHECKS = Checks()


@CHECKS.add_writer("inputs.unchanged")
def _inputs_unchanged(subject: Subject, kind: str) -> Programs:
    """An update does not change its inputs, and keeps no view of them."""
    yield [("mode", "spoil"), ("update", 2), ("update", subject.long), ("steps", 2)]


@CHECKS.add_writer("inputs.random_state")
def _inputs_random_state(subject: Subject, kind: str) -> Programs:
    """An update neither seeds nor draws from torch's global generator, which sampling uses."""
    yield [("mode", "seeded"), ("update", subject.long), ("steps", 1)]


@CHECKS.add_writer("inputs.modes")
def _inputs_modes(subject: Subject, kind: str) -> Programs:
    """Calls in and out of inference mode can be mixed, and gradients reach inputs that require them."""
    inference, plain = ("mode", "inference"), ("mode",)
    long = ("update", subject.long)
    mixed = [inference, long, plain, ("steps", 2), inference, ("steps", 2)]
    yield [*mixed, plain, ("crop", 1), ("select", 0), ("steps", 1)]
    yield [("mode", "grad"), long, ("steps", 2), plain, ("steps", 2)]


@CHECKS.add_writer("inputs.shapes")
def _inputs_shapes(subject: Subject, kind: str) -> Programs:
    """Any head size works, with prompts from one token up."""
    layers = list(subject.layers(kind))
    for prompt, key_dim, value_dim in ((1, 96, 96), (5, 40, 12), (8, 7, 33), (2, 256, 128)):
        if any(_turns_keys(layer) and key_dim < layer.layer.key_dim for layer in layers):
            continue  # such a layer needs all the channels that its rotation names
        start = ("reset", 1, "float32", "float32", key_dim, value_dim)
        yield [start, ("update", prompt), ("update", subject.long), ("steps", 1)]
        if any(score.keep for score in scores_of(layers)):  # such a score only ever sees the prompt
            yield [start, ("update", subject.long), ("steps", 1)]


def _turns_keys(layer: Any) -> bool:
    """Whether a policy of the layer applies or undoes its rotation. That is why a codec asks for positions."""
    if (codec := sealing(layer)) and codec.needs_positions:
        return True
    score = score_of(layer)
    return repositions(layer) or (score is not None and "rotation" in score.needs)
