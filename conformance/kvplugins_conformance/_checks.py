"""The named checks. Each yields the programs to run on one kind of model; the driver checks every step of them."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import SkipTest

import kvplugins

from ._counts import overrides, sees_queries
from ._driver import Driver, Program, run
from ._reposition import repositions
from ._sealing import skip_unless_sealed
from ._subject import LONGEST, REAL_LENGTH, Subject, attends, bound, has_plain_retention, max_length, score_of, sealing

Programs = Iterator[Program]
Writer = Callable[[Subject, list[Any]], Programs]
CHECKS: dict[str, Callable[[Subject], None]] = {}


def run_all(subject: Subject, writer: Writer) -> list[Driver]:
    kinds = subject.main_kinds()
    return [run(subject, kind, p) for kind in kinds for p in writer(subject, list(subject.layers(kind)))]


def check(name: str, skip: str = "", needs_blocks: bool = False) -> Callable[[Writer], Writer]:
    """Register a writer of programs, which gets the subject and a model's planned layers. `skip` is why it has none.

    With `needs_blocks`, the check says nothing about a codec unless that has sealed some.
    """

    def register(writer: Writer) -> Writer:
        def run_programs(subject: Subject) -> None:
            if not (drivers := run_all(subject, writer)):
                raise SkipTest(skip)
            if needs_blocks:
                skip_unless_sealed(subject, max(driver.longest for driver in drivers))

        CHECKS[name] = run_programs
        return writer

    return register


def _around(length: int) -> Programs:
    """Cross `length` by single steps, and land on each side of it in one chunk and in two."""
    if length > 16:
        yield [("update", length - 4), ("steps", 7)]
    else:
        yield [("steps", length + 3)]
    for end in range(max(length - 1, 1), length + 2):
        yield [("update", end), ("steps", 2)]
        yield [("update", 2), ("update", max(end - 2, 1)), ("update", 2)]


@check("reset.empty")
def _reset_empty(subject: Subject, layers: list[Any]) -> Programs:
    """After a reset the length is 0, and the state is that of a new cache."""
    yield [("update", 6), ("reset",), ("fresh",), ("update", 3)]
    yield [("update", subject.long), ("reset",), ("fresh",)]


@check("reset.stale")
def _reset_stale(subject: Subject, layers: list[Any]) -> Programs:
    """After a reset, new tokens give exactly what they give in a new cache: no old codes, streams or state."""
    before = [("reset", 2), ("pad", 0, 3), ("gain", 9.0), ("update", subject.long), ("steps", 2)]
    yield [*before, ("reset", 2), ("twin", "same"), ("update", 2), ("update", subject.long), ("steps", 2)]


@check("reset.new_shape")
def _reset_new_shape(subject: Subject, layers: list[Any]) -> Programs:
    """After a reset, another batch size, dtype and width may follow."""
    long = ("update", subject.long)
    yield [("reset", 2), long, ("reset", 3, "bfloat16", "bfloat16", 24, 24), long, ("steps", 1)]


@check("reset.recording")
def _reset_recording(subject: Subject, layers: list[Any]) -> Programs:
    """A reset ends recording."""
    long = ("update", 3 * subject.long + 100)
    yield [("record",), ("update", 3), ("reset",), ("twin", "same"), long, ("steps", 1), ("bounded",)]


@check("crop.latest")
def _crop_latest(subject: Subject, layers: list[Any]) -> Programs:
    """Cropped tokens are gone, and the next update continues from there."""
    yield [("update", 11), ("crop", 3), ("update", 1), ("crop", 0), ("update", 2)]
    yield [("update", 3), ("crop", 1), ("steps", 2), ("crop", 4), ("update", 2)]


@check("crop.sealed", skip="the policy declares no loss, so it seals nothing", needs_blocks=True)
def _crop_sealed(subject: Subject, layers: list[Any]) -> Programs:
    """A crop may reach into sealed blocks, and end on or beside their edges."""
    if lossy := [layer for layer in layers if sealing(layer) or layer.tolerance]:
        size = max(codec.block_tokens if (codec := sealing(layer)) else 4 for layer in lossy)
        for left in {min(max(left, 1), subject.sealed - 1) for left in (1, size - 1, size, size + 1)}:
            crop = ("crop", subject.sealed - left)
            yield [
                ("reset", 2),
                ("pad", 0, 2),
                ("update", subject.sealed),
                crop,
                ("steps", 1),
                ("update", subject.sealed),
                ("steps", 1),
            ]


@check("crop.recorded")
def _crop_recorded(subject: Subject, layers: list[Any]) -> Programs:
    """While the past is recorded, any of the latest tokens can be taken back, as speculation does."""
    for prefix in (2, subject.long):
        rounds = [step for depth in (3, 0, 1, 4) for step in (("update", 4), ("crop", depth))]
        yield [("update", prefix), ("record",), *rounds, ("steps", 3), ("crop", 2), ("stop",), ("steps", 2)]
    yield [("reset", 2), ("pad", 0, 2), ("record",), ("update", subject.long + 3), ("crop", 3), ("steps", 3)]


@check("crop.refused")
def _crop_refused(subject: Subject, layers: list[Any]) -> Programs:
    """A crop that goes too deep is refused and changes nothing, or else it is right."""
    yield [("update", 3), ("crop", 5), ("steps", 1)]
    yield [("update", subject.long), ("steps", 2), ("crop", 2), ("steps", 2)]
    yield [("update", subject.long), ("record",), ("update", 2), ("crop", 4), ("steps", 2)]


@check("dtype.kept")
def _dtype_kept(subject: Subject, layers: list[Any]) -> Programs:
    """float32, bfloat16 and float16 come back as they came, and are not narrowed on the way."""
    for dtype in ("float32", "bfloat16", "float16"):
        yield [("reset", 1, dtype, dtype), ("update", subject.long), ("steps", 2)]


@check("dtype.mixed", skip="the score needs queries, and attention takes keys and values of one dtype")
def _dtype_mixed(subject: Subject, layers: list[Any]) -> Programs:
    """Keys and values may differ in dtype."""
    if any(sees_queries(score) for layer in subject.layers() if (score := score_of(layer))):
        return
    for dtypes in (("float32", "bfloat16"), ("float16", "float32")):
        yield [("reset", 1, *dtypes), ("update", subject.long), ("steps", 2)]


@check("boundary.window", skip=f"no layer has a window or budget of up to {REAL_LENGTH} tokens")
def _boundary_window(subject: Subject, layers: list[Any]) -> Programs:
    """Lengths W-1, W, W+1 and 2W, reached by single steps and by chunks."""
    held = {tokens + 1 for layer in layers if (tokens := bound(layer)) is not None}
    held |= {layer.selection.budget for layer in layers if layer.selection}
    for window in sorted(held | {layer.layer.window for layer in layers if layer.layer.window}):
        if window <= LONGEST // 2:
            yield from _around(window)
            yield from _around(2 * window)
        elif window <= REAL_LENGTH and not _chooses(layers):
            yield [("update", window - 2), ("steps", 4)]


def _chooses(layers: list[Any]) -> bool:
    """Following a choice among tokens takes time that is quadratic in their number."""
    return any(attends(layer) or has_plain_retention(layer) for layer in layers)


@check("boundary.block", skip="no codec seals blocks at the lengths tried")
def _boundary_block(subject: Subject, layers: list[Any]) -> Programs:
    """Likewise around the block size, the residual, and the lengths where the first two blocks are sealed."""
    sizes = {(codec.block_tokens, codec.residual) for layer in layers if (codec := sealing(layer))}
    for length in sorted({n for size, rest in sizes for n in (size, rest, rest + size, rest + 2 * size)}):
        if 0 < length <= LONGEST:
            yield from _around(length)


@check("boundary.long")
def _boundary_long(subject: Subject, layers: list[Any]) -> Programs:
    """Lengths past 2,048, where counts in 16-bit floats and tables of a fixed size end."""
    yield [("update", 2047), ("update", 53), ("steps", 1)]


@check("sizes.length", skip="a choice among so many tokens takes too long to follow")
def _sizes_length(subject: Subject, layers: list[Any]) -> Programs:
    """Lengths past 65,536, where 16-bit integers and the range of float16 end."""
    if not _chooses(layers) and _brings_something_new(subject, layers):
        yield [("reset", 1, "float32", "float32", 16, 8, 1, 1), ("update", REAL_LENGTH), ("steps", 1)]


def _brings_something_new(subject: Subject, layers: list[Any]) -> bool:
    """Whether this is the first kind of model, or the first with a whole part of the spec's."""

    def own_parts(layers: Iterable[Any]) -> set[type]:
        return {type(part) for layer in layers for part in layer.parts} - subject.choices_of_auto

    kinds = subject.main_kinds()
    place = [list(subject.layers(kind)) for kind in kinds].index(layers)
    earlier = (layer for kind in kinds[:place] for layer in subject.layers(kind))
    return place == 0 or not own_parts(layers) <= own_parts(earlier)


@check("sizes.heads")
def _sizes_heads(subject: Subject, layers: list[Any]) -> Programs:
    """One head as wide as latent attention's, odd numbers of heads, and many; each with its own share of queries."""
    if _brings_something_new(subject, layers):
        for shape in ((576, 512, 1, 8), (80, 80, 3, 21), (16, 16, 40, 40)):
            start = ("reset", 1, "float32", "float32", *shape)
            yield [start, ("update", subject.long), ("mode", "attend"), ("steps", 1)]


@check("sizes.rows")
def _sizes_rows(subject: Subject, layers: list[Any]) -> Programs:
    """A batch of many rows, which a select then reverses."""
    if _brings_something_new(subject, layers):
        start = [("reset", 33), ("pad", 0, 1, 2), ("update", subject.long), ("steps", 1)]
        yield [*start, ("select", *range(32, -1, -1)), ("steps", 1)]


@check("sizes.magnitudes", needs_blocks=True)
def _sizes_magnitudes(subject: Subject, layers: list[Any]) -> Programs:
    """Tokens of a thousandth, of thousands, and in bfloat16 past the range of float16 stay within the tolerance."""
    if _brings_something_new(subject, layers):
        for dtype, gain in (("float32", 1e-3), ("float32", 3e3), ("bfloat16", 1e5), ("float16", 1e3)):
            yield [("reset", 1, dtype, dtype), ("gain", gain), ("update", subject.long), ("steps", 1)]


@check("rows.select")
def _rows_select(subject: Subject, layers: list[Any]) -> Programs:
    """Rows can be swapped, dropped and repeated, and every part moves."""
    moves = [("select", 2, 0, 1), ("steps", 2), ("select", 1, 1), ("steps", 2), ("select", 0, 0, 1, 1), ("steps", 2)]
    yield [("reset", 3), ("pad", 0, 1, 4), ("update", subject.long + 4), *moves]
    yield [("update", subject.long), ("select", 0, 0, 0), ("steps", 2), ("select", 0, 0, 2), ("steps", 1)]


@check("rows.recorded")
def _rows_recorded(subject: Subject, layers: list[Any]) -> Programs:
    """The recorded past moves with its row."""
    yield [
        ("reset", 2),
        ("update", subject.long),
        ("record",),
        ("update", 5),
        ("select", 1, 0),
        ("crop", 3),
        ("steps", 3),
    ]


@check("independence.rows")
def _independence_rows(subject: Subject, layers: list[Any]) -> Programs:
    """A row gives exactly the same beside a row that is 50 times larger."""
    yield [("reset", 2), ("twin", "rows"), ("update", subject.long), ("steps", 3)]


@check("independence.padding")
def _independence_padding(subject: Subject, layers: list[Any]) -> Programs:
    """What padding holds changes nothing: it enters no scale, and is no sink."""
    start = [("reset", 3), ("twin", "padding"), ("pad", 0, 3, subject.long - 1)]
    yield [*start, ("update", subject.long), ("steps", 2), ("update", subject.long), ("steps", 2)]
    yield [*start, ("update", 2), ("update", subject.long), ("steps", 2)]


@check("independence.caches")
def _independence_caches(subject: Subject, layers: list[Any]) -> Programs:
    """What a layer returns is right after later layers, and another cache or a copy, have been fed other tokens."""
    yield [("bystander",), ("update", subject.long), ("steps", 2), ("update", 3)]
    yield [("update", subject.long), ("steps", 1), ("bystander",), ("steps", 3)]


@check("independence.alone", skip="no layer chooses among exact tokens by a score or a selection")
def _independence_alone(subject: Subject, layers: list[Any]) -> Programs:
    """A score keeps, and a selection reads, the same tokens of a padded row as of that row alone."""
    chooses = any(isinstance(layer.retention, kvplugins.Retention) or layer.selection for layer in layers)
    if chooses and not any(map(sealing, layers)):
        long = ("update", 2 * subject.long + 9)
        for padding in (subject.long, subject.long + 1):  # no period divides both
            yield [("reset", 2), ("twin", "alone"), ("pad", 0, padding), long, ("steps", 3), long, ("steps", 1)]


@check("mask.sizes")
def _mask_sizes(subject: Subject, layers: list[Any]) -> Programs:
    """The mask sizes announce the length and the first position of what an update returns, for any number of tokens."""
    yield [("reset", 2), ("pad", 0, 2), *(("update", count) for count in (3, 1, subject.long, 1, 9, 2))]


@check("mask.overflow", skip="the policy has no fixed length")
def _mask_overflow(subject: Subject, layers: list[Any]) -> Programs:
    """Tokens past a fixed length are refused, and nothing changes."""
    kind = next(kind for kind in subject.plans if list(subject.layers(kind)) == layers)
    if 2 < (limit := max_length(subject.cache(kind)) or 0) <= LONGEST:
        yield [("update", limit + 2), ("update", limit - 2), ("update", 3), ("steps", 3)]


@check("inputs.unchanged")
def _inputs_unchanged(subject: Subject, layers: list[Any]) -> Programs:
    """An update does not change its inputs, and keeps no view of them."""
    yield [("mode", "spoil"), ("update", 2), ("update", subject.long), ("steps", 2)]


@check("inputs.random_state")
def _inputs_random_state(subject: Subject, layers: list[Any]) -> Programs:
    """An update neither seeds nor draws from torch's global generator, which sampling uses."""
    yield [("mode", "seeded"), ("update", subject.long), ("steps", 1)]


@check("inputs.modes")
def _inputs_modes(subject: Subject, layers: list[Any]) -> Programs:
    """Calls in and out of inference mode can be mixed, and gradients reach inputs that require them."""
    inference, plain, long = ("mode", "inference"), ("mode",), ("update", subject.long)
    yield [
        inference,
        long,
        plain,
        ("steps", 2),
        inference,
        ("steps", 2),
        plain,
        ("crop", 1),
        ("select", 0),
        ("steps", 1),
    ]
    yield [("mode", "grad"), long, ("steps", 2), plain, ("steps", 2)]


@check("inputs.shapes")
def _inputs_shapes(subject: Subject, layers: list[Any]) -> Programs:
    """Any head size works, with prompts from one token up."""
    for prompt, widths in ((1, (96, 96)), (5, (40, 12)), (8, (7, 33)), (2, (256, 128))):
        if not any(_turns_keys(layer) and widths[0] < layer.layer.key_dim for layer in layers):
            start = ("reset", 1, "float32", "float32", *widths)
            yield [start, ("update", prompt), ("update", subject.long), ("steps", 1)]
            if any(score.keep for layer in layers if (score := score_of(layer))):  # it only ever sees the prompt
                yield [start, ("update", subject.long), ("steps", 1)]


def _turns_keys(layer: Any) -> bool:
    """Such a layer needs all the channels that its rotation names. A codec asks for positions to undo it."""
    if (codec := sealing(layer)) and codec.needs_positions:
        return True
    score = score_of(layer)
    return repositions(layer) or (score is not None and "rotation" in score.needs)


@check("error.tolerance", needs_blocks=True)
def _error_tolerance(subject: Subject, layers: list[Any]) -> Programs:
    """Errors stay within the declared tolerance. New, first and latest tokens are exact; all are, with no tolerance."""
    prompt = max(subject.long + 100, subject.sealing_prompt)
    yield [("reset", 2, "float32", "float32", 64, 64), ("update", prompt), ("steps", 2)]


@check(
    "error.range",
    skip="the tokens that a retention rule keeps cannot be told apart if they are equal",
    needs_blocks=True,
)
def _error_range(subject: Subject, layers: list[Any]) -> Programs:
    """Constant, zero, small and suddenly larger tokens stay finite and within the tolerance, in float16 too."""
    if not any(map(has_plain_retention, layers)):
        rest = [("update", subject.long if any(map(attends, layers)) else subject.sealed), ("steps", 1)]
        yield [("gain", 0.0), *rest]
        yield [("gain", None), *rest]
        yield [*rest, ("gain", 10.0), *rest, *rest]
        for gain in (0.0, 0.05, 80.0):
            yield [("reset", 1, "float16", "float16"), ("gain", gain), *rest]


@check("error.drift", skip="the policy declares no loss, or its score rewrites tokens", needs_blocks=True)
def _error_drift(subject: Subject, layers: list[Any]) -> Programs:
    """A sealed token is never encoded again."""
    rewrites = any(overrides(score, "rewrite") for layer in subject.layers() if (score := score_of(layer)))
    if any(layer.tolerance for layer in layers) and not rewrites:
        yield [("mode", "watch"), ("update", subject.sealed), ("steps", 6), *[("update", subject.sealed // 3 + 1)] * 4]


@check("state.copy")
def _state_copy(subject: Subject, layers: list[Any]) -> Programs:
    """`copy.deepcopy` gives an equal and independent cache, also while recording."""
    start = [("reset", 2), ("pad", 0, 2), ("copy",), ("update", subject.long), ("copy",), ("steps", 2)]
    yield [*start, ("record",), ("update", 3), ("copy",), ("crop", 2), ("steps", 1)]


@check("state.pickle", skip="the policy cannot be pickled")
def _state_pickle(subject: Subject, layers: list[Any]) -> Programs:
    """A cache that can be pickled comes back equal, and continues."""
    kind = next(kind for kind in subject.plans if list(subject.layers(kind)) == layers)
    try:
        pickle.dumps(subject.cache(kind))
    except (pickle.PicklingError, AttributeError, TypeError):  # as for a local class, which fails aloud
        return
    yield [("reset", 2), ("pad", 0, 2), ("update", subject.long), ("pickle",), ("steps", 2)]


@check("state.read")
def _state_read(subject: Subject, layers: list[Any]) -> Programs:
    """`read` gives the held tokens, as the next update returns them."""
    yield [("reset", 2), ("mode", "read"), ("update", 3), ("update", subject.long), ("steps", 2)]


@check("state.round_trip")
def _state_round_trip(subject: Subject, layers: list[Any]) -> Programs:
    """A new cache that is given the state continues bit for bit as the old one would."""
    start = [("reset", 2), ("twin", "same"), ("pad", 0, 2), ("reload",), ("update", 3), ("reload",)]
    yield [*start, ("update", subject.long), ("reload",), ("steps", 2), ("update", subject.sealed), ("steps", 1)]


@check("state.checkpoint")
def _state_checkpoint(subject: Subject, layers: list[Any]) -> Programs:
    """A checkpoint can be returned to, more than once, as sessions do."""
    for prefix in (2, subject.long):
        away = [("update", subject.long), ("steps", 1), ("rewind",), ("steps", 2)]
        yield [("update", prefix), ("checkpoint",), *away, *away]


@check("memory.nbytes")
def _memory_nbytes(subject: Subject, layers: list[Any]) -> Programs:
    """`nbytes` and `disk_nbytes` add up to the storage that a part really keeps alive."""
    count = ("nbytes",)
    yield [
        count,
        ("reset", 2),
        ("update", subject.long),
        count,
        ("steps", 3),
        count,
        ("crop", 2),
        count,
        ("reset",),
        count,
    ]


@check("memory.bounded", skip="every layer keeps all its tokens")
def _memory_bounded(subject: Subject, layers: list[Any]) -> Programs:
    """Bounded layers keep no view into a long prefill, and nothing once recording has ended."""
    if any(bound(layer) is not None or score_of(layer) or "state" in layer.layer.parts for layer in layers):
        long = ("update", min(6 * subject.long + 120, LONGEST))
        yield [long, ("bounded",), ("steps", 3), ("bounded",)]
        yield [("record",), ("update", 4), ("crop", 1), ("stop",), long, ("bounded",)]


@check("window.reposition", skip="no window moves its sinks")
def _window_reposition(subject: Subject, layers: list[Any]) -> Programs:
    """Queries see each row's sinks directly before the window, while the layer holds them as they came."""
    if any(map(repositions, layers)):
        long, rest = (
            ("update", subject.long),
            [("steps", 3), ("update", 5), ("select", 2, 0), ("reload",), ("steps", 2)],
        )
        yield [("reset", 3), ("pad", 0, 2, subject.long - 1), ("mode", "read", "attend"), long, *rest, long, *rest]
        yield [("reset", 1, "bfloat16", "bfloat16"), ("update", subject.long + 300), ("steps", 20)]


def _layers_deep(subject: Subject) -> None:
    """The layers of a model as deep as the deepest real ones are right too."""
    subject.kinds()
    if "deep" not in subject.plans:
        raise SkipTest("the policy serves no model of full-attention layers")
    run(subject, "deep", [("update", subject.long), ("steps", 1), ("crop", 1), ("steps", 1)])
    if not subject.is_calibrated:  # which takes too long; a real model brings its own depth and calibration
        run(subject, "deepest", [("update", subject.long), ("steps", 1)])


CHECKS["layers.deep"] = _layers_deep
