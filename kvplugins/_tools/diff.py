"""`kvplugins.diff`: runs two sides on the same tokens, and finds where their caches first differ.

One side is the *subject*, and the other the *reference*. `observe.py` runs them; this file compares what they show.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from .._architecture import is_recurrent
from .._errors import KVPluginsError
from .._plan import Plan
from .._planner import make_plan
from .._session.arguments import checked_tokens
from ..hf.build import describe
from .observe import LOGITS, Observation, Place, Side, Span

Mode = Literal["policy", "batch", "steps"]
_SIDES = {
    "policy": "{subject} against {reference}",
    "batch": "{subject} in a batch against {reference} on each row alone",
    "steps": "{subject} token by token against {reference} in one prefill",
}
# The relative error that rounding explains at layer 0.
_ROUNDING = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Divergence:
    """The first place where the two sides of a `diff` differ by more than the tolerance."""

    step: int
    """0 is the prompt; 1 is the first decode step."""
    layer: int | None
    """None for the logits."""
    part: str
    """`keys`, `values`, `index <stream>`, `state <tensor>` or `logits`."""
    row: int
    position: int
    """Among the real tokens of the row."""
    error: float
    """The relative L2 error there."""


@dataclass(frozen=True)
class DiffReport:
    """What `kvplugins.diff` found. `print` shows all of it."""

    sides: str
    """What was compared with what, in words."""
    divergence: Divergence | None
    """None if the sides agree."""
    tolerance: float
    """At the divergence, or else the widest that applied at the last step."""
    errors: dict[int | None, dict[str, float]]
    """The largest relative error of each layer and part: at the diverging step, or else over all steps.

    The logits are under the layer None.
    """
    expected: str | None
    """Whether a lossy policy or the model explains a difference, if there is anything to say about that."""

    def __str__(self) -> str:
        lines = [self.sides]
        if found := self.divergence:
            step = f"decode step {found.step}" if found.step else "step 0 (the prompt)"
            place = found.part if found.layer is None else f"layer {found.layer}, {found.part}"
            lines.append(
                f"First divergence: {step}, {place}, row {found.row}, position {found.position}: "
                f"relative error {found.error:.2e}, beyond the tolerance of {self.tolerance:.2g}."
            )
        else:
            lines.append(f"No divergence beyond the tolerance of {self.tolerance:.2g}.")
        if self.expected:
            lines.append(self.expected)
        lines.append(f"Largest relative error per layer, {'at that step' if found else 'over all steps'}:")
        for layer, parts in self.errors.items():
            label = "output" if layer is None else f"layer {layer}"
            lines.append(f"  {label:<10}" + "  ".join(f"{part} {error:.1e}" for part, error in parts.items()))
        return "\n".join(lines)


@dataclass(frozen=True)
class _Limits:
    """The relative errors that are no divergence."""

    rounding: float
    loss: float
    """It is added where a declared loss has had an effect."""
    given: float | None
    """The caller's tolerance, which replaces both."""

    def at(self, depth: int, lossy: Tensor) -> Tensor:
        """The tolerance of each position after `depth` layers, whose rounding errors add up like a random walk."""
        if self.given is not None:
            return torch.full_like(lossy, self.given, dtype=torch.float64)
        return self.rounding * (1 + depth) ** 0.5 + self.loss * lossy.double()


@dataclass
class _Comparison:
    """Of one step."""

    errors: dict[Place, float] = field(default_factory=dict)
    divergence: Divergence | None = None
    limit: float = 0.0
    """The tolerance at the divergence, or else the widest."""
    after_loss: bool = False
    """Whether a declared loss has had an effect at the divergence."""


class _RowErrors(NamedTuple):
    """Of one row in one place, over the positions that both sides have."""

    row: int
    start: int
    """The first of those."""
    errors: Tensor
    lossy: Tensor
    """Where a declared loss has had an effect, on either side."""


def diff(
    model: Any,
    input_ids: Tensor,
    policy: str = "auto",
    *,
    against: str | None = None,
    mode: Mode = "policy",
    attention_mask: Tensor | None = None,
    steps: int = 8,
    tolerance: float | None = None,
) -> DiffReport:
    """Find where a bad output starts. Both sides get the prompts, then the reference's `steps` greedy tokens.

    The reference is the exact cache with torch's attention in the mode `policy`; each row alone in `batch`; and one
    prefill, against feeding token by token, in `steps`. `against` gives the reference another spec. Prompts are padded
    on the left.
    """
    if mode not in get_args(Mode):
        raise KVPluginsError(f"mode must be 'policy', 'batch' or 'steps', not {mode!r}.")
    if steps < 0 or not (tolerance is None or tolerance >= 0):
        raise KVPluginsError("steps and tolerance must be 0 or more.")
    ids, mask = checked_tokens(model, input_ids, attention_mask)
    if bool((mask[:, :-1] > mask[:, 1:]).any() | (mask[:, -1] == 0).any()):
        raise KVPluginsError("diff needs left padding, and a token in every row. Set tokenizer.padding_side = 'left'.")
    architecture = describe(model, ids.shape[1] + steps)
    if architecture.encoder_decoder or (mode == "batch" and architecture.session_obstacle):
        raise KVPluginsError("diff needs a decoder-only model that keeps all its state in the cache.")
    if not against:
        against = "auto" if mode == "policy" else policy
    subject_plan = make_plan(model, architecture, policy, {})
    reference_plan = make_plan(model, architecture, against, {})
    subject = Side(model, subject_plan, mask, one_by_one=mode == "steps")
    reference = Side(model, reference_plan, mask, alone=mode == "batch", fused=mode != "policy")

    declared = max(layer.tolerance for layer in (*subject_plan.layers, *reference_plan.layers))
    rounding = _ROUNDING.get(model.dtype, _ROUNDING[torch.float32])
    limits = _Limits(rounding, loss=2 * declared, given=tolerance)  # single tokens may err more than the declared mean
    errors: dict[int | None, dict[str, float]] = {}
    for step in range(steps + 1):
        expected = reference.advance(ids)
        found = _compare(subject.advance(ids), expected, step, limits, len(architecture.layers))
        for (layer, part), error in found.errors.items():
            parts = errors.setdefault(layer, {})
            parts[part] = error if found.divergence else max(error, parts.get(part, 0.0))
        if found.divergence:
            break
        chosen = torch.stack([span.contents[0].argmax(1) for span in expected[LOGITS]])
        ids = torch.cat([ids, chosen.to(ids.device)], 1)

    notes = list(_notes_on_loss(subject_plan, reference_plan, mode, declared, found))
    if found.divergence:
        if model.training:
            notes.append("The model is in training mode, where dropout makes runs differ. Call model.eval().")
        if model.dtype.itemsize == 2:
            notes.append("Rounding to 16 bits can explain a small difference. Use float32 to rule that out.")
        if mode == "steps" and is_recurrent(architecture) and not mask[found.divergence.row].all():
            notes.append("Recurrent layers ignore the mask of a single token, so padded rows are expected to differ.")
    return DiffReport(
        sides=_SIDES[mode].format(subject=subject_plan.spec, reference=reference_plan.spec),
        divergence=found.divergence,
        tolerance=found.limit,
        errors=errors,
        expected="\n".join(notes) if notes else None,
    )


def _notes_on_loss(subject: Plan, reference: Plan, mode: Mode, declared: float, found: _Comparison) -> Iterator[str]:
    """Whether a lossy spec explains a difference. `declared` is the largest tolerance of any layer."""
    lossy = " and ".join(dict.fromkeys(plan.spec for plan in (subject, reference) if not plan.exact))
    if not lossy:
        return
    if found.divergence and not found.after_loss:
        yield f"{lossy} is lossy, but has lost nothing that leads here: this difference is not expected."
    elif declared:
        yield (
            f"{lossy} is lossy, so the sides are expected to differ by about {declared:g} in quantized tokens, and by "
            "more in later layers. Use 'auto' to rule that out."
        )
    elif mode != "batch" or subject.spec != reference.spec:
        yield (
            f"{lossy} is lossy, so the sides are expected to differ once a token is evicted or not read, in later "
            "layers. Use 'auto' to rule that out."
        )
    elif found.divergence:
        yield (
            f"{lossy} is lossy, but a row should keep and read the same tokens in a batch as alone: this difference "
            "is not expected, unless rounding has decided between two tokens of nearly equal score."
        )


def _compare(found: Observation, expected: Observation, step: int, limits: _Limits, layer_count: int) -> _Comparison:
    result = _Comparison()
    for place, spans in expected.items():
        result.errors[place] = 0.0
        depth = layer_count if place.layer is None else place.layer
        for row, start, errors, lossy in _row_errors(found[place], spans):
            result.errors[place] = max(result.errors[place], float(errors.max()))
            if result.divergence:
                continue
            allowed = limits.at(depth, lossy)
            result.limit = max(result.limit, float(allowed.max()))
            beyond = (errors > allowed).nonzero()
            if len(beyond):
                first = int(beyond[0])
                result.divergence = Divergence(step, place.layer, place.part, row, start + first, float(errors[first]))
                result.limit = float(allowed[first])
                result.after_loss = bool(lossy[first])
    return result


def _row_errors(found: list[Span], expected: list[Span]) -> Iterator[_RowErrors]:
    for row, (ours, theirs) in enumerate(zip(found, expected)):
        start, end = max(ours.start, theirs.start), min(ours.end, theirs.end)
        if start < end:
            ours, theirs = ours.between(start, end), theirs.between(start, end)
            yield _RowErrors(row, start, _relative_errors(ours, theirs), ours.lossy | theirs.lossy)


def _relative_errors(found: Span, expected: Span) -> Tensor:
    """At each position, over the heads that hold it on both sides. A NaN gives infinity."""
    held = found.held & expected.held
    ours = found.contents.where(held.unsqueeze(2), 0)
    theirs = expected.contents.where(held.unsqueeze(2), 0)
    differences = (ours - theirs).where(ours != theirs, 0).norm(dim=(0, 2))  # equal infinities do not differ
    sizes = theirs.nan_to_num(nan=0, posinf=0, neginf=0).norm(dim=(0, 2))
    # A token that is smaller than most is measured by the typical size, or else its rounding would look large.
    typical = float(sizes[held.any(0)].median().nan_to_num(0))
    errors = differences / sizes.clamp_min(typical + 1e-12)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)
