"""Runs two sides on the same tokens, and finds where their caches first differ."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from .._architecture import is_recurrent
from .._errors import KVPluginsError
from .._plan import Plan
from .._planner import make_plan
from .._session.arguments import checked_tokens
from ..hf.build import describe
from .observe import Observation, Place, Side, Span

Mode = Literal["policy", "batch", "steps"]
_HOW = {
    "policy": ("", ""),
    "batch": (" in a batch", " on each row alone"),
    "steps": (" token by token", " in one prefill"),
}
_ROUNDING = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Divergence:
    """The first difference beyond the tolerance."""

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


@dataclass(frozen=True)
class Report:
    """What `diff` found. Print it."""

    sides: str
    divergence: Divergence | None
    tolerance: float
    """At the divergence, or else the widest that applied at the last step."""
    errors: dict[int | None, dict[str, float]]
    """The largest relative error of each layer and part: at the diverging step, or else over all steps."""
    expected: str | None
    """Why the sides are expected to differ, if they are."""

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
        lines += [self.expected] if self.expected else []
        lines.append(f"Largest relative error per layer, {'at that step' if found else 'over all steps'}:")
        for layer, parts in self.errors.items():
            label = "output" if layer is None else f"layer {layer}"
            lines.append(f"  {label:<10}" + "  ".join(f"{part} {error:.1e}" for part, error in parts.items()))
        return "\n".join(lines)


@dataclass(frozen=True)
class _Limits:
    rounding: float
    loss: float
    given: float | None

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
    after_loss: bool = False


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
) -> Report:
    """Find where a bad output starts. Both sides get the prompts, then the reference's `steps` greedy tokens.

    The reference is the exact cache with torch's attention in the mode `policy`; each row alone in `batch`; and one
    prefill, against feeding token by token, in `steps`. `against` gives the reference another spec. Prompts are padded
    on the left.
    """
    if mode not in ("policy", "batch", "steps"):
        raise KVPluginsError(f"mode must be 'policy', 'batch' or 'steps', not {mode!r}.")
    if steps < 0 or not (tolerance is None or tolerance >= 0):
        raise KVPluginsError("steps and tolerance must be 0 or more.")
    ids, mask = checked_tokens(model, input_ids, attention_mask)
    if bool((mask[:, :-1] > mask[:, 1:]).any() | (mask[:, -1] == 0).any()):
        raise KVPluginsError("diff needs left padding, and a token in every row. Set tokenizer.padding_side = 'left'.")
    architecture = describe(model, ids.shape[1] + steps)
    if architecture.encoder_decoder or (mode == "batch" and architecture.session_obstacle):
        raise KVPluginsError("diff needs a decoder-only model that keeps all its state in the cache.")
    against = against or ("auto" if mode == "policy" else policy)
    plans = [make_plan(model, architecture, spec, {}) for spec in (policy, against)]
    subject = Side(model, plans[0], mask, one_by_one=mode == "steps")
    reference = Side(model, plans[1], mask, alone=mode == "batch", fused=mode != "policy")

    declared = max(layer.tolerance for plan in plans for layer in plan.layers)
    # Single tokens may err more than the declared average.
    limits = _Limits(_ROUNDING.get(model.dtype, _ROUNDING[torch.float32]), 2 * declared, tolerance)
    errors: dict[int | None, dict[str, float]] = {}
    for step in range(steps + 1):
        expected = reference.advance(ids)
        found = _compare(subject.advance(ids), expected, step, limits, len(architecture.layers))
        for (layer, part), error in found.errors.items():
            parts = errors.setdefault(layer, {})
            parts[part] = error if found.divergence else max(error, parts.get(part, 0.0))
        if found.divergence:
            break
        chosen = torch.stack([span.contents[0].argmax(1) for span in expected[None, "logits"]])
        ids = torch.cat([ids, chosen.to(ids.device)], 1)

    notes = [_about_loss(plans, declared, found)]
    if found.divergence:
        if model.training:
            notes.append("The model is in training mode, where dropout makes runs differ. Call model.eval().")
        if model.dtype.itemsize == 2:
            notes.append("Rounding to 16 bits can explain a small difference. Use float32 to rule that out.")
        if mode == "steps" and is_recurrent(architecture) and not mask[found.divergence.row].all():
            notes.append("Recurrent layers ignore the mask of a single token, so padded rows are expected to differ.")
    sides = f"{plans[0].spec}{_HOW[mode][0]} against {plans[1].spec}{_HOW[mode][1]}"
    return Report(sides, found.divergence, found.limit, errors, "\n".join(filter(None, notes)) or None)


def _about_loss(plans: list[Plan], declared: float, found: _Comparison) -> str | None:
    if not (lossy := " and ".join(dict.fromkeys(plan.spec for plan in plans if not plan.exact))):
        return None
    if found.divergence and not found.after_loss:
        return f"{lossy} is lossy, but has lost nothing that leads here: this difference is not expected."
    amount = (
        f"by about {declared:g} in quantized tokens, and by more"
        if declared
        else "once a token is evicted or not read,"
    )
    return (
        f"{lossy} is lossy, so the sides are expected to differ {amount} in later layers. Use 'auto' to rule that out."
    )


def _compare(found: Observation, expected: Observation, step: int, limits: _Limits, layers: int) -> _Comparison:
    result = _Comparison()
    for place, spans in expected.items():
        result.errors[place] = 0.0
        for row, start, errors, lossy in _errors(found[place], spans):
            result.errors[place] = max(result.errors[place], float(errors.max()))
            if result.divergence:
                continue
            allowed = limits.at(layers if place[0] is None else place[0], lossy)
            result.limit = max(result.limit, float(allowed.max()))
            if len(beyond := (errors > allowed).nonzero()):
                index = int(beyond[0])
                result.divergence = Divergence(step, *place, row, start + index, float(errors[index]))
                result.limit, result.after_loss = float(allowed[index]), bool(lossy[index])
    return result


def _errors(found: list[Span], expected: list[Span]) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """For each row, the first position that both sides have; from there, the errors and which follow a loss."""
    for row, (ours, theirs) in enumerate(zip(found, expected)):
        start, end = max(ours.start, theirs.start), min(ours.end, theirs.end)
        if start < end:
            ours, theirs = ours.between(start, end), theirs.between(start, end)
            held = ours.held & theirs.held
            a, b = (span.contents.where(held.unsqueeze(2), 0) for span in (ours, theirs))
            sizes = b.nan_to_num(0, 0, 0).norm(dim=(0, 2))
            typical = float(sizes[held.any(0)].median().nan_to_num(0))
            errors = (a - b).where(a != b, 0).norm(dim=(0, 2)) / sizes.clamp_min(typical + 1e-12)
            yield row, start, errors.nan_to_num(torch.inf, torch.inf), ours.lossy | theirs.lossy
